"""The commands that read run folders: `cost`, `failures`, `report` and `dashboard`."""

from orchestrator.cli.result import NewCommand


def add_commands(command: NewCommand) -> None:
    pass
