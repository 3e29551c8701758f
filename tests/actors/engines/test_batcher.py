import asyncio
import copy

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from sandloop.actors.engines.batcher import BatchedRequest, Batcher
from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import Request
from sandloop.actors.engines.scripted import byte_vocabulary
from sandloop.actors.engines.settings import EngineSettings, EngineSpec
from sandloop.actors.engines.transformers import TransformersEngine
from sandloop.actors.modeling.attention import PLAIN_ARCHITECTURES
from sandloop.actors.modeling.loading import load_model
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from tests.support.models import plain_logprobs, plain_model, save_tiny_model

TOKENIZER = Tokenizer.from_str(byte_vocabulary().tokenizer_json)
BYTES_A_TOKEN = 2 * 2 * 2 * 32 * 4


def new_batcher(name, tokens=10_000):
    return Batcher(load_model(ModelSettings(name=name), Hardware()), tokens * BYTES_A_TOKEN, max_requests=16)


def add(batcher, prompt, max_tokens=4, **options):
    request = Request(np.array(prompt, np.int32), max_tokens, **options)
    partial = PartialCompletion(request, TOKENIZER, frozenset())
    job = BatchedRequest(request, partial, np.random.default_rng(request.seed))
    batcher.add(job)
    return job


def drain(batcher):
    while not batcher.idle:
        batcher.step(0)


def assert_exact(model, job):
    reply, prompt = job.partial.completion(), job.request.prompt_ids
    with torch.no_grad():
        expected = plain_logprobs(model, [*prompt, *reply.token_ids], 1.0)[len(prompt) - 1 :]
    assert len(reply.token_ids) == job.request.max_tokens
    np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize("architecture", PLAIN_ARCHITECTURES)
def test_each_plain_architecture_is_exact_across_a_chunked_prefill(tmp_path, architecture):
    name = save_tiny_model(tmp_path, architecture)
    prompt = np.random.default_rng(0).integers(0, 256, 1500)
    batcher = new_batcher(name)
    jobs = [add(batcher, prompt[:length], seed=length) for length in (1500, 1200, 1, 30, 31)]
    drain(batcher)
    for job in jobs:
        assert_exact(plain_model(name), job)


async def test_the_engine_is_exact_for_unshared_prompts_of_unequal_lengths_in_a_model_with_biases(tmp_path):
    name = save_tiny_model(tmp_path, "qwen2")
    model = copy.deepcopy(plain_model(name))  # Off the file, which is about to be written again.
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_()
    model.save_pretrained(name)
    engine = TransformersEngine(EngineSpec(EngineSettings(cache_size="8MB"), ModelSettings(name=name), Hardware(), 256))
    await engine.start()
    prompts = [np.random.default_rng(length).integers(0, 256, length, np.int32) for length in (9, 20, 33, 60)]
    replies = await asyncio.gather(*(engine.generate(Request(prompt, 8, seed=0)) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            expected = plain_logprobs(model, [*prompt, *reply.token_ids], 1.0)[len(prompt) - 1 :]
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


def test_each_distinct_token_is_computed_once_within_a_version(tiny_model):
    batcher = new_batcher(tiny_model)
    for _ in range(8):
        add(batcher, range(100), temperature=0)
    drain(batcher)
    assert batcher.tokens_computed == 100 + 3
    add(batcher, [*range(100), 7, 7], max_tokens=1)
    drain(batcher)
    assert batcher.tokens_computed == 103 + 2
    add(batcher, range(100), max_tokens=1, cache_version=1)
    drain(batcher)
    assert batcher.tokens_computed == 105 + 100


@pytest.mark.parametrize("seed", range(3))
def test_replies_stay_exact_while_a_small_cache_is_evicted_and_requests_are_aborted(tiny_model, seed):
    draw, batcher, jobs = np.random.default_rng(seed), new_batcher(tiny_model, tokens=60), []
    for number in range(120):
        prompt, version = draw.integers(0, 2, draw.integers(1, 25)), int(draw.integers(2)) + number // 40
        jobs.append(add(batcher, prompt, int(draw.integers(1, 6)), seed=int(draw.integers(2)), cache_version=version))
        if draw.random() < 0.6:
            batcher.step(0)
        if draw.random() < 0.2:
            batcher.remove(jobs.pop(-int(draw.integers(1, min(len(jobs), 6) + 1))))
    drain(batcher)
    model = plain_model(tiny_model)
    for job in jobs:
        assert_exact(model, job)
