"""Runs a chat template as transformers does. That library's own way would load torch into every env worker."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sandloop.actors.errors import TaskBrokenError
from sandloop.actors.records import Message

Tools = Sequence[Mapping[str, Any]]

# These tags only mark spans for supervised training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Renderer:
    """One chat template with its variables: messages in, text out. A `ChatTemplate` owns it."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        jinja.filters["tojson"] = _to_json
        jinja.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        plain = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        self._template = jinja.from_string(plain, globals=dict(variables))

    def render(self, messages: Sequence[Message], tools: Tools | None = None) -> str:
        """Up to the start of the next reply."""
        try:
            return self._render(messages, tools)
        except TaskBrokenError:
            if not tools:
                raise
        return self._render(messages, [_completed(tool) for tool in tools])

    def attempt(self, messages: Sequence[Message], tools: Tools | None = None) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools)
        except TaskBrokenError:
            return ""

    def _render(self, messages: Sequence[Message], tools: Tools | None) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and an odd tool can make it fail in any way.
            raise TaskBrokenError(f"the model's chat template refuses these messages: {error}") from error


def _completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Some templates take for granted what a tool's schema may leave out."""
    function: dict[str, Any] = {"description": "", **_without_nulls(tool.get("function", tool))}
    parameters = function.get("parameters", {})
    if isinstance(parameters, dict):
        function["parameters"] = _completed_schema({"type": "object", "properties": {}, **parameters})
    return {"type": "function", "function": function}


def _completed_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    completed: dict[str, Any] = {"description": "", **_without_nulls(schema)}
    if isinstance(completed.get("properties"), dict):
        completed["properties"] = {name: _completed_schema(one) for name, one in completed["properties"].items()}
    if "items" in completed:
        completed["items"] = _completed_schema(completed["items"])
    if not isinstance(completed.get("default", ""), str):
        completed["default"] = json.dumps(completed["default"])
    return completed


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
