"""Decides whether the engines serve a LoRA adapter beside the model's weights, and which."""

import logging
from dataclasses import replace

from sandloop.actors.engines.settings import AdapterSpec, EngineSpec
from sandloop.actors.learner.settings import LearnerSettings
from sandloop.actors.modeling.exported_adapter import ExportedAdapter

log = logging.getLogger("sandloop")


def for_policy(spec: EngineSpec, learner: LearnerSettings | None) -> EngineSpec:
    """The spec of engines that sample from this learner's model, or from `model.name` if nothing is trained."""
    if learner:
        spec = replace(spec, follows_learner=True)
    if not spec.settings.traits.has_model:
        return spec
    # A merge loses nothing in float32, in which vLLM's kernels for adapters do not work on a GPU.
    merge_is_exact = spec.model.dtype_on(spec.hardware) == "float32"
    if merge_is_exact and (spec.hardware.device == "cuda" or not learner):
        return spec
    adapter = _trained_adapter(learner) if learner else _exported_adapter(spec)
    if adapter is None:
        return spec
    if spec.settings.provides("load_adapter"):
        return replace(spec, adapter=adapter)
    if not merge_is_exact:
        log.warning(
            "%s has no load_adapter, so it gets LoRA merged into bfloat16 weights, which rounds small updates away.",
            spec.settings.kind,
        )
    return spec


def _trained_adapter(learner: LearnerSettings) -> AdapterSpec | None:
    return AdapterSpec(learner.lora_rank, tuple(learner.lora_modules)) if learner.lora_rank else None


def _exported_adapter(spec: EngineSpec) -> AdapterSpec | None:
    exported = ExportedAdapter.of(spec.model.name)
    if exported is None or not spec.settings.traits.built_in_model:
        return None
    if not exported.base_is_at_hand():
        log.warning(
            "%s was trained with LoRA from %s, which is not on this machine or has changed. Its merged weights are "
            "used, in which bfloat16 has rounded small updates away.",
            spec.model.given_name,
            exported.base.name,
        )
        return None
    return AdapterSpec(exported.rank, exported.modules, exported)
