"""`sandloop dashboard`: a saved view of a wandb project, made with wandb's own library."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.plugins import require_extra
from sandloop.actors.records import Blame, Outcome
from sandloop.orchestrator.config.sections import WandbSettings
from sandloop.orchestrator.telemetry.bottleneck import PHASES, WORDS

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Section

X_AXIS = "training_step"
ANY_ENVIRONMENT = "*"


@dataclass(frozen=True)
class Panel:
    """One plot of the view."""

    title: str
    metrics: tuple[str, ...]
    """With `*` for the name of any environment, so that one view serves every run of a project."""
    stacked: bool = False

    @property
    def pattern(self) -> str | None:
        if not any(ANY_ENVIRONMENT in name for name in self.metrics):
            return None
        names = ("[^/]+".join(map(re.escape, name.split(ANY_ENVIRONMENT))) for name in self.metrics)
        return f"^({'|'.join(names)})$"


def _outcomes(*blames: Blame) -> tuple[str, ...]:
    return tuple(f"env/*/outcome/{one}" for one in Outcome if one.blame in blames and one is not Outcome.CANCELLED)


SECTIONS = {
    "Pool saturation": (
        Panel("Slots in use, against the pool's size", ("pool/*/in_use", "pool/*/in_use_peak", "pool/*/size")),
        Panel("Episodes that wait for a slot", ("pool/*/waiting",)),
        Panel("Mean wait for a slot (s)", ("pool/*/acquire_wait_s_mean",)),
    ),
    "Reward": (
        Panel("Reward before active sampling", ("val/avg_group_performance_pre_filter",)),
        Panel("Held-out reward", ("eval/scores", "eval/pass_at_1")),
        Panel("Reward by environment", ("env/*/scores",)),
        Panel("Reward of the trained batch", ("scores",)),
        Panel("Groups dropped", ("batch/filtered_prompts", "batch/excluded_prompts", "stale_results_dropped")),
        Panel("Sampled tokens an episode", ("val/sequence_lengths",)),
    ),
    "Failures and recoveries": (
        Panel("Share of episodes lost to the infrastructure", ("val/infra_failed_rate",)),
        Panel("Sandbox deaths, and what followed", ("env/*/sandbox_died", "env/*/recovered", "env/*/restarted")),
        Panel("Episodes excluded, by cause", _outcomes(Blame.INFRA, Blame.TASK)),
        Panel("The policy's faults", _outcomes(Blame.POLICY)),
        Panel("Share of turns that failed", ("tools/*/failure_rate",)),
        Panel("Share of episodes that never submit", ("val/non_submitting_completion_fraction",)),
    ),
    "Time by stage": (
        Panel("Seconds a step, by stage", tuple(PHASES), stacked=True),
        Panel("What limits the step", tuple(f"limited_by/{stage}" for stage in WORDS), stacked=True),
        Panel("Seconds a step", ("time/total",)),
        Panel("Staleness (steps)", ("val/staleness",)),
        Panel("Prefix cache: hits and losses", ("engine/cache_hit_rate", "engine/recomputed_rate")),
        Panel("Episodes paused for room in the cache", ("engine/paused_episodes",)),
        Panel("Tokens on the fullest engine, over the mean", ("engine/fullest_over_mean",)),
    ),
    "Cost": (Panel("Sandbox-hours", ("cost/sandbox_hours",)), Panel("Dollars", ("cost/usd",))),
    "Learner": (
        Panel("Loss", ("loss/total_avg", "loss/policy_avg", "loss/kl_avg")),
        Panel("Gradient norm", ("optim/grad_norm",)),
        Panel("Learning rate", ("lr",)),
        Panel("Entropy", ("policy/entropy_avg",)),
        Panel("Share of tokens clipped", ("policy/clipfrac_avg",)),
        Panel("Log-probabilities, engine against learner", ("debug/vllm_vs_local_logprob_diff_mean",)),
        Panel("Drift after a weight sync", ("debug/weight_sync_drift",)),
        Panel("Tokens a second", ("learner/tokens_per_s",)),
        Panel("Share of peak FLOPs", ("learner/mfu",)),
    ),
}


def _sections() -> "list[Section]":
    from wandb_workspaces.reports.v2.interface import LinePlot
    from wandb_workspaces.workspaces import Section

    def plot(panel: Panel) -> LinePlot:
        return LinePlot(
            title=panel.title,
            x=X_AXIS,
            y=[] if panel.pattern else list(panel.metrics),
            metric_regex=panel.pattern,
            plot_type="stacked-area" if panel.stacked else "line",
        )

    return [Section(name=name, panels=[*map(plot, panels)], is_open=True) for name, panels in SECTIONS.items()]


def _entity(settings: WandbSettings) -> str:
    import wandb

    if settings.entity:
        return settings.entity
    api = wandb.Api()
    entity = api.settings["entity"] or api.default_entity
    if not entity:
        raise BadInputError("wandb.entity: not set, and your account has no default.")
    return str(entity)


def save_dashboard(settings: WandbSettings, name: str, replace: str | None) -> str:
    """Returns its address. `replace` is that of a saved view, which then gets these sections for its own."""
    require_extra("dashboard", "wandb", "wandb_workspaces")
    from wandb.errors import AuthenticationError, Error, UsageError
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError
    from wandb_workspaces.workspaces import Workspace, WorkspaceSettings
    from wandb_workspaces.workspaces.errors import SpecVersionError, UnsupportedViewError, ViewSpecConflictError

    try:
        if replace:
            view = Workspace.from_url(replace)
        else:
            view = Workspace(entity=_entity(settings), project=settings.project_name, name=name)
        view.sections = _sections()
        view.settings = WorkspaceSettings(x_axis=X_AXIS)
        return str(view.save().url)
    except (AuthenticationError, UsageError) as error:
        raise BadInputError(f"wandb: {error} (WANDB_API_KEY and WANDB_BASE_URL say who and where.)") from None
    except (ValueError, SpecVersionError, UnsupportedViewError) as error:
        raise BadInputError(f"{'--replace' if replace else '--name'}: {error}") from None
    except (Error, WandbApiFailedError, ViewSpecConflictError) as error:
        raise RunError(f"wandb did not save the view: {error}") from None
