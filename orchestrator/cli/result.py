"""What a command takes and gives."""

from dataclasses import dataclass
from typing import Any

Overrides = dict[str, str]
"""The dotted settings of the command line."""
_MAX_LISTED = 30


@dataclass(frozen=True)
class Result:
    fields: dict[str, Any]
    text: str
    ok: bool = True
    failure_status: int = 1


def listed(lines: list[str]) -> list[str]:
    more = [f"... and {len(lines) - _MAX_LISTED} more; --json lists them all."] if len(lines) > _MAX_LISTED else []
    return lines[:_MAX_LISTED] + more
