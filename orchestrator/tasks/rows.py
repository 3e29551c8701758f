"""One row of a task file, the kinds of value that its columns hold, and the task of a row without tests."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Message, Task

# Chat templates leave out a message whose role they do not know, without a word.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "environment", "ipython")


def tidied(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """Names in lower case. Parquet fills absent fields with null, and pandas with NaN; neither overrides a default."""
    names: dict[str, str] = {}
    for name, value in fields.items():
        is_absent = value is None or (isinstance(value, float) and math.isnan(value))
        if is_absent:
            continue
        other = names.setdefault(name.strip().lower(), name)
        if other != name:
            raise BadInputError(f'{where}: "{other}" and "{name}" count as the same name. Rename one.')
    return {plain: fields[name] for plain, name in names.items()}


def as_id(value: object) -> str:
    # pandas writes a column of whole numbers with a gap as decimals.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


@dataclass(frozen=True, slots=True)
class Row:
    """One task's columns, read by type. Each error names the file and the line."""

    fields: dict[str, Any]
    where: str
    """The file and line, for messages."""
    default_id: str
    empty: tuple[str, ...] = ()
    """The columns that it has no value in."""

    def error(self, problem: str) -> BadInputError:
        return BadInputError(f"{self.where}: {problem}.")

    @property
    def id(self) -> str:
        return as_id(self.fields.get("task_id", self.fields.get("id", ""))) or self.default_id

    def text(self, name: str, default: str | None = None) -> str:
        value = self.fields.get(name, default)
        if not isinstance(value, str | None):
            raise self.error(f'"{name}" must be text, not {value!r:.40}')
        if value is None or (default is None and not value.strip()):
            raise self.error(f'"{name}" is empty or null. Fill it in, or remove the row')
        return value.replace("\r\n", "\n")

    def nested(self, name: str, parse_int: Callable[[str], Any] | None = None) -> Any:
        """A list or an object, which some datasets store as JSON text."""
        value = self.fields.get(name)
        try:
            return json.loads(value, parse_int=parse_int) if isinstance(value, str) and value.strip() else value
        except (ValueError, RecursionError) as error:
            # pandas writes a list to CSV as Python prints it, and an array without its commas, or even its middle.
            advice = ". Write it with json.dumps" if re.match(r"[\s\[{]+'", str(value)) else ""
            raise self.error(f'"{name}" is not valid JSON ({error}){advice}') from None

    def table(self, value: object) -> dict[str, Any]:
        """An object inside a column, tidied as the row is. Anything else counts as empty."""
        return tidied(value, self.where) if isinstance(value, dict) else {}

    def messages(self, name: str) -> tuple[Message, ...]:
        listed = self.nested(name)
        wrong_shape = f'"{name}" must be a list of messages, each with a "role" and a "content" of text'
        if not isinstance(listed, list):
            raise self.error(wrong_shape)
        messages = [self.table(item) for item in listed]
        for message in messages:
            role = message.get("role")
            content = message.get("content")
            if not isinstance(role, str) or not isinstance(content, str):
                raise self.error(wrong_shape)
            message.update(role=role.strip().lower(), content=content.replace("\r\n", "\n"))
            if message["role"] not in _ROLES:
                raise self.error(f'"{name}" has the role {role!r}. The roles are {", ".join(_ROLES)}')
        if messages and not any(message["content"].strip() for message in messages):
            raise self.error(f'"{name}" holds no text')
        return tuple(messages)


def plain_task(row: Row) -> Task:
    """A row without tests, for an environment or a reward function of the user's own.

    `messages` or `prompt` is the prompt. Every column is in `Task.data`.
    """
    messages: tuple[Message, ...] = ()
    if "messages" in row.fields:
        messages = row.messages("messages")
    elif isinstance(row.fields.get("prompt"), str):
        messages = ({"role": "user", "content": row.text("prompt")},)
    elif "prompt" in row.fields:
        messages = row.messages("prompt")
    reset = {"reset": row.nested("reset")} if "reset" in row.fields else {}
    return Task(row.id, "reply", messages, data=row.fields | reset)
