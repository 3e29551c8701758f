"""Sets up a SWE task's repository, and runs its tests for the terminal's grader.

The tests run as any terminal task's do, hidden and guarded. The reward then comes from their log, on the worker.

A row is broken if its patches do not fit the image. It is also broken if its own fix does not pass and the untouched
repository shows a fault: the tests do not start, `PASS_TO_PASS` fails or `FAIL_TO_PASS` is skipped. If the fix merely
fails `FAIL_TO_PASS`, only `sandloop check` notices, and a run gives every episode 0.

Under unittest and SymPy's runner, the witness's second log does the job of the guard.
"""

import re
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

from sandloop.actors.envs.grading.baseline import TOOLS, bash_script, shares_the_agents_container
from sandloop.actors.envs.grading.hiding import secret_folder
from sandloop.actors.envs.grading.reading import Reading
from sandloop.actors.envs.grading.run import TEXT_FILE, TestRun, run_tests
from sandloop.actors.envs.protocol import Baseline, EpisodeSandbox
from sandloop.actors.envs.swe.instance import GRADER_FILES, INSTANCE_FILE, REPOSITORY, Instance
from sandloop.actors.envs.swe.makers import MakersError, TestPlan, plan_of, statuses_in
from sandloop.actors.envs.swe.protection import PROTECTED_NAMES, Protection, protection_of
from sandloop.actors.envs.swe.verdict import verdict_on
from sandloop.actors.errors import TaskBrokenError
from sandloop.actors.records import File, GraderLog, Need, Task
from sandloop.actors.sandboxes.protocol import MAX_DOWNLOAD, Grader

_SET_UP = Path(__file__).with_name("set_up.sh").read_text()
_TEST_FILES = Path(__file__).with_name("test_files.sh").read_text()
_STORE = "/var/lib/sandloop-swe"
_SET_UP_TIMEOUT = 600.0
_MAX_LOG = 32 << 20
_SHOWN_LOG = 20_000
_RUNS_PYTEST = re.compile(r"\b(?:pytest|tox) ")
_NO_RESULTS = "its tests do not start: the log has no result for any of the listed tests"
_FAIL_ANYWAY = "tests of its PASS_TO_PASS fail although nothing was changed, perhaps for lack of a network"
_SKIPPED_ANYWAY = "tests of its FAIL_TO_PASS are skipped although nothing was changed"
_COPY_WAS_CHANGED = f"the copy of the task's tests in {_STORE} was changed"


@dataclass(frozen=True)
class _Prepared:
    """What a task's set-up leaves with the worker."""

    instance: Instance
    plan: TestPlan
    protection: Protection
    hidden_tests: bytes
    """A tar."""


class SweTests:
    """The tests of all of an environment's SWE tasks."""

    def __init__(self) -> None:
        # SWE-smith's hidden tests come out of the image, so the worker has to keep them: for as long as it has a
        # sandbox of the task, and no longer, since a run may have 50,000 tasks.
        self._by_sandbox: WeakKeyDictionary[EpisodeSandbox, _Prepared] = WeakKeyDictionary()
        self._by_task: WeakValueDictionary[tuple[str | None, File], _Prepared] = WeakValueDictionary()

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        if Need.IMAGE not in sandbox.provides:
            raise TaskBrokenError("its repository is in its image, and this backend runs none")
        instance = Instance.of(task)
        try:
            plan = await plan_of(instance)
        except MakersError as error:
            raise TaskBrokenError(f"its patches or its tests cannot be read: {error}") from None
        protection = protection_of(instance, plan)
        patch = instance.patch if instance.patch_is_the_bug else instance.test_patch
        try:
            await sandbox.upload({f"{_STORE}/patch": File(patch.encode(errors="replace"))})
        except OSError as error:
            raise TaskBrokenError(f"its patch cannot be put in place: {error}") from error
        given = _paths(protection) | {"patch_is_the_bug": "yes" if instance.patch_is_the_bug else ""}
        script = bash_script(given, _TEST_FILES, _SET_UP)
        result = await sandbox.run(script, timeout=_SET_UP_TIMEOUT, env=task.variables, max_output=MAX_DOWNLOAD)
        if result.exit_code:
            said = result.stderr.decode(errors="replace")[-1000:].strip()
            raise TaskBrokenError(f"the set-up of {REPOSITORY} exited with {result.exit_code}: {said}")
        if result.dropped:
            raise TaskBrokenError(f"its hidden tests hold more than {MAX_DOWNLOAD >> 20} MB")
        checksum, _, hidden_tests = result.stdout.partition(b"\n")
        sandbox.record(Baseline({"SANDLOOP_TESTS_CHECKSUM": checksum.split()[0].decode()}))
        prepared = _Prepared(instance, plan, protection, hidden_tests)
        self._by_sandbox[sandbox] = self._by_task.setdefault(_key_of(task), prepared)

    async def run(self, task: Task, sandbox: EpisodeSandbox, timeout: float, hide_tests: bool) -> TestRun:
        grader = await sandbox.grader()
        prepared = self._by_task[_key_of(task)]
        logs = secret_folder(grader.verifier_dir)
        deadline = time.monotonic() + timeout
        await _install(task, prepared.plan, sandbox, timeout)
        files = {
            **GRADER_FILES,
            "tests/plan": File(_plan_for_test_sh(prepared, logs).encode(errors="replace")),
            "tests/hidden.tar": File(prepared.hidden_tests),
        }
        # The guard allows what an instruction asks for. An issue that mentions a conftest.py asks for none.
        as_run = replace(task, messages=(), files=files)
        await grader.upload({f"{logs}/": File(b"")})
        run = await run_tests(as_run, Reading(as_run), sandbox, b"", max(deadline - time.monotonic(), 1), hide_tests)
        return run if run.timed_out else await _judged(run, prepared.instance, grader, logs)


def _key_of(task: Task) -> tuple[str | None, File]:
    return task.image, task.files[INSTANCE_FILE]


def _paths(protection: Protection) -> dict[str, str | list[str]]:
    return {
        "repository": REPOSITORY,
        "store": _STORE,
        "restored": protection.restored,
        "hidden": protection.hidden,
        "patched": protection.patched,
        "protected_names": list(PROTECTED_NAMES),
    }


async def _install(task: Task, plan: TestPlan, sandbox: EpisodeSandbox, timeout: float) -> None:
    """It runs the agent's code, so it comes before the tests are there. As in the makers' scripts, it may fail."""
    steps = []
    if plan.install:
        # Without the variable, pip would wait for the network.
        steps.append(f"cd {REPOSITORY} && PIP_NO_INDEX=1 bash -c {shlex.quote(plan.install)} &>/dev/null; true")
    if shares_the_agents_container(sandbox):
        steps.append(f"{TOOLS}\nstop_the_agents_processes")
    grader = await sandbox.grader()
    for step in steps:
        await grader.run(step, timeout=timeout, env=task.variables)


def _plan_for_test_sh(prepared: _Prepared, logs: str) -> str:
    """The commands get the witness's folder as their argument."""
    plan = prepared.plan
    if not _RUNS_PYTEST.search(plan.run):
        witness = "for_others"
        loading = "export PYTHONPATH=$1"
    else:
        witness = "for_pytest"
        # The guard, which is on the path already, would take a fix to pytest itself for tampering.
        mends_pytest = any("_pytest/" in path for path in plan.patched_files)
        loading = f"export PYTEST_PLUGINS=sandloop_witness PYTHONPATH={'$1' if mends_pytest else '$PYTHONPATH:$1'}"
    given = _paths(prepared.protection) | {
        "logs": logs,
        "max_log": str(_MAX_LOG),
        "witness": witness,
        # conda's `activate` would take the argument for the name of an environment.
        "commands": f"{loading}\nshift\n{plan.run}",
    }
    return bash_script(given, _TEST_FILES)


async def _text_of(grader: Grader, path: str) -> str | None:
    try:
        return (await grader.download(path)).decode(errors="replace")
    except OSError:
        return None


async def _statuses_in(log: str | None, instance: Instance) -> dict[str, str]:
    try:
        return await statuses_in(log or "", instance)
    except MakersError:
        return {}


async def _judged(run: TestRun, instance: Instance, grader: Grader, logs: str) -> TestRun:
    """The run with its reward. What is wrong with it counts only once the grader has compared it with a control."""
    findings = set(run.findings)
    output = await _text_of(grader, f"{logs}/output")
    if output is None and await _text_of(grader, f"{logs}/copy_was_changed") is not None:
        findings.add(_COPY_WAS_CHANGED)
    printed = await _statuses_in(output, instance)
    witnessed = await _statuses_in(await _text_of(grader, f"{logs}/results"), instance)
    # A `print` that the agent left in its code can split a test's line, which the parser then misses.
    verdict = verdict_on(instance, witnessed | printed)
    if verdict.resolved:
        by_the_runner = verdict_on(instance, witnessed)
        # One for each test, so that a name which the witness spells otherwise excuses no other.
        unseen = by_the_runner.unfixed + by_the_runner.broken
        findings |= {f"the log says that {name} passed, and the test runner does not" for name in unseen}
    faults = set()
    if not verdict.has_results:
        faults.add(_NO_RESULTS)
    elif verdict.broken:
        faults.add(_FAIL_ANYWAY)
    if verdict.skips_the_fix:
        faults.add(_SKIPPED_ANYWAY)
    shown = f"{run.log.output}{(output or '')[-_SHOWN_LOG:]}\n{verdict}\n"
    return replace(
        run,
        log=GraderLog(shown, run.log.exit_code),
        reward_files={TEXT_FILE: b"1" if verdict.resolved else b"0"},
        findings=frozenset(findings),
        errors="",
        faults=frozenset(faults),
    )
