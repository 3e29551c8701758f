"""Makes a sandbox ready for a terminal task, or for its next step. Each failure is a `TaskBrokenError`.

The ENTRYPOINT of a task's Dockerfile starts in the background, and breaks the task only if it fails while the set-up
waits for it. A healthcheck must pass before the agent's first command. An image's CMD is never run.
"""

import asyncio
import shlex
import time
from collections.abc import Mapping

from sandloop.actors.envs.protocol import EpisodeSandbox, run_in_start_folder, runs_in_its_image, start_folder
from sandloop.actors.errors import TaskBrokenError
from sandloop.actors.records import File, Healthcheck, Need, Step, Task

SOLUTION_FOLDER = "/solution"
_TIMEOUT = 600.0
_NEW_SHELL = 'rm -f {"$HOME","${TMPDIR:-/tmp}"}/.sandloop-{shell,stop}'
# As in Harbor, it is given a command that never ends. Most end by running that, which shows that they are done. One
# that is itself the server never does, so it is waited for this many seconds.
_ENTRYPOINT_WAIT = 10
_START_ENTRYPOINT = """notes=/tmp/.sandloop-entrypoint
set -m
{entrypoint} sh -c ": >$notes.done; exec sleep infinity" &>$notes.log &
set +m
exec 2>/dev/null
for ((tenth = 0; tenth < {tenths}; tenth++)); do
  [[ -e $notes.done ]] && break
  kill -0 $! || {{ tail -c 1000 $notes.log; wait $!; exit; }}
  sleep 0.1
done
rm -f $notes.*
true"""


async def set_up_task(task: Task, sandbox: EpisodeSandbox) -> None:
    files, script = _files_and_script(task, sandbox)
    await _upload(sandbox, files)
    if script:
        result = await sandbox.run(script, timeout=_TIMEOUT, env=task.variables)
        if result.exit_code:
            raise TaskBrokenError(f"set-up exited with {result.exit_code}: {result.text[-1000:].strip()}")
    if task.entrypoint and runs_in_its_image(task, sandbox):
        await _start_entrypoint(task, sandbox)
    await _wait_until_healthy(task, task.healthcheck, sandbox)


async def begin_step(task: Task, step: Step, sandbox: EpisodeSandbox) -> None:
    """The agent's files and processes stay, and its shell starts anew."""
    await sandbox.ready()
    start = start_folder(task, sandbox).rstrip("/")
    files = {f"{start}/{path.removeprefix('seeds/')}": step.files[path] for path in _under("seeds", step.files)}
    files |= _reference(step.files, sandbox)
    script = f"{_NEW_SHELL}; true"
    if "setup.sh" in step.files:
        # As in Harbor, it stays there unless it removes itself.
        files[f"{start}/setup.sh"] = step.files["setup.sh"]
        script += f"; bash {shlex.quote(start)}/setup.sh"
    await _upload(sandbox, files)
    result = await run_in_start_folder(task, sandbox, script, _TIMEOUT)
    if result.exit_code:
        said = result.text[-1000:].strip()
        raise TaskBrokenError(f"the set-up of step {step.name} exited with {result.exit_code}: {said}")
    await _wait_until_healthy(task, step.healthcheck, sandbox)


def _under(folder: str, files: Mapping[str, File]) -> list[str]:
    return [path for path in files if path.startswith(f"{folder}/") and path != f"{folder}/"]


def _reference(files: Mapping[str, File], sandbox: EpisodeSandbox) -> dict[str, File]:
    """A solution that is to be run. No task that a policy gets has one."""
    folder = SOLUTION_FOLDER if Need.PRIVATE_PATHS in sandbox.provides else "../home/solution"
    return {f"{folder}/{path.removeprefix('reference/')}": files[path] for path in _under("reference", files)}


async def _upload(sandbox: EpisodeSandbox, files: Mapping[str, File]) -> None:
    if not files:
        return
    try:
        await sandbox.upload(files)
    except OSError as error:
        raise TaskBrokenError(f"its files cannot be put in place: {error}") from error


def _files_and_script(task: Task, sandbox: EpisodeSandbox) -> tuple[dict[str, File], str]:
    """What to upload, and the bash to run after that. Either may be empty."""
    steps = []
    seeds_folder = "."
    if Need.PRIVATE_PATHS in sandbox.provides:
        seeds_folder = start_folder(task, sandbox) if task.workdir else "/workspace"
        if task.folders:
            steps.append(f"mkdir -p {shlex.join(task.folders)}")
        steps.append(f"mkdir -p {shlex.quote(seeds_folder)} && cd {shlex.quote(seeds_folder)} || exit")
        if not task.workdir:
            steps.append("[ -e /app ] || ln -s /workspace /app")
    files = task.files_under("seeds", to=seeds_folder.rstrip("/")) | _reference(task.files, sandbox)
    # The task's image already holds what `root/` and `setup.sh` make.
    if not runs_in_its_image(task, sandbox):
        files |= task.files_under("root", to="")
        if "setup.sh" in task.files:
            files[".sandloop-setup"] = task.files["setup.sh"]
            # It is opened and removed before it runs, so that neither it nor the agent finds it in the folder.
            steps = ["exec 9<.sandloop-setup && rm .sandloop-setup || exit", *steps, 'eval "$(cat <&9)"']
    return files, "\n".join(steps)


async def _start_entrypoint(task: Task, sandbox: EpisodeSandbox) -> None:
    script = _START_ENTRYPOINT.format(entrypoint=shlex.join(task.entrypoint), tenths=10 * _ENTRYPOINT_WAIT)
    result = await run_in_start_folder(task, sandbox, script, _TIMEOUT)
    if result.exit_code:
        raise TaskBrokenError(f"its ENTRYPOINT exited with {result.exit_code}: {result.text[-1000:].strip()}")


async def _wait_until_healthy(task: Task, check: Healthcheck | None, sandbox: EpisodeSandbox) -> None:
    if check is None:
        return
    counts_from = time.monotonic() + check.start_period
    failures = 0
    while True:
        is_starting = time.monotonic() < counts_from
        result = await run_in_start_folder(task, sandbox, check.command, check.timeout)
        if not result.exit_code:
            return
        if not is_starting:
            failures += 1
            if failures >= check.retries:
                said = result.text[-300:].strip()
                raise TaskBrokenError(f"its healthcheck keeps failing, with exit code {result.exit_code}: {said}")
        await asyncio.sleep(check.start_interval if is_starting else check.interval)
