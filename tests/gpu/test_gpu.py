"""What needs vLLM on a GPU, or several GPUs. `scripts/gpu_check.sh` runs these after `scripts/gpu_check.py`."""

import importlib.util

import pytest
import torch

from tests.support.models import save_tiny_model, save_tiny_multimodal_model
from tests.support.ranks import Ranks, train
from tests.support.runs import Run

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def need(gpus, *modules):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        pytest.fail(f"{missing[0]} is not installed (pip install -e '.[gpu]')")


def save(folder, architecture):
    if architecture == "qwen3_5":
        return save_tiny_multimodal_model(folder)
    return save_tiny_model(folder, architecture, head_dim=64, initializer_range=0.05)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
def test_two_gpus_that_split_each_pack_follow_the_float32_gradient_of_a_cpu(tmp_path, architecture):
    need(2, "liger_kernel", "fla")
    from gpu_checks import gradients

    reference = gradients.reference_for(architecture, tmp_path)
    spec = gradients.spec_for(reference, DEVICE, "bfloat16", count=2, zero_stage=3, sequence_parallel=2)
    ranks = Ranks(2, DEVICE)
    try:
        (stats,), weights = ranks.run(train, spec, [reference.batch])
    finally:
        ranks.close()
    assert reference.errors_of(stats, weights).beyond(gradients.BFLOAT16) == []


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        (1, {"engine.share_gpu": True}),
        (1, {"engine.share_gpu": True, "learner.lora_rank": 8}),
        (2, {"engine.weight_sync": "nccl"}),
        (3, {"engine.weight_sync": "nccl", "engine.tensor_parallel": 2}),
        (4, {"engine.weight_sync": "nccl", "engine.count": 2, "learner.count": 2, "learner.sequence_parallel": 2}),
    ],
    ids=str,
)
def test_vllm_follows_the_learner_through_a_run(tmp_path, architecture, gpus, settings):
    need(gpus, "vllm")
    usual = {"run.device": DEVICE, "run.steps": 3, "model.name": save(tmp_path / "model", architecture)}
    usual |= {"env.kind": "tests.support.plugins:even_bytes", "engine.kind": "vllm", "eval.every": 0}
    # Steps so large that weights which did not arrive would show.
    usual |= {"model.fp32_head": True, "learner.learning_rate": 0.01, "grpo.async_steps": 0, "engine.max_drift": 0.1}
    run = Run(tmp_path, "train", "quickstart", settings=usual | settings).finish()
    assert not run.events("engine_lost") and not run.processes()
    steps = [row for row in run.metrics if row["training_step"]]
    assert len(steps) == 3 and all(row["optim/grad_norm"] > 0 for row in steps)
    assert all(row["debug/vllm_vs_local_logprob_diff_mean"] < 0.1 > row["debug/weight_sync_drift"] for row in steps)


def test_the_learner_outlasts_an_engine_that_dies_in_a_broadcast(tmp_path):
    need(2, "vllm")
    settings = {"run.device": DEVICE, "run.steps": 3, "model.name": save(tmp_path / "model", "qwen3"), "eval.every": 0}
    settings |= {"env.kind": "tests.support.plugins:even_bytes", "engine.kind": "vllm", "engine.timeout": 120}
    settings |= {"engine.options": {"worker_cls": "tests.gpu.dying.Worker"}}
    (fuse := tmp_path / "fuse").touch()
    run = Run(tmp_path, "train", "quickstart", settings=settings, env={"WIRE_FUSE": str(fuse)}).finish()
    assert not fuse.exists() and len(run.events("engine_replaced")) == len(run.events("run_started")) == 1
