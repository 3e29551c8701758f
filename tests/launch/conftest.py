import contextlib
import json
import os
import shlex
from types import SimpleNamespace

import pytest

from tests.support.command import Command
from tests.support.launching import shell


@pytest.fixture
def sandloop(capfd, monkeypatch, tmp_path):
    """In a shell that knows no account. It takes a command line, and returns all that was printed."""
    monkeypatch.setattr(os, "environ", shell())
    command = Command(capfd, monkeypatch, tmp_path)

    def call(line, *words, status=0):
        out = command.text(*shlex.split(line), *words, status=status)
        return SimpleNamespace(out=out, err=command.stderr, fields=json.loads(out) if out.startswith("{") else None)

    return call


@pytest.fixture
def beaker_service(tmp_path):
    pytest.importorskip("beaker", reason="pip install '.[beaker]'")
    from tests.support.services.beaker import Beaker

    with contextlib.closing(Beaker(tmp_path)) as service:
        yield service
