"""A task folder or a row of the client's machine, in the form that a request carries."""

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.tasks.file_tree import StoredFile, index_folder
from sandloop.orchestrator.wire import MAX_FILES, BinaryFile


def folder_fields(path: os.PathLike[str]) -> dict[str, Any]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise BadInputError(f"{folder}: no such folder. A path names one task's folder, and a string a loaded task.")
    try:
        tree = index_folder(folder)
        if len(tree) > MAX_FILES:
            raise BadInputError(f"{folder}: has {len(tree):,} files, and a request can bring {MAX_FILES:,}.")
        files = {name: _content(stored, folder / name) for name, stored in sorted(tree.items())}
    except OSError as error:
        raise BadInputError(f"{error.filename or folder}: cannot be read ({error.strerror}).") from None
    return {"id": folder.resolve().name, "files": files}


def _content(stored: StoredFile, path: Path) -> str | BinaryFile:
    if stored.link is not None:
        raise BadInputError(
            f"{path}: a request cannot bring a symbolic link. Make it in setup.sh, or let the service load the task."
        )
    data = stored.read()
    if not stored.executable and stored.mode is None:
        try:
            return data.decode()
        except UnicodeDecodeError:
            pass
    return BinaryFile(base64=base64.b64encode(data).decode(), executable=stored.executable, mode=stored.mode)


def row_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    try:
        # A copy, since the request may be sent again after the caller has changed the row.
        text = json.dumps(dict(row), allow_nan=False, ensure_ascii=False, default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise BadInputError(f"A task's row must be what JSON can hold: {error}.") from None
    return {"row": json.loads(text)}


def _plain(value: Any) -> Any:
    """Rows from pandas hold NumPy's arrays and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")
