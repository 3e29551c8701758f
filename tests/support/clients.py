"""For the tests of `Client`: a real service, a proxy that fails on demand, and the manual's programs."""

import contextlib
import os
import re
import shutil
import signal
import time
from collections import Counter

import aiohttp
import tomli_w
from aiohttp import web

from tests.conftest import ROOT
from tests.support.runs import Run, RunFolder
from tests.support.services.background import serve
from tests.support.tasks import SUBMIT, fenced, write_rows

KEY = "key-of-the-clients-tests"
SLOTS = 8
MANUAL = (ROOT / "docs/clients.md").read_text()
PROGRAMS = {name: text for text, name in re.findall(r"```python\n(# (\S+)\n.*?)```", MANUAL, re.DOTALL)}
PROGRAMS |= {
    name: (ROOT / "docs/examples/http-trainer" / name).read_text() for name in ("own_grpo.py", "served_trl.py")
}


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Service(RunFolder):
    """`sandloop serve`, with four loaded tasks that any model sometimes solves, and a terminal for brought ones."""

    def __init__(self, folder, models, ray_address):
        super().__init__(folder / "run")
        self._folder = folder
        self._gate = folder / "gate"
        self._env = {"RAY_ADDRESS": ray_address, "SANDLOOP_API_KEY": KEY}
        self._port = 0
        rows = [{"id": f"t{n}", "prompt": f"Say something {n}.", "gate": str(self._gate)} for n in range(4)]
        loaded = {"name": "bytes", "tasks": {"path": str(write_rows(folder / "tasks.jsonl", *rows))}}
        loaded["env"] = {"kind": "tests.support.held:even_bytes_unless_held"}
        settings = {
            "engine": {"kind": "scripted", "script": [fenced("sh run > answer"), fenced(SUBMIT)]},
            "rollout": {"turn_tokens": 8, "max_tokens": 512},
            "pool": {"size": SLOTS, "workers": 1},
            "serve": {"models": models, "drain": 0},
            "environments": [loaded, {"name": "shell"}],
        }
        (folder / "serve.toml").write_text(tomli_w.dumps(settings))

    def start(self):
        starts = len(self.events("service_listening"))
        self.run = Run(self._folder, "serve", "serve.toml", settings={"serve.port": self._port}, env=self._env)
        until(lambda: self.events("service_listening")[starts:] or self.run.process.poll() is not None)
        assert self.run.process.poll() is None, self.run.stderr
        self.url = self.events("service_listening")[-1]["url"]
        self._port = int(self.url.rpartition(":")[2])

    def kill(self):
        driver = self.run.driver
        os.killpg(self.run.process.pid, signal.SIGKILL)
        with contextlib.suppress(Exception):
            driver.kill()
        self.run.process.wait()

    @contextlib.contextmanager
    def holding(self):
        """Episodes that start meanwhile stay in their slots until they are cancelled. Yields a count of them."""
        self._gate.mkdir()
        try:
            yield lambda: len(list(self._gate.iterdir()))
        finally:
            shutil.rmtree(self._gate)

    def of(self, client, name):
        return [event for event in self.events(name) if event["client"] == client]


class Proxy:
    """Stands between a client and the service. Each kind of request first meets its `faults`, one at a time."""

    def __init__(self, url):
        self.faults = {}
        """By method and resource, such as `POST rollouts`: a status, `reset`, or `lose` for an answer that is lost."""
        self.is_down = False
        self.seen = []
        self.open = Counter()
        self.most_open = Counter()
        self._url = url
        port, self.close = serve(self._handle)
        self.url = f"http://127.0.0.1:{port}"

    async def _handle(self, request):
        kind = f"{request.method} {request.path.split('/')[2]}"
        body = await request.read()
        self.seen.append((kind, body))
        fault = "reset" if self.is_down else (self.faults.get(kind) or [None]).pop(0)
        if isinstance(fault, int):
            return web.Response(status=fault, text="<html>Not now.</html>", headers={"Retry-After": "0"})
        if fault != "reset":
            answer = await self._forward(request, kind, body)
        if fault or self.is_down:
            if request.transport:
                request.transport.abort()
            return web.Response()
        return answer

    async def _forward(self, request, kind, body):
        self.open[kind] += 1
        self.most_open[kind] = max(self.most_open[kind], self.open[kind])
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
        try:
            async with aiohttp.request(request.method, self._url + request.path, data=body, headers=headers) as answer:
                kept = {name: value for name, value in answer.headers.items() if name.lower() == "retry-after"}
                return web.Response(status=answer.status, body=await answer.read(), headers=kept)
        finally:
            self.open[kind] -= 1
