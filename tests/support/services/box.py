"""Where the stand-ins really run commands: namespaces of their own, as an unprivileged user, without a network."""

import asyncio
import contextlib
import json
import os
import socket
import time

import psutil

from tests.support.processes import in_pid_namespace_of

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
_PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)


class Box:
    def __init__(self, tags=(), forward=None):
        """`forward` is a port of its own loopback, and the port of this machine's to which that leads."""
        self._forward, self._relay = forward, None
        self.tags, self.env = dict(tags), {"PATH": PATH, "HOME": "/root"}
        self.running, self.last_used = 0, time.monotonic()
        self._outer = self._first = None

    async def start(self, *mounts):
        system = ["--ro-bind", "/usr", "/usr", "--tmpfs", "/usr/local", "--dir", "/usr/local/bin"]
        system += ["--ro-bind", "/etc/alternatives", "/etc/alternatives"]
        for name in ("bin", "sbin", "lib", "lib64"):
            system += ["--symlink", f"usr/{name}", f"/{name}"]
        self._outer = await asyncio.create_subprocess_exec(
            *(*_NOBODY, "bwrap", "--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--info-fd", "1"),
            *(*system, "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", "/root", *mounts),
            # It ends when the test's process does.
            *("--as-pid-1", "/bin/bash", "-c", "echo up >&2; while read; do :; done"),
            env=self.env,
            **_PIPES,
        )
        assert (said := await self._outer.stderr.readline()) == b"up\n", said
        self._first = psutil.Process(json.loads(await self._outer.stdout.readuntil(b"}"))["child-pid"])
        if self._forward:
            self._relay = await asyncio.start_server(self._pass_on, sock=await self._listen(self._forward[0]))
        return self

    async def _listen(self, port):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            script = f"from socket import *; s = create_server(('127.0.0.1', {port})); send_fds(socket(fileno=0), [b'.'], [s.fileno()])"  # noqa: E501
            await (await self.spawn(["python3", "-c", script], stdin=theirs)).communicate()
            return socket.socket(fileno=socket.recv_fds(ours, 1, 1, socket.MSG_DONTWAIT)[1][0])

    async def _pass_on(self, reader, writer):
        async def pump(source, sink):
            with contextlib.closing(sink), contextlib.suppress(OSError):
                while data := await source.read(1 << 16):
                    sink.write(data)

        answers, requests = await asyncio.open_connection("127.0.0.1", self._forward[1])
        await asyncio.gather(pump(reader, requests), pump(answers, writer))

    @property
    def alive(self):
        with contextlib.suppress(psutil.Error):
            return self._first.is_running() and self._first.status() != psutil.STATUS_ZOMBIE
        return False

    def processes(self):
        return in_pid_namespace_of(self._first.pid) if self.alive else []

    async def spawn(self, argv, **streams):
        assert self.alive
        self.last_used = time.monotonic()
        enter = ["nsenter", f"--target={self._first.pid}", "--user", "--mount", "--pid", "--net", "--ipc", "--root"]
        # As the parent, `nsenter` would stop whenever the command is stopped, and then never reap it.
        enter += ["--wd", "--no-fork", "--", "setsid", "--fork", "--wait"]
        return await asyncio.create_subprocess_exec(
            *enter, *argv, env=self.env, start_new_session=True, **(_PIPES | streams)
        )

    async def run(self, argv, stdin=b""):
        process = await self.spawn(argv)
        stdout, stderr = await process.communicate(stdin)
        return process.returncode, stdout, stderr

    async def kill(self):
        if self._relay:
            self._relay.close()
        if self.alive:
            with contextlib.suppress(psutil.Error):
                self._first.kill()
        await self._outer.wait()

    async def end_when_idle(self, seconds, lifetime):
        born = time.monotonic()
        while self.alive and time.monotonic() < born + lifetime:
            if not self.running and time.monotonic() > self.last_used + seconds:
                break
            await asyncio.sleep(min(seconds / 20, 1))
        await self.kill()


def without_python():
    """Mounts for an image that has none."""
    return ["--ro-bind", "/dev/null", os.path.realpath("/usr/bin/python3")]


class BoxService:
    """What the tests ask of every service, for one that has a box for each sandbox."""

    def __init__(self):
        self.boxes = {}

    def _matching(self, mark):
        return {name: box for name, box in list(self.boxes.items()) if mark in (name, *box.tags.values()) and box.alive}

    def remains(self, mark):
        return sorted(self._matching(mark))

    def processes(self, mark):
        return [process for box in self._matching(mark).values() for process in box.processes()]

    async def kill_all(self):
        await asyncio.gather(*(box.kill() for box in self.boxes.values()))
