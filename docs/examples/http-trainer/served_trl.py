"""TRL's GRPO on rollouts from `sandloop serve`. Usage: python served_trl.py SERVICE_URL VLLM_URL MODEL STEPS"""

import json
import os
import sys
import urllib.request

import trl

import sandloop

service_url, vllm_url, model_name, steps = sys.argv[1:]


def update_server(trainer):
    folder = os.path.abspath("trl-weights")
    trainer.save_model(folder)
    if trainer.accelerator.is_main_process:
        body = json.dumps({"method": "reload_weights", "kwargs": {"weights_path": folder}}).encode()
        urllib.request.urlopen(f"{vllm_url}/collective_rpc", body, timeout=600).close()


with sandloop.Client(service_url, name="trl", server=vllm_url, model=model_name) as client:
    rollouts = sandloop.TrlRollouts(client, update_server)
    trainer = trl.GRPOTrainer(
        model=model_name,
        args=trl.GRPOConfig("trl-run", max_steps=int(steps), num_generations=4, per_device_train_batch_size=8),
        train_dataset=rollouts.dataset,
        rollout_func=rollouts.rollout_func,
        reward_funcs=rollouts.reward,
    )
    trainer.train()
