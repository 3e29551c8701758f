"""vLLM servers whose weights a trainer can reload: the real one, and a stand-in that runs the model with transformers.

The stand-in follows vLLM's `/v1/models`, its streamed `/v1/completions` with token ids, and its `/collective_rpc`.
"""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
from aiohttp import web

from sandloop.actors.process import reserved_port
from tests.conftest import ROOT
from tests.support.models import plain_model
from tests.support.services.background import serve

_ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
_SMALL = "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 512"


class _StandIn:
    def __init__(self, folder):
        self._folder = folder
        self._model = plain_model(folder)
        self.engine = ThreadPoolExecutor(1)

    async def models(self, request):
        card = {"id": self._folder, "object": "model", "root": self._folder, "max_model_len": 512}
        return web.json_response({"object": "list", "data": [card]})

    @torch.no_grad()
    def _sample(self, body):
        generator = torch.Generator().manual_seed(body.get("seed") or 0)
        ids = body["prompt"]
        cache = None
        sampled = []
        while len(sampled) < body["max_tokens"]:
            output = self._model(torch.tensor([ids]), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            logits = output.logits[0, -1] / body["temperature"]
            if body["top_k"] > 0:
                logits[logits < logits.topk(body["top_k"]).values[-1]] = -torch.inf
            logprobs = torch.log_softmax(logits, -1)
            ids = torch.multinomial(logprobs.exp(), 1, generator=generator).tolist()
            sampled.append((ids[0], float(logprobs[ids[0]])))
            if ids[0] in body.get("stop_token_ids", ()):
                break
        return sampled

    async def completions(self, request):
        sampled = await asyncio.wrap_future(self.engine.submit(self._sample, await request.json()))
        choices = [{"index": 0, "token_ids": [token], "logprobs": {"token_logprobs": [p]}} for token, p in sampled]
        events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    async def collective_rpc(self, request):
        body = await request.json()
        assert body["method"] == "reload_weights"
        self._model = await asyncio.wrap_future(self.engine.submit(plain_model, body["kwargs"]["weights_path"]))
        return web.json_response({"results": [None]})


@contextlib.contextmanager
def stand_in_vllm(model):
    server = _StandIn(model)
    routes = [web.get("/v1/models", server.models), web.post("/v1/completions", server.completions)]
    port, stop = serve([*routes, web.post("/collective_rpc", server.collective_rpc)])
    with server.engine:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            stop()


@contextlib.contextmanager
def real_vllm(model):
    """Started as the manual says. It yields at once, so that several can start together: see `wait_until_up`."""
    line = re.search(r"^.* vllm serve .*", (ROOT / "docs/clients.md").read_text(), re.MULTILINE)[0]
    # The CPU build is not installed under the name that the `vllm` command looks up.
    line = line.replace("vllm serve", f"{sys.executable} -m vllm.entrypoints.openai.api_server --model")
    with reserved_port() as port:
        command = f"{line.replace('8000', str(port))} {_SMALL} > {shlex.quote(model)}.log 2>&1"
        env = os.environ | _ON_A_CPU | {"MODEL": model}
        with subprocess.Popen(["bash", "-c", command], env=env, start_new_session=True) as server:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)


def wait_until_up(url, seconds=200):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/v1/models"):
            return
        assert time.monotonic() < deadline, f"no server answers at {url}"
        time.sleep(0.5)
