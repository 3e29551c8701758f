"""The commands that run a model: `train`, `grpo-fast` and `eval`, and their dry runs."""

import logging
import os
from argparse import Namespace
from dataclasses import asdict

import tomli_w

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator import api
from sandloop.orchestrator.cli.commands import Overrides, Result, listed
from sandloop.orchestrator.config import Config, load_config
from sandloop.orchestrator.config.plan import Plan, plan_evaluation, plan_training
from sandloop.orchestrator.store.checkpoints import CheckpointStore
from sandloop.orchestrator.store.identity import (
    refuse_other_experiment,
    refuse_unfit_checkpoint,
    refuse_unusable_folder,
)
from sandloop.orchestrator.telemetry.disk_forecast import disk_forecast
from sandloop.orchestrator.telemetry.figures import counted, two_places

log = logging.getLogger("sandloop")


def train(arguments: Namespace, overrides: Overrides) -> Result:
    config = load_config(arguments.config, overrides)
    return _dry_run_training(config) if arguments.dry_run else _run_training(config)


def grpo_fast(arguments: Namespace, overrides: Overrides) -> Result:
    from sandloop.orchestrator.compat.grpo_fast.translation import translate

    translation = translate(arguments.grpo_fast_flags, os.environ, overrides, arguments.dry_run)
    for warning in translation.warnings:
        log.warning("%s", warning)
    for difference in translation.differences:
        log.info("difference: %s", difference)
    return _dry_run_training(translation.config) if arguments.dry_run else _run_training(translation.config)


def evaluate(arguments: Namespace, overrides: Overrides) -> Result:
    config = load_config(arguments.config, overrides)
    if arguments.dry_run:
        return settings_of(plan_evaluation(config, download=False))
    result = api.evaluate(config)
    width = max(len(task.id) for task in result.tasks)
    worst_first = sorted(result.tasks, key=lambda task: (task.mean_reward is not None, task.mean_reward))
    lines = listed(
        [
            f"{task.id:<{width}}  reward {two_places(task.mean_reward)}  passed {task.passed} of {task.graded}"
            for task in worst_first
        ]
    )
    lines += listed([f"Left out {one}" for one in result.left_out])
    if result.mean_reward is None:
        lines.append(f"No result: {result.excluded} of {result.episodes} episodes were excluded (eval.max_excluded).")
    else:
        lines.append(
            f"Mean reward {two_places(result.mean_reward)} over {counted(result.episodes, 'episode')}, "
            f"{result.excluded} excluded."
        )
    lines += [f"  {name}: {two_places(mean)}" for name, mean in result.reward_parts.items()]
    for name, scores in result.environments.items():
        lines.append(f"{name}: {two_places(scores.mean_reward)} over {scores.episodes}.")
    if result.pass_at:
        lines.append("  ".join(f"pass@{k} {chance:.2f}" for k, chance in result.pass_at.items()))
    lines.append(f"Episodes: {result.run_dir}/episodes")
    return Result(asdict(result), "\n".join(lines), ok=result.mean_reward is not None)


def _run_training(config: Config) -> Result:
    resumes = CheckpointStore(config.run.folder / "checkpoints").has_any
    result = api.train(config)
    took = f"in all. This resume took {result.seconds:.0f} s" if resumes else f"in {result.seconds:.0f} s"
    lines = [f"Trained {counted(result.steps, 'step')} {took}."]
    if result.held_out_before is not None or result.held_out_after is not None:
        lines.append(
            f"Held-out reward: {two_places(result.held_out_before)} before, {two_places(result.held_out_after)} after."
        )
    lines += listed([f"Set aside {task_id}: {why}" for task_id, why in result.set_aside.items()])
    lines.append(f"Model: {result.model}")
    return Result(asdict(result), "\n".join(lines))


def _dry_run_training(config: Config) -> Result:
    plan = plan_training(config, download=False)
    if not plan.unread:
        try:
            refuse_unusable_folder(config.run.folder)
            refuse_other_experiment(config.run.folder, plan.config)
            checkpoint = CheckpointStore(config.run.folder / "checkpoints").newest_unchecked()
            if checkpoint:
                refuse_unfit_checkpoint(config.run.folder, checkpoint, plan.config, plan.train_tasks)
        except BadInputError as error:
            log.warning("A real run would be refused. %s", error)
    log.info("%s", disk_forecast(plan))
    return settings_of(plan)


def settings_of(plan: Plan, others: str = "to evaluate") -> Result:
    """What a dry run prints: the settings as TOML, with the defaults that depend on other settings worked out."""
    settings = plan.config.shareable()
    settings["run"]["dir"] = str(plan.config.run.folder)
    for tables, part in zip(settings.get("environments", [settings]), plan.config.parts().values(), strict=True):
        tables["pool"]["workers"] = part.pool.worker_count
    settings["grpo"]["max_staleness"] = plan.config.grpo.staleness_bound
    for name in plan.unread:
        log.warning("%s is no file or folder, so it is taken for a Hub dataset, which a dry run does not read.", name)
    text = tomli_w.dumps(settings)
    if plan.train_tasks or plan.eval_tasks:
        text += f"\n# {counted(len(plan.train_tasks), 'task')} to train on, {len(plan.eval_tasks)} {others}."
    text += "".join(f"\n# {line}" for line in "\n".join(plan.skipped_in_words()).splitlines())
    skipped = {"skipped": [asdict(task) for task in plan.skipped]} if plan.skipped else {}
    return Result(settings | skipped, text.rstrip())
