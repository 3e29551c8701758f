"""Each command's result, as fields for `--json` and as text for people."""

import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import tomli_w
from pydantic import ValidationError

from actors.errors import BadInputError
from actors.records import Blame
from orchestrator import jobs
from orchestrator.cli.result import Overrides, Result, listed
from orchestrator.config import RECIPES, Config, load_config, problem_with_value
from orchestrator.ops.check import check
from orchestrator.ops.doctor import doctor
from orchestrator.ops.janitor import janitor, run_id_of
from orchestrator.ops.loadtest import Load
from orchestrator.ops.play import play
from orchestrator.plan import Plan, plan_evaluation, plan_training
from orchestrator.signals import run_until_signalled
from orchestrator.tasks.text import decode_text

log = logging.getLogger("sandloop")


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def _dry_run(plan: Plan) -> Result:
    settings = plan.config.shareable()
    settings["run"]["dir"] = str(plan.config.run.folder)
    for tables, part in zip(settings.get("environments", [settings]), plan.config.parts().values(), strict=True):
        tables["pool"]["workers"] = part.pool.worker_count
    settings["grpo"]["max_staleness"] = plan.config.grpo.staleness_bound
    counts = f"# {len(plan.train_tasks)} tasks to train on, {len(plan.eval_tasks)} to evaluate.\n"
    for name in plan.unread:
        log.warning("%s is no file or folder, so it is taken for a Hub dataset, which a dry run does not read.", name)
    counts *= bool(plan.train_tasks or plan.eval_tasks)
    return Result(settings, counts + tomli_w.dumps(settings).rstrip())


def _train(arguments: Namespace, overrides: Overrides) -> Result:
    return train(load_config(arguments.config, overrides), arguments.dry_run)


def train(config: Config, dry_run: bool) -> Result:
    if dry_run:
        return _dry_run(plan_training(config, download=False))
    result = jobs.train(config)
    lines = [f"Trained {result.steps} steps in {result.seconds:.0f} s."]
    if result.held_out_before is not None:
        lines.append(
            f"Held-out reward: {_number(result.held_out_before)} before, {_number(result.held_out_after)} after."
        )
    lines += listed([f"Set aside {task_id}: {why}" for task_id, why in result.set_aside.items()])
    return Result(asdict(result), "\n".join([*lines, f"Model: {result.model}"]))


def _eval(arguments: Namespace, overrides: Overrides) -> Result:
    config = load_config(arguments.config, overrides)
    if arguments.dry_run:
        return _dry_run(plan_evaluation(config, download=False))
    result, folder = jobs.evaluate(config)
    width = max(len(task.id) for task in result.tasks)
    worst_first = sorted(result.tasks, key=lambda task: (task.mean_reward is not None, task.mean_reward))
    lines = listed(
        [f"{t.id:<{width}}  reward {_number(t.mean_reward)}  passed {t.passed} of {t.graded}" for t in worst_first]
    )
    lines.append(
        f"Mean reward {_number(result.mean_reward)} over {result.episodes} episodes, {result.excluded} excluded."
    )
    lines += [f"{name}: {_number(own.mean_reward)} over {own.episodes}." for name, own in result.environments.items()]
    lines += [
        "  ".join(f"pass@{k} {chance:.2f}" for k, chance in result.pass_at.items()),
        f"Episodes: {folder}/episodes",
    ]
    return Result(asdict(result) | {"run_dir": str(folder)}, "\n".join(lines), ok=result.mean_reward is not None)


def _config_for_tasks(arguments: Namespace, overrides: Overrides) -> Config:
    source = arguments.tasks
    is_config = source.endswith(".toml") or (source in RECIPES and not Path(source).exists())
    if Path(source).name == "task.toml":
        source, is_config = str(Path(source).parent), False
    config = load_config(source, overrides) if is_config else load_config(None, {"tasks.path": source} | overrides)
    return config.part(arguments.environment)


def _check(arguments: Namespace, overrides: Overrides) -> Result:
    result = run_until_signalled(check(_config_for_tasks(arguments, overrides)))
    lines = listed([f"{broken.id}: {broken.why}" for broken in result.broken])
    lines.append(f"{result.ok} of {result.tasks} tasks are sound ({result.backend}, {result.seconds:.1f} s).")
    if result.without_solution:
        lines.append(f"{len(result.without_solution)} have no reference solution, so only doing nothing was tried.")
    return Result(asdict(result), "\n".join(lines), ok=not result.broken)


def _play(arguments: Namespace, overrides: Overrides) -> Result:
    config = _config_for_tasks(arguments, overrides)
    try:
        answer = (
            None if arguments.answer is None else decode_text(Path(arguments.answer).read_bytes(), arguments.answer)
        )
    except OSError as error:
        raise BadInputError(f"--answer: {arguments.answer}: {error.strerror}.") from None
    episode = run_until_signalled(play(config, arguments.task, arguments.commands, answer, arguments.episode))
    seen_already = not (arguments.commands or arguments.episode)
    lines = [] if seen_already else [f"$ {turn.command}\n{turn.observation}" for turn in episode.turns]
    lines += [f"Grader: {episode.grader.output.strip()}"] if episode.grader.output.strip() else []
    reward = "Excluded" if episode.reward is None else f"Reward {episode.reward:g}"
    lines.append(f"{reward} ({episode.outcome}, blame: {episode.blame}). {episode.detail}".rstrip())
    fields = {name: getattr(episode, name) for name in ("task_id", "reward", "outcome", "blame", "detail")}
    fields |= {"turns": [asdict(turn) for turn in episode.turns], "grader": asdict(episode.grader)}
    return Result(fields, "\n".join(lines), ok=episode.blame not in (Blame.INFRA, Blame.TASK))


def _doctor(arguments: Namespace, overrides: Overrides) -> Result:
    found = run_until_signalled(
        doctor(load_config(arguments.config, overrides).part(arguments.environment), arguments.egress)
    )
    lines = [f"{'ok' if s.ok else 'FAILED':<7}{s.name:<12}{s.seconds:6.2f} s  {s.detail}" for s in found.steps]
    lines.append(f"Fix: {found.fix}" if found.fix else f"The {found.backend} backend works.")
    return Result(asdict(found) | {"ok": not found.fix}, "\n".join(lines), ok=not found.fix)


def _janitor(arguments: Namespace, overrides: Overrides) -> Result:
    if "" in (arguments.run, arguments.app):
        raise BadInputError("--run and --app need a value that is not empty.")
    saved = Path(arguments.run or "", "config.toml")
    source = arguments.config or (saved if arguments.run and saved.is_file() else None)
    config = load_config(source, overrides | ({"sandbox.app": arguments.app} if arguments.app else {}))
    settings = config.part(arguments.environment).sandbox
    tags = {"run": run_id_of(arguments.run)} if arguments.run else {}
    tags |= {"app": arguments.app or settings.app} if arguments.app or not arguments.run else {}
    only_list = arguments.dry_run or not (arguments.run or arguments.app)
    result = run_until_signalled(janitor(settings, tags, only_list))
    runs = Counter((one.get("run", "none"), one.get("attempt", "none")) for one in result.found.values())
    lines = listed([f"run {run}, attempt {attempt}: {count}" for (run, attempt), count in sorted(runs.items())])
    lines += listed([f"{sandbox_id} was not destroyed: {why}" for sandbox_id, why in result.failed.items()])
    which = f"on {result.backend} with " + " and ".join(f"{name} {value}" for name, value in tags.items())
    if only_list:
        advice = " To destroy them, pass --run or --app." * (bool(result.found) and not arguments.dry_run)
        lines.append(f"Found {len(result.found)} sandboxes {which}.{advice}")
    else:
        lines.append(f"Destroyed {len(result.destroyed)} sandboxes {which}.")
    return Result(asdict(result), "\n".join(lines), ok=not result.failed)


def _loadtest(arguments: Namespace, overrides: Overrides) -> Result:
    config = load_config(arguments.config, {"run.name": "loadtest"} | overrides).part(arguments.environment)
    flags = {name: getattr(arguments, name) for name in Load.model_fields}
    try:
        load = Load(**flags | ({} if arguments.episodes or arguments.duration else {"episodes": 4 * config.pool.size}))
    except ValidationError as error:
        flag = str(error.errors()[0]["loc"][0]).replace("_", "-")
        raise BadInputError(f"--{flag}: {problem_with_value(error)}") from None
    fields = asdict(found := jobs.loadtest(config, load))
    lines = [
        f"{found.episodes} episodes, {found.episodes_per_s:.2f} graded a second, up to {found.in_use_peak} at a time.",
        f"{found.recovered} recovered, {found.restarted} restarted, {found.excluded} excluded, "
        f"{found.wrong_rewards} wrong rewards, {found.leaked} leaked.",
        *(
            f"{name:<7}" + "  ".join(f"p{rank} {_number(fields[f'{name}_p{rank}'])} s" for rank in (50, 95, 99))
            for name in ("create", "exec")
        ),
        *(f"{kind}: {count}" for kind, count in found.failures.items()),
        "Passed." if found.passed else f"Failed: {'; '.join(found.reasons)}.",
    ]
    return Result(fields, "\n".join(lines), ok=found.passed)


COMMANDS: dict[str, Callable[[Namespace, Overrides], Result]] = {
    "train": _train,
    "eval": _eval,
    "check": _check,
    "play": _play,
    "doctor": _doctor,
    "janitor": _janitor,
    "loadtest": _loadtest,
}
