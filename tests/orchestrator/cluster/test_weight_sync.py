import asyncio
import importlib.util
import pkgutil

import pytest

from sandloop.actors.errors import DriftError
from tests.support.learning import awkward_batch
from tests.support.models import plain_model, save_tiny_model, save_tiny_multimodal_model, with_torchvision
from tests.support.syncing import synced

BROADCASTING = {"kind": "vllm", "weight_sync": "nccl", "options": {"worker_cls": "tests.support.wire.Worker"}}
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vllm is not installed")


def in_first_learner(run, name):
    def call(host):
        pkgutil.resolve_name(f"tests.support.wire:{name}")(host._part)

    return run.learners.actors[0]._actor.__ray_call__.remote(call)


async def test_an_engine_that_misses_one_weight_stops_the_run_with_the_cause(ray_cluster, tmp_path):
    name = save_tiny_model(tmp_path, tie_word_embeddings=False)
    async with synced(name, {"kind": "tests.support.engines:LosesItsHead"}) as run:
        batch = awkward_batch(plain_model(name), 1)
        assert (await run.engines.sync(run.weights)).drift < 1e-4
        await run.learners.step(batch)
        assert (await run.engines.sync(run.weights)).drift < 1e-4
        await run.learners.step(type(batch)(2, batch.samples))
        with pytest.raises(
            DriftError, match=r"weights of step 2 .* engine 0 does not compute with .* lm_head.weight\. "
        ):
            await run.engines.sync(run.weights)


async def test_an_engine_with_only_the_five_methods_gets_lora_merged_and_is_checked_by_its_drift(ray_cluster, tmp_path):
    name = save_tiny_model(tmp_path)
    async with synced(name, {"kind": "tests.support.engines:TakesOneUpdate"}, {"lora_rank": 4}) as run:
        batch = awkward_batch(plain_model(name), 1)
        await run.learners.step(batch)
        assert (await run.engines.sync(run.weights)).drift < 1e-4
        await run.learners.step(type(batch)(2, batch.samples))
        with pytest.raises(DriftError, match=r"weights of step 2 .* engine 0's .* limit is 0\.01.* did not take all"):
            await run.engines.sync(run.weights)


@pytest.mark.slow
@needs_vllm
async def test_vllms_own_broadcast_carries_sharded_weights_and_outlasts_an_engines_death(ray_cluster, tmp_path):
    name, fuse = save_tiny_model(tmp_path / "model", "qwen3_moe"), tmp_path / "fuse"
    engine = BROADCASTING | {"count": 2}
    batches = [awkward_batch(plain_model(name), step) for step in (1, 2, 3)]
    async with synced(name, engine, {"count": 2, "zero_stage": 3}, env={"WIRE_FUSE": str(fuse)}) as run:
        await in_first_learner(run, "install")
        await run.learners.step(batches[0])
        delivery = await run.engines.sync(run.weights)
        assert (delivery.version, delivery.failed) == (1, {}) and delivery.drift < 1e-3

        fuse.touch()
        await run.learners.step(batches[1])
        failed = (await run.engines.sync(run.weights)).failed
        assert failed.keys() == {0, 1} and "broke off, as engine 0 failed" in failed[1]
        error = next(event["error"] for event in run.events if event["engine"] == 0)
        assert error.startswith("vLLM's engine core died\nThe end of its log")
        while len(run.engines.live()) < 2:
            await asyncio.sleep(0.5)
        assert [event["version"] for event in run.events if event["event"] == "engine_replaced"] == [2, 2]

        await run.learners.step(batches[2])
        delivery = await run.engines.sync(run.weights)
        assert (delivery.version, delivery.failed) == (3, {}) and delivery.drift < 1e-3

        # Even while the engine's old copy is still the right one.
        await in_first_learner(run, "leave_out_the_last_norm")
        failed = (await run.weights.send(dict(run.engines._live))).failed
        assert len(failed) == 2 and all("as they were: ['model.norm.weight']" in why for why in failed.values())


@pytest.mark.slow
@needs_vllm
async def test_qwen3_5_as_it_is_published_trains_without_its_vision_half(ray_cluster, tmp_path):
    name = save_tiny_multimodal_model(tmp_path / "model")
    learner = {"count": 2, "zero_stage": 3, "sequence_parallel": 2, "gradient_checkpointing": True}
    env = {"PYTHONPATH": with_torchvision(tmp_path), "WIRE_FUSE": str(tmp_path / "fuse")}
    async with synced(name, BROADCASTING, learner, dtype="bfloat16", env=env) as run:
        await in_first_learner(run, "install")
        delivery = await run.engines.sync(run.weights)
        assert delivery.failed == {} and delivery.drift < 0.05
        await run.learners.step(awkward_batch(plain_model(name), 1))
        delivery = await run.engines.sync(run.weights)
        assert delivery.failed == {} and delivery.drift < 0.05
        await run.learners.export(tmp_path / "export")
    start, exported = (plain_model(folder).state_dict() for folder in (name, tmp_path / "export"))
    assert all(0 < (start[key] - exported[key]).abs().max() < 0.05 for key in start if "proj" in key)
