"""What one set of DeepSpeed ranks saves, any other goes on from.

`tests/release/learners-1/` has what two ranks of the first release saved after `awkward_batch(model, 1)`, at a learning
rate of 0.001. Its files never change.
"""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from sandloop.actors.learner.actor import Learner
from sandloop.actors.learner.settings import LearnerSettings, LearnerSpec, LossSettings
from sandloop.actors.learner.shipping import append_chunk
from sandloop.actors.learner.trainer import Trainer
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.orchestrator.cluster import learner_group
from tests.support.learning import TEMPERATURE, awkward_batch, reference_step
from tests.support.models import plain_model, save_tiny_model
from tests.support.ranks import RankError, Ranks, weights_of

RELEASE = Path(__file__).parents[2] / "release"
MODEL = str(RELEASE / "format-1/model")
RATE = 1e-3


@pytest.fixture(scope="module")
def on_ranks():
    sets = {count: Ranks(count) for count in (1, 2, 3)}
    yield lambda function, spec, *arguments: sets[spec.settings.count].run(function, spec, *arguments)
    for ranks in sets.values():
        ranks.close()


def spec_of(count, stage, name=MODEL, dtype="float32", beta=0, **settings):
    learner = LearnerSettings(**{"count": count, "zero_stage": stage, "learning_rate": RATE} | settings)
    model = ModelSettings(name=name, dtype=dtype)
    return LearnerSpec(learner, LossSettings(beta=beta), model, Hardware(sharing=64), TEMPERATURE)


@functools.cache
def batch(step, name=MODEL):
    return awkward_batch(plain_model(name), step)


def _go_on(spec, source, batches, target):
    trainer = Trainer(spec)
    if source:
        trainer.load(source)
    for one in batches:
        trainer.step(one)
    if target:
        trainer.save(target)
    return weights_of(trainer)


def tensors_in(folder):
    """As torch's own converter reads it."""
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"))


def reference(steps, beta=0, rates=None):
    model = plain_model(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = rates[step - 1] if rates else RATE
        reference_step(model, plain_model(MODEL), optimizer, batch(step), max_norm=1, beta=beta)
    return model, optimizer


def assert_holds(folder, model, optimizer):
    expected = {}
    for name, weight in model.named_parameters():
        expected[f"model.{name}"] = weight.detach()
        expected |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state[weight].items()}
    saved = tensors_in(folder)
    assert saved.keys() == expected.keys()
    for key, value in expected.items():
        limit = 1e-5 if key.startswith("model.") else 1e-4 * value.abs().max().item()
        torch.testing.assert_close(saved[key], value, rtol=0, atol=limit, msg=key)


@pytest.mark.slow
def test_each_step_on_other_ranks_at_another_stage_and_rate_gives_what_plain_adamw_does(on_ranks, tmp_path):
    """With a KL, which must go on being taken against the starting model."""
    rates = [RATE, RATE, RATE / 4, RATE, RATE * 2]
    layouts = [
        {"count": 1, "stage": 3},
        {"count": 3, "stage": 2},
        {"count": 2, "stage": 3, "sequence_parallel": 2, "offload": "both"},
        {"count": 2, "stage": 1, "offload": "optimizer"},
        {"count": 2, "stage": 0},
    ]
    source = None
    for step, (layout, rate) in enumerate(zip(layouts, rates, strict=True), 1):
        target = tmp_path / str(step)
        on_ranks(_go_on, spec_of(**layout, beta=0.5, learning_rate=rate), source, [batch(step)], target)
        source = target
    assert_holds(source, *reference(5, beta=0.5, rates=rates))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("qwen3_5_text", {"dtype": "bfloat16"}), ("llama", {"lora_rank": 3, "dtype": "bfloat16"})],
    ids=str,
)
def test_no_bit_is_lost_on_the_way_through_every_stage(on_ranks, tmp_path, architecture, settings):
    """Qwen3.5 has weights of three dimensions, and some with fewer elements than there are ranks to share them."""
    name = save_tiny_model(tmp_path / "model", architecture)
    source = tmp_path / "first"
    trained = on_ranks(_go_on, spec_of(2, 0, name, **settings), None, [batch(1, name)], source)
    first = tensors_in(source)
    for count, stage in ((3, 3), (2, 2), (3, 1), (1, 0)):
        target = tmp_path / f"stage-{stage}"
        weights = on_ranks(_go_on, spec_of(count, stage, name, **settings), source, [], target)
        assert all(np.array_equal(weights[key], trained[key]) for key in trained), stage
        source = target
    torch.testing.assert_close(tensors_in(source), first, rtol=0, atol=0)
    masters = {key: value for key, value in first.items() if key.startswith("model.")}
    assert any(not torch.equal(value, value.bfloat16().float()) for value in masters.values())
    assert all(("lora_" in key) == ("lora_rank" in settings) for key in masters)
    assert {value.item() for key, value in first.items() if key.endswith(".step")} == {1}


def _with_and_without_a_restart(spec, one, folder):
    first = Trainer(spec)
    first.step(one)
    first.save(folder)
    first.step(one)
    return weights_of(first), _go_on(spec, folder, [one], None)


@pytest.mark.parametrize(
    "settings",
    [
        *({"stage": stage} for stage in (1, 2)),
        *({"stage": stage, "lora_rank": 2} for stage in (0, 2, 3)),
        {"stage": 3, "offload": "both"},
        *({"stage": stage, "dtype": "bfloat16"} for stage in (0, 3)),
    ],
    ids=str,
)
def test_a_checkpoint_restores_all_that_the_next_step_needs(on_ranks, tmp_path, settings):
    straight, resumed = on_ranks(_with_and_without_a_restart, spec_of(2, **settings), batch(1), tmp_path)
    assert all(np.array_equal(straight[key], resumed[key]) for key in straight)


def test_a_checkpoint_from_before_any_gradient_gives_a_new_optimiser(on_ranks, tmp_path):
    on_ranks(_go_on, spec_of(2, 2), None, [], tmp_path / "0")
    on_ranks(_go_on, spec_of(1, 0), tmp_path / "0", [batch(1)], tmp_path / "1")
    assert_holds(tmp_path / "1", *reference(1))


def _from_a_disk_of_its_own(spec, source):
    own = source.with_name(f"of-{torch.distributed.get_rank()}")
    own.mkdir()
    shutil.copy(source / ".metadata", own)
    trainer = Trainer(spec)
    names = trainer.files_to_load(own)
    for name in names:
        shutil.copy(source / name, own)
    trainer.load(own)
    return names, weights_of(trainer)


def test_a_rank_needs_only_the_files_that_hold_its_share(on_ranks, tmp_path):
    trained = on_ranks(_go_on, spec_of(3, 3), None, [batch(1)], tmp_path / "saved")
    names, weights = on_ranks(_from_a_disk_of_its_own, spec_of(2, 3), tmp_path / "saved")
    assert names == ["__0_0.distcp", "__1_0.distcp"]
    assert all(np.array_equal(weights[key], trained[key]) for key in trained)


@pytest.mark.parametrize(("saved_at", "count", "stage"), [(0, 3, 3), (1, 1, 0), (2, 3, 1), (3, 1, 2)])
def test_format_1_goes_on_at_another_count_and_stage(on_ranks, tmp_path, saved_at, count, stage):
    on_ranks(_go_on, spec_of(count, stage), RELEASE / f"learners-1/stage-{saved_at}", [batch(2)], tmp_path / "2")
    assert_holds(tmp_path / "2", *reference(2))


class LearnerWithItsOwnDisk:
    """In the place of the actor. It keeps the files that it is sent."""

    def __init__(self, folder):
        self.folder = folder

    async def call(self, method, *arguments):
        if method.__name__ == "receive":
            append_chunk(self.folder / arguments[0], arguments[1])
        elif method.__name__ == "load":
            assert arguments == (None,)


async def test_format_1_reaches_a_learner_that_shares_no_disk(on_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(learner_group, "Remote", {Learner: lambda *_: LearnerWithItsOwnDisk(tmp_path / "own")})
    await learner_group.LearnerGroup(spec_of(1, 0), lambda _: {}).load(RELEASE / "learners-1/stage-3", 1)
    on_ranks(_go_on, spec_of(1, 0), tmp_path / "own", [batch(2)], tmp_path / "2")
    assert_holds(tmp_path / "2", *reference(2))


@pytest.mark.parametrize("saved_at", [0, 3])
def test_format_1_with_lora_in_bfloat16_gives_the_weights_that_it_had(on_ranks, tmp_path, saved_at):
    stored = RELEASE / f"learners-1/lora-stage-{saved_at}"
    weights = on_ranks(_go_on, spec_of(3, 2, dtype="bfloat16", lora_rank=2), stored, [], tmp_path / "1")
    name = "model.layers.0.mlp.up_proj.weight"
    assert np.array_equal(weights[name], np.load(stored / "up_proj.npy"))
    assert tensors_in(tmp_path / "1")["optimizer.model.layers.0.mlp.up_proj.lora_B.default.weight.exp_avg"].any()


def test_a_checkpoint_of_another_model_is_refused_with_a_weight_that_differs(on_ranks, tmp_path):
    on_ranks(_go_on, spec_of(1, 0, lora_rank=2), None, [], tmp_path)
    with pytest.raises(RankError, match=r"^BadInputError: .*q_proj.lora_A.* \[2, 16\] there, and of shape \[4, 16\]"):
        on_ranks(_go_on, spec_of(1, 0, lora_rank=4), tmp_path, [], None)
    with pytest.raises(RankError, match=r"^BadInputError: .*lora_A.* is not trained there"):
        on_ranks(_go_on, spec_of(1, 0, lora_rank=2), RELEASE / "learners-1/stage-0", [], None)
