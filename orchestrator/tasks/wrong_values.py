"""Says in plain words what pydantic found wrong with a value, in a config, a flag or a task.toml."""

from pydantic_core import ErrorDetails

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_TABLE = "a table of keys and values"
# By the first word of pydantic's name for the error, as in `int_parsing`, `int_type` and `int_from_float`.
_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text in quotes",
    "list": "a list in square brackets",
    "tuple": "a list in square brackets",
    "dict": _TABLE + ', such as {"key" = "value"}',
    "model": _TABLE,
}
_LONGEST_SHOWN = 100


def requirement(error: ErrorDetails) -> str:
    """What the value has to be, such as `should be at least 1`."""
    kind = error["type"]
    context = error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        return f"should be {context['expected']}"
    if kind in ("too_short", "string_too_short"):
        return "should not be empty"
    if kind == "string_pattern_mismatch":
        # Only addresses have a pattern. Names have validators, which say their rule in words.
        return "should be a whole address, such as http://localhost:8000"
    if kind == "string_unicode":
        return "should be UTF-8 text"
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"should be {words} {context[bound]:,}".removesuffix(".0")
    wanted = _KINDS.get(kind.partition("_")[0])
    return f"should be {wanted}" if wanted else error["msg"].removeprefix("Input ")


def wrong_value(error: ErrorDetails, given: object) -> str:
    """A sentence to follow a key or a flag. `given` is the value as it may be shown."""
    wanted = requirement(error)
    if error["type"] == "missing":
        return "not set."
    if not wanted.startswith("should") or wanted.startswith("should not"):
        return f"{wanted}."
    shown = str(given).lower() if isinstance(given, bool) else repr(given)
    if len(shown) > _LONGEST_SHOWN:
        shown = f"{shown[:_LONGEST_SHOWN]}..."
    return f"{wanted}, not {shown}."
