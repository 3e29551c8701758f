"""Starts a real OpenEnv server on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest


@contextlib.contextmanager
def catch_server(rows=3, columns=3, sessions=64):
    if not (program := shutil.which("openenv")):
        pytest.skip("openenv and open_spiel are not installed; .ci/run shows how to install them")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [Path(program).resolve().with_name("python"), "-P", Path(__file__).with_name("catch_server.py")]
        command += map(str, (listener.fileno(), rows, columns, sessions))
        env = {"PATH": os.defpath, "GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=env)
        process.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        urllib.request.urlopen(f"{process.url}/health", timeout=120).close()
        yield process
    finally:
        process.kill()
        process.wait()
