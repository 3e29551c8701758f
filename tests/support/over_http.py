"""`sandloop serve` in a process of its own, and plain HTTP to it."""

import asyncio
import contextlib
import json
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.runs import Run
from tests.support.services import background
from tests.support.tasks import GRADE_ANSWER, SUBMIT, fenced, write_files

SCRIPTED = {"engine.kind": "scripted", "engine.script": [fenced("bash act.sh"), fenced(SUBMIT)]}
"""A policy that does what the task's own act.sh says."""


def task_files(act):
    return {"instruction.md": "Write 42.", "environment/seeds/act.sh": act, "tests/test.sh": GRADE_ANSWER}


def write_tasks(folder, **acts):
    for name, act in acts.items():
        write_files(folder / name, task_files(act))
    return folder


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)


@dataclass
class Caller:
    url: str
    key: str | None = None

    def send(self, method, path, body=None, **headers):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        usual = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(self.url + path, data, usual | headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Answer(response.status, response.headers, response.read().decode())

    def submit(self, rollout_id, **fields):
        return self.send("POST", "/v1/rollouts", {"id": rollout_id, "samples": 1} | fields)

    def register(self, name, **fields):
        return self.send("PUT", f"/v1/clients/{name}", fields)

    def state(self, rollout_id):
        return self.send("GET", f"/v1/rollouts/{rollout_id}").json

    def result(self, rollout_id):
        deadline = time.monotonic() + 120
        while (rollout := self.send("GET", f"/v1/rollouts/{rollout_id}?wait=10").json)["status"] in (
            "queued",
            "running",
        ):
            assert time.monotonic() < deadline, rollout
        return rollout

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("GET", "/metrics").text)
        samples = [one for family in families for one in family.samples if one.name == f"sandloop_{name}"]
        return sum(one.value for one in samples if labels.items() <= one.labels.items())


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def start_service(folder, settings, **env):
    """Returns the run, once it listens, and its address."""
    run = Run(folder, "serve", settings={"serve.port": 0} | settings, env={"SANDLOOP_API_KEY": ""} | env)

    def is_listening():
        assert run.process.poll() is None, run.stderr
        return "Serving at" in run.stderr

    try:
        until(is_listening, 300)
    except BaseException:
        run.__exit__()
        raise
    return run, run.stderr.partition("Serving at ")[2].partition(",")[0]


class PacedServer:
    """vLLM's `/v1/models` and streamed `/v1/completions`. It gives set tokens, and can stop within a reply or fail."""

    def __init__(self, model, replies, key=None, processed_logprobs=True, max_model_len=8192):
        """`replies` gives a prompt's tokens, with None wherever it is to wait for `go_on`."""
        self._listed = {"id": "policy", "object": "model", "root": str(model), "max_model_len": max_model_len}
        self._replies = replies
        self._key = key
        self._processed_logprobs = processed_logprobs
        self.requests = []
        self.failures_to_come = 0
        self.logprob = -0.25
        self.waiting = 0
        self.go_on = True
        routes = [web.get("/v1/models", self._models), web.post("/v1/completions", self._complete)]
        port, self.stop = background.serve(routes)
        self.url = f"http://127.0.0.1:{port}"

    def _refuse_without_its_key(self, request):
        if request.headers.get("Authorization") != (self._key and f"Bearer {self._key}"):
            raise web.HTTPUnauthorized(text='{"error": "Unauthorized"}')

    async def _models(self, request):
        self._refuse_without_its_key(request)
        return web.json_response({"object": "list", "data": [self._listed]})

    async def _complete(self, request):
        self._refuse_without_its_key(request)
        body = await request.json()
        if body["top_k"] == 1:
            return await self._stream(request, [1, 2, 3, 4], 0.0 if self._processed_logprobs else -2.0)
        if self.failures_to_come:
            self.failures_to_come -= 1
            raise web.HTTPInternalServerError(text=f"A proxy could not pass on {dict(request.headers)}")
        self.requests.append(body)
        return await self._stream(request, self._replies(body["prompt"]), self.logprob)

    async def _stream(self, request, tokens, logprob):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):  # Closing the connection is how a request is aborted.
            await self._write(response, tokens, logprob)
        return response

    async def _write(self, response, tokens, logprob):
        for token in tokens:
            if token is None:
                self.waiting += 1
                while not self.go_on:
                    await asyncio.sleep(0.02)
                continue
            choice = {"index": 0, "text": "", "token_ids": [token], "logprobs": {"token_logprobs": [logprob]}}
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
