"""`sandloop.Terminal`: the turns of one terminal episode, which a subclass may add tools to or play in its own way."""

from dataclasses import dataclass, replace

from sandloop.actors.envs.agent_shell import AgentShell
from sandloop.actors.envs.bash_tool import (
    FENCED,
    SUBMIT_MARKER,
    TOOLS,
    actions_in,
    observation_of,
    shortened,
    shows_a_block,
)
from sandloop.actors.envs.rewards import Reward
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.envs.submission import submits
from sandloop.actors.envs.tools import OwnEnvironment, Toolbox, ToolError
from sandloop.actors.errors import EpisodeError, OutOfTokensError
from sandloop.actors.records import Outcome, Task, Turn
from sandloop.actors.sandboxes.protocol import CommandResult
from sandloop.actors.tokens.generate import Generate, Options
from sandloop.actors.tokens.tool_calls import MalformedCallError, ToolCall


@dataclass(frozen=True)
class Work:
    """How the agent's turns on a task, or on one of its steps, ended."""

    outcome: Outcome
    last_output: bytes


class _OutOfTimeError(Exception):
    """Ends the turns of a subclass that asks for a command past the task's time limit."""


class Terminal(OwnEnvironment):
    """The terminal environment, to extend. The task's set-up, its tests and the recovery stay as they are.

    Each episode gets an instance. On a task with steps, `task`, `messages` and `done` start anew at each step.

    Methods marked with `sandloop.tool` are offered beside `bash`. A model that writes fenced blocks calls one by a
    block with the tool's name and JSON arguments. The middle of a result over 10,000 characters is cut out. Commands in
    `set_up` wait for the task's own set-up.

    If the sandbox dies, what the tools did there is replayed without calling them again. If the worker dies, they are
    called again.
    """

    _settings: EnvSettings
    _toolbox: Toolbox
    _shell: AgentShell
    _last_output: bytes

    async def reward(self, tests: float) -> Reward:
        """Makes the episode's reward from that of the tests. The parts that they gave are kept.

        If the tests run in a separate sandbox, the model's is gone by now. A `ToolError` here earns the lowest reward.
        """
        return tests

    async def play(self, generate: Generate) -> Outcome | None:
        """Takes turns until the model submits or meets a limit. The tests run once it returns.

        Your own `play` is called once for each step of a task, and `env.max_turns` does not limit it. The tests also
        run if it raises `ToolError`, or runs out of tokens or time.

        `sandloop play` hands it each command as the text of a reply, and then the command that submits. `sandloop
        check` does the same with a task's solution, which your loop may not expect, so check tasks without it.
        """
        settings = self._settings
        action_format = (TOOLS if _uses_tool_calls(settings, generate) else FENCED).with_tools(self._toolbox.schemas)
        role = action_format.observation_role
        asks_for_blocks = shows_a_block(self.messages)
        self.messages = action_format.opening(self.messages)
        options: Options = {"tools": action_format.tools, "stop_after_block": not action_format.tools}
        if settings.action_format == "auto" and action_format.tools:
            action_format = action_format.with_blocks_too(self.messages)
        elif settings.action_format == "auto" and not asks_for_blocks:
            options["for_lack_of_tools"] = True
        for _ in range(settings.max_turns_for(self.task)):
            self.last_reply = await generate(self.messages, **options)
            self.messages.append(self.last_reply.message)
            try:
                actions = actions_in(self.last_reply, action_format)
            except MalformedCallError as error:
                advice = f"{error} {action_format.how}"
                self.sandbox.record(Turn(None, advice))
                if settings.on_malformed_call == "end":
                    return Outcome.MALFORMED_CALL
                self.messages.append({"role": role, "content": advice})
                continue
            for action in actions:
                turn = await (self.bash(action) if isinstance(action, str) else self._use_tool(action))
                self.messages.append({"role": role, "content": turn.observation})
                if self.done:
                    return Outcome.SUBMITTED
                if turn.command is None and settings.on_malformed_call == "end":
                    return Outcome.MALFORMED_CALL
                if self._shell.is_out_of_time:
                    return Outcome.TIME_LIMIT
        return Outcome.TURN_LIMIT

    async def bash(self, command: str) -> Turn:
        """Runs a command of the model's and records it as a turn. One that submits sets `done`."""
        if self._shell.is_out_of_time:
            raise _OutOfTimeError
        await self.sandbox.ready()  # Outside the `try`, since a failed set-up is not a turn.
        try:
            result = await self._shell.run(command)
        except ToolError as error:
            turn = Turn(None, str(error))
            self.sandbox.record(turn)
            return turn
        except EpisodeError:
            self.sandbox.record(Turn(command, ""))
            raise
        turn = Turn(command, observation_of(result), result.exit_code, result.timed_out)
        self.sandbox.record(turn)
        self._shell.last_exit_code = result.exit_code
        self._shell.check_breaker()
        # For tests that grade what the agent printed. A command that only submits does not replace it.
        if submits(command, result.stdout):
            self.done = True
            self._last_output = result.stdout.replace(f"{SUBMIT_MARKER}\n".encode(), b"") or self._last_output
        else:
            self._last_output = result.stdout
        return turn

    async def run(self, command: str) -> CommandResult:
        """Runs a command of your own in the model's shell, with stderr merged into stdout. It is no turn.

        It counts towards the task's time limit and `env.breaker_timeouts`.
        """
        result = await self._shell.run(command)
        self._shell.check_breaker()
        return result

    async def read(self, path: str) -> str:
        """A text file, by its path from the shell's present folder. Raises `ToolError` if it cannot be read.

        It is read as the agent's user, and may have up to 1 MB.
        """
        return await self._shell.read(path)

    async def write(self, path: str, text: str) -> None:
        """Writes a text file, under the rules of `read`. It makes the folders, and keeps a file's permissions."""
        await self._shell.write(path, text)

    async def _use_tool(self, call: ToolCall) -> Turn:
        turn = await self._toolbox.carry_out(self, call)
        turn = replace(turn, observation=shortened(turn.observation))
        self.sandbox.record(turn)
        return turn

    async def _work_on(self, stage: Task, generate: Generate, settings: EnvSettings, toolbox: Toolbox) -> Work:
        """For the `TerminalEnvironment`, which has set `sandbox` and `options`."""
        is_first = not hasattr(self, "_shell")
        self._settings = settings
        self._toolbox = toolbox
        self._shell = AgentShell(settings, stage, self.sandbox)
        self._last_output = b""
        self.task = stage
        self.messages = settings.opening_messages(stage, None)
        self.done = False
        if is_first and type(self).set_up is not Terminal.set_up:
            await toolbox.call(self, "set_up", toolbox.timeout)
        try:
            outcome = await self.play(generate) or Outcome.SUBMITTED
        except OutOfTokensError:
            outcome = Outcome.TOKEN_LIMIT
        except _OutOfTimeError:
            outcome = Outcome.TIME_LIMIT
        except ToolError as error:  # It is the policy's mistake, which must not get the episode excluded.
            self.sandbox.record(Turn(None, str(error)))
            outcome = Outcome.MALFORMED_CALL
        if not isinstance(outcome, Outcome):
            raise EpisodeError(
                f"{settings.kind}.play returned {outcome!r:.200}. The tests give the reward, so return nothing or "
                "a sandloop.Outcome, and change the reward in the method `reward`"
            )
        return Work(outcome, self._last_output)


def _uses_tool_calls(settings: EnvSettings, generate: Generate) -> bool:
    return generate.has_tools if settings.action_format == "auto" else settings.action_format == "tools"
