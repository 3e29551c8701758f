"""The commands under `sandloop images`."""

import time
from argparse import Namespace
from dataclasses import asdict

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.cli.commands import Overrides, Result, listed
from sandloop.orchestrator.cli.commands.tasks import config_for
from sandloop.orchestrator.cluster.signals import run_until_signalled
from sandloop.orchestrator.config import Config, load_config
from sandloop.orchestrator.config.skipping import summary
from sandloop.orchestrator.ops.images import build_images, list_images, prune_images
from sandloop.orchestrator.telemetry.figures import counted


def build(arguments: Namespace, overrides: Overrides) -> Result:
    config = _config(arguments, overrides)
    if not config.tasks.path:
        raise BadInputError("TASKS: not given. Name the tasks whose images to build, or a config.")
    result = run_until_signalled(build_images(config, arguments.task))
    lines = listed([f"{failure.tasks[0]}: {_cause(failure.why)}" for failure in result.failed])
    lines += summary(result.skipped, result.tasks)
    lines.append(
        f"Ready: {result.ready:,} of {counted(result.images, 'image')} for {counted(result.tasks, 'task')} "
        f"({result.built:,} built now, {result.seconds:.1f} s)."
    )
    if result.evicted:
        lines.append(f"But {result.evicted:,} of them had to make room for later ones. Raise images.disk to keep all.")
    if result.failed:
        lines.append(f"Failed: {len(result.failed):,}. The same command tries those again.")
    return Result(asdict(result), "\n".join(lines), ok=not result.failed)


def list_(arguments: Namespace, overrides: Overrides) -> Result:
    listing = run_until_signalled(list_images(_config(arguments, overrides), arguments.task))
    rows = []
    for image in listing.images:
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(image.last_used))
        rows.append(f"{image.digest[:12]}  {_size(image.bytes):>9}  {last_used}  {image.label}")
    lines = listed(rows)
    lines += listed([f"Failed: {failure.label}: {_cause(failure.why)}" for failure in listing.failed])
    if listing.missing:
        lines.append(f"Missing: the images of {counted(len(listing.missing), 'task')}, such as {listing.missing[0]}.")
    lines.append(
        f"{counted(len(listing.images), 'image')}. {listing.cache_dir} holds {_size(listing.bytes)} "
        f"of {_size(listing.limit)} (images.disk)."
    )
    return Result(asdict(listing), "\n".join(lines))


def prune(arguments: Namespace, overrides: Overrides) -> Result:
    result = run_until_signalled(prune_images(_config(arguments, overrides), arguments.task))
    text = f"Removed {counted(result.removed, 'image')}, and freed {_size(result.freed_bytes)}."
    if result.in_use:
        text += f" Kept {result.in_use:,} in use."
    return Result(asdict(result), text)


def _config(arguments: Namespace, overrides: Overrides) -> Config:
    config = config_for(arguments.tasks, overrides) if arguments.tasks else load_config(None, overrides)
    config = config.part(arguments.environment)
    if arguments.task and not config.tasks.path:
        raise BadInputError("--task: name the task file, folder or config that has this task too.")
    return config


def _cause(why: str) -> str:
    """The first line names the log, and the last has the builder's verdict."""
    lines = why.splitlines()
    return why if len(lines) == 1 else f"{lines[0]} {lines[-1]}"


def _size(count: int) -> str:
    return f"{count / (1 << 30):.1f} GB" if count >= 1 << 30 else f"{count / (1 << 20):.1f} MB"
