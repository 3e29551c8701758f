"""Runs TRL in a process of its own, which is `trl_process.py`, and a vLLM server if the mode needs one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_race.cases import Race, Step
from trl_race.modes import KEEP_MEMORY, MODES, SPIN, VLLM_VARIABLES


class TrlFailedError(RuntimeError):
    """TRL or its server exited. Its traceback is on stderr."""


@contextlib.contextmanager
def _running(command: list[str], variables: dict[str, str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Ends the process's children with it: vLLM and the asynchronous trainer have some."""
    variables = VLLM_VARIABLES | KEEP_MEMORY | variables | os.environ
    with subprocess.Popen(command, env=variables, start_new_session=True, text=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _server(race: Race) -> Iterator[str]:
    """Yields the address of a vLLM server, with the options of TRL's manual, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    # `vllm serve` looks up a package named vllm, and the build for CPUs has another name.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={race.config.model.name}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager", "--max-model-len=2048"]
    command += ["--block-size=32", "--logprobs-mode=processed_logprobs", "--max-logprobs=100", "--enable-scale-out"]
    command += ['--weight-transfer-config={"backend": "nccl"}']
    url = f"http://127.0.0.1:{port}"
    with _running(command, {"VLLM_SERVER_DEV_MODE": "1"}, stdout=sys.stderr) as server:
        while not _answers(url):
            if server.poll() is not None:
                raise TrlFailedError(f"vLLM's server exited with status {server.returncode}")
            time.sleep(0.5)
        yield url


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def trl_steps(race: Race, mode: str, per_pass: int, folder: Path, save: bool = False) -> Iterator[tuple[float, Step]]:
    """Each step, with the seconds since the start. TRL waits until the next is asked for, which does not count.

    With `save`, the step's weights are in `folder` meanwhile.
    """
    began = time.time()
    spent = 0.0
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(_server(race)) if MODES[mode].has_server else None
        order = {"overrides": race.overrides, "seed": race.seed, "mode": mode, "per_pass": per_pass}
        order |= {"folder": str(folder), "save": save, "url": url}
        command = [sys.executable, "-m", "trl_race.trl_process", json.dumps(order)]
        process = stack.enter_context(
            _running(command, {} if url else SPIN, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        for line in process.stdout:
            report = json.loads(line)
            if "error" in report:
                raise TrlFailedError(report["error"])
            spent += time.time() - began
            yield spent, Step(**report)
            began = time.time()
            print(file=process.stdin, flush=True)
        if process.wait():
            raise TrlFailedError(f"TRL exited with status {process.returncode}")
