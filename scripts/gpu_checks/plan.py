"""The stages and their parts. Each part gets a process, so a crash, a hang or a full GPU costs only that part."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIGER = "liger_kernel"
FLA = "fla"


class CannotCheckError(Exception):
    """Something that the user must put right first. The message says what."""


@dataclass(frozen=True)
class Part:
    """One process of the check. It runs `run` of the module that its stage names."""

    name: str
    """`stage`, or `stage/variant`."""
    time_limit: float
    kernels: tuple[str, ...] | None = None
    """Which of Liger and flash-linear-attention it needs. The other is hidden. None takes them as they are."""

    @property
    def stage(self) -> str:
        return self.name.partition("/")[0]


MACHINE = Part("machine", 120)
# The limits leave time to compile and tune kernels on a machine that has none cached.
PARTS = (
    Part("attention", 120),
    Part("gradients/plain", 150, ()),
    Part("gradients/liger", 150, (LIGER,)),
    Part("gradients/fla", 360, (FLA,)),
    Part("gradients/liger-fla", 360, (LIGER, FLA)),
    Part("speed/qwen3-4b-16k", 240),
    Part("speed/qwen3-4b-64k", 420),
    Part("speed/qwen3.5-4b-16k", 420),
    Part("resume", 150),
    Part("learning", 180),
)


def choose(names: Sequence[str]) -> list[Part]:
    """The parts of these stages, in the order given. With no names, all."""
    chosen = []
    for name in names:
        matching = [part for part in PARTS if name in (part.name, part.stage)]
        if not matching:
            known = dict.fromkeys(one for part in PARTS for one in (part.stage, part.name))
            raise CannotCheckError(f"There is no stage {name!r}. Choose from: {', '.join(known)}.")
        chosen += matching
    return list(dict.fromkeys(chosen or PARTS))
