"""`sandloop train`."""

import logging
from argparse import Namespace
from dataclasses import asdict

from actors.errors import BadInputError
from orchestrator import jobs
from orchestrator.checkpoints.identity import refuse_other_experiment
from orchestrator.cli.dry_run import settings_of
from orchestrator.cli.result import Overrides, Result, listed
from orchestrator.config import Config, load_config
from orchestrator.ops.figures import two_places
from orchestrator.plan import plan_training

log = logging.getLogger("sandloop")


def run(arguments: Namespace, overrides: Overrides) -> Result:
    return train(load_config(arguments.config, overrides), arguments.dry_run)


def train(config: Config, dry_run: bool) -> Result:
    if dry_run:
        plan = plan_training(config, download=False)
        try:
            if not plan.unread:
                refuse_other_experiment(config.run.folder, plan.config)
        except BadInputError as error:
            log.warning("A real run would be refused. %s", error)
        return settings_of(plan)
    result = jobs.train(config)
    lines = [f"Trained {result.steps} steps in {result.seconds:.0f} s."]
    if result.held_out_before is not None:
        lines.append(
            f"Held-out reward: {two_places(result.held_out_before)} before, {two_places(result.held_out_after)} after."
        )
    lines += listed([f"Set aside {task_id}: {why}" for task_id, why in result.set_aside.items()])
    return Result(asdict(result), "\n".join([*lines, f"Model: {result.model}"]))
