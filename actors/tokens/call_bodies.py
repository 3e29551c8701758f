"""From the text inside a tool call to its arguments: JSON, Python literals, and two notations of single families."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from sandloop.actors.tokens.call_reader import MalformedCallError, ToolCall

# A string that never closes runs to the end, so that no text is read twice.
PYTHON_STRING = "|".join(rf"{quote}(?:\\.|(?!{quote})[^\\])*(?:{quote}|\\?\Z)" for quote in ('"""', "'''", '"', "'"))
GEMMA_QUOTE = '<|"|>'
DSML_PARAMETER = (
    r'<\uff5cDSML\uff5c ?parameter name="([^"\n]++)" string="(true|false)">(.*?)(?:</\uff5cDSML\uff5c ?parameter>|\Z)'
)

_NEEDS = 'A tool call needs a "name" and an object of "arguments".'
_PYTHON_PART = re.compile(rf"([rR]?)({PYTHON_STRING})|(?<![\w.-])([\w.-]++)(\(|\s*+=)?", re.DOTALL)
_ESCAPE_OR_BREAK = re.compile(r"\\\r\n|\\.|[\r\n]", re.DOTALL)
_BREAKS = {"\n": "\\n", "\r": "\\r"}
# A value with one of these has run on into the next, for lack of its closing tag.
_VALUE_OPENS = re.compile(r'<parameter=[^<>\n]++>|<arg_value>|<(?:atem:|\uff5cDSML\uff5c ?)parameter name="')
_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^\s:,{}\[\]\"]++)\s*+:")
_BARE_NONE = re.compile(r"(?<=[:,\[])None(?=[,}\]])")  # As Gemma's first templates write a null.
_NO_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def _json(text: str) -> Any:
    """Line breaks may stand in a string as they are. What follows the value is left to the caller."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError) as error:
        raise MalformedCallError(f"The tool call is not valid JSON: {error}.") from None


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _json(arguments)
    if not isinstance(arguments, dict) or not isinstance(name, str):
        raise MalformedCallError(_NEEDS)
    return ToolCall(name, arguments)


def _named_call(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise MalformedCallError(_NEEDS)
    arguments: Any = next((value[key] for key in ("arguments", "parameters", "args") if key in value), {})
    return _call(value.get("name"), arguments)


def json_call(_: str, body: str) -> list[ToolCall]:
    """An object with the name and the arguments."""
    return [_named_call(_json(body))]


def json_calls(_: str, body: str) -> list[ToolCall]:
    """A list of such objects."""
    return [_named_call(value) for value in _json(body)]


def json_arguments(name: str, body: str) -> list[ToolCall]:
    return [_call(name, _json(body))]


def _closed(key: str, value: str) -> str:
    if inner := _VALUE_OPENS.search(value):
        raise MalformedCallError(f"The value of {key} has no closing tag before {inner[0]}, and cannot hold that tag.")
    return value


def tagged_arguments(name: str, values: Mapping[str, str]) -> list[ToolCall]:
    return [ToolCall(name, {key: _closed(key, value) for key, value in values.items()})]


def dsml_arguments(name: str, body: str) -> list[ToolCall]:
    """DeepSeek's tags say of each value whether it is text or JSON."""
    found = [(key, is_text, _closed(key, value)) for key, is_text, value in re.findall(DSML_PARAMETER, body, re.DOTALL)]
    return [ToolCall(name, {key: value if is_text == "true" else _json(value) for key, is_text, value in found})]


def gemma_arguments(name: str, body: str) -> list[ToolCall]:
    """JSON whose keys are bare, and whose strings stand between two tokens with nothing escaped."""
    pieces = body.split(GEMMA_QUOTE)
    pieces[0::2] = [_BARE_NONE.sub("null", _BARE_KEY.sub(r'"\1":', piece)) for piece in pieces[0::2]]
    pieces[1::2] = [json.dumps(piece) for piece in pieces[1::2]]
    return json_arguments(name, "".join(pieces))


def python_calls(_: str, body: str) -> list[ToolCall]:
    """`name(key=literal)`, one to a line or in a list. Nothing is evaluated."""
    try:
        calls: list[ToolCall] = []
        for statement in _parsed(body).body:
            if not isinstance(statement, ast.Expr):
                raise ValueError
            value = statement.value
            calls += map(_python_call, value.elts if isinstance(value, ast.List | ast.Tuple) else [value])
    except _NO_LITERAL:
        raise MalformedCallError('The tool call is not of the form name(parameter="value").') from None
    return calls


def _python_call(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Constant) or node.keywords:
        raise ValueError
    arguments = {}
    for key, value in zip(node.args[0::2], node.args[1::2], strict=True):
        if not isinstance(key, ast.Starred):
            raise ValueError
        arguments[_literal(key.value)] = _literal(value)
    return _call(node.func.value, arguments)


def python_literal(text: str) -> Any:
    """Such as `['a', True]`, which some templates teach their models. Raises `ValueError` for anything else."""
    try:
        (statement,) = _parsed(text).body
        if not isinstance(statement, ast.Expr):
            raise ValueError
        return _literal(statement.value)
    except _NO_LITERAL:
        raise ValueError("not a literal") from None


def _literal(node: ast.expr) -> Any:
    # Through JSON, which turns a tuple into a list, and refuses sets and bytes.
    return json.loads(json.dumps(ast.literal_eval(node)))


def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
        return ast.parse(_PYTHON_PART.sub(_as_python, text.strip()))


def _as_python(part: re.Match[str]) -> str:
    """Names become strings, since a tool may be called `read-file` and its parameter `from`."""
    raw, string, word, follows = part.groups()
    if raw:
        quote = string[:3] if string.startswith(('"""', "'''")) else string[0]
        is_closed = len(string) >= 2 * len(quote) and string.endswith(quote)
        return repr(string[len(quote) : -len(quote)]) if is_closed else part[0]
    if string:  # A line break may stand in any string. After a backslash it joins two lines, as in Python.
        return _ESCAPE_OR_BREAK.sub(lambda found: _BREAKS.get(found[0], found[0]), string)
    if follows == "(":
        return f'"{word}"('
    return f'*"{word}",' if follows else _JSON_WORDS.get(word, word)
