"""Every command and its flags. It imports only the standard library, so that `--help` answers at once."""

from argparse import SUPPRESS, ArgumentParser
from importlib.metadata import version
from typing import Any, NoReturn

from sandloop.orchestrator.cli.json_keys import JSON_KEYS
from sandloop.orchestrator.cli.launch_flags import (
    LOAD_FLAGS,
    add_beaker_flags,
    add_in_both_spellings,
    add_node_flags,
    add_ray_flags,
)

_STATUS = (
    "Progress goes to stderr, and the result to stdout. The exit status is 0 on success, 1 if the command ran and "
    "failed, 2 for bad input, 75 if Ray was lost, and 130 after Ctrl-C."
)
_SETTINGS = (
    "Any setting can follow as --section.key VALUE, such as --sandbox.backend nono. "
    "`sandloop train quickstart --dry-run` shows which there are."
)
_CONFIG = "a TOML file of settings, or a built-in recipe: quickstart or quickstart-multiturn"
_TASKS = "a task file, folder or archive, a Hub dataset, or a config or run folder that names the tasks"
_FLAT_PRICE = "For a flat price, pass --sandbox.usd_per_hour with what one sandbox costs."
_READS = "It reads any run, evaluation, load test or service, and exits with 0 even if that has failed."
_COST = (
    "A sandbox counts from its request to its end. GPUs, failed creates, and stray sandboxes that no episode held are "
    "not counted. An agent CLI is one long command, so all its time counts as used. `sandloop janitor` records no "
    "sweep, so a warning about leaks stays after you run it."
)
_FAILURES = (
    "The counts cover every start of the run, and one episode can meet several kinds of failure. The fatal kinds are "
    "run_failed (with a reason), run_interrupted (by a signal) and run_crashed (with no message). The other kinds are "
    "the names of events, rollout_failed and client_server_failed in a service, the outcomes that are the model's "
    "fault, and excluded_<outcome>, such as excluded_task_broken."
)
_REPORT = (
    "The page loads nothing and does not update itself. It lists about 20,000 episodes and holds about 10 MB of "
    "transcripts, so a larger run is sampled. A comparison counts the episodes that each run spent to reach the "
    "target, which is the highest held-out reward that all of them reached. Dropped groups count as spent, but "
    "evaluations and cancelled episodes do not, and a branch counts from 0."
)
_CHECK = (
    "A task is sound if its solution passes, while doing nothing and a few stock cheats fail. A task without a "
    "solution is at best unproven. The command fails if any task is broken, and says why. It warns if empty files or "
    "programs that only exit pass the tests, or if a git repository holds commits later than its HEAD."
)
_BUILD = (
    "The command fails if any image does, and keeps the log in the cache's logs/ folder. You can stop it at any time. "
    "The same command goes on from the last finished step, and retries the failures."
)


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
        output = parser.add_argument_group("output for scripts")
        json_help = "print the result as one JSON object"
        if function in JSON_KEYS:
            json_help += f". {JSON_KEYS[function]}"
        # With a default, that of `launch ray` would undo a --json before `ray`.
        output.add_argument("--json", action="store_true", default=SUPPRESS, help=json_help)
        parser.set_defaults(function=function)
        return parser


def build_parser() -> ArgumentParser:
    """What it parses has `function`, which names the command's code. Dotted settings must be taken out first."""
    parser = _Parser(
        prog="sandloop",
        description="Train language-model agents on episodes that run in sandboxes.",
        epilog=f"Start with `sandloop train quickstart`. `sandloop COMMAND --help` explains a command. {_STATUS}",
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


def _add_config(parser: ArgumentParser, summary: str = _CONFIG) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=summary)


def _add_environment(parser: ArgumentParser) -> None:
    parser.add_argument("--environment", metavar="NAME", help="which of the config's [[environments]] to use")


def _add_runs(commands: _Commands) -> None:
    train = commands.add("train", "training:train", "Train a model. Run it again to resume after a stop.")
    evaluate = commands.add("eval", "training:evaluate", "Score a model on tasks. Run it again to resume.")
    serve = commands.add("serve", "serving:serve", "Serve rollouts to other trainers over HTTP, until it is stopped.")
    for parser in (train, evaluate, serve):
        _add_config(parser)
        parser.add_argument(
            "--dry-run",
            action="store_true",
            help="check and print the settings and any skipped tasks, and start nothing; it does not read Hub "
            "datasets, test credentials or look for the engine's packages",
        )


def _add_task_tools(commands: _Commands) -> None:
    check = commands.add(
        "check",
        "tasks:check",
        "Check tasks: the solution must pass, and doing nothing or cheating must fail.",
        f"{_CHECK} {_SETTINGS}",
    )
    play = commands.add(
        "play",
        "tasks:play",
        "Try a task yourself: run commands in its sandbox, and see the reward.",
        "Without -c, --answer or --episode, it reads the commands or the answer from stdin. In a task with steps, "
        f"Ctrl-D submits a step. {_SETTINGS}",
    )
    for parser in (check, play):
        parser.add_argument("tasks", metavar="TASKS", help=_TASKS)
        _add_environment(parser)
    check.add_argument("--task", action="append", default=[], metavar="ID", help="only this task; may be repeated")
    play.add_argument("--task", metavar="ID", help="which task (default: the first)")
    actions = play.add_mutually_exclusive_group()
    actions.add_argument(
        "-c", dest="commands", action="append", default=[], metavar="CMD", help="run this as one turn; may be repeated"
    )
    actions.add_argument("--answer", metavar="FILE", help="a file with your answer to a code or maths task")
    actions.add_argument("--episode", metavar="ID", help="replay an episode that is stored in --run.dir")


def _add_images(commands: _Commands) -> None:
    more = "`sandloop images ACTION --help` explains an action."
    actions = _Commands(commands.add("images", None, "Build, list or remove the images of tasks.", more), "ACTION")
    build = actions.add(
        "build",
        "images:build",
        "Build or pull the images that tasks need and that are missing.",
        f"{_BUILD} {_SETTINGS}",
    )
    listing = actions.add(
        "list", "images:list_", "List this machine's images and failed builds. TASKS narrows the list."
    )
    prune = actions.add(
        "prune",
        "images:prune",
        "Remove the images that no run is using. With TASKS, remove only theirs.",
        f"It also clears the cached build steps, unless a build is running. {_SETTINGS}",
    )
    for parser in (build, listing, prune):
        parser.add_argument("tasks", nargs="?", metavar="TASKS", help=_TASKS)
        parser.add_argument("--task", action="append", default=[], metavar="ID", help="only this task; may be repeated")
        _add_environment(parser)


def _add_service_tools(commands: _Commands) -> None:
    doctor = commands.add(
        "doctor", "sandboxes:doctor", "Check that sandboxes work, step by step, and say how to fix what does not."
    )
    janitor = commands.add(
        "janitor",
        "sandboxes:janitor",
        "List or destroy the sandboxes that runs have left behind.",
        "Without --run or --app, it destroys nothing, and lists the sandboxes tagged with sandbox.app. For local "
        "backends it sees only its own machine. A resume removes the leftovers of the run's last five starts by "
        f"itself, unless the run folder is a copy or its file system has no locks. {_SETTINGS}",
    )
    loadtest = commands.add(
        "loadtest",
        "sandboxes:loadtest",
        "Run many scripted episodes, to see whether a sandbox service keeps up.",
        "A create's time includes its queueing, and both limits leave out the first wave. To measure throughput, pass "
        "--waves 3 and --ramp. In --json, window has the rate while the pool was full, and episodes_per_s includes the "
        f"start and the end. The settings in sandbox.faults make any backend slow or unreliable. {_SETTINGS}",
    )
    for parser in (doctor, janitor, loadtest):
        _add_config(parser)
        _add_environment(parser)
    doctor.add_argument(
        "--egress",
        default="example.com:443",
        metavar="HOST:PORT",
        help="the address with which the sandbox's network is tested (default: %(default)s)",
    )
    janitor.add_argument(
        "--run",
        metavar="RUN",
        help="destroy this run's sandboxes; give its folder, whose settings are then used, or its id",
    )
    janitor.add_argument(
        "--app", metavar="NAME", help="destroy every sandbox with this sandbox.app tag, even those of running jobs"
    )
    janitor.add_argument("--dry-run", action="store_true", help="list the sandboxes, and destroy none")
    for flag in LOAD_FLAGS:
        loadtest.add_argument(flag.name, metavar=flag.metavar, default=flag.default, help=flag.help)


def _add_readers(commands: _Commands) -> None:
    cost = commands.add(
        "cost",
        "reports:cost",
        "Show what a run's sandboxes cost, and how much of it was idle or leaked.",
        f"{_READS} {_COST} {_FLAT_PRICE}",
    )
    failures = commands.add(
        "failures",
        "reports:failures",
        "Count what went wrong in runs, by kind, task, image and host.",
        f"{_READS} {_FAILURES}",
    )
    report = commands.add(
        "report",
        "reports:report",
        "Write one HTML page about a run, or one that compares several.",
        f"{_READS} {_REPORT} {_FLAT_PRICE}",
    )
    failures.add_argument("runs", nargs="+", metavar="RUN", help="run folders, which are shown side by side")
    cost.add_argument("run", metavar="RUN", help="a run folder; the run may be going on or have crashed")
    report.add_argument("runs", nargs="+", metavar="RUN", help="run folders; the runs may be going on or have crashed")
    for parser in (cost, report):
        parser.add_argument(
            "--pricing",
            choices=("on-demand", "spot"),
            help="use these list prices in place of the price that the run recorded; spot is 30%% of GKE Autopilot's",
        )
    cost.add_argument(
        "--cluster-usd-per-hour", metavar="USD", help="what all the sandboxes' nodes together cost an hour"
    )
    report.add_argument(
        "--output",
        metavar="FILE",
        help="where to write the page (default: RUN/report.html, or comparison.html for several runs)",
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
    export.add_argument("runs", nargs="+", metavar="RUN", help="the folders of training runs, evaluations or services")
    export.add_argument(
        "--format",
        choices=("chat", "atif"),
        default="chat",
        help="chat (the default) writes a JSON Lines file, and atif a folder",
    )
    export.add_argument("--output", metavar="PATH", help="where to write (default: RUN/chat.jsonl or RUN/atif)")
    export.add_argument("--force", action="store_true", help="overwrite an earlier export")
    only = export.add_argument_group(
        "which episodes", "Excluded and tampered episodes are left out, unless --outcome names them."
    )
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
        help="which episodes of a training run to take (default: training, so that held-out tasks stay held out)",
    )


def _add_dashboard(commands: _Commands) -> None:
    dashboard = commands.add(
        "dashboard",
        "reports:dashboard",
        "Create a wandb dashboard for sandloop's metrics.",
        "--wandb.project NAME and --wandb.entity NAME say where it is saved.",
    )
    _add_config(dashboard, "a TOML file, for its [wandb] section")
    dashboard.add_argument("--name", default="sandloop", help="the view's name (default: %(default)s)")
    dashboard.add_argument("--replace", metavar="URL", help="replace the panels of this saved wandb view")
    dashboard.add_argument("--dry-run", action="store_true", help="print the panels, and send nothing")


def _add_launch(commands: _Commands) -> None:
    more = "`sandloop launch TARGET --help` lists a target's flags."
    launch = commands.add("launch", None, "Submit a run to a Ray cluster or to Beaker.", more)
    targets = _Commands(launch, "TARGET")
    either = "A flag may be written with hyphens or underscores."
    epilog = f"{either} {_SETTINGS}"
    ray = targets.add("ray", "launch:ray", "Submit a run to a Ray cluster's job server, and follow it.", epilog)
    add_ray_flags(ray)
    beaker = targets.add("beaker", "launch:beaker", "Submit a run to Beaker.", epilog)
    add_beaker_flags(beaker)
    node = targets.add(
        "node", "launch:node", "Run on each node of a job: join its Ray cluster, run the commands, and clean up."
    )
    node.epilog = f"{either} The first replica ends with its commands' exit status."
    add_node_flags(node)


def _add_grpo_fast(commands: _Commands) -> None:
    parser = commands.add(
        "grpo-fast", "training:grpo_fast", "Train from the flags and SWERL_* variables of open-instruct's grpo_fast.py."
    )
    parser.usage = "%(prog)s [--dry-run] [--json] FLAGS..."
    add_in_both_spellings(
        parser, "--dry-run", action="store_true", help="print these flags as a sandloop config, and start nothing"
    )
    # It gets every word that the parser does not know.
    parser.set_defaults(grpo_fast_flags=[])
