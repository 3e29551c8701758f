"""Runs episodes in this process with no model, through the same code that training uses."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Self

from actors.envs.bash_tool import SUBMIT_MARKER
from actors.envs.protocol import Reply
from actors.errors import OutOfTokensError
from actors.records import Assignment, Episode, Message, Task
from actors.sandboxes.backends import open_backend, refuse_unmet_needs
from actors.tokens.template import Tools
from actors.tokens.tool_calls import ToolCall
from actors.worker.env_worker import raise_descriptor_limit
from actors.worker.episode import EpisodeRunner
from actors.worker.supplier import SandboxSupplier
from orchestrator.config import Config
from orchestrator.plan import with_env_kind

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
    async def for_tasks(cls, config: Config, tasks: Sequence[Task]) -> Self:
        raise_descriptor_limit()
        env = with_env_kind(config, tasks).env.model_copy(update={"actions": "tools", "max_turns": _NO_LIMIT})
        backend = await open_backend(config.sandbox)
        refuse_unmet_needs(backend.name, backend.provides, config.sandbox, tasks)
        supplier = SandboxSupplier(backend, config.sandbox, {"app": "sandloop"}, lambda *_, **__: None)
        return cls(EpisodeRunner(env, supplier), backend.name)

    async def play(self, task: Task, actions: Actions) -> Episode:
        stand_in = _StandIn(actions)
        episode = await self._runner.run(task, Assignment(task.id, task.id), stand_in)
        # The submit that the stand-in added is not one of the player's turns.
        return replace(episode, turns=episode.turns[:-1]) if stand_in.submitted else episode
