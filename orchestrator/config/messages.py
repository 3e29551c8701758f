"""Says what is wrong with a setting, by its dotted key."""

import difflib
from collections.abc import Sequence

from pydantic import ValidationError

from sandloop.orchestrator.config.model import depth_of, sections, without_secrets
from sandloop.orchestrator.tasks.wrong_values import requirement, wrong_value

_UNREPRODUCIBLE = ("top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def unknown_setting(key: str) -> str:
    name = key.rpartition(".")[2].lower()
    if name in _UNREPRODUCIBLE:
        return f"{key}: only rollout.temperature may shape the sampling, because the learner must reproduce it."
    table = key.rpartition(".")[0].lower()
    settings = [f"{section}.{field}" for section, kind in sections().items() for field in kind.model_fields]
    known = [candidate for candidate in (*settings, *sections()) if candidate != table]
    same_name = [candidate for candidate in settings if candidate.endswith("." + name)]
    beside = list(sections()[table].model_fields) if table in sections() else []
    meant = (
        difflib.get_close_matches(key.lower(), known, cutoff=0.85)
        or difflib.get_close_matches(key.lower(), same_name, cutoff=0)
        or [f"{table}.{close}" for close in difflib.get_close_matches(name, beside, cutoff=0.7)]
    )
    if meant:
        return f"{key}: no such setting. Did you mean {meant[0]}?"
    if beside:
        return f"{key}: no such setting. [{table}] has {', '.join(beside)}."
    return f"{key}: no such setting. The sections are {', '.join(one for one in sections() if '.' not in one)}."


def explain(error: ValidationError) -> tuple[str, str]:
    """The key of the first wrong setting, and the message about it."""
    first = error.errors()[0]
    where = ""
    path = first["loc"]
    if path[0] == "environments":
        if len(path) < 3:
            return "environments", "environments: should be a list of tables, each written [[environments]]."
        where = f"[[environments]] number {int(path[1]) + 1}: "
        path = path[2:]
    key, problem = _explain_key(error, path)
    return key, where + problem


def _explain_key(error: ValidationError, path: Sequence[object]) -> tuple[str, str]:
    first = error.errors()[0]
    key = ".".join(map(str, path[: depth_of(path)]))
    if first["type"] == "extra_forbidden":
        return key, unknown_setting(key)
    if first["type"] == "model_type":
        return key, f"{key}: should be a table of settings, written [{key}]."
    if first["type"] == "value_error" and key in sections():
        return key, f"{requirement(first)}."  # A check across a section names its own keys.
    is_of_an_item = any(isinstance(part, int) for part in path)
    return key, f"{key}: {'each item ' if is_of_an_item else ''}{problem_with_value(error)}"


def problem_with_value(error: ValidationError) -> str:
    """The first thing that is wrong, as a sentence to follow a key or a flag."""
    first = error.errors()[0]
    return wrong_value(first, without_secrets(first["input"]))
