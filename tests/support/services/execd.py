#!/usr/bin/python3 -S
"""A stand-in for OpenSandbox's exec daemon, which runs inside each container. It listens on a Unix socket.

As the real one does, it sends output as lines of text without their ends, a ping every 3 s, and a failure as an
`error` event.
"""

import json
import os
import re
import socket
import subprocess
import threading
import time


def read_request(stream):
    path, headers = stream.readline().split()[1].decode(), {}
    while line := stream.readline().strip():
        name, _, value = line.decode().partition(": ")
        headers[name.lower()] = value
    return path, headers, stream.read(int(headers.get("content-length", 0)))


def run(command):
    def event(kind, **fields):
        return json.dumps({"type": kind, "timestamp": int(time.time() * 1000), **fields}).encode() + b"\n\n"

    yield event("init", text=os.urandom(8).hex())
    with open(os.memfd_create("out"), "w+b") as stdout, open(os.memfd_create("err"), "w+b") as stderr:
        argv = ["bash", "--noprofile", "--norc", "-c", command]
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, process_group=0)
        (waiting := threading.Thread(target=process.wait)).start()
        while waiting.join(3) or waiting.is_alive():
            yield event("ping", text="pong")
        code = process.returncode
        for kind, stream in (("stdout", stdout), ("stderr", stderr)):
            stream.seek(0)
            for line in filter(None, re.split(r"[\r\n]", stream.read().decode(errors="replace"))):
                yield event(kind, text=line)
    error = {"ename": "CommandExecError", "evalue": str(max(code, -1)), "traceback": []}
    yield event("error", error=error) if code else event("execution_complete", execution_time=1)


def upload(content_type, body):
    boundary = b"\r\n--" + content_type.partition("boundary=")[2].encode()
    described, data = (part.partition(b"\r\n\r\n")[2] for part in (b"\r\n" + body).split(boundary)[1:3])
    described = json.loads(described)
    with open(described["path"], "wb") as file:
        file.write(data)
    os.chmod(described["path"], int(str(described["mode"]), 8))


def answer(connection):
    with connection, connection.makefile("rb") as stream:
        path, headers, body = read_request(stream)
        if path == "/files/upload":
            upload(headers["content-type"], body)
        connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        for event in run(json.loads(body)["command"]) if path == "/command" else ():
            connection.sendall(event)


if __name__ == "__main__":
    server = socket.create_server("/run/execd.sock", family=socket.AF_UNIX)
    while True:
        threading.Thread(target=answer, args=server.accept()[:1]).start()
