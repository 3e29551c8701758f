"""The code environment: one answer, graded by hidden tests.

A task's files are `tests.json`, which `CodeTests` describes, and optionally `solution.py`.
"""

import asyncio
import json
import re
import shlex
import textwrap
from pathlib import Path
from typing import Any, Literal, TypedDict

from actors.envs.code import harness
from actors.envs.protocol import EpisodeSandbox, Grade
from actors.envs.settings import EnvSettings
from actors.errors import EpisodeError, GraderTimeoutError, NoRewardError, TaskBrokenError
from actors.records import File, GraderLog, Task, Turn
from actors.sandboxes.protocol import CommandResult
from actors.tokens.generate import Generate
from actors.tokens.tool_calls import fenced_blocks

TESTS_FILE, SOLUTION_FILE = "tests.json", "solution.py"
_CALL_TIMEOUT = 20.0
_REWARDS = {
    "binary": {harness.PASSED: 1.0, harness.FAILED: 0.0, harness.UNPARSABLE: 0.0},
    "shaped": {harness.PASSED: 1.0, harness.FAILED: -0.5, harness.UNPARSABLE: -1.0},
}


class NoHostError(EpisodeError):
    """The process that runs the answer did not start. The answer has not run yet, so it cannot be the cause."""


class CodeTests(TypedDict, total=False):
    kind: Literal["script", "calls", "stdio"]
    functions: list[str]
    """What the answer must define. Not for `stdio`."""
    preamble: str
    """Code that the prompt gave, such as imports and helpers. It runs before the answer, and before a script."""
    stub: str
    """The function's head, for an answer that gives only its body."""
    script: str
    """Assertions that call the functions."""
    cases: list[Any]
    """Pairs of arguments and the accepted results for `calls`; pairs of stdin and stdout for `stdio`."""


def extract_code(reply: str, tests: CodeTests) -> str:
    """The last Python block that defines what was asked for, else the last one, else the whole reply."""
    blocks = [block.text for block in fenced_blocks(reply) if block.language in ("python", "python3", "py", "")]
    names = "|".join(map(re.escape, tests.get("functions", [])))
    definition = re.compile(rf"^\s*def ({names})\b|^({names})\s*=", re.MULTILINE)
    defining = [block for block in blocks or [reply] if names and definition.search(block)]
    code = (defining or blocks or [reply])[-1].strip("\r\n")
    if not defining and "stub" in tests and code.startswith((" ", "\t")):
        return f"{tests['stub'].rstrip()}\n{code}"
    return textwrap.dedent(code) if code.startswith((" ", "\t")) else code


class CodeEnvironment:
    highest_reward = 1.0

    def __init__(self, settings: EnvSettings) -> None:
        self._settings = settings
        self._rewards = _REWARDS[settings.code_rewards]
        self.lowest_reward = min(self._rewards.values())
        self._harness = f"exec python3 -I -c {shlex.quote(Path(harness.__file__).read_text())}"

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        if TESTS_FILE not in task.files:
            raise TaskBrokenError("it has no tests")

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade:
        reply = await generate(self._settings.opening_messages(task, None))
        return await self.judge(task, sandbox, reply.text, is_reply=True)

    async def judge(self, task: Task, sandbox: EpisodeSandbox, answer: str, is_reply: bool) -> Grade:
        """A reply has its code among other text."""
        grader = await sandbox.grader()
        tests: CodeTests = json.loads(task.files[TESTS_FILE].data)
        code = (extract_code(answer, tests) if is_reply else answer).encode(errors="replace").decode()
        job = {
            "tests": tests,
            "sources": [tests.get("preamble", ""), code],
            "timeout": self._settings.command_timeout or _CALL_TIMEOUT,
        }
        path, timeout = f"{grader.tests_dir}/job.json", self._settings.grader_timeout_for(task)
        await grader.upload({path: File(json.dumps(job).encode())})
        host = asyncio.create_task(sandbox.run(self._harness, timeout=timeout))
        try:
            result = await grader.run(f"{self._harness} {shlex.quote(path)}", timeout=timeout, max_output=20_000)
        finally:
            host.cancel()
            await asyncio.gather(host, return_exceptions=True)
        verdict, why = _read_verdict(result)
        sandbox.record(Turn(code, why, int(verdict != harness.PASSED), timed_out=verdict == harness.TIMED_OUT))
        sandbox.record(GraderLog(result.stderr.decode(errors="replace") + why, result.exit_code))
        if verdict == harness.TIMED_OUT:
            raise GraderTimeoutError(why)
        if verdict == harness.NO_HOST:
            raise NoHostError(why)
        if verdict == harness.BROKEN:
            raise TaskBrokenError(why)
        if verdict not in self._rewards:
            raise NoRewardError(why)
        return Grade(self._rewards[verdict])


def _read_verdict(result: CommandResult) -> tuple[str | None, str]:
    if result.timed_out:
        return harness.TIMED_OUT, "the tests did not finish in time"
    try:
        verdict, why = json.loads(result.stdout)
    except ValueError:
        return None, f"the judge exited with {result.exit_code} and no verdict"
    return str(verdict), str(why)
