"""The `sandloop` command: arguments in, an exit status out. It imports nothing heavy until a command needs it."""

import argparse
import contextlib
import json
import logging
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

from sandloop.orchestrator.cli.commands import Overrides, Result
from sandloop.orchestrator.cli.parser import build_parser

# The commands that go on in a new process when Ray is lost.
_SUPERVISED = ("training:train", "training:evaluate", "training:grpo_fast", "serving:serve")


def _split_overrides(argv: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], Overrides]:
    """Takes the dotted settings out of a command line, and leaves the rest for the parser."""
    rest = []
    overrides = {}
    words = iter(argv)
    for word in words:
        key, has_value, value = word.removeprefix("--").partition("=")
        if word.startswith("--") and "." in key:
            given = value if has_value else next(words, None)
            if given is None or (not has_value and given.startswith("--")):
                parser.error(f"--{key} needs a value")
            overrides[key] = given
        elif word == "-c":
            rest.append(word)
            command = next(words, None)
            if command is not None:
                # The space keeps the parser from taking a shell command for a flag.
                rest.append(f" {command}" if command.startswith("-") else command)
        else:
            rest.append(word)
    return rest, overrides


@contextlib.contextmanager
def _reserved_stdout() -> Iterator[TextIO]:
    """Libraries and child processes print too. They get stderr, so that stdout holds only the result."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", errors="replace") as stdout:
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)


def _suggest_setting(flag: str) -> str:
    """The end of the message about an unknown flag, if it has the name of a setting."""
    from sandloop.orchestrator.config import sections

    name = flag.removeprefix("--").partition("=")[0].replace("-", "_")
    keys = [f"{section}.{field}" for section, model in sections().items() for field in model.model_fields]
    meant = [key for key in keys if key.endswith(f".{name}") or key in (f"{name}.name", f"{name}.path")]
    if not meant:
        return ""
    return f". Did you mean {' or '.join(f'--{key}' for key in meant)}? Settings are --section.key VALUE"


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    rest, overrides = _split_overrides(sys.argv[1:] if argv is None else argv, parser)
    arguments, unknown = parser.parse_known_args(rest)
    if "grpo_fast_flags" in arguments:
        arguments.grpo_fast_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{_suggest_setting(unknown[0])}")
    try:
        # A program that calls this with arguments is not ours to fork.
        return _run(arguments, overrides, supervised=argv is None and arguments.function in _SUPERVISED)
    except KeyboardInterrupt as interrupt:
        return int(getattr(interrupt, "exit_status", 130))
    except BrokenPipeError:
        return 1


def _run(arguments: argparse.Namespace, overrides: Overrides, supervised: bool) -> int:
    from sandloop.actors.errors import BadInputError, RayLostError, RunError
    from sandloop.actors.redaction import redact
    from sandloop.orchestrator.cluster.supervisor import hand_over, supervise
    from sandloop.orchestrator.telemetry.progress import LogHandler, printable

    log = logging.getLogger("sandloop")
    log.handlers = [LogHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    with _reserved_stdout() as stdout:
        try:
            status = supervise() if supervised else None
            if status is not None:
                return status
            command = pkgutil.resolve_name(f"sandloop.orchestrator.cli.commands.{arguments.function}")
            sys.path.append(os.getcwd())  # For the user's own package.module:Name.
            result: Result = command(arguments, overrides)
        except (BadInputError, RunError, OSError) as error:
            if isinstance(error, RayLostError):
                hand_over(error)
            message = redact(str(error))
            print(f"error: {printable(message)}", file=sys.stderr)
            if arguments.json:
                print(json.dumps({"error": message}), file=stdout)
            if isinstance(error, RayLostError):
                return os.EX_TEMPFAIL
            return 2 if isinstance(error, BadInputError) else 1
        print(json.dumps(result.fields) if arguments.json else printable(result.text), file=stdout)
    return 0 if result.ok else result.failure_status
