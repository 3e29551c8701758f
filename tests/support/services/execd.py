#!/usr/bin/python3 -S
"""A stand-in for OpenSandbox's exec daemon, which runs inside each container. It listens on a Unix socket.

It follows the Go source. A command inherits the daemon's folder and variables, and those in the file `EXECD_ENVS`. Its
output goes to two files in `TMPDIR`, which stay there, and which are opened by path ten times a second: what a missing
file held is lost. Output is sent as lines of text without their ends, with a ping every 3 s, and a failure is an
`error` event. A client that hangs up kills the command's process group. All output comes before the last event, and
after that event the answer is held open for `EXECD_API_GRACE_SHUTDOWN`, or for a second.
"""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import threading
import time

STREAM = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
FAILED = b"HTTP/1.0 500 Internal Server Error\r\nContent-Type: application/json\r\n\r\n"


def read_request(stream):
    path, headers = stream.readline().split()[1].decode(), {}
    while line := stream.readline().strip():
        name, _, value = line.decode().partition(": ")
        headers[name.lower()] = value
    return path, headers, stream.read(int(headers.get("content-length", 0)))


def event(kind, **fields):
    return json.dumps({"type": kind, "timestamp": int(time.time() * 1000), **fields}).encode() + b"\n\n"


def variables():
    lines = []
    with contextlib.suppress(OSError), open(os.environ.get("EXECD_ENVS", "")) as file:
        lines = [line.strip() for line in file if "=" in line and not line.startswith("#")]
    return os.environ | dict(os.path.expandvars(line).split("=", 1) for line in lines)


def grace():
    number, unit = re.fullmatch(r"([\d.]+)(m?s)", os.environ.get("EXECD_API_GRACE_SHUTDOWN", "1s")).groups()
    return float(number) / (1000 if unit == "ms" else 1)


class Tail:
    def __init__(self, folder, session, kind):
        self.kind = kind
        self.path = f"{folder}/{session}.{kind}"
        self.position = 0

    def events(self, last=False):
        data = b""
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            file.seek(self.position)
            data = file.read()
        *lines, rest = re.split(rb"\r\n|\r|\n", data)
        self.position += len(data) - len(rest)
        if last and rest:
            lines.append(rest)
        return b"".join(event(self.kind, text=line.decode(errors="replace") or "\n") for line in lines)


def run(command, connection):
    session = os.urandom(16).hex()
    folder = os.environ.get("TMPDIR") or "/tmp"
    tails = [Tail(folder, session, kind) for kind in ("stdout", "stderr")]
    with contextlib.ExitStack() as files:
        try:
            os.makedirs(folder, exist_ok=True)
            stdout, stderr = (files.enter_context(open(tail.path, "w+b")) for tail in tails)
        except OSError as error:
            message = f"error running commands failed to get stdlog descriptor: {error.strerror.lower()}"
            connection.sendall(FAILED + json.dumps({"code": "RUNTIME_ERROR", "message": message}).encode())
            return
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        process = subprocess.Popen(["bash", "-c", command], env=variables(), process_group=0, **streams)
    connection.sendall(STREAM + event("init", text=session))
    waiting = threading.Thread(target=process.wait)
    waiting.start()
    ticks = 0
    while waiting.join(0.1) or waiting.is_alive():
        if select.select([connection], [], [], 0)[0]:
            os.killpg(process.pid, signal.SIGKILL)
            return
        ticks += 1
        ping = b"" if ticks % 30 else event("ping", text="pong")
        connection.sendall(b"".join(tail.events() for tail in tails) + ping)
    connection.sendall(b"".join(tail.events(last=True) for tail in tails))
    error = {"ename": "CommandExecError", "evalue": str(max(process.returncode, -1)), "traceback": []}
    end = event("error", error=error) if process.returncode else event("execution_complete", execution_time=1)
    connection.sendall(end)
    time.sleep(grace())


def upload(content_type, body):
    boundary = b"\r\n--" + content_type.partition("boundary=")[2].encode()
    described, data = (part.partition(b"\r\n\r\n")[2] for part in (b"\r\n" + body).split(boundary)[1:3])
    described = json.loads(described)
    os.makedirs(os.path.dirname(described["path"]), exist_ok=True)
    with open(described["path"], "wb") as file:
        file.write(data)
    os.chmod(described["path"], int(str(described["mode"]), 8))


def answer(connection):
    with connection, connection.makefile("rb") as stream:
        path, headers, body = read_request(stream)
        if path == "/command":
            run(json.loads(body)["command"], connection)
            return
        if path == "/files/upload":
            upload(headers["content-type"], body)
        connection.sendall(STREAM)


if __name__ == "__main__":
    server = socket.create_server("/run/execd.sock", family=socket.AF_UNIX)
    while True:
        threading.Thread(target=answer, args=server.accept()[:1]).start()
