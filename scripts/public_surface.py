"""Adds to tests/release/surface.txt the commands, flags, settings and routes that the manual shows.

The lines for Python names are written by hand, in the form that the manual uses them.
"""

import argparse
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from sandloop.actors.engines.settings import ENGINES
from sandloop.actors.envs.bash_tool import SUBMIT_MARKER
from sandloop.actors.envs.grading.run import VARIABLES
from sandloop.actors.envs.settings import ENVIRONMENTS
from sandloop.actors.gateway.session import UNTRAINED_MODEL
from sandloop.actors.gateway.wire import DIALECTS
from sandloop.actors.sandboxes.catalog import CATALOG
from sandloop.orchestrator.cli.parser import build_parser
from sandloop.orchestrator.compat.grpo_fast.table import TRANSLATED
from sandloop.orchestrator.compat.grpo_fast.untranslated import NO_EFFECT
from sandloop.orchestrator.config import RECIPES, sections
from sandloop.orchestrator.config.loading import MOVED_SETTINGS
from sandloop.orchestrator.config.model import EnvironmentSettings
from sandloop.orchestrator.tasks.builtin import BUILT_IN

ROOT = Path(__file__).parent.parent
SURFACE = ROOT / "tests/release/surface.txt"


def commands(parser: argparse.ArgumentParser, words: str) -> Iterator[str]:
    yield words
    for flag, action in parser._option_string_actions.items():
        yield f"{words} {flag}"
        for choice in action.choices or ():
            yield f"{words} {flag} {choice}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, below in action.choices.items():
                yield from commands(below, f"{words} {name}")


def choices(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        yield from (choice for part in get_args(annotation) for choice in choices(part))


def settings() -> Iterator[str]:
    for section, model in (sections() | {"environments": EnvironmentSettings}).items():
        for name, field in model.model_fields.items():
            yield from [f"{section}.{name}", *(f"{section}.{name} = {one}" for one in choices(field.annotation))]
    plugins = {"env.kind": ENVIRONMENTS, "engine.kind": ENGINES, "sandbox.backend": CATALOG}
    yield from (f"{key} = {name}" for key, built_in in plugins.items() for name in ("auto", *built_in))
    yield from (f"tasks.path = builtin:{name}" for name in BUILT_IN)


def offered() -> set[str]:
    """All that the code has, as lines of the file."""
    kinds = {
        "command": commands(build_parser(), "sandloop"),
        "grpo-fast": (option.name for options in (*TRANSLATED.values(), NO_EFFECT) for option in options),
        "setting": (*settings(), *MOVED_SETTINGS),
        "recipe": RECIPES,
        "route": DIALECTS,
        "sandbox": (*VARIABLES, SUBMIT_MARKER),
        "gateway": [f"model {UNTRAINED_MODEL}"],
        "extra": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"],
        "script": (f"launch/{path.name}" for path in ROOT.glob("launch/*.sh") if path.name != "common.sh"),
    }
    return {f"{kind} {line}" for kind, lines in kinds.items() for line in lines}


def shown() -> set[str]:
    """Those lines whose last word is in the manual's code. It lists every setting and every flag of grpo_fast."""
    manual = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL))
    words = set(re.findall(r"[\w/.-]+", code))
    # A page may name a script without its folder.
    words |= {f"launch/{word}" for word in words}
    return {line for line in offered() if line.startswith(("setting ", "grpo-fast ")) or line.split()[-1] in words}


if __name__ == "__main__":
    promised = set(SURFACE.read_text().splitlines()) | shown()
    SURFACE.write_text("".join(f"{line}\n" for line in sorted(promised)))
