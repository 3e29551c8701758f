"""`sandloop check`: a task is sound if its reference solution passes and doing nothing fails."""

import asyncio
import json
import logging
import os
import time
from dataclasses import dataclass, replace

from actors.envs.code.environment import SOLUTION_FILE, TESTS_FILE
from actors.records import Blame, Episode, Need, Task
from orchestrator.config import Config
from orchestrator.ops.player import Player, scripted
from orchestrator.tasks.loading import load_tasks

log = logging.getLogger("sandloop")

_SOLVE_SCRIPT = "solution/solve.sh"
_REPORT_EVERY = 10.0


@dataclass(frozen=True)
class Broken:
    id: str
    why: str


@dataclass(frozen=True)
class CheckResult:
    tasks: int
    ok: int
    broken: list[Broken]
    without_solution: list[str]
    """Counted as ok if doing nothing fails, though nothing shows that they can be solved."""
    backend: str
    seconds: float


def _has_solution(task: Task) -> bool:
    return (SOLUTION_FILE if task.kind == "code" else _SOLVE_SCRIPT) in task.files


def _solved(task: Task) -> tuple[Task, str]:
    """The task with its solution in reach, and the action that applies it."""
    if task.kind == "code":
        return task, task.files[SOLUTION_FILE].data.decode()
    # Set-up has to put it there: it would not fit in a command, and must come before the agent's first turn.
    files = dict(task.files) | {f"seeds/.solution/{path}": file for path, file in task.files_under("solution").items()}
    place = "/solution" if Need.PRIVATE_PATHS in task.needs else '"$HOME/solution"'
    move = f"mv .solution {place} 2>/dev/null || mv /workspace/.solution {place}"
    return replace(task, files=files), f"{move}; bash {place}/solve.sh"


def _idle(task: Task) -> list[str]:
    """For code, functions that exist and return nothing, so that the tests themselves must do the failing."""
    if task.kind != "code" or TESTS_FILE not in task.files:
        return []
    names = json.loads(task.files[TESTS_FILE].data).get("functions", [])
    return ["".join(f"def {name}(*arguments, **keywords): pass\n" for name in names)]


def _account(episode: Episode) -> str:
    said = episode.detail or episode.grader.output.strip() or (episode.turns[-1].observation if episode.turns else "")
    result = f"gets {episode.reward:g}" if episode.blame is Blame.NONE else f"ends with {episode.outcome}"
    return f"{result}: {said[-300:]}" if said else result


async def _why_broken(player: Player, task: Task) -> str | None:
    highest = player.environment.highest_reward
    if _has_solution(task):
        solvable, action = _solved(task)
        solution = await player.play(solvable, scripted(action))
        if solution.blame is Blame.TASK:
            return solution.detail
        if solution.reward is None or solution.reward < highest:
            return f"the reference solution {_account(solution)}"
    nothing = await player.play(task, scripted(*_idle(task)))
    if nothing.blame is Blame.TASK:
        return nothing.detail
    # With no solution to try, a grader that gives no reward at all is the only sign that it cannot work.
    no_sign_of_life = nothing.blame is Blame.POLICY and not _has_solution(task)
    if nothing.reward is None or nothing.reward >= highest or no_sign_of_life:
        return f"doing nothing {_account(nothing)}"
    return None


async def check(config: Config) -> CheckResult:
    began = last_report = time.monotonic()
    tasks = load_tasks(config.tasks, config.env.takes_plain_rows)
    reasons: dict[str, str | None] = {}
    pending = iter(tasks)

    async def work(player: Player) -> None:
        nonlocal last_report
        for task in pending:
            reasons[task.id] = await _why_broken(player, task)
            if time.monotonic() - last_report > _REPORT_EVERY:
                last_report = time.monotonic()
                log.info("%d of %d checked, %d broken.", len(reasons), len(tasks), sum(map(bool, reasons.values())))

    # More at once would only slow each local sandbox towards its timeouts.
    at_once = config.pool.size if "size" in config.pool.model_fields_set else 2 * len(os.sched_getaffinity(0))
    async with Player.for_tasks(config, tasks) as player, asyncio.TaskGroup() as group:
        for _ in range(min(at_once, len(tasks))):
            group.create_task(work(player))
    broken = [Broken(task.id, why) for task in tasks if (why := reasons[task.id])]
    unsolved = [task.id for task in tasks if not _has_solution(task)]
    return CheckResult(len(tasks), len(tasks) - len(broken), broken, unsolved, player.backend, time.monotonic() - began)
