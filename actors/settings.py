"""The base class and value types of every section of settings."""

import math
import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", start=1) for suffix in ("", "b", "i", "ib")
}
_AMOUNT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")


def _total(text: str, units: Mapping[str, float], example: str) -> float:
    parts = _AMOUNT.findall(text.lower())
    if not parts or _AMOUNT.sub("", text.lower()) or any(unit not in units for _, unit in parts):
        raise ValueError(f"should be {example}")
    if len(parts) > 1 and not all(unit for _, unit in parts):
        raise ValueError(f"should be {example}")
    if math.isinf(total := sum(float(number) * units[unit] for number, unit in parts)):
        raise ValueError(f"should be {example}")
    return total


def _seconds(value: object) -> object:
    return _total(value, _SECONDS, 'seconds, or a duration such as "90m"') if isinstance(value, str) else value


def _bytes(value: object) -> object:
    return int(_total(value, _BYTES, 'bytes, or a size such as "512MB"')) if isinstance(value, str) else value


Duration = Annotated[float, Field(gt=0), BeforeValidator(_seconds)]
Delay = Annotated[float, Field(ge=0), BeforeValidator(_seconds)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_bytes)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)
