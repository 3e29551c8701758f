"""The `grpo-fast` command."""

from orchestrator.cli.result import NewCommand


def add_commands(command: NewCommand) -> None:
    pass
