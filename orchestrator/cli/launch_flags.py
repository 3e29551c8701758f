"""The flags of `sandloop launch`, with those of a load test.

mason's are shown with its underscores, and sandloop's own with hyphens.
"""

from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable
from typing import Any, NamedTuple

_REPEATED: dict[str, Any] = {"action": "append", "default": []}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_PRIORITIES = ("low", "normal", "high", "urgent", "immediate")
_MAX_SECONDS = 10 * 365 * 86400
_NAMES = (
    "run.name names the run folder, the wandb run and the sandboxes' app tag. A run that you rename with --run.name "
    "does not reuse the config's sandbox.app, and its folder goes beside the config's run.dir. --run.dir and "
    "--sandbox.app always win."
)
_VARIABLES = (
    "If the run needs them, this shell's OPEN_SANDBOX_DOMAIN, MODAL_ENVIRONMENT, DOCKERHUB_USERNAME and "
    "WANDB_{ENTITY,PROJECT,TAGS,BASE_URL} are sent too. A setting or --env that looks like a secret is refused."
)
_JSON = "In --json, several app tags are joined by commas, and a service has service_url."


class LoadFlag(NamedTuple):
    """A flag of `sandloop loadtest`, which `launch` takes too and passes on to the job."""

    name: str
    metavar: str
    default: str | None
    summary: str

    @property
    def field(self) -> str:
        """Its name in the parsed arguments, and in `Load`."""
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def help(self) -> str:
        return f"{self.summary} (default: {self.default})" if self.default else self.summary


LOAD_FLAGS = (
    LoadFlag(
        "--episodes", "N", None, "how many to run (default: 4 x pool.size, or no limit with --duration or --waves)"
    ),
    LoadFlag("--duration", "S", None, "stop after this long, such as 90 or 20m"),
    LoadFlag("--waves", "N", None, "stop halfway through wave N; a wave is pool.size episodes"),
    LoadFlag("--ramp", "S", "0", "start the slots one by one over this long, such as an episode's length"),
    LoadFlag("--turns", "N", "4", "commands in an episode"),
    LoadFlag("--think", "S", "0", "how long the scripted model takes for a reply"),
    LoadFlag("--max-create-p95", "S", "30", "fail if the p95 create time after the first wave is above this"),
    LoadFlag("--max-failure-rate", "SHARE", "0.02", "fail if a larger share of creates or episodes fails"),
)


def add_in_both_spellings(parser: _ActionsContainer, name: str, **options: Any) -> None:
    """sandloop writes hyphens, and mason and grpo_fast underscores. Help and errors show only `name`."""
    words = name.removeprefix("--")
    spellings = dict.fromkeys([name, "--" + words.replace("-", "_"), "--" + words.replace("_", "-")])
    action = parser.add_argument(*spellings, **options)
    action.option_strings = [name]


def _seconds(text: str) -> float:
    from pydantic import TypeAdapter, ValidationError

    from sandloop.actors.settings import Delay

    try:
        seconds: float = TypeAdapter(Delay).validate_python(text)
    except ValidationError:
        raise ArgumentTypeError(f"should be a duration such as 90m, not {text!r}") from None
    if seconds > _MAX_SECONDS:
        raise ArgumentTypeError(f"{text} is more than ten years")
    return seconds


def _seconds_with_unit(text: str) -> float:
    """Beaker's tools disagree on whether a bare number is seconds or nanoseconds."""
    seconds = _seconds(text)
    if not text.strip()[-1].isalpha():
        raise ArgumentTypeError(f"needs a unit, as in {text}s, {text}m or {text}h")
    return seconds


def _count(least: int, most: int = 10_000) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"should be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return count


def _flag(parser: _ActionsContainer, name: str, metavar: str, summary: str, **options: Any) -> None:
    if isinstance(options.get("default"), str | int):
        summary += " (default: %(default)s)"
    add_in_both_spellings(parser, name, metavar=metavar, help=summary, **options)


def _switch(parser: _ActionsContainer, name: str, summary: str, action: str = "store_true", **options: Any) -> None:
    add_in_both_spellings(parser, name, help=summary, action=action, **options)


def _add_job_flags(job: ArgumentParser) -> None:
    job.usage = "%(prog)s CONFIG [FLAG]..."
    job.add_argument("config", metavar="CONFIG", help="a TOML file or built-in recipe; it travels with the job")
    _switch(job, "--dry-run", "print what would be sent, and send nothing")
    _switch(job, "--serve", "run `sandloop serve` in place of training, and print its address")
    _switch(job, "--no-wait", "return once the job is submitted")
    _flag(job, "--runs-dir", "FOLDER", "a folder on the cluster; the run folder is FOLDER/<run.name>")
    _flag(job, "--env", "NAME=VALUE", "a variable for the job; may be repeated", **_REPEATED)
    _flag(job, "--submit-timeout", "S", "how long the server may take to answer", type=_seconds, default="5m")


def _add_load_flags(job: ArgumentParser) -> None:
    load = job.add_argument_group(
        "load tests", "With --loadtest, the job runs `sandloop loadtest` in the subfolders 1 to N, and trains nothing."
    )
    _flag(load, "--loadtest", "N", "how many load tests run side by side", type=_count(1))
    _flag(load, "--environment", "NAME", "which of the config's [[environments]] they use")
    for flag in LOAD_FLAGS:
        _flag(load, flag.name, flag.metavar, flag.help)


def add_ray_flags(ray: ArgumentParser) -> None:
    _add_job_flags(ray)
    default_address = "RAY_API_SERVER_ADDRESS, else an http RAY_ADDRESS, else http://127.0.0.1:8265"
    _flag(ray, "--address", "URL", f"the job server (default: {default_address})")
    _flag(ray, "--working-dir", "FOLDER", "upload this folder of your modules and tasks, and run in the copy")
    _flag(ray, "--secret", "NAME", "send this shell's variable without printing it; may be repeated", **_REPEATED)
    _add_load_flags(ray)
    ray.add_argument_group("the run folder", f"By default it is ~/sandloop-runs/NAME on the head. {_NAMES}")
    ray.add_argument_group(
        "variables",
        f"{_VARIABLES} With --serve, SANDLOOP_API_KEY is sent as with --secret, or else must be set on the head. "
        "Ray expands $NAME in a variable's value on the node.",
    )
    ray.add_argument_group("output", f"{_JSON} A job that was followed has status and exit_code.")


def add_beaker_flags(beaker: ArgumentParser) -> None:
    _add_job_flags(beaker)
    _flag(beaker, "--weka", "BUCKET", "mount these at /weka/BUCKET; the first holds the run folder", **_SEVERAL)
    _switch(beaker, "--no-preemptible", "undo --preemptible", action="store_false", dest="preemptible", default=None)
    _flag(beaker, "--mason", "PATH", "submit through this mason.py, or a command such as 'uv run python mason.py'")
    mason = beaker.add_argument_group("mason's flags")
    _flag(mason, "--cluster", "NAME", "where the job may run (default: BEAKER_CLUSTER)", **_SEVERAL)
    _flag(mason, "--hostname", "NAME", "the only hosts on which it may run", **_SEVERAL)
    _flag(mason, "--workspace", "NAME", "where the experiment goes (default: BEAKER_WORKSPACE, else your own default)")
    _flag(mason, "--budget", "NAME", "the account that pays (default: the workspace's)")
    _flag(mason, "--image", "NAME", "a Beaker image with sandloop in it (default: BEAKER_IMAGE)")
    _flag(mason, "--description", "TEXT", "the experiment's description (default: from run.name)")
    _flag(mason, "--task_name", "NAME", "the name of its task (default: from run.name)")
    _flag(mason, "--priority", "LEVEL", "one of %(choices)s", choices=_PRIORITIES, default="normal")
    _switch(mason, "--preemptible", "the job may be preempted, and then resumes", default=None)
    _flag(mason, "--min_runtime", "DURATION", "preemptible only after this long, such as 8h", type=_seconds_with_unit)
    _flag(mason, "--timeout", "DURATION", "Beaker ends the job after this long", type=_seconds_with_unit)
    _flag(mason, "--max_retries", "N", "how often a failed job starts again", type=_count(0), default=0)
    _flag(mason, "--num_nodes", "N", "how many nodes (default: as few as the run fits on)", type=_count(1))
    _flag(mason, "--gpus", "N", "GPUs on each node (default: as few as the run needs)", type=_count(0))
    _flag(mason, "--shared_memory", "SIZE", "shared memory on each node", default="10.24gb")
    _flag(mason, "--secret", "VARIABLE=NAME", "set a variable from a Beaker secret; may be repeated", **_REPEATED)
    _flag(mason, "--beaker_datasets", "PATH:DATASET", "datasets to mount", **_SEVERAL)
    for name in ("--pure_docker_mode", "--no_auto_dataset_cache"):
        _switch(mason, name, "accepted for mason's sake; sandloop always works this way")
    _add_load_flags(beaker)
    beaker.add_argument_group(
        "the run folder",
        "By default it is /weka/BUCKET/sandloop/LOGIN/NAME with --weka, or else "
        "/weka/oe-adapt-default/allennlp/deletable_checkpoint_states/LOGIN/NAME on Ai2's clusters with weka, or else "
        f"/output/NAME. LOGIN is your user name on this machine. A preemptible job needs a folder on weka. {_NAMES}",
    )
    beaker.add_argument_group(
        "the nodes",
        "A node has up to 8 GPUs by default. On Ai2's clusters with weka, the job gets mason's two buckets, Hub cache "
        "and InfiniBand variables. With --hostname, pass --cluster too, since BEAKER_CLUSTER then turns on none of "
        "these. With the docker backend, each node starts Podman unless sandbox.docker.hosts is set.",
    )
    beaker.add_argument_group(
        "variables",
        f"{_VARIABLES} For each credential, the job gets the secret <your Beaker name>_VARIABLE if that exists, and "
        "otherwise VARIABLE, which is also what a dry run shows.",
    )
    beaker.add_argument_group(
        "with --mason",
        "The beaker extra is not needed. mason mounts only its own buckets, and may be too old for --min_runtime. "
        "A backend's secret must have its variable's name, or be given with --secret.",
    )
    beaker.add_argument_group("output", f"{_JSON} A submitted experiment has id and url.")


def add_node_flags(node: ArgumentParser) -> None:
    summary = "a bash command for the first replica; several run side by side"
    node.add_argument("-c", dest="commands", metavar="CMD", required=True, action="append", help=summary)
    _flag(node, "--sweep", "RUN", "a run folder whose sandboxes are destroyed at the end; may be repeated", **_REPEATED)
    _flag(node, "--config-text", "TOML", "a config, which the commands find in the file $SANDLOOP_CONFIG")
    _switch(node, "--podman", "start Podman's service on this node, for the docker backend")
    _flag(node, "--wait-for-nodes", "S", "how long the cluster may take to form", type=_seconds, default="30m")
    _flag(node, "--grace", "S", "how long the commands may take to end after a signal", type=_seconds, default="7m")
    node.add_argument_group(
        "how a job ends",
        "On SIGTERM, the other nodes stay up while the commands save. They exit with 0 once the first has ended, or "
        "has been silent for two minutes. A node exits with 1 if its Ray or Podman dies, or if only the sweep failed.",
    )
