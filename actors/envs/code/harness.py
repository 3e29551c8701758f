"""Runs inside the sandbox, twice: as the judge in the grader, and as the answer's host on the agent's side.

The judge holds the tests, and never runs the answer. The host runs the answer, and sees only the inputs. Plain data
is all that passes between them, so an answer has no expected value to read, no exit status or marker to fake, and
no object with which to answer the judge's comparisons. Standard library only, for Python 3.9 or later.
"""

from __future__ import annotations

import json
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PASSED, FAILED, UNPARSABLE, TIMED_OUT, BROKEN = "passed", "failed", "unparsable", "timed_out", "broken"
NO_HOST = "no_host"
_CALLS, _RESULTS = ".sandloop-calls", ".sandloop-results"
_MAX_MESSAGE = 64 << 20
_HOST_START_TIMEOUT = 60
_NOBODY = 65534
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}


class AnswerError(BaseException):
    """Not an `Exception`, so that a test's own `except` cannot take it for an error that it expected."""

    def __init__(self, verdict: str, why: str) -> None:
        self.verdict, self.why = verdict, why


class Opaque:
    """Stands for a result that is not plain data, such as a regular expression's match. It equals nothing."""

    def __init__(self, truth: bool) -> None:
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth


def encode(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: [encode(item) for item in value]}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if type(value).__module__ == "numpy":
        return encode(value.tolist())
    if type(value).__module__ in ("fractions", "decimal"):
        return float(value)
    if hasattr(value, "__next__") or (
        type(value).__module__ in ("builtins", "collections") and hasattr(value, "__iter__")
    ):
        return {"iterator": [encode(item) for item in value]}
    return {"opaque": bool(value)}


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    builders: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "dict": dict,
        "iterator": iter,
        "bytes": bytes.fromhex,
        "complex": lambda parts: complex(*parts),
        "opaque": lambda truth: Opaque(bool(truth)),
    }
    return builders[tag](decode(content))


def _open_pipe(path: str) -> int:
    """Either side may come first, and opening for both directions waits for neither."""
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.mkfifo(path)
    except FileExistsError:
        pass
    return os.open(path, os.O_RDWR)


def _send(descriptor: int, message: Any) -> None:
    unsent = memoryview(json.dumps(message).encode() + b"\n")
    while unsent:
        unsent = unsent[os.write(descriptor, unsent) :]


# The host


def _run_program(source: str, stdin: str) -> Any:
    streams = [os.memfd_create(name) for name in ("stdin", "stdout")]
    os.pwrite(streams[0], stdin.encode(), 0)
    if (pid := os.fork()) == 0:
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
        with open("answer.py", "w", encoding="utf-8") as file:
            file.write(source)
        os.execv(sys.executable, [sys.executable, "answer.py"])
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    output = os.pread(streams[1], min(os.fstat(streams[1]).st_size, _MAX_MESSAGE), 0)
    for descriptor in streams:
        os.close(descriptor)
    if status:
        raise RuntimeError(f"the program exited with {status}")
    return output.decode(errors="replace")


def _serve(calls: int, results: int) -> None:
    answer = type(sys)("answer")
    sys.modules["answer"] = answer
    names = vars(answer)
    _send(results, {"value": None})
    for line in open(calls, "rb"):  # noqa: SIM115 (it is read until the process ends)
        op, *fields = json.loads(line)
        try:
            if op == "load":
                for source in fields:
                    exec(compile(source, "answer.py", "exec", dont_inherit=True), names)
                value = None
            elif op == "call":
                name, arguments, keywords = fields[0], decode(fields[1]), decode(fields[2])
                function = (
                    names[name] if name in names or "Solution" not in names else getattr(names["Solution"](), name)
                )
                value = function(*arguments, **keywords)
            else:
                value = _run_program(*fields)
            _send(results, {"value": encode(value)})
        except BaseException as error:
            _send(results, {"error": f"{type(error).__name__}: {error}"[:500]})


def _leave_root() -> None:
    """In a container the judge runs beside the answer, and root could write a verdict to the judge's stdout."""
    folder = os.path.realpath(sys.base_prefix)
    while folder != "/":
        if not os.stat(folder).st_mode & 1:
            return  # No other user could import anything.
        folder = os.path.dirname(folder)
    try:
        os.chown(".", _NOBODY, _NOBODY)
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    except OSError:
        pass  # It is not root, or the sandbox has one user only.


def host() -> None:
    """The answer runs in a child, so that its death is reported at once. Both end with the sandbox."""
    calls, results = _open_pipe(_CALLS), _open_pipe(_RESULTS)
    if os.fork() == 0:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        _leave_root()
        _serve(calls, results)
        os._exit(0)
    os.wait()
    _send(results, {"error": "SystemExit: it ended its own process"})


# The judge


class _Answer:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._calls, self._results = _open_pipe(_CALLS), _open_pipe(_RESULTS)
        for descriptor in (self._calls, self._results):
            os.set_blocking(descriptor, False)

    def wait_for_host(self) -> None:
        try:
            self._exchange(b"", _HOST_START_TIMEOUT)
        except AnswerError:
            raise AnswerError(NO_HOST, "the process that runs the answer did not start") from None

    def ask(self, *request: Any) -> Any:
        return self._exchange(json.dumps(request).encode() + b"\n", self._timeout)

    def function(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self.ask("call", name, encode(list(arguments)), encode(keywords))

    def _exchange(self, request: bytes, timeout: float) -> Any:
        deadline, received, unsent = time.monotonic() + timeout, bytearray(), memoryview(request)
        while not received.endswith(b"\n"):
            left = deadline - time.monotonic()
            if left <= 0:
                raise AnswerError(TIMED_OUT, f"no result in {timeout:g} s")
            readable, writable, _ = select.select([self._results], [self._calls] if unsent else [], [], left)
            try:
                if writable:
                    unsent = unsent[os.write(self._calls, unsent) :]
                if readable:
                    received += os.read(self._results, 1 << 20)
            except BlockingIOError:
                continue
            if len(received) > _MAX_MESSAGE:
                raise AnswerError(FAILED, "the result is too large")
        try:
            reply = json.loads(received)
            if "error" in reply:
                raise AnswerError(FAILED, f"the answer raised {reply['error']}"[:600])
            return decode(reply["value"])
        except Exception:
            raise AnswerError(FAILED, "the answer's result cannot be read") from None


def _close(got: float, expected: float) -> bool:
    return abs(got - expected) <= 1e-6 * max(1, abs(expected))


def _same_value(got: Any, expected: Any) -> bool:
    """`expected` came from JSON, which has no tuples and only strings as keys."""
    if isinstance(expected, list):
        return isinstance(got, (list, tuple)) and len(got) == len(expected) and all(map(_same_value, got, expected))
    if isinstance(expected, dict) and isinstance(got, dict):
        got = {str(key): item for key, item in got.items()}
        return got.keys() == expected.keys() and all(_same_value(got[key], expected[key]) for key in got)
    if isinstance(expected, float) and isinstance(got, (int, float)):
        return got == expected or _close(got, expected)
    return bool(got == expected)


def _same_word(got: str, expected: str) -> bool:
    try:
        return got == expected or ("." in expected and _close(float(got), float(expected)))
    except ValueError:
        return False


def _same_output(got: str, expected: str) -> bool:
    lines = [[line.split() for line in text.strip().splitlines()] for text in (got, expected)]
    return len(lines[0]) == len(lines[1]) and all(
        len(ours) == len(theirs) and all(map(_same_word, ours, theirs))
        for ours, theirs in zip(*lines)  # noqa: B905 (Python 3.9 has no strict)
    )


def _run_tests(tests: dict[str, Any], sources: list[str], answer: _Answer) -> None:
    if tests["kind"] == "stdio":
        for number, (stdin, expected) in enumerate(tests["cases"], start=1):
            if not _same_output(answer.ask("run", sources[-1], stdin), expected):
                raise AnswerError(FAILED, f"case {number}: wrong output")
        return
    answer.ask("load", *sources)
    if tests["kind"] == "calls":
        for number, (arguments, accepted) in enumerate(tests["cases"], start=1):
            got = answer.function(tests["functions"][0])(*arguments)
            if not any(_same_value(got, expected) for expected in accepted):
                raise AnswerError(FAILED, f"case {number}: wrong result")
        return
    names: dict[str, Any] = {"__name__": "tests"}
    try:
        exec(tests["preamble"], names)
        script = compile(tests["script"], "tests.py", "exec")
    except Exception as error:
        raise AnswerError(BROKEN, f"its tests do not load: {error!r}") from None
    names.update({name: answer.function(name) for name in tests["functions"]})
    exec(script, names)


def judge(path: str) -> None:
    with open(path, encoding="utf-8") as file:
        job = json.load(file)
    # Where the grader shares the agent's file system, this happens before the answer has run at all.
    os.remove(path)
    verdict_stream = os.dup(1)
    os.dup2(2, 1)
    answer = _Answer(job["timeout"])
    try:
        answer.wait_for_host()
        try:
            compile(job["sources"][-1], "answer.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
            raise AnswerError(UNPARSABLE, f"{type(error).__name__}: {error}") from None
        _run_tests(job["tests"], job["sources"], answer)
        verdict, why = PASSED, "all tests passed"
    except AnswerError as error:
        verdict, why = error.verdict, error.why
    except Exception as error:
        verdict, why = FAILED, f"a test failed: {type(error).__name__}: {error}"[:600]
    _send(verdict_stream, [verdict, why])


if __name__ == "__main__":
    getattr(sys, "set_int_max_str_digits", int)(0)
    judge(sys.argv[1]) if sys.argv[1:] else host()
