"""The `export` command."""

import math
import re
import sys
from argparse import Namespace
from pathlib import Path

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Outcome
from sandloop.orchestrator.cli.commands import Overrides, Result
from sandloop.orchestrator.ops.export import writing
from sandloop.orchestrator.ops.export.choosing import Choice, runs_in
from sandloop.orchestrator.telemetry.figures import counted

_STEPS = re.compile(r"(\d+)(?:(-)(\d*))?")


def export(arguments: Namespace, overrides: Overrides) -> Result:
    for key in overrides:
        raise BadInputError(f"--{key}: this command takes no settings.")
    choice = _choice_of(arguments)
    runs = {run.path.resolve(): run for folder in arguments.runs for run in runs_in(folder)}
    first = Path(arguments.runs[0]).expanduser()
    if first.name == "episodes" or not first.is_dir():
        first = first.parent
    usual = first / ("chat.jsonl" if arguments.format == "chat" else "atif")
    output = Path(arguments.output).expanduser() if arguments.output else usual
    exported = writing.export(list(runs.values()), choice, arguments.format, output, arguments.force)
    return Result(vars(exported), _text(exported, "chat row" if arguments.format == "chat" else "ATIF file"))


def _choice_of(arguments: Namespace) -> Choice:
    for outcome in arguments.outcome:
        if outcome not in set(Outcome):
            raise BadInputError(f"--outcome: should be one of {', '.join(Outcome)}, and not {outcome}.")
    for flag, bound in (("--min-reward", arguments.min_reward), ("--max-reward", arguments.max_reward)):
        if bound is not None and math.isnan(bound):
            raise BadInputError(f"{flag}: should be a number.")
    steps = None if arguments.step is None else _steps_in(arguments.step)
    return Choice(
        arguments.source,
        arguments.min_reward,
        arguments.max_reward,
        arguments.task,
        steps,
        arguments.outcome,
        arguments.client,
    )


def _steps_in(text: str) -> range:
    found = _STEPS.fullmatch(text.strip())
    if found:
        first, dash, last = found.groups()
        if not last:
            last = sys.maxsize if dash else first
        steps = range(int(first), int(last) + 1)
        if steps.start < steps.stop:
            return steps
    raise BadInputError(f"--step: should be a step such as 10, or a range such as 10-20 or 10-, and not {text}.")


def _text(exported: writing.Exported, noun: str) -> str:
    lines = [f"Exported {counted(exported.episodes, 'episode')} as {counted(exported.conversations, noun)}."]
    if len(exported.by_model) > 1:
        lines.append(f"By model: {', '.join(f'{count} of {model}' for model, count in exported.by_model.items())}.")
    if exported.left_out_in_words():
        lines.append(f"Left out: {exported.left_out_in_words()}.")
    if exported.malformed:
        lines.append(f"A tool call that cannot be read stays text, in {counted(exported.malformed, noun)}.")
    if exported.without_tools:
        lines.append(f"The run did not store the tools that are called in {counted(exported.without_tools, noun)}.")
    lines.append(f"Export: {exported.path}")
    return "\n".join(lines)
