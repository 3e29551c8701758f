"""Per-token loss terms. The caller sums them and divides by the whole batch's trained tokens."""

import torch

from actors.learner.settings import LossSettings

# A token that was all but impossible under one of the policies must not overflow the sum.
_MAX_LOG_RATIO = 40.0


def token_terms(
    logprobs: torch.Tensor,
    sampling_logprobs: torch.Tensor,
    reference_logprobs: torch.Tensor | None,
    advantages: torch.Tensor,
    settings: LossSettings,
) -> dict[str, torch.Tensor]:
    """By metric name. `loss/total_avg` is the one to differentiate."""
    ratio = (logprobs - sampling_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    free = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - settings.clip_lower, 1 + settings.clip_higher)
    policy = torch.maximum(free, clipped)
    if reference_logprobs is None:
        kl = torch.zeros_like(policy)
    else:
        difference = (logprobs - reference_logprobs).clamp(min=-_MAX_LOG_RATIO)
        kl = torch.expm1(-difference) + difference
    return {
        "loss/policy_avg": policy,
        "loss/kl_avg": settings.beta * kl,
        "loss/total_avg": policy + settings.beta * kl,
        "policy/clipfrac_avg": (clipped > free).float(),
        "val/ratio": ratio,
        "debug/vllm_vs_local_logprob_diff_mean": (logprobs - sampling_logprobs).abs(),
    }
