"""A stand-in for Hugging Face Jobs and the server in each sandbox, written from the SDK's source.

As there: output is text, a running command does not count as activity, lists come in pages, a job that has ended
cannot be cancelled, and the server's own token is in the job's environment.
"""

import asyncio
import json
import time
import uuid

from aiohttp import web

from tests.support.services.background import serve, wait_for
from tests.support.services.box import Box, BoxService

TOKEN = "hf_do-not-tell"
_PAGE, _READ = 2, 1 << 16


class HuggingFace(BoxService):
    def __init__(self, new_box=Box):
        super().__init__()
        self._new_box, self._tasks, self.jobs = new_box, [], {}
        port, self._stop = serve(self._handle)
        self.url = f"http://127.0.0.1:{port}"
        self.env, self.settings = {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN}, {"backend": "huggingface"}

    def close(self):
        wait_for(self.kill_all())
        self._stop()

    def _described(self, job_id):
        job, alive = self.jobs[job_id], job_id in self.boxes and self.boxes[job_id].alive
        status = {"stage": "RUNNING" if alive else "CANCELED", "exposeUrls": [f"{self.url}/{job_id}--49983.jobs"]}
        if job["dockerImage"] == "missing":
            status |= {"stage": "ERROR", "message": "failed to pull the image: manifest unknown"}
        owner = {"id": "1", "name": "user", "type": "user"}
        return {"id": job_id, "owner": owner, "status": status, "labels": job["labels"]}

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return web.json_response(
                {"error": f"Invalid credentials: {request.headers.get('Authorization')}"}, status=401
            )
        match request.method, request.path.strip("/").split("/"):
            case "POST", ["api", "jobs", _]:
                return await self._run_job(await request.json())
            case "GET", ["api", "jobs", _]:
                return self._list(request)
            case "GET", ["api", "jobs", _, job_id] if job_id in self.jobs:
                return web.json_response(self._described(job_id))
            case "POST", ["api", "jobs", _, job_id, "cancel"] if job_id in self.jobs:
                if self._described(job_id)["status"]["stage"] != "RUNNING":
                    return web.json_response({"error": "the job has ended"}, status=409)
                await self.boxes[job_id].kill()
                return web.json_response({})
            case _, [host, *path] if host.endswith("--49983.jobs"):
                return await self._in_sandbox(request, host.partition("--")[0], path)
        return web.json_response({"error": "not found"}, status=404)

    async def _run_job(self, job):
        self.jobs[job_id := uuid.uuid4().hex[:24]] = job
        if job["dockerImage"] != "missing":
            self.boxes[job_id] = box = await self._new_box(job["labels"]).start()
            box.env |= job["environment"] | job["secrets"]
            idle = box.end_when_idle(int(job["environment"]["SBX_IDLE_TIMEOUT"]), job["timeoutSeconds"])
            self._tasks.append(asyncio.create_task(idle))
        return web.json_response(self._described(job_id))

    def _list(self, request):
        wanted = {tuple(label.split("=", 1)) for label in request.query.getall("label", ())}
        names = [name for name, job in self.jobs.items() if wanted <= job["labels"].items()]
        jobs = [self._described(name) for name in sorted(names) if name > request.query.get("after", "")]
        jobs = [job for job in jobs if job["status"]["stage"] in request.query.getall("stage")]
        more = jobs[_PAGE:] and {"Link": f'<{request.url.update_query(after=jobs[_PAGE - 1]["id"])}>; rel="next"'}
        return web.json_response(jobs[:_PAGE], headers=more or None)

    async def _in_sandbox(self, request, job_id, path):
        if job_id not in self.boxes or not (box := self.boxes[job_id]).alive:
            return web.json_response({"error": "the job is not running"}, status=503)
        assert request.headers["X-Sandbox-Token"] == box.env["SBX_TOKEN"]
        box.last_used = time.monotonic()
        if path == ["health"]:
            return web.json_response({"protocol": 3, "network": json.loads(box.env.get("SBX_NETWORK", "null"))})
        assert path == ["v1", "exec"]
        call = await request.json()
        argv = ["/bin/sh", "-c", call["cmd"]] if isinstance(call["cmd"], str) else call["cmd"]
        code, stdout, stderr = await box.run(argv, call.get("stdin", "").encode())
        events = [{"event": "ping"}]
        for name, data in (("stdout", stdout), ("stderr", stderr)):
            events += [
                {"event": name, "data": data[at : at + _READ].decode(errors="replace")}
                for at in range(0, len(data), _READ)
            ]
        events += [{"event": "exit", "exit_code": code}] * box.alive
        return web.Response(text="".join(json.dumps(event) + "\n" for event in events))
