"""The commands that need Ray. It is imported only once the input has passed every check that can do without it."""

from actors.modeling.settings import ModelSettings
from actors.plugins import require_extra
from actors.sandboxes.backends import check_backend
from orchestrator.checkpoints.identity import refuse_other_experiment, refuse_unusable_folder
from orchestrator.cluster.ray_environment import (
    joins_a_cluster,
    prepare_ray_environment,
    refuse_a_replica_without_its_cluster,
)
from orchestrator.config import Config
from orchestrator.evaluation import EvaluationResult
from orchestrator.ops.loadtest import Load, Verdict, plan_load
from orchestrator.plan import Plan, plan_evaluation, plan_training, refuse_unknown_model
from orchestrator.run_folder import TrainingResult
from orchestrator.signals import run_until_signalled


def train(config: Config) -> TrainingResult:
    """Raises `BadInputError`, `RunError`, or `KeyboardInterrupt` once everything is cleaned up."""
    plan = plan_training(config)
    refuse_unusable_folder(config.run.folder)
    refuse_other_experiment(config.run.folder, plan.config)
    prepare_for_ray(plan)
    from orchestrator.wiring import run_training

    return run_until_signalled(run_training(plan))


def evaluate(config: Config) -> EvaluationResult:
    """Raises what `train` raises."""
    prepare_for_ray(plan := plan_evaluation(config))
    from orchestrator.wiring import run_evaluation

    return run_until_signalled(run_evaluation(plan))


def loadtest(config: Config, load: Load) -> Verdict:
    no_model = config.model_copy(update={"model": ModelSettings()})
    prepare_for_ray(plan := plan_load(no_model, load))
    from orchestrator.wiring import run_loadtest

    return run_until_signalled(run_loadtest(plan, load))


def prepare_for_ray(plan: Plan) -> None:
    """The checks that need the network or this machine's programs, and so are not part of a dry run."""
    refuse_a_replica_without_its_cluster()
    if plan.config.wandb.enabled:
        require_extra("wandb.enabled", "wandb")
    if not joins_a_cluster():
        if plan.config.engine.kind == "vllm":
            require_extra("engine.kind", "vllm")
        if plan.train_tasks and plan.config.learner.lora_rank:
            require_extra("learner.lora_rank", "lora", "peft")
        for source, part in plan.config.parts().items():
            run_until_signalled(check_backend(part.sandbox, plan.tasks_of(source)))
    refuse_unknown_model(plan.config.model)
    prepare_ray_environment()
