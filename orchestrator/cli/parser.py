"""Every command and its flags. It imports only the standard library, so that `--help` answers at once."""

from argparse import SUPPRESS, ArgumentParser
from importlib.metadata import version
from typing import Any, NoReturn

from sandloop.orchestrator.cli.launch_flags import (
    LOAD_FLAGS,
    add_beaker_flags,
    add_in_both_spellings,
    add_node_flags,
    add_ray_flags,
)

_STATUS = "Exit status: 0 fine, 1 ran and failed, 2 bad input."
_SETTINGS = (
    "Any setting can follow as --section.key VALUE, such as --sandbox.backend nono. "
    "`sandloop train quickstart --dry-run` prints the settings."
)
_FLAT_PRICE = "For a flat price, pass --sandbox.usd_per_hour with what one sandbox costs."


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def format_help(self) -> str:
        if self.get_default("grpo_fast_flags") is None:
            return super().format_help()
        from sandloop.orchestrator.compat.grpo_fast.reference import help_text

        return f"{super().format_help()}\n{help_text()}"


class _Commands:
    """The words that may follow a parser's own: the commands of `sandloop`, or the targets of `launch`."""

    def __init__(self, parser: ArgumentParser, metavar: str) -> None:
        self._choices = parser.add_subparsers(title=f"{metavar.lower()}s", required=True, metavar=metavar)

    def add(self, name: str, function: str | None, summary: str, more: str = _SETTINGS) -> ArgumentParser:
        """`function` runs the command, and is written `module:name` within `cli/commands`."""
        parser = self._choices.add_parser(name, help=summary, description=summary, epilog=f"{more} {_STATUS}")
        # With a default, that of `launch ray` would undo a --json before `ray`.
        parser.add_argument(
            "--json", action="store_true", default=SUPPRESS, help="print one JSON object, and nothing else, on stdout"
        )
        parser.set_defaults(function=function)
        return parser


def build_parser() -> ArgumentParser:
    """What it parses has `function`, which names the command's code. Dotted settings must be taken out first."""
    parser = _Parser(
        prog="sandloop",
        description="Train language-model agents on episodes that run in sandboxes.",
        epilog=f"Start with `sandloop train quickstart`. `sandloop COMMAND --help` has each one's flags. {_STATUS}",
    )
    parser.add_argument("--version", action="version", version=version("sandloop"))
    parser.set_defaults(json=False)
    commands = _Commands(parser, "COMMAND")
    _add_runs(commands)
    _add_task_tools(commands)
    _add_images(commands)
    _add_service_tools(commands)
    _add_readers(commands)
    _add_export(commands)
    _add_dashboard(commands)
    _add_launch(commands)
    _add_grpo_fast(commands)
    return parser


def _add_config(parser: ArgumentParser, summary: str = "a TOML file, quickstart or quickstart-multiturn") -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=summary)


def _add_environment(parser: ArgumentParser) -> None:
    parser.add_argument("--environment", metavar="NAME", help="which of the config's [[environments]] to use")


def _add_runs(commands: _Commands) -> None:
    train = commands.add("train", "training:train", "Train a model. The same command resumes the run.")
    evaluate = commands.add("eval", "training:evaluate", "Score a model on tasks. The same command continues it.")
    serve = commands.add("serve", "serving:serve", "Serve rollouts to other trainers over HTTP, until it is stopped.")
    for parser in (train, evaluate, serve):
        _add_config(parser)
        parser.add_argument("--dry-run", action="store_true", help="check and print the settings, and start nothing")


def _add_task_tools(commands: _Commands) -> None:
    check = commands.add(
        "check", "tasks:check", "Test tasks: the reference solution must pass, and idling and cheats must fail."
    )
    play = commands.add(
        "play",
        "tasks:play",
        "Be the agent: run commands in a task's sandbox, then submit.",
        f"Without -c, --answer or --episode, it reads from stdin. {_SETTINGS}",
    )
    for parser in (check, play):
        parser.add_argument("tasks", metavar="TASKS", help="a task file, folder or archive, a Hub dataset, or a config")
        _add_environment(parser)
    check.add_argument("--task", action="append", default=[], metavar="ID", help="only this task; may be repeated")
    play.add_argument("--task", metavar="ID", help="which task (default: the first)")
    actions = play.add_mutually_exclusive_group()
    actions.add_argument(
        "-c", dest="commands", action="append", default=[], metavar="CMD", help="one turn's command; may be repeated"
    )
    actions.add_argument("--answer", metavar="FILE", help="the answer to a code task")
    actions.add_argument("--episode", metavar="ID", help="replay an episode that is stored in --run.dir")


def _add_images(commands: _Commands) -> None:
    more = "`sandloop images ACTION --help` has each one's flags."
    actions = _Commands(commands.add("images", None, "Build, list or remove the images of tasks.", more), "ACTION")
    build = actions.add("build", "images:build", "Build or pull the images of tasks. The same command resumes it.")
    listing = actions.add("list", "images:list_", "List this machine's images and failed builds, or those of TASKS.")
    prune = actions.add("prune", "images:prune", "Remove this machine's images that are not in use, or those of TASKS.")
    for parser in (build, listing, prune):
        parser.add_argument("tasks", nargs="?", metavar="TASKS", help="as for `sandloop check`: tasks, or a config")
        parser.add_argument("--task", action="append", default=[], metavar="ID", help="only this task; may be repeated")
        _add_environment(parser)


def _add_service_tools(commands: _Commands) -> None:
    doctor = commands.add(
        "doctor", "sandboxes:doctor", "Test each step of the way to a sandbox, and say how to mend one that fails."
    )
    janitor = commands.add(
        "janitor",
        "sandboxes:janitor",
        "List or destroy the sandboxes of a run or an app.",
        f"Without --run or --app, it only lists those of sandbox.app. {_SETTINGS}",
    )
    loadtest = commands.add(
        "loadtest", "sandboxes:loadtest", "Put a sandbox service under the load of scripted episodes, and judge it."
    )
    for parser in (doctor, janitor, loadtest):
        _add_config(parser)
        _add_environment(parser)
    doctor.add_argument(
        "--egress",
        default="example.com:443",
        metavar="HOST:PORT",
        help="what the sandbox tries to reach (default: %(default)s)",
    )
    janitor.add_argument("--run", metavar="RUN", help="destroy this run's: its id, or its folder, whose settings apply")
    janitor.add_argument("--app", metavar="NAME", help="destroy all of this app's, those of live runs too")
    janitor.add_argument("--dry-run", action="store_true", help="list them, and destroy nothing")
    for flag in LOAD_FLAGS:
        loadtest.add_argument(flag.name, metavar=flag.metavar, default=flag.default, help=flag.help)


def _add_readers(commands: _Commands) -> None:
    cost = commands.add(
        "cost", "reports:cost", "Add up a run's sandbox-hours and dollars: used, idle and leaked.", _FLAT_PRICE
    )
    failures = commands.add(
        "failures", "reports:failures", "Count what went wrong in runs, by kind, task, image and host.", ""
    )
    report = commands.add(
        "report", "reports:report", "Write one HTML page about a run, or one that compares several.", _FLAT_PRICE
    )
    failures.add_argument("runs", nargs="+", metavar="RUN", help="run folders, which are shown side by side")
    cost.add_argument("run", metavar="RUN", help="a run folder, also that of a live or crashed run")
    report.add_argument("runs", nargs="+", metavar="RUN", help="run folders, also those of live or crashed runs")
    for parser in (cost, report):
        parser.add_argument("--pricing", choices=("on-demand", "spot"), help="use list prices, not the run's own")
    cost.add_argument("--cluster-usd-per-hour", metavar="USD", help="a flat price for all the sandboxes' nodes")
    report.add_argument(
        "--output",
        metavar="FILE",
        help="where to write the page (default: RUN/report.html or comparison.html)",
    )
    report.add_argument("--tokenizer", metavar="PATH", help="the model's folder or tokenizer.json, if it has moved")
    only = report.add_argument_group("which episodes", "With any of these, the default output is RUN/selection.html.")
    only.add_argument("--step", type=int, metavar="N", help="only those of this step")
    only.add_argument("--task", metavar="ID", help="only those of this task")
    only.add_argument("--outcome", metavar="NAME", help="only those with this outcome")
    only.add_argument("--client", metavar="NAME", help="only those of this client of a service")
    only.add_argument("--episode", metavar="ID", help="only this one, at its full length")


def _add_export(commands: _Commands) -> None:
    export = commands.add(
        "export", "export:export", "Write a run's episodes as chat rows for fine-tuning, or as ATIF trajectories.", ""
    )
    export.add_argument("runs", nargs="+", metavar="RUN", help="the folders of trainings or evaluations")
    export.add_argument(
        "--format", choices=("chat", "atif"), default="chat", help="a JSON Lines file (the default), or a folder"
    )
    export.add_argument("--output", metavar="PATH", help="where to write (default: RUN/chat.jsonl or RUN/atif)")
    export.add_argument("--force", action="store_true", help="replace an earlier export there")
    only = export.add_argument_group("which episodes", "Excluded and tampered ones are left out, unless by --outcome.")
    only.add_argument("--min-reward", type=float, metavar="X", help="only those with at least this reward")
    only.add_argument("--max-reward", type=float, metavar="X", help="only those with at most this reward")
    only.add_argument(
        "--task", action="append", default=[], metavar="ID", help="only this task, or a pattern; may be repeated"
    )
    only.add_argument(
        "--client", action="append", default=[], metavar="NAME", help="only this client of a service; may be repeated"
    )
    only.add_argument("--step", metavar="N", help="only this step, or a range such as 10-20 or 10-")
    only.add_argument(
        "--outcome", action="append", default=[], metavar="NAME", help="only this outcome; may be repeated"
    )
    only.add_argument(
        "--source",
        choices=("training", "evaluation", "all"),
        help="which of a training's episodes (default: training, so that held-out tasks stay held out)",
    )


def _add_dashboard(commands: _Commands) -> None:
    dashboard = commands.add(
        "dashboard",
        "reports:dashboard",
        "Save a view of the runs' metrics in their wandb project.",
        "--wandb.project NAME and --wandb.entity NAME say where.",
    )
    _add_config(dashboard, "a TOML file, for its [wandb] section")
    dashboard.add_argument("--name", default="sandloop", help="the view's name (default: %(default)s)")
    dashboard.add_argument("--replace", metavar="URL", help="put the panels in this saved view, in place of its own")
    dashboard.add_argument("--dry-run", action="store_true", help="print the panels, and send nothing")


def _add_launch(commands: _Commands) -> None:
    more = "`sandloop launch TARGET --help` has each one's flags."
    launch = commands.add("launch", None, "Submit a run to a Ray cluster or to Beaker.", more)
    targets = _Commands(launch, "TARGET")
    either = "A flag may be written with hyphens or underscores."
    epilog = f"{either} {_SETTINGS}"
    ray = targets.add("ray", "launch:ray", "Submit a run to a Ray cluster's job server, and follow it.", epilog)
    add_ray_flags(ray)
    beaker = targets.add("beaker", "launch:beaker", "Submit a run to Beaker.", epilog)
    add_beaker_flags(beaker)
    node = targets.add(
        "node", "launch:node", "On each replica of a job: form the Ray cluster, run the commands, then sweep."
    )
    node.epilog = f"{either} The first replica ends with its commands' exit status."
    add_node_flags(node)


def _add_grpo_fast(commands: _Commands) -> None:
    parser = commands.add(
        "grpo-fast", "training:grpo_fast", "Train from the flags and SWERL_* variables of open-instruct's grpo_fast.py."
    )
    parser.usage = "%(prog)s [--dry-run] [--json] FLAGS..."
    add_in_both_spellings(parser, "--dry-run", action="store_true", help="print the same run as TOML, and stop")
    # It gets every word that the parser does not know.
    parser.set_defaults(grpo_fast_flags=[])
