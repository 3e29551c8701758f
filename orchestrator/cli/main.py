"""The `sandloop` command: arguments in, an exit status out. It imports nothing heavy until a command needs it."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, NoReturn, TextIO

from orchestrator.cli import grpo_fast, launch, reading

_EPILOG = """\
Any setting can follow as --section.key VALUE, for example --run.steps 5 --sandbox.backend nono.
`sandloop train CONFIG --dry-run` prints the settings.
Exit status: 0 fine, 1 ran and failed, 2 bad input."""


class _Parser(argparse.ArgumentParser):
    """A command with a `foreign_help` default takes another program's flags. It gets them unread, as `foreign`."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def format_help(self) -> str:
        foreign_help = self.get_default("foreign_help")
        return super().format_help() + (f"\n{foreign_help()}" if foreign_help else "")


def _parser() -> argparse.ArgumentParser:
    form: dict[str, Any] = {
        "epilog": _EPILOG,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = _Parser(
        prog="sandloop", description="Train language-model agents on rollouts that run in sandboxes.", **form
    )
    parser.add_argument("--version", action="version", version=version("sandloop"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, **form)
        sub.add_argument("--json", action="store_true", help="print one JSON object on stdout, and nothing else there")
        return sub

    for name, summary in (("train", "Train a model."), ("eval", "Run a model on tasks, with no learner.")):
        sub = command(name, summary)
        sub.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file, quickstart, or quickstart-multiturn")
        sub.add_argument("--dry-run", action="store_true", help="check and print the settings without starting Ray")
    check = command("check", "Test that each task's reference solution passes, and that doing nothing fails.")
    play = command("play", "Be the agent: run commands in a task's sandbox, then submit.")
    for sub in (check, play):
        sub.add_argument("tasks", metavar="TASKS", help="a task file, folder or archive, a Hub dataset, or a CONFIG")
    play.add_argument("--task", metavar="ID", help="which task (default: the first)")
    source = play.add_mutually_exclusive_group()
    source.add_argument(
        "-c", dest="commands", action="append", default=[], metavar="CMD", help="a turn; may be repeated"
    )
    source.add_argument("--answer", metavar="FILE", help="the answer to a code task")
    source.add_argument("--episode", metavar="ID", help="replay an episode that is stored in --run.dir")
    doctor = command("doctor", "Test each step of the way to a sandbox and back, and say how to mend a failing one.")
    janitor = command("janitor", "List or destroy sandboxes by app or run. With neither, it lists sandbox.app's.")
    load = command("loadtest", "Run scripted episodes through the real pool and backend, and judge the service.")
    load.add_argument("--episodes", metavar="N", help="how many (default: four times pool.size, unless --duration)")
    load.add_argument("--duration", metavar="S", help="for how long; nothing is created after it")
    load.add_argument("--turns", default="4", metavar="N", help="commands in an episode (%(default)s)")
    load.add_argument("--think", default="0", metavar="S", help="the time that a reply takes (%(default)s)")
    load.add_argument("--max-create-p95", default="30", metavar="S", help="to pass, after the ramp (%(default)s)")
    load.add_argument("--max-failure-rate", default="0.02", metavar="SHARE", help="likewise (%(default)s)")
    for sub in (doctor, janitor, load):
        sub.add_argument("config", nargs="?", metavar="CONFIG", help="a TOML file or built-in recipe")
    for sub in (check, play, doctor, janitor, load):
        sub.add_argument("--environment", metavar="NAME", help="which of the config's [[environments]]")
    doctor.add_argument(
        "--egress", default="example.com:443", metavar="HOST:PORT", help="what the sandbox tries to reach (%(default)s)"
    )
    janitor.add_argument("--run", metavar="RUN", help="a run's id, or its folder, whose settings then apply")
    janitor.add_argument("--app", metavar="NAME", help="every sandbox of this app, those of live runs too")
    janitor.add_argument("--dry-run", action="store_true", help="list them, and destroy nothing")
    reading.add_commands(command)

    launch.add_commands(command)

    grpo_fast.add_commands(command)
    return parser


def _split_overrides(argv: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], dict[str, str]]:
    rest, overrides = [], {}
    words = iter(argv)
    for word in words:
        key, has_value, value = word.removeprefix("--").partition("=")
        if word.startswith("--") and "." in key:
            given = value if has_value else next(words, None)
            if given is None or (not has_value and given.startswith("--")):
                parser.error(f"--{key} needs a value")
            overrides[key] = given
        elif word == "-c" and (command := next(words, None)) is not None:
            rest += ["-c", " " * command.startswith("-") + command]  # It may look like a flag.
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    rest, overrides = _split_overrides(sys.argv[1:] if argv is None else argv, parser)
    arguments, foreign = parser.parse_known_args(rest)
    if foreign and "foreign_help" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(foreign)}")
    arguments.foreign = foreign
    try:
        return _run(arguments, overrides)
    except KeyboardInterrupt as interrupt:
        return int(getattr(interrupt, "exit_status", 130))
    except BrokenPipeError:
        return 1


def _run(arguments: argparse.Namespace, overrides: dict[str, str]) -> int:
    from actors.errors import BadInputError, RunError
    from actors.redaction import redact
    from orchestrator.cli.commands import COMMANDS
    from orchestrator.telemetry.progress import LogHandler, printable

    log = logging.getLogger("sandloop")
    log.handlers, log.propagate = [LogHandler()], False
    log.setLevel(logging.INFO)
    sys.path.append(os.getcwd())  # For the user's own package.module:Name.
    with _reserved_stdout() as stdout:
        try:
            result = (getattr(arguments, "handler", None) or COMMANDS[arguments.command])(arguments, overrides)
        except (BadInputError, RunError, OSError) as error:
            print(f"error: {printable(message := redact(str(error)))}", file=sys.stderr)
            if arguments.json:
                print(json.dumps({"error": message}), file=stdout)
            return 2 if isinstance(error, BadInputError) else 1
        print(json.dumps(result.fields) if arguments.json else printable(result.text), file=stdout)
    return 0 if result.ok else result.failure_status
