"""A stand-in for an AIO server, written from the SDK's source: one long-lived box that every rollout shares.

As there: output is text, cut in the middle at 30,000 characters unless asked otherwise, and sessions stay until closed.
"""

import base64
import importlib.util
import json
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from aiohttp import web

from tests.support.services.background import serve, wait_for
from tests.support.services.box import Box

KEY = "aio-key-do-not-tell"


class Aio:
    def __init__(self, new_box=Box):
        self._tools, self.sessions = Path(tempfile.mkdtemp(prefix="aio")), set()
        shutil.copytree(os.path.dirname(importlib.util.find_spec("nono_py").origin), self._tools, dirs_exist_ok=True)
        shutil.copy(Path(__file__).with_name("nono_cli.py"), self._tools / "nono")
        for path in (self._tools, self._tools / "nono"):
            path.chmod(0o755)
        mounts = ["--ro-bind", str(self._tools), "/opt/nono", "--symlink", "/opt/nono/nono", "/usr/local/bin/nono"]
        self.box = wait_for(new_box().start(*mounts))
        self.box.env["SERVER_SECRET"] = KEY
        port, self._stop = serve(self._handle)
        self.env, self.settings = {"AIO_API_KEY": KEY}, {"backend": "aio", "aio": {"url": f"http://127.0.0.1:{port}"}}

    def close(self):
        wait_for(self.box.kill())
        self._stop()
        shutil.rmtree(self._tools)

    def remains(self, mark):
        listed = wait_for(self.box.run(["sh", "-c", "grep -H '' /root/sandloop/*/tags"]))[1].decode()
        tags = dict(line.removeprefix("/root/sandloop/").split("/tags:") for line in listed.splitlines())
        return sorted(name for name in tags if mark in (name, *json.loads(base64.b64decode(tags[name])).values()))

    def processes(self, mark):
        def belongs(process):
            try:
                return any(name in process.cmdline()[-1] or name in process.cwd() for name in {mark, *names})
            except Exception:
                return False

        names = self.remains(mark)
        return list(filter(belongs, self.box.processes()))

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.json_response({"detail": "Unauthorized"}, status=401)
        call = await request.json() if request.can_read_body else {}
        match request.path.split("/")[2:]:
            case ["bash", "sessions", "create"]:
                self.sessions.add(call["session_id"])
                times = dict.fromkeys(("created_at", "last_used_at"), "2026-01-01T00:00:00Z")
                data = {"session_id": call["session_id"], "status": "ready", "working_dir": "/root", **times}
            case ["bash", "sessions", session, "close"]:
                self.sessions.discard(session)
                data = None
            case ["bash", "exec"]:
                assert call["session_id"] in self.sessions
                code, *streams = await self.box.run(["bash", "-c", call["command"]])
                stdout, stderr = (_cut(stream, call.get("max_output_length", 30_000)) for stream in streams)
                data = {"session_id": call["session_id"], "command_id": uuid.uuid4().hex, "command": call["command"]}
                data |= {"status": "completed", "stdout": stdout, "stderr": stderr, "exit_code": code}
            case ["file", "write"]:
                assert call["encoding"] == "base64"
                await self.box.run(["sh", "-c", 'cat >"$0"', call["file"]], base64.b64decode(call["content"]))
                data = {"file": call["file"]}
            case _:
                raise web.HTTPNotFound
        return web.json_response({"success": True, "message": "ok", "data": data})


def _cut(stream, limit):
    text = stream.decode(errors="replace")
    return f"{text[: limit // 2]}\n[truncated]\n{text[-limit // 2 :]}" if 0 < limit < len(text) else text
