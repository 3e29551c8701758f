"""An agent works on a task through the gateway. Hidden tests or `env.reward` grade what it leaves."""

import contextlib
import shlex
import socket
from dataclasses import replace

from sandloop.actors.envs.agent.installation import Installation
from sandloop.actors.envs.agent.presets import PRESETS
from sandloop.actors.envs.agent.process import AgentClock, launch_script, run_agent
from sandloop.actors.envs.agent.replayable import Replayable
from sandloop.actors.envs.agent.task_kinds import AgentRun, AgentTasks, CodeTasks, TerminalTasks
from sandloop.actors.envs.bash_tool import SUBMIT_MARKER, observation_of
from sandloop.actors.envs.code.environment import CodeEnvironment
from sandloop.actors.envs.protocol import EpisodeSandbox, Grade, PendingGrade
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.envs.terminal import TerminalEnvironment
from sandloop.actors.errors import (
    BadInputError,
    DiskLimitError,
    EpisodeError,
    MemoryLimitError,
    SandboxLostError,
    TaskBrokenError,
)
from sandloop.actors.gateway.exchange import RefusedError, text_of
from sandloop.actors.gateway.gateway import Access, Gateway
from sandloop.actors.gateway.reach import UntestableError, why_unreachable
from sandloop.actors.gateway.session import Session
from sandloop.actors.records import Need, Outcome, Task, Turn
from sandloop.actors.sandboxes.protocol import CommandResult
from sandloop.actors.tokens.generate import Generate

_AGENT_TIMEOUT = 3600.0
_CALL_TIMEOUT = 60.0


def _instruction(task: Task) -> str:
    """Only the last user message. The agent has its own system prompt, and its own way of giving commands."""
    try:
        return text_of(next((m["content"] for m in reversed(task.messages) if m["role"] == "user"), ""))
    except RefusedError as error:
        raise TaskBrokenError(f"its instruction is not text: {error}") from None


class AgentEnvironment:
    """Starts the agent in the sandbox, serves its calls through the worker's gateway, and grades once it has ended."""

    highest_reward = 1.0
    # Its commands are not replayed one by one. The agent is started again, and gets the same replies.
    recoverable = False

    def __init__(self, settings: EnvSettings, gateway: Gateway) -> None:
        if bool(settings.agent) == bool(settings.command):
            raise BadInputError(f"env.kind: agent needs either env.agent ({', '.join(PRESETS)}) or env.command.")
        self._settings = settings
        self._gateway = gateway
        terminal = TerminalEnvironment(settings)
        code = CodeEnvironment(settings.for_judging_code())
        self._task_kinds = {"terminal": TerminalTasks(terminal), "code": CodeTasks(settings, code, terminal.grader)}
        self.lowest_reward = code.lowest_reward
        self._preset = PRESETS[settings.agent] if settings.agent else None
        self._copy: Installation | None = None
        if self._preset:
            self._copy = Installation.find(self._preset.program, settings.agent_path, self._preset.native_files)
        self.host_paths = self._copy.paths if self._copy else ()
        self._last_tools: set[str] = set()
        """Those after which this agent has shown that it ends by itself, such as a `finish`."""
        self._command = settings.command or ""
        self._variables: dict[str, str] = {}
        if self._preset:
            invocation = self._preset.invocation(settings.slim_agent)
            own = shlex.quote(self._copy.executable if self._copy else "")
            self._program = own if settings.agent_path else f'"$(type -P {self._preset.program} || echo {own})"'
            self._command = f"exec {self._program} {invocation.arguments}"
            self._variables = invocation.variables

    def _kind_of(self, task: Task) -> AgentTasks:
        return self._task_kinds.get(task.kind, AgentTasks())

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        await self._kind_of(task).set_up(task, sandbox)
        if self._preset and (await sandbox.run(f"[ -x {self._program} ]", timeout=_CALL_TIMEOUT)).exit_code:
            if not self._copy:
                raise TaskBrokenError(
                    f"neither the sandbox nor the worker's node has {self._preset.program}. "
                    f"Install it ({self._preset.install}), or set env.agent_path"
                )
            await self._copy.upload_to(sandbox)

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade | PendingGrade:
        await sandbox.ready()
        listener = await sandbox.listen() if Need.LISTENER in sandbox.provides else None
        has_acted = False

        async def run_step(step: Task) -> AgentRun:
            nonlocal has_acted
            run = await self._serve(sandbox, generate, listener, step, has_acted)
            has_acted = has_acted or run.session.turns > 0
            return run

        with listener or contextlib.nullcontext():
            return await self._kind_of(task).rollout(task, sandbox, run_step)

    async def _serve(
        self, sandbox: EpisodeSandbox, generate: Generate, listener: socket.socket | None, task: Task, has_acted: bool
    ) -> AgentRun:
        """Runs the agent once. The gateway closes its listener, and the next step needs it too, so it gets a copy.

        If the policy `has_acted` in an earlier step, it can have kept the agent from starting. That must not
        count as a broken task, which would spare it its reward.
        """
        settings = self._settings
        kind = self._kind_of(task)
        session = Session(generate, settings.max_turns_for(task), settings.on_malformed_call == "tell")
        instruction = _instruction(task) + kind.added_instruction
        script = launch_script(self._command, instruction, kind.start_folder(task, sandbox))
        clock = AgentClock(settings.command_timeout or task.time_limit or _AGENT_TIMEOUT)
        replayable = generate if isinstance(generate, Replayable) else None
        if replayable:
            await replayable.agent_starts(clock, self._preset.own_files if self._preset else (), task.variables)
        async with self._gateway.opened(session, listener.dup() if listener else None) as access:
            try:
                result = await self._run(task, sandbox, session, script, access, clock)
            except (MemoryLimitError, DiskLimitError) as error:
                if has_acted or session.last_reply:
                    raise
                raise TaskBrokenError(f"before the agent had a reply, {error}") from None
            self._last_tools -= session.answered_tools
            stopped_short = self._stopped_short(session, result)
            if stopped_short and not listener:
                await _rule_out_the_network(task, sandbox, access)
        if stopped_short and not result.timed_out:
            if replayable:
                replayable.agent_stopped_short()
            self._note_last_tool(session, result)
        self._rule_out_our_faults(session, result, has_acted)
        outcome = Outcome.TIME_LIMIT if result.timed_out else session.limit or Outcome.SUBMITTED
        if replayable:
            await replayable.agent_ended(outcome)
        return AgentRun(outcome, session, result.stdout)

    async def _run(
        self, task: Task, sandbox: EpisodeSandbox, session: Session, script: str, access: Access, clock: AgentClock
    ) -> CommandResult:
        """Runs the agent, and records all of its work as one turn."""
        variables = {**task.variables, **self._variables}
        variables |= {"OPENAI_BASE_URL": f"{access.url}/v1", "OPENAI_API_KEY": access.key}
        variables |= {"ANTHROPIC_BASE_URL": access.url, "ANTHROPIC_API_KEY": access.key}
        name = self._settings.agent or self._command
        try:
            result = await run_agent(sandbox, session, script, variables, clock, self._settings.episode_timeout)
        except EpisodeError:
            sandbox.record(Turn(name, ""))
            raise
        key = access.key.encode()
        result = replace(
            result, stdout=result.stdout.replace(key, b"<key>"), stderr=result.stderr.replace(key, b"<key>")
        )
        sandbox.record(Turn(name, observation_of(result), result.exit_code, result.timed_out))
        return result

    def _stopped_short(self, session: Session, result: CommandResult) -> bool:
        """Whether it ended in a way that a call which never reached the gateway would explain."""
        if session.failure or session.limit or self._gave_up_at_a_cut_reply(session, result):
            return False
        if result.exit_code or not session.last_reply:
            return True
        uses = session.last_reply.uses
        return bool(uses) and not any(
            use.name in self._last_tools or SUBMIT_MARKER in str(use.arguments) for use in uses
        )

    def _gave_up_at_a_cut_reply(self, session: Session, result: CommandResult) -> bool:
        error = self._preset.cut_reply_error if self._preset else None
        return bool(error and session.last_reply and session.last_reply.truncated and error in result.text)

    def _note_last_tool(self, session: Session, result: CommandResult) -> None:
        uses = session.last_reply.uses if session.last_reply else ()
        if len(uses) == 1 and not result.exit_code and not self._preset:
            self._last_tools.add(uses[0].name)

    def _rule_out_our_faults(self, session: Session, result: CommandResult, has_acted: bool) -> None:
        """An agent that was not served, or never started, must not be graded as if the policy had failed."""
        if session.failure:
            raise session.failure
        if session.too_long and not session.last_reply:
            raise session.too_long
        # A preset may exit with 0 after it failed.
        if not has_acted and not session.turns and (result.exit_code or self._preset):
            said = result.text.strip()[-1000:]
            raise TaskBrokenError(f"the agent ended with {result.exit_code} before it had a reply: {said}")


async def _rule_out_the_network(task: Task, sandbox: EpisodeSandbox, access: Access) -> None:
    with contextlib.suppress(UntestableError):
        why = await why_unreachable(sandbox, access, task.variables)
        if why:
            raise SandboxLostError(f"{why}. Check gateway.public_url with `sandloop doctor`")
