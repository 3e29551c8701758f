"""Runs episodes in this process with no model, through the same code that training uses."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Self

from actors.envs.bash_tool import SUBMIT_MARKER
from actors.envs.protocol import Reply
from actors.errors import OutOfTokensError
from actors.records import Assignment, Episode, Message, Task
from actors.sandboxes.backends import check_backend, open_backend
from actors.tokens.template import Tools
from actors.tokens.tool_calls import ToolCall
from actors.worker.env_worker import raise_descriptor_limit
from actors.worker.episode import EpisodeRunner
from actors.worker.supplier import SandboxSupplier
from orchestrator.config import Config
from orchestrator.plan import with_env_kind
from orchestrator.telemetry.journal import Warnings

_SUBMIT = f"echo {SUBMIT_MARKER}"
_NO_LIMIT = 1 << 30

Actions = Callable[[Sequence[Message]], Awaitable[str | None]]
"""Given the history, the next command or the answer. None submits."""


def scripted(*actions: str) -> Actions:
    remaining = iter(actions)

    async def next_action(_: Sequence[Message]) -> str | None:
        return next(remaining, None)

    return next_action


class _StandIn:
    """A `Generate` that passes each action as a tool call where tools are offered, so that no text needs parsing."""

    has_tools = True

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self.submitted = False

    async def __call__(
        self, messages: Sequence[Message], *, tools: Tools | None = None, stop_after: tuple[str, ...] = ()
    ) -> Reply:
        if self.submitted:
            raise OutOfTokensError("the sandbox is too damaged to run the command that submits")
        action = await self._actions(messages)
        self.submitted = action is None and bool(tools)
        calls = (ToolCall("bash", {"command": _SUBMIT if action is None else action}),) if tools else ()
        return Reply(action or "", {"role": "assistant", "content": action or ""}, calls)


class Player:
    def __init__(self, runner: EpisodeRunner, backend: str) -> None:
        self._runner, self.backend = runner, backend
        self.environment = runner.environment

    @classmethod
    @asynccontextmanager
    async def for_tasks(cls, config: Config, tasks: Sequence[Task]) -> AsyncIterator[Self]:
        raise_descriptor_limit()
        env = with_env_kind(config, tasks).env.model_copy(update={"actions": "tools", "max_turns": _NO_LIMIT})
        await check_backend(config.sandbox, tasks)
        backend = await open_backend(config.sandbox)
        tags = {"app": config.sandbox.app, "run": uuid.uuid4().hex[:16]}
        supplier = SandboxSupplier(backend, config.sandbox, tags, Warnings().emit)
        try:
            yield cls(EpisodeRunner(env, supplier), backend.name)
        finally:
            await supplier.close()

    async def play(self, task: Task, actions: Actions) -> Episode:
        stand_in = _StandIn(actions)
        episode = await self._runner.run(task, Assignment(task.id, task.id), stand_in)
        # The submit that the stand-in added is not one of the player's turns.
        return replace(episode, turns=episode.turns[:-1]) if stand_in.submitted else episode
