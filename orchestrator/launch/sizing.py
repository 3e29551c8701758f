"""How many nodes and GPUs a job asks for."""

import itertools
import math

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.config import Config

_GPUS_A_NODE = 8


def _engines_with_own_gpus(config: Config) -> int:
    return config.engine.count if config.engine.traits.has_model and not config.engine.share_gpu else 0


def _fits(config: Config, nodes: int, gpus: int) -> bool:
    """As the run places them: first the learners, packed unless they have a layout, then each engine on one node."""
    count = config.learner.count
    learners = config.learner.per_node or [min(gpus, count - first) for first in range(0, count, gpus)]
    if len(learners) > nodes or max(learners) > gpus:
        return False
    parallel = config.engine.tensor_parallel
    engines_beside_learners = sum((gpus - taken) // parallel for taken in learners)
    engines_on_other_nodes = (nodes - len(learners)) * (gpus // parallel)
    return engines_beside_learners + engines_on_other_nodes >= _engines_with_own_gpus(config)


def _gpus_needed(config: Config) -> int:
    return config.learner.count + _engines_with_own_gpus(config) * config.engine.tensor_parallel


def _fewest_nodes(config: Config, gpus: int) -> int:
    """If no number of such nodes fits the run, as many as have enough GPUs in all, for the error to start from."""
    needed = _gpus_needed(config)
    at_least = max(math.ceil(needed / gpus), len(config.learner.per_node))
    return next((nodes for nodes in range(at_least, needed + 1) if _fits(config, nodes, gpus)), at_least)


def _fewest_gpus(config: Config, nodes: int) -> int:
    at_least = math.ceil(_gpus_needed(config) / nodes)
    return next(gpus for gpus in itertools.count(at_least) if _fits(config, nodes, gpus))


def serving_size(config: Config, nodes: int | None, gpus: int | None) -> tuple[int, int]:
    """As `training_size`. A service has no learner, and no engine either if its clients all bring their servers."""
    engine = config.engine
    on_cpus = config.run.device == "cpu" or (gpus == 0 and config.run.device == "auto")
    if on_cpus or not config.model.name or not engine.traits.has_model:
        return nodes or 1, gpus or 0
    each = engine.tensor_parallel
    engines_a_node = (_GPUS_A_NODE if gpus is None else gpus) // each
    nodes = nodes or math.ceil(engine.count / max(engines_a_node, 1))
    least = math.ceil(engine.count / nodes) * each
    problem = f"the service needs {engine.count * each} GPUs (engine.count {engine.count})"
    _refuse_too_few(f"{problem}, which is {least} on each of {nodes} nodes", least, gpus)
    return nodes, gpus or least


def training_size(config: Config, nodes: int | None, gpus: int | None) -> tuple[int, int]:
    """The nodes, and the GPUs of each. What was not given is the least that fits the run."""
    spread = config.learner.per_node
    if nodes and nodes < len(spread):
        raise BadInputError(f"--num_nodes is {nodes}, but learner.per_node puts learners on {len(spread)} nodes.")
    if config.run.device == "cpu" or (gpus == 0 and config.run.device == "auto"):
        return nodes or len(spread) or 1, gpus or 0
    nodes = nodes or _fewest_nodes(config, gpus or _GPUS_A_NODE)
    least = _fewest_gpus(config, nodes)
    layout = f"learner.count {config.learner.count}, engine.count {config.engine.count}"
    if config.engine.tensor_parallel > 1:
        layout += f", each with {config.engine.tensor_parallel} GPUs of one node"
    problem = f"the run needs {_gpus_needed(config)} GPUs ({layout}), which is {least} on each of {nodes} nodes"
    _refuse_too_few(problem, least, gpus)
    return nodes, gpus or least


def _refuse_too_few(problem: str, least: int, gpus: int | None) -> None:
    if gpus is not None and gpus < least:
        raise BadInputError(f"--gpus: {problem}, not {gpus}.")
    if gpus is None and least > _GPUS_A_NODE:
        raise BadInputError(f"--num_nodes: {problem}. Give more nodes, or --gpus if yours have that many.")
