"""Rows without tests, for an environment or a reward function of the user's own."""

from actors.records import Task
from orchestrator.tasks.rows import Row


def plain_task(row: Row) -> Task:
    """`messages` or `prompt` is the prompt. Every column is in `Task.data`."""
    name = next((name for name in ("messages", "prompt") if name in row.fields), None)
    if name is None:
        messages = []
    elif name == "prompt" and isinstance(row.fields[name], str):
        messages = [{"role": "user", "content": row.text(name)}]
    else:
        messages = row.nested(name)
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise row.error(f'"{name}" must be a list of messages, each with a "role" and a "content" of text')
    reset = {"reset": row.nested("reset")} if "reset" in row.fields else {}
    return Task(row.id, "reply", tuple(messages), data=row.fields | reset)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
