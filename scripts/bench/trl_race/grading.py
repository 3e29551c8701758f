"""sandloop's rewards for replies that were sampled elsewhere: by TRL, or from either trainer's saved weights."""

import asyncio
import contextlib
import os
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.leases.supplier import SandboxSupplier
from sandloop.actors.records import Assignment, Task
from sandloop.actors.sandboxes.backends import open_backend
from sandloop.actors.tokens.generate import Reply
from sandloop.actors.tokens.tool_calls import FENCE_STOP
from sandloop.actors.worker.episode import EpisodeRunner
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.config.plan import Plan
from trl_race import checksum


def _ignore(*_: object, **__: object) -> None:
    pass


@contextlib.asynccontextmanager
async def sandboxes(config: Config) -> AsyncIterator[EpisodeRunner]:
    backend = await open_backend(config.sandbox)
    supplier = SandboxSupplier(backend, config.sandbox, {"run": os.urandom(8).hex()}, _ignore)
    try:
        yield EpisodeRunner(config.env, LoadedEnvironment(config.env), supplier)
    finally:
        await supplier.close()


@dataclass(frozen=True)
class _Said:
    """A policy whose one reply is already sampled."""

    text: str
    turn_tokens: int
    has_tools = False
    forget = _ignore

    async def __call__(self, *_: object, **__: object) -> Reply:
        return Reply(self.text, {"role": "assistant", "content": self.text})


async def rewards(config: Config, tasks: list[Task], replies: list[str]) -> list[float]:
    async with sandboxes(config) as runner:
        running = [
            runner.run(task, Assignment(str(number), task.id), _Said(text, config.rollout.turn_tokens))
            for number, (task, text) in enumerate(zip(tasks, replies, strict=True))
        ]
        episodes = await asyncio.gather(*running)
    for episode in episodes:
        if episode.reward is None:
            raise RuntimeError(f"An episode was not graded: {episode.detail}")
    return [episode.reward for episode in episodes]


async def held_out_reward(plan: Plan, model: Path) -> float:
    from tokenizers import Tokenizer

    from sandloop.actors.engines.protocol import Request
    from sandloop.actors.engines.settings import EngineSpec
    from sandloop.actors.engines.transformers import TransformersEngine
    from sandloop.actors.modeling.settings import Hardware, ModelSettings
    from sandloop.actors.tokens.template import ChatTemplate

    config = plan.config
    rollout = config.rollout
    tasks = plan.eval_tasks * config.eval.samples
    spec = EngineSpec(config.engine, ModelSettings(name=str(model)), Hardware(), rollout.max_tokens)
    engine = TransformersEngine(spec)
    vocabulary = await engine.start()
    template = ChatTemplate(vocabulary)
    prompts = [np.array(template.opening(task.messages, None), np.int32) for task in tasks]
    requests = [
        Request(prompt, rollout.turn_tokens, rollout.temperature, FENCE_STOP, seed)
        for seed, prompt in enumerate(prompts)
    ]
    replies = [reply.token_ids.tolist() for reply in await asyncio.gather(*map(engine.generate, requests))]
    texts = Tokenizer.from_str(vocabulary.tokenizer_json).decode_batch(replies)
    return statistics.fmean(await rewards(config, tasks, texts))


@dataclass
class TrlReward:
    """A reward function as TRL calls it. Its asynchronous trainer sends it to another process."""

    config: Config
    tasks: list[Task]

    def __call__(self, completions: list[list[dict[str, str]]], number: list[int], **_: object) -> list[float]:
        replies = [messages[0]["content"] for messages in completions]
        if self.config.env.kind == "reply":
            return [checksum.reward(reply) for reply in replies]
        return asyncio.run(rewards(self.config, [self.tasks[index] for index in number], replies))
