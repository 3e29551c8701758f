"""Finds a backend, environment or engine by its built-in name or as `package.module:Name`."""

import difflib
import importlib.util
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from sandloop.actors.errors import BadInputError


def check_name(name: str, built_in: Mapping[str, str]) -> str:
    """A validator for settings. It imports nothing."""
    if name != "auto" and name not in built_in and ":" not in name:
        raise ValueError(f"should be auto, {', '.join(built_in)}, or your own as package.module:Name")
    return name


def check_own_name(name: str) -> str:
    if ":" not in name:
        raise ValueError("should be package.module:name")
    return name


def resolve(setting: str, name: str, built_in: Mapping[str, str]) -> Any:
    target = built_in.get(name, name)
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:  # Importing runs the user's code.
        raise BadInputError(f"{setting}: cannot load {name}: {error}.{_advice(target, error)}") from error


def _advice(target: str, error: Exception) -> str:
    module, _, name = target.partition(":")
    if module.endswith(".py"):
        return " Name the module without .py."
    file = getattr(sys.modules.get(module), "__file__", None)
    if isinstance(error, AttributeError) and file:
        meant = difflib.get_close_matches(name, dir(sys.modules[module]), cutoff=0.8)
        if meant:
            return f" Did you mean {module}:{meant[0]}?"
        return f" That module is {file}; if you meant another, rename yours."
    return " It must be importable on every node." if isinstance(error, ImportError) else ""


def require_extra(setting: str, extra: str, module: str | None = None) -> None:
    if importlib.util.find_spec(module or extra) is None:
        raise BadInputError(
            f"{setting}: {extra} is not installed. In sandloop's folder, run: pip install -e '.[{extra}]'"
        )
