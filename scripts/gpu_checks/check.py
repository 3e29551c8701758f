"""What a stage is given: where it runs, and a place for its figures and verdicts."""

import contextlib
import math
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_checks.plan import CannotCheckError, Part
from gpu_checks.results import write_json


class Check:
    """One part, as its own process sees it. Each finding is saved at once, so a crash or a time limit loses none."""

    def __init__(self, part: Part, device: str, tiny: bool, work: Path) -> None:
        self.part = part
        self.device = device
        self.tiny = tiny
        self.work = work
        """A folder that all parts share."""
        self.folder = work / part.name
        self._case = ""
        self._found: dict[str, Any] = {"cases": {}, "failures": [], "finished": False}

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[None]:
        """Findings in the block go under this name. An error fails the case, and the next one still runs."""
        print(f"case: {name}")
        self._case = name
        with self.catching():
            yield
        self._case = ""

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except CannotCheckError as error:
            self.fail(str(error))
        except Exception as error:
            traceback.print_exc()
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.fail(f"{type(error).__name__}: {str(error).strip()[:600]} ({place.filename}:{place.lineno})")

    def record(self, **figures: Any) -> None:
        self._found["cases"].setdefault(self._case, {}).update(_for_json(figures))
        self._save()

    def require(self, holds: bool, otherwise: str) -> None:
        """Say what must hold, not what must not: any comparison with NaN is false."""
        if not holds:
            self.fail(otherwise)

    def finish(self) -> None:
        self._found["finished"] = True
        self._save()

    def fail(self, reason: str) -> None:
        self._found["failures"].append(f"{self._case}: {reason}" if self._case else reason)
        self._save()

    def _save(self) -> None:
        write_json(self.folder / "findings.json", self._found)


def _for_json(value: Any) -> Any:
    """JSON has no NaN, and five digits are more than any of these figures is good for."""
    if isinstance(value, dict):
        return {key: _for_json(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_for_json(one) for one in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else str(value)
    return value
