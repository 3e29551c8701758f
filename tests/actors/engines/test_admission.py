"""Admission to an engine's cache, in virtual time, over a stand-in that keeps and evicts blocks as vLLM's pool does."""

import asyncio
import contextlib
import random
from collections import Counter, OrderedDict

import numpy as np
import pytest

from sandloop.actors.engines.host import EngineHost
from sandloop.actors.engines.protocol import CacheSize, Completion, Request
from tests.support.episodes import scripted_spec
from tests.support.simulation import in_virtual_time, now

CAPACITY = 4096
BLOCK = 16
REPLY_SECONDS = 1.0
# So it fills its cache in 8 s, which is how long an episode that is away keeps its room.
TOKENS_A_SECOND = CAPACITY / 8


class BlockCache:
    """A block is known by all tokens up to its end. The least recently used go first, and of a context its end."""

    def __init__(self, spec):
        self.blocks = OrderedDict()
        self.computed = 0
        self.running = []

    async def start(self):
        return None

    def prefix_cache_size(self):
        return CacheSize(CAPACITY, BLOCK)

    async def generate(self, request):
        ids = request.prompt_ids
        names = [(request.cache_version, ids[:end].tobytes()) for end in range(BLOCK, len(ids) + 1, BLOCK)]
        cached = BLOCK * next((index for index, name in enumerate(names) if name not in self.blocks), len(names))
        self.computed += len(ids) - cached
        self._use(names)
        self.running.append(request)
        try:
            await asyncio.sleep(REPLY_SECONDS)
        finally:
            self.running.remove(request)
        self._use(names)
        one = np.zeros(1, np.int32)
        return Completion(one, one.astype(np.float32), one, False, cached, (len(ids) - cached) / TOKENS_A_SECOND)

    def _use(self, names):
        for name in reversed(names):
            self.blocks[name] = None
            self.blocks.move_to_end(name)
        while len(self.blocks) > CAPACITY // BLOCK:
            self.blocks.popitem(last=False)


async def started(**settings):
    host = EngineHost(scripted_spec([], kind=f"{__name__}:BlockCache", **settings))
    await host.start()
    return host


def text(name, tokens):
    return np.frombuffer(random.Random(name).randbytes(tokens), np.uint8).astype(np.int32)


def ask(host, episode, tokens, prefix=(), **fields):
    prompt = np.concatenate([np.array(prefix, np.int32), text(episode, tokens)])
    return asyncio.ensure_future(host.generate(Request(prompt, 1, episode=episode, **fields)))


async def pauses_of(*requests):
    return [completion.paused_seconds for completion in await asyncio.gather(*requests)]


def virtual(test):
    def run():
        in_virtual_time(test())

    return run


async def play(slots, episodes, turns, context, **settings):
    """Returns the tokens computed, and the seconds that it took."""
    host = await started(**settings)
    free = asyncio.Semaphore(slots)
    began = now()

    async def episode(name):
        draw = random.Random(name)
        prompt = text(name, 2 * context)
        async with free:
            for turn in range(1, draw.randint(turns // 2, turns * 3 // 2) + 1):
                await host.generate(Request(prompt[: turn * context // turns], 1, episode=name))
                await asyncio.sleep(draw.uniform(0, 1))
            await host.exchange([name])

    await asyncio.gather(*(episode(f"e{number}") for number in range(episodes)))
    return host.computed, now() - began


@virtual
async def test_with_contexts_of_four_times_the_cache_a_third_of_the_tokens_are_computed():
    without, _ = await play(32, 64, turns=20, context=CAPACITY // 8, cache_tokens=0)
    computed, _ = await play(32, 64, turns=20, context=CAPACITY // 8)
    assert computed < without / 3


@virtual
async def test_it_changes_nothing_while_all_contexts_fit():
    sizes = {"slots": 5, "episodes": 20, "turns": 20, "context": CAPACITY // 8}
    assert await play(**sizes) == pytest.approx(await play(**sizes, cache_tokens=0))


@virtual
async def test_a_shared_prompt_takes_room_once_for_each_version_of_the_weights():
    host = await started()
    prompt = text("prompt", 2400)
    assert await pauses_of(*(ask(host, f"e{n}", 20, prompt) for n in range(32))) == [0] * 32
    assert (await ask(host, "later", 20, prompt, cache_version=1)).paused_seconds > 0


@virtual
async def test_the_youngest_waits_until_an_older_one_ends_and_the_wait_is_reported():
    host = await started()
    await pauses_of(ask(host, "old", 2500))
    young = ask(host, "young", 2500)
    await asyncio.sleep(3)
    assert await pauses_of(ask(host, "old", 2600), ask(host, "", 2500)) == [0, 0]
    report = await host.exchange([])
    assert (report.paused, report.pauses) == (1, {"young": 4})
    assert report.tokens == {"old": (2500, 2601), "young": (2500, 2500)}
    await asyncio.sleep(2)
    report = await host.exchange(["old"])
    assert (report.paused, report.pauses, await pauses_of(young)) == (0, {"young": 2}, [6])


@virtual
async def test_an_episode_that_stays_away_loses_its_room_after_the_time_to_fill_the_cache_and_gets_it_back():
    host = await started()
    await ask(host, "in a long command", 2500)
    assert await pauses_of(ask(host, "young", 2500)) == [pytest.approx(8, abs=0.01)]
    back, young = await pauses_of(ask(host, "in a long command", 2600), ask(host, "young", 2600))
    assert back == 0 and young > 0


@virtual
async def test_no_room_is_kept_for_episodes_that_are_only_being_graded():
    host = await started()
    await ask(host, "first", 100)
    await host.exchange(["first"])
    await ask(host, "being graded", 2500)
    assert await pauses_of(ask(host, "next", 2500)) == [0]


@virtual
async def test_a_context_larger_than_the_cache_runs_once_it_is_the_oldest_and_holds_up_nobody_until_then():
    host = await started(cache_tokens=1000)
    small, huge, younger = ask(host, "small", 100), ask(host, "huge", 3000), ask(host, "younger", 100)
    assert await pauses_of(small, younger) == [0, 0]
    await host.exchange(["small"])
    younger = ask(host, "younger", 200)
    assert await pauses_of(huge) == [REPLY_SECONDS] and not younger.done()
    await host.exchange(["huge"])
    assert await pauses_of(younger) == [REPLY_SECONDS]


@virtual
async def test_a_young_episode_that_does_not_fit_pauses_no_large_one_that_does():
    host = await started(cache_tokens=1000)
    *older, young = await pauses_of(ask(host, "a", 100), ask(host, "b", 770), ask(host, "c", 200))
    assert older == [0, 0] and young > 0


@virtual
async def test_hits_and_losses_are_counted():
    host = await started(cache_tokens=0)
    prompt = text("e", 1600)
    for tokens in (800, 1600):
        await host.generate(Request(prompt[:tokens], 1, episode="e"))
    await ask(host, "evicts it", CAPACITY)
    await host.generate(Request(prompt, 1, episode="e"))
    use = (await host.exchange([])).use
    assert (use.prompt_tokens, use.cached_tokens, use.recomputed_tokens) == (4000 + CAPACITY, 800, 1600)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_episodes_do_every_request_is_answered_and_no_room_is_lost(seed):
    draw = random.Random(seed)
    waited = Counter()

    async def request(host, name, prompt):
        """One in ten is cancelled, whether it waits or runs."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(draw.uniform(0, 3) if draw.random() < 0.1 else None):
                completion = await host.generate(Request(prompt, 1, episode=name))
                waited[name] = max(waited[name], completion.paused_seconds)

    async def episode(host, number):
        name = f"e{number}"
        await asyncio.sleep(number)
        prompt = text(f"group {number // 4}", draw.choice([50, 50, 1000, 5000]))
        for turn in range(draw.randint(1, 8)):
            at_once = draw.choice([1, 1, 3])
            await asyncio.gather(*(request(host, name, prompt[branch:]) for branch in range(at_once)))
            await asyncio.sleep(draw.choice([0, 1, 1, 600]))
            prompt = np.concatenate([prompt, text(f"{name}/{turn}", draw.randrange(400))])
        if draw.random() < 0.3:  # Its last request is still open when the news of its end comes.
            await asyncio.gather(request(host, name, prompt), host.exchange([name]))
        elif draw.random() < 0.7:  # Of the others, the end is never heard of.
            await host.exchange([name])

    async def run():
        host = await started()
        # Virtual time fails if all tasks wait for ever.
        await asyncio.gather(*(episode(host, number) for number in range(24)))
        assert waited["e0"] == 0 < waited.total()
        await asyncio.sleep(60)
        assert (await host.exchange([])).paused == 0
        assert await pauses_of(*(ask(host, f"new {n}", CAPACITY // 4 - BLOCK) for n in range(4))) == [0] * 4

    in_virtual_time(run())
