"""Runs commands so that a digest of the sandbox's files comes with their results, as the backend allows."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from sandloop.actors.leases.prepared import PreparedSandbox
from sandloop.actors.recovery.replay import MIN_OUTPUT, Command, Scripts
from sandloop.actors.sandboxes.protocol import CommandResult

MAX_BATCH_OUTPUT = 2 << 20
_TIMEOUT = 60.0


class Digests(Protocol):
    """A digest is empty if it cannot be taken. `first` starts the count of changes, before any command of that call."""

    async def take(
        self, sandbox: PreparedSandbox, first: bool, own_files: Sequence[str], variables: Mapping[str, str]
    ) -> str:
        """Of the files alone. `own_files`, in the home, are left out."""

    async def run(self, sandbox: PreparedSandbox, command: Command, first: bool) -> tuple[CommandResult, str]: ...

    async def run_batch(
        self, sandbox: PreparedSandbox, commands: Sequence[Command], seconds: float, first: bool
    ) -> tuple[list[CommandResult], str]:
        """Plain commands in one call, for which they have `seconds` in all."""


class ByScript:
    """For a service, where a call is slow: a script around the command takes the digest in the same call."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._scripts = Scripts(folders)

    async def take(
        self, sandbox: PreparedSandbox, first: bool, own_files: Sequence[str], variables: Mapping[str, str]
    ) -> str:
        scripts = Scripts(self._folders, own_files)
        output = await sandbox.run(scripts.digest_only(first), timeout=_TIMEOUT, env=variables)
        return scripts.split(output)[1] or ""

    async def run(self, sandbox: PreparedSandbox, command: Command, first: bool) -> tuple[CommandResult, str]:
        has_room_for_digest = command.max_output >= MIN_OUTPUT
        if first and not has_room_for_digest:
            await self.take(sandbox, first, (), command.env)
        script = self._scripts.with_digest(command, first) if has_room_for_digest else command.text
        output = await sandbox.run(script, timeout=command.timeout, env=command.env, max_output=command.max_output)
        result, digest = self._scripts.split(output)
        if digest is None:
            digest = await self.take(sandbox, False, (), command.env)
        return result, digest

    async def run_batch(
        self, sandbox: PreparedSandbox, commands: Sequence[Command], seconds: float, first: bool
    ) -> tuple[list[CommandResult], str]:
        script = self._scripts.batch_with_digest(commands, first)
        home = {name: value for name, value in commands[-1].env.items() if name == "HOME"}
        output = await sandbox.run(script, timeout=_TIMEOUT + seconds, env=home, max_output=4 * MAX_BATCH_OUTPUT)
        result, digest = self._scripts.split(output)
        return self._scripts.results_of(result), digest or ""


class BySandbox:
    """For a backend with `Need.DIGEST`. A command runs as it is, and no other process is started."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders

    async def take(
        self, sandbox: PreparedSandbox, first: bool, own_files: Sequence[str], variables: Mapping[str, str]
    ) -> str:
        return await sandbox.digest(self._folders, own_files, variables.get("HOME"), first)

    async def run(self, sandbox: PreparedSandbox, command: Command, first: bool) -> tuple[CommandResult, str]:
        if first:
            await self.take(sandbox, first, (), command.env)
        result = await sandbox.run(
            command.text, timeout=command.timeout, env=command.env, max_output=command.max_output
        )
        return result, await self.take(sandbox, False, (), command.env)

    async def run_batch(
        self, sandbox: PreparedSandbox, commands: Sequence[Command], seconds: float, first: bool
    ) -> tuple[list[CommandResult], str]:
        if first:
            await self.take(sandbox, first, (), commands[0].env)
        scripts = Scripts(self._folders)
        # Each command's shell then has the level that it had when it ran by itself.
        script = f"SHLVL=0\n{scripts.batch(commands)}"
        output = await sandbox.run(script, timeout=_TIMEOUT + seconds, max_output=4 * MAX_BATCH_OUTPUT)
        return scripts.results_of(output), await self.take(sandbox, False, (), commands[-1].env)
