"""Rows of a tmax dataset. Each gives the prompt, and names a task folder that holds the rest."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from actors.records import Need, Task
from orchestrator.tasks.rows import Row, without_nulls
from orchestrator.tasks.settings import TaskSettings
from orchestrator.tasks.task_folders import TaskFolder, folder_task


def _env_config(row: Row) -> dict[str, Any]:
    config = row.nested("env_config") or {"env_configs": row.nested("env_configs")}
    if isinstance(config, list):
        config = {"env_configs": config}
    if not isinstance(config, dict):
        raise row.error('"env_config" must be an object')
    listed = config.get("env_configs")
    first = listed[0] if isinstance(listed, list) and listed else {}
    return without_nulls(config) | without_nulls(first if isinstance(first, dict) else {})


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def tmax_task(row: Row, folders: Mapping[str, TaskFolder], settings: TaskSettings) -> Task:
    config, messages = _env_config(row), row.nested("messages")
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise row.error('"messages" must be a list of objects with a "role" and a "content"')
    task_id = str(config.get("task_id", row.fields.get("ground_truth", "")))
    if task_id not in folders:
        raise row.error(
            f"the task data has no folder for task {task_id!r}" if task_id else '"env_config" has no "task_id"'
        )
    max_turns = config.get("max_steps")
    if max_turns is not None and not (isinstance(max_turns, int | float) and 1 <= max_turns < math.inf):
        raise row.error('"max_steps" must be a number of at least 1')
    task = folder_task(folders[task_id], settings, tuple(map(without_nulls, messages)))
    image = config.get("image") or task.image
    needs = task.needs | {Need.IMAGE} if image else task.needs
    return replace(task, image=image, needs=needs, max_turns=int(max_turns) if max_turns else None)
