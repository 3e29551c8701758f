"""mason's flags, checked and completed: what to ask of Beaker, whether through beaker-py or through mason.py."""

import getpass
import logging
import os
import posixpath
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sandloop.actors.errors import BadInputError
from sandloop.actors.redaction import redact
from sandloop.actors.sandboxes.catalog import entry_for
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.launch.job import Job, JobDraft, as_tag, name_job
from sandloop.orchestrator.launch.sizing import serving_size, training_size
from sandloop.orchestrator.launch.variables import (
    check_hosts,
    check_name,
    needed_secrets,
    plain_variables,
    unnamed_server,
)
from sandloop.orchestrator.wire import KEY_VARIABLE

log = logging.getLogger("sandloop")

RESULTS = "/output"
# Where mason mounts weka, what it mounts, and the conventions of those clusters.
_WEKA_CLUSTERS = {
    f"ai2/{name}"
    for name in ("ceres", "holmes", "jupiter", "neptune", "prometheus", "rhea", "saturn", "titan", "triton")
}
_USUAL_BUCKETS = ("oe-adapt-default", "oe-training-default")
_WEKA_HOME = "/weka/oe-adapt-default/allennlp"
_INFINIBAND = {"NCCL_SOCKET_IFNAME": "ib", "NCCL_IB_HCA": "^=mlx5_bond_0"}
_SUBCONTAINERS = {"BEAKER_ALLOW_SUBCONTAINERS": "1", "BEAKER_SKIP_DOCKER_SOCKET": "1"}


@dataclass(frozen=True)
class BeakerRequest:
    """One Beaker experiment, with every default filled in. It holds no secret's value, so a dry run can print it."""

    job: Job
    command: str
    clusters: Sequence[str]
    hostnames: Sequence[str]
    workspace: str | None
    budget: str | None
    image: str
    description: str
    task_name: str
    priority: str
    preemptible: bool
    min_runtime: float | None
    timeout: float | None
    max_retries: int
    nodes: int
    gpus: int
    shared_memory: str
    buckets: Sequence[str]
    datasets: dict[str, str]
    """By the path of the mount."""
    variables: dict[str, str]
    site_variables: dict[str, str]
    """Defaults for the cluster, which mason sets by itself."""
    secrets: dict[str, str]
    """The names of Beaker's secrets, by variable."""
    usual_secrets: Sequence[str]
    """Variables that the run needs, and for which no secret was named."""


def beaker_request(draft: JobDraft, flags: Namespace) -> BeakerRequest:
    config = draft.config
    clusters = flags.cluster or os.environ.get("BEAKER_CLUSTER", "").replace(",", " ").split()
    # Hosts that are named need not be in the default cluster, so only --cluster says where they are.
    known_clusters = flags.cluster if flags.hostname else clusters
    has_weka = bool(known_clusters) and _WEKA_CLUSTERS.issuperset(known_clusters)
    job = name_job(draft, flags.runs_dir, _runs_dir(has_weka, flags.weka))
    buckets = _buckets(job, has_weka, flags)
    datasets = _datasets(flags.beaker_datasets)
    if flags.preemptible is False and flags.min_runtime is not None:
        raise BadInputError("--no-preemptible: past its --min_runtime, any job may be preempted. Leave one out.")
    preemptible = flags.preemptible or flags.min_runtime is not None
    _check_storage(job, [f"/weka/{bucket}" for bucket in buckets], datasets, preemptible)
    if draft.load_tests:
        nodes = flags.num_nodes or 1
        gpus = flags.gpus or 0
    elif draft.serves:
        nodes, gpus = serving_size(config, flags.num_nodes, flags.gpus)
        if preemptible and (len(flags.hostname) != 1 or not config.serve.port):
            log.warning("After a preemption the service may have another address. One --hostname keeps it.")
    else:
        nodes, gpus = training_size(config, flags.num_nodes, flags.gpus)
    variables = plain_variables(config, flags.env)
    secrets = _secrets(flags.secret)
    variables = {name: value for name, value in variables.items() if name not in secrets}
    podman = _needs_podman(config, variables)
    image = flags.image or os.environ.get("BEAKER_IMAGE", "")
    check_hosts(config, variables, flags.dry_run)
    if not clusters and (flags.mason or not flags.hostname):
        _missing("--cluster: not given, and BEAKER_CLUSTER is not set.", flags.dry_run)
    if not image:
        _missing("--image: not given, and BEAKER_IMAGE is not set. launch/build-image.sh makes one.", flags.dry_run)
    server = unnamed_server(config, variables | secrets)
    if server:
        _missing(f"sandbox.{server.key}: not set, nor is {server.variable}.", flags.dry_run)
    usual_secrets = needed_secrets(config, variables | secrets)
    if draft.serves and KEY_VARIABLE not in secrets:
        usual_secrets.append(KEY_VARIABLE)
    return BeakerRequest(
        job=job,
        command=job.command(["--podman"] if podman else []),
        clusters=clusters,
        hostnames=flags.hostname,
        workspace=flags.workspace or os.environ.get("BEAKER_WORKSPACE") or None,
        budget=flags.budget,
        image=image or "IMAGE",
        description=flags.description or f"sandloop: {job.name}",
        task_name=flags.task_name or job.tag,
        priority=flags.priority,
        preemptible=preemptible,
        min_runtime=flags.min_runtime,
        timeout=flags.timeout,
        max_retries=flags.max_retries,
        nodes=nodes,
        gpus=gpus,
        shared_memory=flags.shared_memory,
        buckets=buckets,
        datasets=datasets,
        variables=(_SUBCONTAINERS if podman else {}) | variables,
        site_variables=_site_variables(has_weka, nodes),
        secrets=secrets,
        usual_secrets=usual_secrets,
    )


def _needs_podman(config: Config, variables: Mapping[str, str]) -> bool:
    """Whether each node must start a container engine, since the run needs one and names none."""
    if "DOCKER_HOST" in variables:
        return False
    sandboxes = [part.sandbox for part in config.parts().values()]
    return any(entry_for(one.backend).needs_container_engine and not one.docker.hosts for one in sandboxes)


def _site_variables(has_weka: bool, nodes: int) -> dict[str, str]:
    if not has_weka:
        return {}
    variables = {"HF_HUB_CACHE": f"{_WEKA_HOME}/.cache/hub"}
    if nodes > 1:
        variables |= _INFINIBAND
    return variables


def _missing(problem: str, dry_run: bool) -> None:
    if not dry_run:
        raise BadInputError(problem)
    log.warning("%s A real launch needs it.", problem)


def _runs_dir(has_weka: bool, buckets: Sequence[str]) -> str:
    if not (has_weka or buckets):
        return RESULTS
    root = f"/weka/{buckets[0]}/sandloop" if buckets else f"{_WEKA_HOME}/deletable_checkpoint_states"
    try:
        return f"{root}/{as_tag(getpass.getuser())}"
    except (KeyError, OSError):
        raise BadInputError("--runs-dir: needed, since this user has no name to put in the default.") from None


def _buckets(job: Job, has_weka: bool, flags: Namespace) -> list[str]:
    usual = list(_USUAL_BUCKETS if has_weka else ())
    if flags.mason:
        for bucket in flags.weka:
            if bucket not in usual:
                raise BadInputError(f"--weka: mason.py cannot mount {bucket} on these clusters.")
        return usual
    for bucket in flags.weka:
        if not re.fullmatch(r"\w[\w.-]*", bucket):
            raise BadInputError(f"--weka: should be a bucket's name, such as {_USUAL_BUCKETS[0]}, not {bucket!r}.")
    buckets = list(dict.fromkeys([*usual, *flags.weka]))
    for key, given in {"run.dir": job.run_dir, **job.draft.paths}.items():
        path = posixpath.normpath(given)
        if not path.startswith("/weka/"):
            continue
        bucket = path.split("/")[2]
        if bucket not in buckets:
            log.warning("%s is %s, so the weka bucket %s is mounted. It must exist.", key, path, bucket)
            buckets.append(bucket)
    return buckets


def _datasets(given: Sequence[str]) -> dict[str, str]:
    for one in given:
        if not re.fullmatch(r"/[^:]*:[^:]+", one):
            raise BadInputError(f"--beaker_datasets: should be /MOUNT/PATH:DATASET, not {one!r}.")
    return dict(one.split(":") for one in given)


def _secrets(pairs: Sequence[str]) -> dict[str, str]:
    secrets = {}
    for pair in pairs:
        variable, equals, name = pair.partition("=")
        if not equals:
            name = variable
        if not name or redact(name) != name or name == os.environ.get(variable):
            raise BadInputError("--secret: should be VARIABLE=NAME, with the name of a Beaker secret, not its value.")
        secrets[check_name("--secret", variable)] = name
    return secrets


def _inside(path: str, folders: Iterable[str]) -> bool:
    return any(f"{posixpath.normpath(path)}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _check_storage(job: Job, lasting: Sequence[str], datasets: Iterable[str], preemptible: bool) -> None:
    """Each attempt of a job gets an empty results folder, so only weka can carry a checkpoint to the next."""
    if preemptible and not job.draft.load_tests:
        if not _inside(job.run_dir, lasting):
            if lasting:
                where = f"under {' or '.join(lasting)}"
            else:
                where = "on weka, with --weka BUCKET or a cluster that has it"
            lost = "results" if job.draft.serves else "training"
            raise BadInputError(
                f"run.dir: {job.run_dir} would not outlive this preemptible job, so each preemption would lose all "
                f"its {lost}. Put it {where}, or pass --no-preemptible and no --min_runtime."
            )
        if not job.draft.config.checkpoint.enabled and not job.draft.serves:
            raise BadInputError(
                "checkpoint.enabled: must be true for a preemptible job, or it could not resume. Turn it on, or pass "
                "--no-preemptible and no --min_runtime."
            )
    if not _inside(job.run_dir, [*lasting, RESULTS]):
        log.warning("run.dir: %s is neither on weka nor in %s, so it goes when the job ends.", job.run_dir, RESULTS)
    for key, path in job.draft.paths.items():
        if os.path.exists(os.path.expanduser(path)) and not _inside(path, [*lasting, *datasets]):
            log.warning("%s: %s is not sent. The image, weka or --beaker_datasets must have it.", key, path)
