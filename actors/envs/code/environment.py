"""The code environment: one answer, graded by hidden tests.

A task's files are `tests.json`, which `CodeTests` describes, and optionally `solution.py`.

Tests can expect exceptions, pass functions and objects, and see changes to their arguments. Data is copied for each
call, so a test cannot see the answer change an argument of an earlier call. If the tests import a package that the
sandbox lacks, the task is broken. If the answer does, it fails.
"""

import asyncio
import json
import shlex
from functools import partial

from sandloop.actors.envs.code import harness, judge
from sandloop.actors.envs.code.extraction import extract_code
from sandloop.actors.envs.code.tests_file import CodeTests
from sandloop.actors.envs.protocol import Doubt, EpisodeSandbox, FreshSandbox, Grade
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import EpisodeError, GraderTimeoutError, NoRewardError, TaskBrokenError
from sandloop.actors.records import File, GraderLog, Task, Turn
from sandloop.actors.sandboxes.protocol import CommandResult
from sandloop.actors.tokens.generate import Generate

TESTS_FILE = "tests.json"
SOLUTION_FILE = "solution.py"
_CALL_TIMEOUT = 20.0
# The shell's statuses for a program that it cannot run or find.
_CANNOT_START = (126, 127)
_REWARDS = {
    "binary": {judge.PASSED: 1.0, judge.FAILED: 0.0, judge.UNPARSABLE: 0.0},
    "shaped": {judge.PASSED: 1.0, judge.FAILED: -0.5, judge.UNPARSABLE: -1.0},
}


class NoHostError(EpisodeError):
    """The process that runs the answer did not start. The answer has not run yet, so it cannot be the cause."""


class CodeEnvironment:
    """Asks for one reply and judges the code in it. The agent environment uses it to judge an agent's code."""

    highest_reward = 1.0

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._rewards = _REWARDS[settings.code_rewards]
        self.lowest_reward = min(self._rewards.values())

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        if TESTS_FILE not in task.files:
            raise TaskBrokenError("it has no tests")

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade:
        reply = await generate(self._settings.opening_messages(task, None))
        return await self._grade(task, sandbox, reply.text, is_reply=True)

    async def judge(self, task: Task, sandbox: EpisodeSandbox, answer: str, is_reply: bool) -> Grade:
        """For a sandbox in which an agent has worked. A reply has its code among other text."""
        try:
            return await self._grade(task, sandbox, answer, is_reply)
        except TaskBrokenError as error:
            # The agent may have removed what the tests need, to escape a low reward.
            sandbox.record(Doubt(partial(self._raise_if_broken, task)))
            raise NoRewardError(f"after the agent's work, {error}") from None

    async def _raise_if_broken(self, task: Task, fresh: FreshSandbox) -> None:
        async with fresh() as sandbox:
            await self._grade(task, sandbox, "", is_reply=False)

    async def _grade(self, task: Task, sandbox: EpisodeSandbox, answer: str, is_reply: bool) -> Grade:
        """Runs the judge in the grader and the answer's host in the sandbox, side by side."""
        grader = await sandbox.grader()
        tests: CodeTests = json.loads(task.files[TESTS_FILE].data)
        code = (extract_code(answer, tests) if is_reply else answer).encode(errors="replace").decode()
        job = {"tests": tests, "answer": code, "timeout": self._settings.command_timeout or _CALL_TIMEOUT}
        path = f"{grader.tests_dir}/job.json"
        timeout = self._settings.grader_timeout_for(task)
        await grader.upload({path: File(json.dumps(job).encode())})
        host = asyncio.create_task(sandbox.run(harness.host_command(), timeout=timeout))
        try:
            command = f"{harness.judge_command()} {shlex.quote(path)}"
            result = await grader.run(command, timeout=timeout, max_output=20_000)
        finally:
            host.cancel()
            await asyncio.gather(host, return_exceptions=True)
        verdict, why = _read_verdict(result)
        exit_code = 0 if verdict == judge.PASSED else 1
        sandbox.record(Turn(code, why, exit_code, timed_out=verdict == judge.TIMED_OUT))
        sandbox.record(GraderLog(result.stderr.decode(errors="replace") + why, result.exit_code))
        if verdict == judge.TIMED_OUT:
            raise GraderTimeoutError(why)
        if verdict == judge.NO_HOST:
            raise NoHostError(why)
        if verdict == judge.BROKEN:
            raise TaskBrokenError(why)
        if verdict not in self._rewards:
            raise NoRewardError(why)
        return Grade(self._rewards[verdict])


def _read_verdict(result: CommandResult) -> tuple[str | None, str]:
    if result.timed_out:
        return judge.TIMED_OUT, "the tests did not finish in time"
    if result.exit_code in _CANNOT_START:
        return judge.BROKEN, f"the sandbox cannot run python3: {result.stderr.decode(errors='replace').strip()[-300:]}"
    try:
        verdict, why = json.loads(result.stdout)
    except ValueError:
        return None, f"the judge exited with {result.exit_code} and no verdict"
    return str(verdict), str(why)
