"""`sandloop check`."""

from argparse import Namespace
from dataclasses import asdict

from orchestrator.cli.inputs import config_for_tasks
from orchestrator.cli.result import Overrides, Result, listed
from orchestrator.ops.check import check
from orchestrator.ops.figures import counted
from orchestrator.signals import run_until_signalled


def run(arguments: Namespace, overrides: Overrides) -> Result:
    result = run_until_signalled(check(config_for_tasks(arguments, overrides)))
    lines = listed([f"{broken.id}: {broken.why}" for broken in result.broken])
    lines.append(f"Sound: {result.ok} of {counted(result.tasks, 'task')} ({result.backend}, {result.seconds:.1f} s).")
    if untried := result.without_solution:
        lines.append(
            f"Nothing shows that {counted(len(untried), 'task')} can be solved, such as {untried[0]}: with no "
            "reference solution (in a folder, solution/solve.sh), only doing nothing was tried."
        )
    return Result(asdict(result), "\n".join(lines), ok=not result.broken)
