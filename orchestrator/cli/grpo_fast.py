"""The `grpo-fast` command."""

import logging
import os
from argparse import Namespace

from orchestrator.cli.result import NewCommand, Overrides, Result

log = logging.getLogger("sandloop")


def add_commands(command: NewCommand) -> None:
    sub = command("grpo-fast", "Train from the flags and SWERL_* variables of open-instruct's grpo_fast.py.")
    sub.usage = "%(prog)s [--dry-run] [--json] FLAGS..."
    sub.add_argument("--dry-run", "--dry_run", action="store_true", help="print the same run as TOML, and stop")
    sub.set_defaults(handler=_grpo_fast, foreign_help=_help)


def _help() -> str:
    from orchestrator.compat.grpo_fast.reference import help_text

    return help_text()


def _grpo_fast(arguments: Namespace, overrides: Overrides) -> Result:
    from orchestrator.cli.commands import train
    from orchestrator.compat.grpo_fast.translation import translate

    translation = translate(arguments.foreign, os.environ, overrides, arguments.dry_run)
    for warning in translation.warnings:
        log.warning("%s", warning)
    for difference in translation.differences:
        log.info("difference: %s", difference)
    return train(translation.config, arguments.dry_run)
