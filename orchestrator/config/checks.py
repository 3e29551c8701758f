"""Settings that are each valid, but do not go together."""

import re

from sandloop.actors.errors import BadInputError
from sandloop.actors.sandboxes.prices import usd_per_hour
from sandloop.actors.sandboxes.protocol import SandboxSpec
from sandloop.actors.sandboxes.settings import SandboxSettings
from sandloop.orchestrator.config.model import Config

_MAX_EPISODES_AHEAD = 1_000_000


def check_across_sections(config: Config) -> None:
    # In a sandbox's tags, names that differ only in their hyphens and underscores are the same.
    distinct_names = {re.sub("[_-]+", "-", name).strip("-") for name in config.parts()}
    if len(distinct_names) < len(config.environments):
        raise BadInputError(
            f"environments: two have the same name ({', '.join(one.name for one in config.environments)}). Rename one. "
            "A hyphen and an underscore count as the same."
        )
    if len({part.sandbox.budget_usd for part in config.parts().values()}) > 1:
        raise BadInputError("sandbox.budget_usd: it is for the whole run. Set it once, outside [[environments]].")
    if not config.environments:
        refuse_budget_without_price(config.sandbox)
    for part in config.parts().values():
        _check_sizes(part)
        part.tasks.refuse_unusable_range()
    _check_learners(config)


def _check_sizes(config: Config) -> None:
    pool = config.pool
    grpo = config.grpo
    ahead = grpo.prompts_per_step * grpo.samples_per_prompt * (grpo.async_steps + 1)
    if pool.worker_count > pool.size:
        raise BadInputError(f"pool.workers is {pool.workers}, more than the {pool.size} slots of pool.size. Lower it.")
    if grpo.staleness_bound < grpo.async_steps:
        raise BadInputError(
            f"grpo.max_staleness is {grpo.max_staleness}, less than grpo.async_steps ({grpo.async_steps}), "
            "so groups would start only to be dropped. Raise it, or leave it unset."
        )
    if ahead > _MAX_EPISODES_AHEAD:
        raise BadInputError(
            f"grpo.prompts_per_step x grpo.samples_per_prompt x (grpo.async_steps + 1) is {ahead:,} episodes at a "
            f"time; the limit is {_MAX_EPISODES_AHEAD:,}. Lower one of them."
        )


def _check_learners(config: Config) -> None:
    learner = config.learner
    engine = config.engine
    grpo = config.grpo
    if learner.count % learner.sequence_parallel:
        raise BadInputError(
            f"learner.sequence_parallel is {learner.sequence_parallel}, which does not divide learner.count "
            f"({learner.count}). Make learner.count a multiple of it."
        )
    if learner.per_node and sum(learner.per_node) != learner.count:
        raise BadInputError(
            f"learner.per_node adds up to {sum(learner.per_node)}, not learner.count ({learner.count}). Change one."
        )
    if learner.zero_stage is not None and learner.zero_stage < learner.lowest_stage:
        raise BadInputError(
            f"learner.offload: {learner.offload} needs learner.zero_stage {learner.lowest_stage}, and that is "
            f"{learner.zero_stage}. Raise it, or leave it unset."
        )
    if not learner.lora_rank and (learner.lora_alpha or learner.lora_modules):
        raise BadInputError(
            "learner.lora_rank: not set, so the other LoRA settings would do nothing. Set it, or remove them."
        )
    episodes = grpo.prompts_per_step * grpo.samples_per_prompt
    if grpo.minibatches > episodes:
        raise BadInputError(
            f"grpo.minibatches is {grpo.minibatches}, more than the {episodes} episodes of a batch. Lower it."
        )
    if grpo.loss == "dppo" and grpo.old_logprobs == "learner":
        raise BadInputError(
            "grpo.old_logprobs: the dppo loss bounds the change from the sampled probabilities. Set it to engine."
        )
    if engine.share_gpu and (engine.count > learner.count or engine.tensor_parallel > 1 or learner.per_node):
        raise BadInputError(
            "engine.share_gpu: each engine takes one learner's GPU. So engine.count can be at most learner.count, "
            "and engine.tensor_parallel and learner.per_node cannot be set."
        )


def refuse_budget_without_price(sandbox: SandboxSettings) -> None:
    if sandbox.budget_usd and not usd_per_hour(sandbox, SandboxSpec()):
        raise BadInputError(
            f"sandbox.budget_usd: the {sandbox.backend} backend has no known price. Set sandbox.usd_per_hour to what "
            "one sandbox costs."
        )
