"""A sandbox's id and tags on a command line, where any process can find them without a registry that could go stale."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from typing import Any

import psutil

from actors.sandboxes.protocol import Tags

_LABEL = "sandloop-sandbox="


def label_for(backend: str, sandbox_id: str, tags: Tags) -> str:
    return _LABEL + json.dumps({"backend": backend, "id": sandbox_id, "tags": dict(tags)})


def _labelled() -> Iterator[tuple[psutil.Process, dict[str, Any]]]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, ValueError):
            process = psutil.Process(pid)
            if (arguments := process.cmdline()) and arguments[-1].startswith(_LABEL):
                yield process, json.loads(arguments[-1].removeprefix(_LABEL))


def find_labelled(backend: str) -> dict[str, Tags]:
    return {label["id"]: label["tags"] for _, label in _labelled() if label.get("backend") == backend}


def kill_with_children(sandbox_id: str) -> None:
    doomed = []
    for process, label in _labelled():
        if label["id"] == sandbox_id:
            with contextlib.suppress(psutil.Error):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()


def ask_to_end(sandbox_id: str, patience: float = 30) -> None:
    """For a process that cleans up after itself. It is woken too, in case it was stopped."""
    deadline = time.monotonic() + patience
    for process in [process for process, label in _labelled() if label["id"] == sandbox_id][:1]:
        with contextlib.suppress(psutil.Error):
            process.terminate()
            process.send_signal(signal.SIGCONT)
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
