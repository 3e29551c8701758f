"""`sandloop failures`: what went wrong in a run, how often, whose fault it was, and where.

`sandbox_died` leaves out deaths after an episode's last call, and those in replays that test whether a command kills
sandboxes. A host is a Docker engine, or what the backend's `host_of(sandbox_id)` returns, or else the worker's node.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sandloop.actors.records import Blame, Event, Outcome
from sandloop.actors.sandboxes.catalog import entry_for
from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.store.saved_run import ATTEMPT_OVER, Handlers, RunHistory, SavedRun, State

FATAL = "fatal"
INFRASTRUCTURE = "infrastructure"
POLICY = "policy"
TASK = "task"
CLASSES = (FATAL, INFRASTRUCTURE, POLICY, TASK)
HOSTS_ARE_WORKERS = (
    "The service does not say where its sandboxes run, so their failures count for the env worker's node. That node "
    "need not be at fault."
)

_OF_HOSTS = ("sandbox_died", "create_failed", "renew_failed", "sandbox_destroy_failed", "worker_lost")
_OTHER_EVENTS = (
    "replay_failed",
    "episode_restarted",
    "service_full",
    "lifetime_reached",
    "sweep_failed",
    "engine_lost",
    "ray_lost",
    "checkpoint_skipped",
    "stalled",
    "client_server_failed",
)
_OF_TASKS = ("task_set_aside", "batch_skipped")
_EVENTS = dict.fromkeys((*_OF_HOSTS, *_OTHER_EVENTS), INFRASTRUCTURE) | dict.fromkeys(_OF_TASKS, TASK)
_CLASS_OF_BLAME = {Blame.INFRA: INFRASTRUCTURE, Blame.POLICY: POLICY, Blame.TASK: TASK}
_CLASS_OF_OUTCOME = {str(one): _CLASS_OF_BLAME[one.blame] for one in Outcome if one.blame is not Blame.NONE}
_HOSTS_FAULT = (Outcome.STARVED, Outcome.HOST_DISK_FULL)
_DEFAULT_IMAGE = "(default)"
_WORST = 10
_MAX_TEXT = 300


@dataclass
class Kind:
    """How often one kind of failure happened."""

    count: int = 0
    rate: float | None = None
    """For each episode."""
    example: str = ""
    """The last one's message."""


@dataclass(frozen=True)
class Culprit:
    """A task, an image or a host, with its failures and their most common kind."""

    name: str
    failed: int
    of: int
    """Episodes for a task or an image; sandboxes that were asked for, for a host."""
    mostly: str
    last_command: str | None


@dataclass
class ClientFailures:
    """What went wrong for one client of a service. The counts of episodes are as in `Failures`."""

    episodes: int = 0
    cancelled: int = 0
    excluded: int = 0
    failed_rollouts: int = 0
    kinds: dict[str, int] = field(default_factory=dict)
    """Of the failures that belong to one of its episodes or rollouts, or to its server."""


@dataclass(frozen=True)
class Failures:
    """What went wrong in a run, over all its attempts. `sandloop failures --json` has one for each run."""

    name: str
    run_dir: str
    state: State
    attempts: int
    episodes: int
    """Episodes that came to an end. Those that the run cancelled are counted apart."""
    cancelled: int
    excluded: int
    recovered: int
    restarted: int
    """An episode counts in one of these three at most, by its final fate."""
    outcomes: dict[str, int]
    ended_by: dict[str, int]
    """By class, the episodes that it ended. For `fatal`, the attempts."""
    kinds: dict[str, dict[str, Kind]]
    """By class. One episode can meet several kinds, and one kind several times."""
    worst_tasks: list[Culprit]
    worst_images: list[Culprit]
    worst_hosts: list[Culprit]
    hosts_are_workers: bool
    unreadable_lines: int
    set_aside: dict[str, str]
    """Why each of these tasks was set aside, and not taken back."""
    clients: dict[str, ClientFailures]
    """Of a service, by name."""


def _wilson_lower_bound(failed: int, of: int) -> float:
    """The least that the true rate is likely to be. By it, 40 failures in 100 are worse than 1 in 1."""
    of = max(of, failed)
    z = 1.96
    return (failed + z * z / 2 - z * math.sqrt(failed * (of - failed) / of + z * z / 4)) / (of + z * z)


def _short(text: object) -> str:
    """A traceback says most at its end."""
    lines = str(text or "").strip().splitlines() or [""]
    return (lines[-1] if lines[0].startswith("Traceback") else " ".join(lines))[:_MAX_TEXT]


@dataclass
class _Ranking:
    """Tries, and failures by kind, for each task, each image or each host."""

    tries: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    failures: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def worst(self, commands: Mapping[str, str]) -> list[Culprit]:
        culprits = [
            Culprit(str(name), kinds.total(), self.tries[name], kinds.most_common(1)[0][0], commands.get(name))
            for name, kinds in self.failures.items()
        ]
        return sorted(culprits, key=lambda one: (-_wilson_lower_bound(one.failed, one.of), one.name))[:_WORST]


class FailureReader:
    """Counts `Failures` from the events that `SavedRun.scan` gives to its `handlers`. It serves one scan."""

    def __init__(self, run: SavedRun, owners: Owners, on_failure: Callable[[str, float], None] | None = None) -> None:
        """`owners` takes part in the same scan. `on_failure` gets each one's kind and time."""
        self._run = run
        self._owners = owners
        self._clients: defaultdict[str, ClientFailures] = defaultdict(ClientFailures)
        self._on_failure = on_failure
        self._kinds: dict[str, defaultdict[str, Kind]] = {name: defaultdict(Kind) for name in CLASSES}
        self._outcomes: defaultdict[str, int] = defaultdict(int)
        self._excluded = 0
        self._recovered = 0
        self._restarted = 0
        self._tasks = _Ranking()
        self._images = _Ranking()
        self._hosts = _Ranking()
        self._commands: dict[str, str] = {}
        self._set_aside: dict[str, str] = {}
        self._host_of_worker: dict[str | None, str] = {}
        self._host_of_episode: dict[str | None, str] = {}
        self._named_host: dict[str | None, str] = {}
        """By live sandbox, where its backend says which host it is on."""
        self._workers_with_named_hosts: set[str | None] = set()
        self._failed_creates: Counter[str | None] = Counter()
        self._unplaced: set[str | None] = set()
        """Backends that name no host for a sandbox."""

    @property
    def handlers(self) -> Handlers:
        return dict.fromkeys(_EVENTS, self._failed) | {
            "worker_started": self._worker_started,
            "sandbox_created": self._created,
            "sandbox_destroyed": self._destroyed,
            "episode_ended": self._ended,
            "task_taken_back": self._taken_back,
            "rollout_ended": self._rollout_ended,
            ATTEMPT_OVER: self._over,
        }

    def _count(self, group: str, name: str, event: Event, message: object) -> None:
        kind = self._kinds[group][name]
        kind.count += 1
        kind.example = _short(message)
        own = self._of_client(event)
        own.kinds[name] = own.kinds.get(name, 0) + 1
        if self._on_failure:
            self._on_failure(name, event["time"])

    def _of_client(self, event: Event) -> ClientFailures:
        """An event that concerns no client gets a record that is not kept."""
        if not self._owners.is_service or not (event.get("client") or event.get("episode_id")):
            return ClientFailures()
        return self._clients[str(event.get("client") or self._owners.of_episode(event["episode_id"]).client)]

    def _rollout_ended(self, event: Event) -> None:
        if event["status"] == "failed":
            self._of_client(event).failed_rollouts += 1
            self._count(INFRASTRUCTURE, "rollout_failed", event, event.get("detail"))

    def _over(self, event: Event) -> None:
        if event["state"] is not State.FINISHED:
            self._count(FATAL, f"run_{event['state']}", event, event["error"])
        # The next attempt uses the same ids for its episodes, and the same names for its workers.
        self._place_failed_creates()
        self._host_of_episode.clear()

    def _worker_started(self, event: Event) -> None:
        self._host_of_worker[event["worker"]] = event["host"]

    def _created(self, event: Event) -> None:
        host = event.get("host")
        if host:
            self._named_host[event["sandbox_id"]] = host
            self._workers_with_named_hosts.add(event.get("worker"))
        else:
            self._unplaced.add(event.get("backend"))
        host = host or self._host_of_worker.get(event.get("worker"))
        if host:
            self._host_of_episode[event["episode_id"]] = host
            self._hosts.tries[host] += 1

    def _destroyed(self, event: Event) -> None:
        self._named_host.pop(event["sandbox_id"], None)

    def _taken_back(self, event: Event) -> None:
        self._set_aside.pop(event["task_id"], None)

    def _failed(self, event: Event) -> None:
        name = event["event"]
        self._count(_EVENTS[name], name, event, event.get("error") or event.get("phase"))
        if name == "episode_restarted" and event.get("last_command"):
            self._commands[event["task_id"]] = _short(event["last_command"])
        if name == "task_set_aside":
            self._set_aside[event["task_id"]] = _short(event.get("error"))
        if name == "create_failed":
            self._failed_creates[event.get("worker")] += 1
        elif name in _OF_HOSTS:
            self._blame_host(self._host_of(event), name)

    def _blame_host(self, host: str | None, kind: str) -> None:
        if host:
            self._hosts.failures[host][kind] += 1

    def _host_of(self, event: Event) -> str | None:
        """By the time that a death is counted, its episode may have a new sandbox elsewhere."""
        return (
            event.get("sandbox_host")
            or self._named_host.get(event.get("sandbox_id"))
            or self._host_of_episode.get(event.get("episode_id"))
            or self._host_of_worker.get(event.get("worker"))
        )

    def _place_failed_creates(self) -> None:
        """On the worker's host, unless its sandboxes are known to run elsewhere."""
        for worker, count in self._failed_creates.items():
            host = self._host_of_worker.get(worker)
            if host and worker not in self._workers_with_named_hosts:
                self._hosts.failures[host]["create_failed"] += count
                self._hosts.tries[host] += count
        self._failed_creates.clear()

    def _ended(self, event: Event) -> None:
        outcome = event["outcome"]
        task = event["task_id"]
        image = event.get("image") or _DEFAULT_IMAGE
        self._outcomes[outcome] += 1
        own = self._of_client(event)
        if outcome == "cancelled":
            own.cancelled += 1
            return
        own.episodes += 1
        self._tasks.tries[task] += 1
        self._images.tries[image] += 1
        recovered = event.get("recoveries")
        restarted = event.get("restarts")
        if event["reward"] is None:
            self._excluded += 1
            own.excluded += 1
        elif restarted:
            self._restarted += 1
        elif recovered:
            self._recovered += 1
        if outcome in _CLASS_OF_OUTCOME:
            group = _CLASS_OF_OUTCOME[outcome]
            # The prefix tells an outcome from an event of the same name, which counts tries or workers.
            kind = outcome if group == POLICY else f"excluded_{outcome}"
            self._count(group, kind, event, event.get("detail"))
            if event.get("last_command"):
                self._commands[task] = _short(event["last_command"])
            if outcome in _HOSTS_FAULT:
                self._blame_host(self._host_of_episode.get(event["episode_id"]), kind)
        # One that a resume went on with has lost no sandbox. Older journals do not say.
        elif (recovered or restarted) and event.get("deaths") != 0:
            kind = "sandbox_died"
        else:
            return
        self._tasks.failures[task][kind] += 1
        self._images.failures[image][kind] += 1

    def result(self, history: RunHistory) -> Failures:
        self._place_failed_creates()
        outcomes = Counter(self._outcomes)
        cancelled = outcomes.pop("cancelled", 0)
        ended_by = dict.fromkeys(CLASSES, 0) | {FATAL: sum(kind.count for kind in self._kinds[FATAL].values())}
        for outcome in outcomes.keys() & _CLASS_OF_OUTCOME:
            ended_by[_CLASS_OF_OUTCOME[outcome]] += outcomes[outcome]
        episodes = outcomes.total()
        kinds = {
            group: {
                name: Kind(kind.count, kind.count / episodes if episodes else None, kind.example)
                for name, kind in sorted(found.items(), key=lambda item: -item[1].count)
            }
            for group, found in self._kinds.items()
        }
        # Where no create succeeded, only the settings name the backend.
        created = self._unplaced or self._workers_with_named_hosts
        unplaced = self._unplaced if created else {self._run.setting("sandbox.backend")}
        entries = [entry_for(backend or "") for backend in unplaced]
        return Failures(
            name=self._run.name,
            run_dir=str(self._run.path),
            state=history.state,
            attempts=len(history.attempts),
            episodes=episodes,
            cancelled=cancelled,
            excluded=self._excluded,
            recovered=self._recovered,
            restarted=self._restarted,
            outcomes=dict(outcomes.most_common()),
            ended_by=ended_by,
            kinds=kinds,
            worst_tasks=self._tasks.worst(self._commands),
            worst_images=self._images.worst({}),
            worst_hosts=self._hosts.worst({}),
            hosts_are_workers=any(entry.makes_sandboxes and not entry.local for entry in entries),
            unreadable_lines=history.unreadable_lines,
            set_aside=self._set_aside,
            clients=dict(sorted(self._clients.items())),
        )


def failures(run: SavedRun) -> Failures:
    owners = Owners(run)
    reader = FailureReader(run, owners)
    return reader.result(run.scan(owners.handlers, reader.handlers))
