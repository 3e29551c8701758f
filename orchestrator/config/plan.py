"""Everything about a run that can be read and checked before Ray starts."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandloop.actors.engines.settings import ENGINES
from sandloop.actors.envs.catalog import SETTING_OWNERS
from sandloop.actors.envs.loading import LoadedEnvironment
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import BadInputError
from sandloop.actors.modeling.settings import ModelSettings
from sandloop.actors.plugins import resolve
from sandloop.actors.records import Task
from sandloop.actors.sandboxes.backends import refuse_exposing_network
from sandloop.actors.sandboxes.catalog import HOST_NETWORK, entry_for
from sandloop.actors.sandboxes.needs import Skipped
from sandloop.actors.sandboxes.settings import BACKENDS
from sandloop.orchestrator.config import Config, refuse_budget_without_price
from sandloop.orchestrator.config.ray_environment import joins_a_cluster
from sandloop.orchestrator.config.sections import EvalSettings
from sandloop.orchestrator.config.skipping import find_skipped, needs_router, refuse_if_none_left, summary, without
from sandloop.orchestrator.tasks.hub import HUB_NAME
from sandloop.orchestrator.tasks.loading import COPY_MARK, is_on_the_hub, load_tasks, own_held_out_tasks
from sandloop.orchestrator.tasks.pass_rates import by_pass_rate
from sandloop.orchestrator.tasks.stored_tasks import renamed

log = logging.getLogger("sandloop")

# The api engine fills these in, and could not read the answer if they were set otherwise.
_OWN_REQUEST_FIELDS = ("model", "messages", "tools", "stream", "n")


@dataclass(frozen=True)
class Plan:
    """A run's checked settings and its loaded tasks. The driver makes it once, before any actor starts."""

    config: Config
    """With each `env.kind` resolved."""
    train_tasks: list[Task]
    eval_tasks: list[Task]
    highest_rewards: Mapping[str, float] = field(default_factory=dict)
    """By `Task.environment`."""
    unread: tuple[str, ...] = ()
    """The Hub datasets that a dry run left where they are."""
    skipped: tuple[Skipped, ...] = ()
    """The tasks that cannot run on their backend. They are in neither list."""
    has_engines: bool = True
    """False for a service whose clients all bring their own servers."""

    def skipped_in_words(self) -> list[str]:
        return summary(self.skipped, len(self.train_tasks) + len(self.eval_tasks))

    def tasks_of(self, source: str) -> list[Task]:
        return [task for task in self.train_tasks + self.eval_tasks if task.environment == source]


Split = Callable[[Config], tuple[list[Task], list[Task]]]
"""One environment's tasks to train on, and those to evaluate."""


def plan_training(config: Config, download: bool = True) -> Plan:
    if config.rollout.temperature == 0:
        raise BadInputError(
            "rollout.temperature: must be above 0 for training, or a group's episodes would all be equal."
        )
    _refuse_engine_without_tokens(config)
    if config.engine.traits.weights == "external":
        raise BadInputError("engine.kind: sandloop cannot update a server's weights. Train with vllm or transformers.")
    _check_model(config, needed=True)
    return _plan(config, _split_for_training, download)


def _refuse_engine_without_tokens(config: Config) -> None:
    if not config.engine.traits.has_tokens:
        raise BadInputError(
            f"engine.kind: the {config.engine.kind} engine's episodes have no tokens, so they cannot be trained on. "
            "Run `sandloop eval`, and fine-tune on what `sandloop export` makes of it."
        )


def _split_for_training(config: Config) -> tuple[list[Task], list[Task]]:
    tasks = _tasks(config)
    if not config.eval.every:
        return tasks, []
    held_out = _separate_held_out(config)
    if held_out:
        return tasks, held_out
    return hold_out(tasks, config.eval)


def plan_evaluation(config: Config, download: bool = True) -> Plan:
    if config.engine.traits.has_tokens:
        _check_model(config, needed=config.engine.traits.needs_model_name)
    else:
        _check_hosted_model(config)
    return _plan(config, _split_for_evaluation, download)


def _split_for_evaluation(config: Config) -> tuple[list[Task], list[Task]]:
    held_out = _separate_held_out(config)
    if held_out:
        return [], held_out
    tasks = _tasks(config)
    if config.eval.held_out_only:
        _, tasks = hold_out(tasks, config.eval)
    if not tasks:
        raise BadInputError(
            f"eval.held_out_only: {config.tasks.path} has too few tasks for a share of {config.eval.held_out_share} to "
            "hold one. Raise eval.held_out_share, or turn eval.held_out_only off."
        )
    return [], tasks


def plan_service(config: Config) -> Plan:
    """None of its tasks is for a learner of ours."""
    _refuse_engine_without_tokens(config)
    _check_model(config, needed=config.engine.traits.needs_model_name)
    return _plan(config, lambda part: ([], _tasks(part)))


def plan_serving(config: Config, download: bool = True) -> Plan:
    """Clients may bring their servers and their tasks, so it needs neither a model nor tasks of its own."""
    _refuse_engine_without_tokens(config)
    has_engines = bool(config.model.name) or config.engine.kind != "auto"
    _check_model(config, needed=has_engines and config.engine.traits.needs_model_name)
    plan = _plan(config, lambda part: ([], _tasks(part) if part.tasks.path else []), download)
    parts = plan.config.parts()
    for name, part in parts.items():
        if not plan.tasks_of(name) and not plan.unread:
            # Its kind is settled as if by a task that a client has brought.
            kind = "terminal" if part.env.stated_kind == "auto" else part.env.stated_kind
            parts[name], _ = _with_environment(_with_kind(part, kind), trains=False)
    return replace(plan, config=plan.config.with_parts(parts), has_engines=has_engines)


def with_env_kind(config: Config, tasks: Sequence[Task]) -> Config:
    """Resolves an `env.kind` of `auto`, and refuses the tasks and settings that are not for that environment."""
    kind = config.env.stated_kind
    if kind == "auto":
        kind = tasks[0].kind
    refuse_tasks_of_another_kind(config.env.model_copy(update={"kind": kind}), tasks)
    return _with_kind(config, kind)


def refuse_tasks_of_another_kind(env: EnvSettings, tasks: Sequence[Task]) -> None:
    kind = env.kind
    one_of_each_kind = {task.kind: task for task in tasks}
    for task in one_of_each_kind.values():
        if not env.takes(task.kind):
            raise BadInputError(
                f"env.kind: the run's environment is {kind}, but task {task.id} is for {task.kind}. Change env.kind, "
                "or give each kind of task its own [[environments]]."
            )
    for task in tasks:
        if not task.messages and env.traits.needs_prompt:
            raise BadInputError(
                f"Task {task.id} has no prompt. Its row has values only in {', '.join(task.data)}. "
                'Add a "prompt" or "messages" column, or fill in any column that is null.'
            )


def _with_kind(config: Config, kind: str) -> Config:
    env = config.env.model_copy(update={"kind": kind})
    for name, owner in SETTING_OWNERS.items():
        if getattr(env, name) and name not in env.traits.own_settings:
            raise BadInputError(
                f"env.{name}: it is for the {owner} environment, and env.kind is {kind}. Remove it, or change env.kind."
            )
    return config.model_copy(update={"env": env})


def with_backend_for(config: Config, environment: LoadedEnvironment) -> Config:
    if environment.needs_sandbox:
        return config
    return config.model_copy(update={"sandbox": config.sandbox.model_copy(update={"backend": "none"})})


def refuse_unreachable_gateway(config: Config) -> None:
    if not needs_router(config):
        return
    backend = config.sandbox.backend
    network = config.sandbox.network
    gateway = config.gateway
    if network is False or (network is None and not entry_for(backend).online):
        value = f'"{HOST_NETWORK}"' if entry_for(backend).exposes_machine else "true"
        raise BadInputError(f"sandbox.network: must be {value} for an agent on {backend}, to reach the gateway.")
    if entry_for(backend).own_loopback and not gateway.public_url and gateway.host in ("127.0.0.1", "localhost", "::1"):
        raise BadInputError(
            f"gateway.public_url: not set, and {backend} sandboxes cannot reach this machine's loopback. Give the "
            "address at which they reach gateway.host and gateway.port."
        )


def _plan(config: Config, split: Split, download: bool = True) -> Plan:
    if ":" in config.engine.kind:
        resolve("engine.kind", config.engine.kind, ENGINES)
    for setting, own in (("grpo.algorithm", config.grpo.algorithm), ("grpo.sampler", config.grpo.sampler)):
        if ":" in own:
            resolve(setting, own, {})
    if config.engine.traits.needs_url and not config.engine.url:
        server = "the vLLM server" if config.engine.traits.has_tokens else "the API, which usually ends with /v1"
        raise BadInputError(f"engine.url: not set. Give the address of {server}.")
    if config.environments and config.eval.path:
        raise BadInputError(
            "eval.path: with [[environments]], each is evaluated on a share of its own tasks. Remove it, and set "
            "eval.held_out_share."
        )
    all_train_tasks: list[Task] = []
    all_eval_tasks: list[Task] = []
    unread: list[str] = []
    all_skipped: list[Skipped] = []
    parts = {}
    highest_rewards = {}
    for name, given in config.parts().items():
        left_on_the_hub = [] if download else _hub_datasets(given)
        unread += left_on_the_hub
        part = _with_default_tasks(given)
        try:
            train_tasks, eval_tasks = ([], []) if left_on_the_hub else split(part)
            parts[name], highest_rewards[name] = _checked(part, train_tasks, eval_tasks)
            # After the split, so that the held-out tasks are the same whichever evaluation chooses.
            train_tasks = by_pass_rate(train_tasks, part.tasks, name, highest_rewards[name])
            train_tasks = _of_environment(name, train_tasks)
            eval_tasks = _of_environment(name, eval_tasks)
            # After the split, so that the same tasks are held out on every backend.
            skipped = find_skipped(parts[name], train_tasks + eval_tasks, joins_a_cluster())
            left = without(skipped, train_tasks or eval_tasks)
            refuse_if_none_left(left, skipped, "train on" if train_tasks else "run")
        except BadInputError as error:
            raise BadInputError(f"environment {name}: {error}" if name else str(error)) from None
        all_train_tasks += without(skipped, train_tasks)
        all_eval_tasks += without(skipped, eval_tasks)
        all_skipped += skipped
    return Plan(
        config.with_parts(parts), all_train_tasks, all_eval_tasks, highest_rewards, tuple(unread), tuple(all_skipped)
    )


def _hub_datasets(config: Config) -> list[str]:
    paths = (config.tasks.path, config.tasks.folders or "", config.eval.path or "")
    return [path for path in paths if is_on_the_hub(path)]


def _of_environment(name: str, tasks: list[Task]) -> list[Task]:
    """The only environment of a run has no name, and leaves its tasks' ids as they are."""
    if not name:
        return tasks
    return [renamed(task, f"{name}/{task.id}", environment=name) for task in tasks]


def _checked(config: Config, train_tasks: list[Task], eval_tasks: list[Task]) -> tuple[Config, float]:
    """One environment's settings with its kind and backend resolved, and its highest reward."""
    if ":" in config.sandbox.backend:
        resolve("sandbox.backend", config.sandbox.backend, BACKENDS)
    refuse_exposing_network(config.sandbox)
    refuse_unreachable_gateway(config)
    if not train_tasks + eval_tasks:
        return config, 1.0
    return _with_environment(with_env_kind(config, train_tasks + eval_tasks), trains=bool(train_tasks))


def _with_environment(config: Config, trains: bool) -> tuple[Config, float]:
    # On a cluster, only the workers' nodes need to have the agent.
    environment = LoadedEnvironment(config.env.model_copy(update={"agent_path": None} if joins_a_cluster() else {}))
    if environment.needs_sandbox and config.sandbox.budget_usd and entry_for(config.sandbox.backend).makes_sandboxes:
        refuse_budget_without_price(config.sandbox)
    if trains and config.grpo.advantage == "maxrl" and environment.lowest_reward < 0:
        raise BadInputError(
            f"grpo.advantage: maxrl divides by the mean reward, so it cannot take rewards down to "
            f"{environment.lowest_reward:g}. Use centered or standard, or rewards from 0."
        )
    return with_backend_for(config, environment), environment.highest_reward


def _with_default_tasks(config: Config) -> Config:
    default = config.env.traits.default_tasks
    if config.tasks.path or not default:
        return config
    return config.model_copy(update={"tasks": config.tasks.model_copy(update={"path": default})})


def _tasks(config: Config) -> list[Task]:
    if not config.tasks.path:
        raise BadInputError("tasks.path: not set. Give a task file, a folder, a Hub dataset, or builtin:shell.")
    return load_tasks(config.tasks, config.env.takes_plain_rows)


def _separate_held_out(config: Config) -> list[Task]:
    if not config.eval.path:
        return own_held_out_tasks(config.tasks)
    settings = config.tasks.unchosen().model_copy(update={"path": config.eval.path, "split": config.eval.split})
    return load_tasks(settings, config.env.takes_plain_rows)


def _check_model(config: Config, needed: bool) -> None:
    name = config.model.name
    if not needed:
        return
    if not name:
        raise BadInputError("model.name: not set. Give a Hugging Face model name or a folder.")
    if Path(name).is_dir():
        if not Path(name, "config.json").is_file():
            raise BadInputError(f"model.name: {name} has no config.json, so it is not a Hugging Face model folder.")
    elif "/" in name and not HUB_NAME.fullmatch(name):
        raise BadInputError(f"model.name: {name}: no such folder.")


def _check_hosted_model(config: Config) -> None:
    if not config.model.name:
        raise BadInputError("model.name: not set. Give the name by which the API knows the model.")
    for name in _OWN_REQUEST_FIELDS:
        if name in config.engine.options:
            raise BadInputError(f"engine.options.{name}: sandloop sets this field of a request itself. Remove it.")
    if config.rollout.template_variables:
        log.warning(
            "rollout.template_variables has no effect, since an API applies its own template. "
            "A vLLM server takes them as engine.options.chat_template_kwargs."
        )


def refuse_unknown_model(model: ModelSettings) -> None:
    """Asks the Hub, unless it is a folder."""
    if not model.name or Path(model.name).is_dir():
        return
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model.name, "config.json", revision=model.revision)
    except Exception as error:  # The client's errors have no common base.
        reason = (str(error) or repr(error)).splitlines()[0]
        raise BadInputError(
            f"model.name: {model.name} is no folder, and the Hub gave no such model ({reason})."
        ) from None


def hold_out(tasks: Sequence[Task], settings: EvalSettings) -> tuple[list[Task], list[Task]]:
    """Tasks to train on, and held-out ones. The split goes by id alone, so every seed and file order gives the same."""
    ids = sorted({_original_id(task) for task in tasks}, key=_shuffled_order)
    count = min(int(len(ids) * settings.held_out_share), settings.max_tasks)
    chosen = set(ids[:count])
    train_tasks = [task for task in tasks if _original_id(task) not in chosen]
    held_out = [task for task in tasks if _original_id(task) in chosen]
    return train_tasks, held_out


def _shuffled_order(task_id: str) -> bytes:
    return hashlib.sha256(task_id.encode(errors="replace")).digest()


def _original_id(task: Task) -> str:
    original, mark, copy = task.id.rpartition(COPY_MARK)
    return original if mark and copy.isdigit() else task.id
