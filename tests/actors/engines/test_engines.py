"""Both real engines, against a plain transformers forward pass."""

import asyncio
import importlib.util

import numpy as np
import pytest
import pytest_asyncio
import torch
from tokenizers import Tokenizer

from sandloop.actors.engines.protocol import Request
from sandloop.actors.engines.settings import ENGINES, EngineSettings, EngineSpec
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.modeling.weights import into_buckets
from sandloop.actors.plugins import resolve
from tests.support.models import END, plain_logprobs, plain_model, save_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = np.random.default_rng(0).integers(0, 256, 300).astype(np.int32)


class Harness:
    """Every test starts from weights that it loads itself, under a version that none has used."""

    def __init__(self, kind, engine, vocabulary, models):
        self.kind = kind
        self.engine = engine
        self.tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self.models = models
        self.version = 0

    async def load(self, index):
        self.version += 1
        await self.engine.load_weights(list(into_buckets(self.models[index].named_parameters())), self.version)

    def sample(self, prompt=PROMPT, max_tokens=12, **options):
        request = Request(prompt, max_tokens, cache_version=self.version, **options)
        return asyncio.ensure_future(self.engine.generate(request))

    def error(self, completion, index, temperature=1.0, prompt=PROMPT):
        with torch.no_grad():
            expected = plain_logprobs(self.models[index], [*prompt, *completion.token_ids], temperature)
        return np.abs(expected[len(prompt) - 1 :].numpy() - completion.logprobs)


@pytest_asyncio.fixture(
    scope="module", loop_scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.slow)]
)
async def harness(request, tiny_model, tmp_path_factory):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    other = save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)
    spec = EngineSpec(EngineSettings(cache_size="64MB"), ModelSettings(name=tiny_model), Hardware(sharing=2), 4096)
    engine = resolve("engine.kind", request.param, ENGINES)(spec)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_LOGGING_LEVEL", "ERROR")  # As TRL sets it. No check may depend on vLLM's warnings.
            vocabulary = await engine.start()
        yield Harness(request.param, engine, vocabulary, [plain_model(tiny_model), plain_model(other)])
    finally:
        await engine.close()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
async def test_logprobs_are_exact_before_and_after_an_update_with_a_cached_prompt_and_a_tied_head(harness, temperature):
    for index in (0, 1):
        await harness.load(index)
        prompts = [PROMPT[: 300 - 50 * (seed % 3)] for seed in range(9)]
        replies = await asyncio.gather(
            *(harness.sample(p, temperature=temperature, seed=n) for n, p in enumerate(prompts))
        )
        for prompt, reply in zip(prompts, replies, strict=True):
            assert harness.error(reply, index, temperature, prompt).max() < 1e-3
            assert harness.error(reply, 1 - index, temperature, prompt).max() > 0.1
            assert set(reply.versions) == {harness.version}


async def test_tokens_follow_the_models_whole_distribution_and_not_its_generation_defaults(harness):
    await harness.load(0)
    replies = await asyncio.gather(*(harness.sample(PROMPT[:8], 1, seed=seed) for seed in range(600)))
    with torch.no_grad():
        chances = harness.models[0](torch.tensor(PROMPT[None, :8].tolist())).logits[0, -1].softmax(-1).numpy()
    likeliest = np.argsort(-chances)[:30]
    share = np.isin([reply.token_ids[0] for reply in replies], likeliest).mean()
    assert 0.2 < chances[likeliest].sum() < 0.8 and share == pytest.approx(chances[likeliest].sum(), abs=0.07)


async def test_a_seed_gives_the_same_reply_and_temperature_zero_is_greedy(harness):
    await harness.load(0)
    first, again, other, greedy = [
        await harness.sample(seed=seed, temperature=t) for seed, t in ((1, 1), (1, 1), (2, 1), (3, 0))
    ]
    assert first.token_ids.tolist() == again.token_ids.tolist() != other.token_ids.tolist()
    logits = harness.models[0](torch.tensor([[*PROMPT.tolist(), *greedy.token_ids.tolist()]])).logits[0, 299:-1]
    assert greedy.token_ids.tolist() == logits.argmax(-1).tolist()


async def test_truncation_is_the_stop_reason_and_not_a_guess_from_the_last_token(harness):
    await harness.load(0)
    replies = await asyncio.gather(*(harness.sample(max_tokens=100, seed=seed) for seed in range(24)))
    assert all(reply.truncated == (END not in reply.token_ids) for reply in replies)
    assert {reply.truncated for reply in replies} == {True, False}
    seed, whole = next((seed, reply) for seed, reply in enumerate(replies) if reply.truncated)
    stop = next(text for token in whole.token_ids[5:] if (text := harness.tokenizer.decode([token])).isalnum())
    stopped = await harness.sample(max_tokens=100, seed=seed, stop_after=(stop,))
    length = whole.token_ids.tolist().index(harness.tokenizer.token_to_id(stop)) + 1
    assert (stopped.token_ids.tolist(), stopped.truncated) == (whole.token_ids[:length].tolist(), False)


async def test_weights_arrive_in_flight_and_each_token_names_its_version(harness):
    await harness.load(0)
    # vLLM samples on in another process while the weights are written. Ours takes turns with this event loop.
    long = harness.sample(max_tokens=3000 if harness.kind == "vllm" else 200, temperature=0)
    await harness.sample(max_tokens=5, temperature=0)
    await harness.load(1)
    reply = await long
    old = reply.versions == harness.version - 1
    assert 0 < old.sum() < len(old) and (np.diff(reply.versions) >= 0).all()
    errors = harness.error(reply, 0)
    assert errors[old].max() < 1e-3 < errors[~old][0]


async def test_it_says_what_its_cache_holds_and_how_much_of_a_prompt_it_found_there(harness):
    # Two layers of keys and values, with two heads of 32 float32 numbers. vLLM on a CPU takes whole gibibytes.
    size = harness.engine.prefix_cache_size()
    assert size.tokens == pytest.approx((1 << 30 if harness.kind == "vllm" else 64e6) / 1024, rel=0.05)
    await harness.load(0)
    assert (await harness.sample()).cached_tokens == 0
    assert len(PROMPT) - size.block <= (await harness.sample()).cached_tokens <= len(PROMPT)


async def test_a_cancelled_request_is_aborted(harness):
    await harness.load(0)
    long = harness.sample(max_tokens=3000, temperature=0)
    await harness.sample(max_tokens=2)
    long.cancel()
    await harness.sample(max_tokens=2)
    engine = harness.engine
    if harness.kind == "vllm":
        assert engine._llm.get_num_unfinished_requests() == 0
    else:
        assert engine._batcher.idle


async def test_it_is_stuck_only_while_a_request_waits_for_progress(harness):
    await harness.load(0)
    assert await harness.engine.seconds_stuck() == 0
    request = harness.sample()
    await asyncio.sleep(0)
    assert await harness.engine.seconds_stuck() > 0
    await request
    assert await harness.engine.seconds_stuck() == 0


async def test_an_update_that_lacks_a_weight_is_an_error(harness):
    partial = [(name, weight) for name, weight in harness.models[0].named_parameters() if name != "model.norm.weight"]
    with pytest.raises(Exception, match=r"model\.norm\.weight"):
        await harness.engine.load_weights(list(into_buckets(partial)), 99)


@pytest.mark.parametrize("shaping", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
async def test_a_call_that_is_not_trained_can_narrow_the_choice_to_the_likeliest_token(harness, shaping):
    await harness.load(0)
    greedy, narrowed, free = await asyncio.gather(
        harness.sample(temperature=0), harness.sample(shaping=shaping), harness.sample()
    )
    assert greedy.token_ids.tolist() == narrowed.token_ids.tolist() != free.token_ids.tolist()


async def test_a_repetition_penalty_keeps_it_from_the_prompts_tokens(harness):
    await harness.load(0)
    start = (await harness.sample(PROMPT[:4], 6, temperature=0)).token_ids
    prompt = np.concatenate([PROMPT[:4], start])
    reply = await harness.sample(prompt, 20, temperature=0, shaping={"repetition_penalty": 100.0})
    assert len({*prompt, *reply.token_ids}) == len(set(prompt)) + len(reply.token_ids)


async def test_seeded_prompts_that_are_too_long_for_one_pass_are_exact(harness):
    await harness.load(0)
    prompts = np.random.default_rng(1).integers(0, 256, (3, 2500)).astype(np.int32)
    replies = await asyncio.gather(*(harness.sample(prompt, seed=seed) for seed, prompt in enumerate(prompts)))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert harness.error(reply, 0, prompt=prompt).max() < 1e-3
