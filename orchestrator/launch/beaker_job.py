"""Makes an experiment's spec and submits it, both with beaker-py."""

import logging
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import beaker
from beaker import exceptions
from beaker.common import to_nanoseconds

from sandloop.actors.errors import BadInputError, RunError
from sandloop.orchestrator.launch.beaker_request import RESULTS, BeakerRequest
from sandloop.orchestrator.launch.deadline import within
from sandloop.orchestrator.wire import KEY_VARIABLE

log = logging.getLogger("sandloop")

_START_TOGETHER = timedelta(minutes=30)
_POLL = 5.0
_REFUSALS = (exceptions.BeakerClientError, exceptions.BeakerPermissionsError)


@dataclass(frozen=True)
class Submitted:
    """An experiment that Beaker has accepted, with the spec that it was sent."""

    id: str
    url: str
    spec: beaker.BeakerExperimentSpec


def _nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else to_nanoseconds(timedelta(seconds=seconds))


def _context(request: BeakerRequest) -> beaker.BeakerTaskContext:
    priority = beaker.BeakerJobPriority[request.priority]
    if request.min_runtime is not None:
        return beaker.BeakerTaskContext(
            priority=priority, min_runtime=_nanoseconds(request.min_runtime), auto_resume=True
        )
    # The older field leaves the minimum runtime to the cluster, as mason does. Beaker refuses the two together.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return beaker.BeakerTaskContext(priority=priority, preemptible=request.preemptible)


def experiment_spec(request: BeakerRequest, usual_secrets: Mapping[str, str]) -> beaker.BeakerExperimentSpec:
    secrets = {**usual_secrets, **request.secrets}
    variables = request.site_variables | request.variables
    several = request.nodes > 1
    if request.hostnames:
        constraints = beaker.BeakerConstraints(hostname=list(request.hostnames))
    else:
        constraints = beaker.BeakerConstraints(cluster=list(request.clusters))
    task = beaker.BeakerTaskSpec(
        name=request.task_name,
        image=beaker.BeakerImageSource(beaker=request.image),
        command=["/bin/bash", "-c"],
        arguments=[request.command],
        context=_context(request),
        constraints=constraints,
        env_vars=[
            *(beaker.BeakerEnvVar(name, value=value) for name, value in variables.items() if name not in secrets),
            *(beaker.BeakerEnvVar(name, secret=secret) for name, secret in secrets.items()),
        ],
        datasets=[
            *(beaker.BeakerDataMount.new(f"/weka/{bucket}", weka=bucket) for bucket in request.buckets),
            *(beaker.BeakerDataMount.new(path, beaker=dataset) for path, dataset in request.datasets.items()),
        ],
        result=beaker.BeakerResultSpec(RESULTS),
        resources=beaker.BeakerTaskResources(gpu_count=request.gpus, shared_memory=request.shared_memory),
        host_networking=True,
        replicas=request.nodes,
        leader_selection=several,
        propagate_failure=several or None,
        propagate_preemption=several or None,
        synchronized_start_timeout=to_nanoseconds(_START_TOGETHER) if several else None,
        timeout=_nanoseconds(request.timeout),
    )
    return beaker.BeakerExperimentSpec(
        description=request.description,
        tasks=[task],
        budget=request.budget,
        retry=beaker.BeakerRetrySpec(allowed_task_retries=request.max_retries),
    )


def _find_secrets(client: beaker.Beaker, request: BeakerRequest) -> dict[str, str]:
    """Looked up before the job waits in a queue. As with mason, the user's own comes before the workspace's."""
    in_workspace = {secret.name for secret in client.secret.list()}
    user = client.user_name
    for variable, name in request.secrets.items():
        if name not in in_workspace:
            raise BadInputError(f"--secret {variable}: the workspace has no secret of the name that you gave.")
    found = {}
    for variable in (*request.usual_secrets, "HF_TOKEN"):
        if f"{user}_{variable}" in in_workspace:
            found[variable] = f"{user}_{variable}"
        elif variable in in_workspace:
            found[variable] = variable
        elif variable == KEY_VARIABLE:
            raise BadInputError(
                f"The service needs a key, and the workspace has no secret {variable}, nor {user}_{variable}. Write "
                f"one with `beaker secret write`, or name another with --secret {variable}=NAME."
            )
        elif variable in request.usual_secrets:
            log.warning(
                "The job gets no %s: the workspace has no secret of that name, nor %s_%s.", variable, user, variable
            )
    return found


def _connect(request: BeakerRequest) -> beaker.Beaker:
    workspace = {"default_workspace": request.workspace} if request.workspace else {}
    return beaker.Beaker.from_env(check_for_upgrades=False, **workspace)


def _host_of_leader(client: beaker.Beaker, experiment_id: str) -> str | None:
    """None while it waits for a node."""
    workload = client.workload.get(experiment_id)
    # Each replica is a task.
    leaders = [task for task in workload.experiment.tasks if not task.system_details.replica_group_details.rank]
    job = client.workload.get_latest_job(workload, task=leaders[0]) if leaders else None
    node_id = job.assignment_details.node_id if job else ""
    return client.node.get(node_id).hostname if node_id else None


def wait_for_host(request: BeakerRequest, experiment_id: str, patience: float) -> str | None:
    """The name of the first replica's node, if it gets one in time. The job is submitted, so nothing is raised."""
    deadline = time.monotonic() + patience

    def ask() -> str | None:
        with _connect(request) as client:
            while True:
                host = _host_of_leader(client, experiment_id)
                if host or time.monotonic() + _POLL > deadline:
                    return host
                time.sleep(_POLL)

    try:
        return within(patience, ask, f"no answer in {patience:g} s")
    except (RunError, exceptions.BeakerError, exceptions.RpcError, exceptions.RequestException) as error:
        log.warning("Beaker does not say where the job runs: %s", error)
        return None


def submit(request: BeakerRequest, patience: float) -> Submitted:
    name = request.job.new_id()

    def create() -> Submitted:
        with _connect(request) as client:
            spec = experiment_spec(request, _find_secrets(client, request))
            workload = client.experiment.create(spec=spec, name=name)
            return Submitted(workload.experiment.id, client.workload.url(workload), spec)

    unsure = f"Look for the experiment {name} before you launch again."
    try:
        return within(patience, create, f"Beaker gave no answer in {patience:g} s. {unsure}")
    except exceptions.BeakerConfigurationError as error:
        raise BadInputError(f"Beaker: {error}. Set BEAKER_TOKEN, or log in with Beaker's own command.") from None
    except exceptions.BeakerWorkspaceNotSet:
        raise BadInputError("--workspace: not given, BEAKER_WORKSPACE is not set, and you have no default.") from None
    except exceptions.BeakerWorkspaceNotFound as error:
        raise BadInputError(f"--workspace: Beaker has no workspace {error}.") from None
    except exceptions.RpcError as error:
        raise RunError(f"Beaker: {error.details()}") from None
    except (exceptions.BeakerError, exceptions.RequestException) as error:
        # beaker-py raises the bare base class for the other 4xx answers.
        if isinstance(error, _REFUSALS) or type(error) is exceptions.BeakerError:
            raise BadInputError(f"Beaker refused the job: {error}") from None
        raise RunError(f"Beaker: {error}. {unsure}") from None
