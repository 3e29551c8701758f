"""A model's template knows only a flat list of functions, so custom tools and namespaces are shown to it as such."""

import json
from collections.abc import Iterable
from typing import Any

from sandloop.actors.gateway.exchange import DeclaredTool, RefusedError, ToolUse, field, function_tool

CUSTOM_ARGUMENT = "input"
"""The one argument of the function that stands for a custom tool."""
# Where OpenAI puts the tools that name no namespace.
_DEFAULT_NAMESPACE = "functions"


def flat_name(namespace: str, name: str) -> str:
    """Not with a dot, which hosted models refuse in a function's name."""
    return name if namespace in ("", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def custom_input(use: ToolUse) -> str:
    """Other arguments than the one go on as JSON. The tool then refuses them, and the model learns why."""
    text = use.arguments.get(CUSTOM_ARGUMENT) if isinstance(use.arguments, dict) else None
    return text if isinstance(text, str) else json.dumps(use.arguments)


class FlatTools:
    """The tools of one request: the functions that the policy is shown, and what each of them stands for."""

    def __init__(self, tools: Iterable[Any]) -> None:
        self.functions: list[dict[str, Any]] = []
        self.declared: dict[str, DeclaredTool] = {}
        for tool in tools:
            if field(tool, "type", str) == "namespace":
                self._add_namespace(tool)
            else:
                self._add(tool, namespace="", introduction="")

    def _add_namespace(self, group: dict[str, Any]) -> None:
        """Its description goes before that of its first tool. Once is enough, and it may be long."""
        namespace = field(group, "name", str)
        introduction = field(group, "description", str, "")
        for tool in field(group, "tools", list):
            self._add(tool, namespace, introduction)
            introduction = ""

    def _add(self, tool: Any, namespace: str, introduction: str) -> None:
        kind = field(tool, "type", str)
        if kind not in ("function", "custom"):
            raise RefusedError(
                f"tools: the type {kind[:40]} is not served. Offer function and custom tools, alone or in a namespace."
            )
        declared = DeclaredTool(field(tool, "name", str), namespace, is_custom=kind == "custom")
        name = flat_name(namespace, declared.name)
        if self.declared.setdefault(name, declared) != declared:
            raise RefusedError(f"tools: the model would know two of them as {name[:100]}. Rename one.")
        description = "\n\n".join(filter(None, (introduction, field(tool, "description", str, ""))))
        parameters = _custom_parameters(tool) if declared.is_custom else tool.get("parameters")
        shown = {"name": name, "description": description, "parameters": parameters}
        self.functions.append(function_tool(shown, "parameters"))


def _custom_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """A grammar is only shown. Enforcing it would sample from another distribution than the one that is trained."""
    form = field(tool, "format", dict, {})
    description = "The tool's whole input, as plain text."
    if form.get("type") == "grammar":
        description += f" It must follow this {field(form, 'syntax', str)} grammar:\n{field(form, 'definition', str)}"
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
