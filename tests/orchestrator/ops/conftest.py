import logging
import sys

import pytest

from tests.support.saved_runs import Command


@pytest.fixture
def sandloop(capfd, monkeypatch):
    """The command changes the log's handlers and the import path, which other tests must not inherit."""
    log = logging.getLogger("sandloop")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Command(capfd)
