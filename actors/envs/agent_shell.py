"""The agent's shell on a terminal task, with the limits on its commands.

Sampling, a slow service and recovery do not count towards a task's time limit, and the command that passes the limit
still finishes.
"""

import base64
import posixpath
import shlex

from sandloop.actors.envs.bash_tool import with_shell_state
from sandloop.actors.envs.protocol import EpisodeSandbox, start_folder
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.envs.tools import ToolError
from sandloop.actors.errors import BreakerTrippedError
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.protocol import MAX_OUTPUT, CommandResult

_COMMAND_TIMEOUT = 120.0
MAX_FILE = 1 << 20


class AgentShell:
    """One for each task or step of an episode. All that it does is a command, so a recovery replays all of it.

    What the policy can get wrong raises `ToolError`, since any other error would exclude the episode.
    """

    def __init__(self, settings: EnvSettings, task: Task, sandbox: EpisodeSandbox) -> None:
        self._settings = settings
        self._task = task
        self._sandbox = sandbox
        self._seconds_left = task.time_limit or float("inf")
        self._timeouts_in_a_row = 0
        self.last_exit_code = 0
        """What `$?` is in the next command."""

    @property
    def is_out_of_time(self) -> bool:
        return self._seconds_left <= 0

    async def run(self, command: str, max_output: int = MAX_OUTPUT) -> CommandResult:
        """Call `check_breaker` once the result is recorded."""
        if "\0" in command:
            raise ToolError("A command cannot contain a NUL character.")
        timeout = self._settings.command_timeout or _COMMAND_TIMEOUT
        await self._sandbox.ready()
        text = command.encode(errors="replace").decode()  # A lone surrogate could not be sent.
        script = with_shell_state(text, start_folder(self._task, self._sandbox), self.last_exit_code)
        result = await self._sandbox.run(script, timeout=timeout, env=self._task.variables, max_output=max_output)
        self._seconds_left -= result.seconds
        self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if result.timed_out else 0
        return result

    def check_breaker(self) -> None:
        """Ends an episode whose commands keep timing out, before that holds a sandbox for hours."""
        limit = self._settings.breaker_timeouts
        if limit and self._timeouts_in_a_row >= limit:
            raise BreakerTrippedError(f"{self._timeouts_in_a_row} commands in a row timed out")

    async def read(self, path: str) -> str:
        content = await self._on_file(f"command head -c {MAX_FILE + 1} < {shlex.quote(path)}", path)
        if len(content) > MAX_FILE:
            raise ToolError(f"{path} is larger than {MAX_FILE >> 20} MB.")
        try:
            return content.decode()
        except UnicodeDecodeError:
            raise ToolError(f"{path} is not UTF-8 text.") from None

    async def write(self, path: str, text: str) -> None:
        content = text.encode(errors="replace")
        if len(content) > MAX_FILE:
            raise ToolError(f"The text is larger than {MAX_FILE >> 20} MB.")
        # Bash takes minutes over a megabyte of quotes. The file is emptied only once base64 is known to be there.
        steps = (
            "builtin hash base64",
            f"command mkdir -p -- {shlex.quote(posixpath.dirname(path) or '.')}",
            f"builtin printf %s '{base64.b64encode(content).decode()}' | command base64 -d >| {shlex.quote(path)}",
        )
        await self._on_file(" && ".join(steps), path)

    async def _on_file(self, command: str, path: str) -> bytes:
        result = await self.run(command, max_output=2 * MAX_FILE)
        self.check_breaker()
        if result.timed_out:
            raise ToolError(f"{path}: timed out.")
        if result.exit_code:
            reason = result.text.strip().rpartition(": ")[2]
            raise ToolError(f"{path}: {reason[-200:] or 'failed'}.")
        return result.stdout
