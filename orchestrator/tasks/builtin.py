"""Small shell tasks that a 135M-parameter model can learn on a CPU. They are generated, and run on any backend.

Held-out tasks use file names and words that no training task has.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from sandloop.actors.records import File, Message, Task

_TRAIN_COUNT = 512
_HELD_OUT_COUNT = 64
_WORDS = """
acorn amber anchor apple arrow autumn badge baker basket beach berry bridge brook cabin candle canyon castle cedar
cherry circle cloud clover comet coral cotton crane daisy delta desert dragon eagle ember fable falcon fern field
forest frost garden ginger glass grape harbor hazel honey island ivory jungle kettle lantern lemon lily maple marble
meadow melon mirror moss night ocean olive orange otter panda paper pearl pepper piano pine planet plum pond quartz
rabbit raven river robin rocket rose saddle silver snow spark spring stone storm sugar summer tiger tulip valley
violet wagon walnut water wheat willow winter wolf zebra
""".split()  # noqa: SIM905
_SUFFIXES = ("txt", "log", "md", "csv")
_SYSTEM = "You are a Linux shell assistant. Reply with one bash command."
_EXAMPLES = {
    "Show the first 3 lines of notes.txt.": "head -n 3 notes.txt",
    "Count the bytes in data.log.": "wc -c data.log",
    "Show the last 2 lines of list.md.": "tail -n 2 list.md",
}
# The instruction is in the note, so no one command can do the task.
_FOLLOW = "Do what {note} says."

_TEST = """expected=$(<"$SANDLOOP_TESTS/expected") output=$(<"$SANDLOOP_LAST_OUTPUT")
if {condition}; then reward=1; else reward=0; fi
echo $reward > "$SANDLOOP_VERIFIER/reward.txt"
"""
_PRINTED = '[[ $output == "$expected" ]]'
_COUNTED = '[[ $output == "$expected" || $output == "$expected {name}" ]]'


@dataclass(frozen=True)
class _Kind:
    """One kind of task on one file. In its texts, `{name}` is the file's name."""

    instruction: str
    solution: str
    condition: str
    """A bash test that holds once the task is done."""
    expected: Callable[[list[str]], object] = lambda lines: ""
    """What a solution prints, from the file's lines."""
    exists: bool = True


_KINDS = {
    "show": _Kind("Show the contents of {name}.", "cat {name}", _PRINTED, "\n".join),
    "lines": _Kind("Count the lines in {name}.", "wc -l {name}", _COUNTED, len),
    "words": _Kind("Count the words in {name}.", "wc -w {name}", _COUNTED, lambda lines: len(" ".join(lines).split())),
    "first": _Kind("Show the first line of {name}.", "head -n 1 {name}", _PRINTED, lambda lines: lines[0]),
    "last": _Kind("Show the last line of {name}.", "tail -n 1 {name}", _PRINTED, lambda lines: lines[-1]),
    "sort": _Kind("Sort the lines of {name}.", "sort {name}", _PRINTED, lambda lines: "\n".join(sorted(lines))),
    "delete": _Kind("Delete {name}.", "rm {name}", "[[ ! -e {name} && -f keep.txt ]]"),
    "create": _Kind(
        "Create an empty file named {name}.", "touch {name}", "[[ -f {name} && ! -s {name} ]]", exists=False
    ),
}


_BYTES = _Kind("Count the bytes in {name}.", "wc -c {name}", _COUNTED, lambda lines: len("\n".join(lines)) + 1)
_TOO_EASY = {
    label: replace(kind, instruction=f"Run `{kind.solution}`.")
    for label, kind in (_KINDS | {"bytes": _BYTES}).items()
    if label in ("lines", "bytes", "delete", "create")
}
_OUT_OF_REACH = {
    "upper": _Kind(
        "Show {name} in capital letters.", "tr a-z A-Z < {name}", _PRINTED, lambda lines: "\n".join(lines).upper()
    ),
    "second": _Kind(
        "Show the second word of each line of {name}.",
        "cut -d' ' -f2 {name}",
        _PRINTED,
        lambda lines: "\n".join(line.split()[1] for line in lines),
    ),
    "join": _Kind("Join the lines of {name} with commas.", "paste -sd, {name}", _PRINTED, ",".join),
    "longest": _Kind(
        "Show the length of the longest line of {name}.", "wc -L {name}", _COUNTED, lambda lines: max(map(len, lines))
    ),
}
_EACH_THIRD = 32


def _exchange(prompt: str, command: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": f"```bash\n{command}\n```"}]


def _examples(indirect: bool) -> list[Message]:
    messages = []
    for letter, (instruction, command) in zip("abc", _EXAMPLES.items(), strict=True):
        if indirect:
            messages += _exchange(_FOLLOW.format(note=f"{letter}.todo"), f"cat {letter}.todo")
        messages += _exchange(f"{instruction}\n(exit_code=0)" if indirect else instruction, command)
    return messages


def _contents(words: list[str], draw: random.Random) -> list[str]:
    """More words than lines, out of order, and short enough that `head` or `tail` alone shows them all."""
    lines = [f"{first} {draw.choice(words)}" for first in draw.sample(words, draw.randint(4, 7))]
    return lines[::-1] if lines == sorted(lines) else lines


def _task(task_id: str, kind: _Kind, words: list[str], draw: random.Random, indirect: bool) -> Task:
    stem, note_stem = draw.sample(words, 2)
    name = f"{stem}.{draw.choice(_SUFFIXES)}"
    note = f"{note_stem}.todo"
    lines = _contents(words, draw)
    instruction = kind.instruction.format(name=name)
    texts = {
        "seeds/keep.txt": "Leave this file alone.\n",
        "tests/test.sh": _TEST.format(condition=kind.condition.format(name=name)),
        "tests/expected": str(kind.expected(lines)),
        "solution/solve.sh": kind.solution.format(name=name),
    }
    if kind.exists:
        texts[f"seeds/{name}"] = "\n".join(lines) + "\n"
    if indirect:
        texts[f"seeds/{note}"] = instruction + "\n"
    messages: tuple[Message, ...] = (
        {"role": "system", "content": _SYSTEM},
        *_examples(indirect),
        {"role": "user", "content": _FOLLOW.format(note=note) if indirect else instruction},
    )
    files = {path: File(text.encode()) for path, text in texts.items()}
    return Task(task_id, "terminal", messages, files, max_turns=2 if indirect else 1)


def _words(held_out: bool) -> list[str]:
    held_out_words = _WORDS[::4]
    return held_out_words if held_out else [word for word in _WORDS if word not in held_out_words]


def _generate(held_out: bool, indirect: bool) -> list[Task]:
    """With `indirect`, the prompt only points to a note that holds the instruction."""
    words = _words(held_out)
    draw = random.Random(held_out)
    part = "held-out" if held_out else "train"
    count = (_HELD_OUT_COUNT if held_out else _TRAIN_COUNT) // len(_KINDS)
    return [
        _task(f"{part}-{label}-{n}", kind, words, draw, indirect)
        for n in range(count)
        for label, kind in _KINDS.items()
    ]


def _mixed(held_out: bool) -> list[Task]:
    """For SmolLM2-135M, a third of the tasks are too easy and a third too hard. The held-out ones are `shell`'s."""
    if held_out:
        return _generate(held_out, indirect=False)
    words = _words(held_out)
    draw = random.Random(2)
    tasks = []
    for third, kinds in (("easy", _TOO_EASY), ("train", _KINDS), ("hard", _OUT_OF_REACH)):
        for n, (label, kind) in zip(range(_EACH_THIRD), itertools.cycle(kinds.items())):
            tasks.append(_task(f"{third}-{label}-{n}", kind, words, draw, indirect=False))
    return tasks


def _seeds(held_out: bool) -> list[Task]:
    """For OpenEnv: a group's episodes start from the same reset."""
    seeds = range(_TRAIN_COUNT, _TRAIN_COUNT + _HELD_OUT_COUNT) if held_out else range(_TRAIN_COUNT)
    return [Task(f"seed-{seed}", "reply", (), data={"reset": {"seed": seed}}) for seed in seeds]


BUILT_IN: dict[str, Callable[[bool], list[Task]]] = {
    "shell": lambda held_out: _generate(held_out, indirect=False),
    "shell-multiturn": lambda held_out: _generate(held_out, indirect=True),
    "shell-mixed": _mixed,
    "seeds": _seeds,
}
"""Each takes whether the held-out tasks are wanted."""
