import contextlib
import json
import logging
import os
import shlex
import sys
from types import SimpleNamespace

import pytest

from orchestrator.cli.main import main
from tests.support.launching import shell


@pytest.fixture
def sandloop(monkeypatch, capfd, tmp_path):
    """The command, in this process for speed. Only for what sends nothing."""
    monkeypatch.setattr(os, "environ", shell())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("sandloop")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(line, *words, status=0):
        try:
            ended = main([*shlex.split(line), *map(str, words)])
        except SystemExit as exit:
            ended = exit.code
        out, err = capfd.readouterr()
        assert ended == status, err
        return SimpleNamespace(out=out, err=err, fields=json.loads(out) if out.startswith("{") else None)

    return call


@pytest.fixture
def beaker_service(tmp_path):
    pytest.importorskip("beaker", reason="pip install '.[beaker]'")
    from tests.support.services.beaker import Beaker

    with contextlib.closing(Beaker(tmp_path)) as service:
        yield service
