"""The file of results, and what is printed of them."""

import json
from pathlib import Path
from typing import Any

from gpu_checks.plan import CannotCheckError

_FORMAT = "sandloop-gpu-check-1"


def write_json(path: Path, value: Any) -> None:
    """A reader finds the old file or the new one, whenever the writer is killed."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n")
    partial.replace(path)


class Results:
    """Each part's latest result. Those of an earlier command stay, so that several short commands fill one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._parts = self._read() if path.exists() else {}
        except OSError as error:
            raise self._unusable(error) from None

    def _read(self) -> dict[str, Any]:
        try:
            saved = json.loads(self._path.read_bytes())
        except (ValueError, RecursionError):
            saved = None
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT or not isinstance(saved.get("parts"), dict):
            raise CannotCheckError(f"--output: {self._path} holds something other than these results. Name a new file.")
        return saved["parts"]

    def put(self, part: str, result: dict[str, Any]) -> None:
        self._parts[part] = result
        try:
            write_json(self._path, {"format": _FORMAT, "parts": self._parts})
        except (OSError, ValueError) as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> CannotCheckError:
        return CannotCheckError(f"--output: {self._path} cannot be used ({error}). Name another file.")


def describe(part: str, result: dict[str, Any]) -> str:
    lines = [f"{part}: {result['status']}" + (f", {result['seconds']:.0f} s" if "seconds" in result else "")]
    for case, figures in result.get("cases", {}).items():
        shown = [f"{name} {_short(value)}" for name, value in figures.items() if isinstance(value, str | int | float)]
        if shown:
            lines.append(f"  {case}: {', '.join(shown)}")
    lines += [f"  ! {line}" for line in result.get("reason", "").splitlines()]
    return "\n".join(lines)


def _short(value: str | float) -> str:
    if isinstance(value, str | bool):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
