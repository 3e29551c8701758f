"""GRPO on rollouts from `sandloop serve`. Usage: python own_grpo.py SERVICE_URL VLLM_URL MODEL STEPS"""

import json
import os
import random
import sys
import urllib.request

import torch
from transformers import AutoModelForCausalLM

import sandloop

service_url, vllm_url, model_name, steps = sys.argv[1:]
TEMPERATURE = 0.7
FOLDER = os.path.abspath("weights")  # The vLLM server must be able to read it.
model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)


def update_server():
    model.save_pretrained(FOLDER)
    body = json.dumps({"method": "reload_weights", "kwargs": {"weights_path": FOLDER}}).encode()
    urllib.request.urlopen(f"{vllm_url}/collective_rpc", body, timeout=600).close()


def logprob_of_the_sampled_tokens(segment):
    ids = torch.tensor(segment.token_ids, dtype=torch.long)
    logprobs = torch.log_softmax(model(ids[None]).logits[0, :-1] / TEMPERATURE, dim=-1)
    chosen = logprobs.gather(1, ids[1:, None])[:, 0]
    return chosen[torch.tensor(segment.loss_mask[1:])].sum()


with sandloop.Client(service_url, name="own-grpo", server=vllm_url, model=model_name) as client:
    for step in range(1, int(steps) + 1):
        update_server()
        client.load_weights(version=step)
        groups = client.run(random.choices(client.tasks, k=2), samples=4, temperature=TEMPERATURE)
        pairs = [pair for group in groups for pair in zip(group.episodes, group.advantages, strict=True)]
        # An episode without an advantage must not be trained on.
        pairs = [(episode, advantage) for episode, advantage in pairs if advantage is not None]
        tokens = sum(episode.sampled_tokens for episode, _ in pairs)
        for episode, advantage in pairs:
            for segment in episode.segments:
                (-advantage * logprob_of_the_sampled_tokens(segment) / tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: rewards {[episode.reward for episode, _ in pairs]}", flush=True)
model.save_pretrained("trained")
