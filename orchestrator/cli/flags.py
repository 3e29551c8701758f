"""What the flags of several commands have in common."""

from argparse import _ActionsContainer
from typing import Any, NamedTuple


class LoadFlag(NamedTuple):
    name: str
    metavar: str
    default: str | None
    summary: str

    @property
    def field(self) -> str:
        """Its name in the parsed arguments, and in `Load`."""
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def help(self) -> str:
        return f"{self.summary} (default: {self.default})" if self.default else self.summary


LOAD_FLAGS = (
    LoadFlag("--episodes", "N", None, "how many to run (default: four times pool.size, or no limit with --duration)"),
    LoadFlag("--duration", "S", None, "stop after this long, such as 90 or 20m"),
    LoadFlag("--turns", "N", "4", "commands in an episode"),
    LoadFlag("--think", "S", "0", "how long the scripted model takes for a reply"),
    LoadFlag("--max-create-p95", "S", "30", "the slowest p95 of creates that passes, not counting the first wave"),
    LoadFlag("--max-failure-rate", "SHARE", "0.02", "the highest share of failed creates and episodes that passes"),
)


def add_in_both_spellings(parser: _ActionsContainer, name: str, **options: Any) -> None:
    """sandloop writes hyphens, and mason and grpo_fast underscores. Help and errors show only `name`."""
    spellings = (f"--{name[2:].replace(old, new)}" for old, new in (("-", "_"), ("_", "-")))
    parser.add_argument(*dict.fromkeys([name, *spellings]), **options).option_strings = [name]
