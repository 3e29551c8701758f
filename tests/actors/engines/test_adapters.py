"""Both real engines with an exported adapter, against peft's own forward pass."""

import asyncio
import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import pytest_asyncio
import torch

from sandloop.actors.engines.protocol import Request
from sandloop.actors.engines.settings import ENGINES, EngineSettings, EngineSpec
from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.learner.lora import Adapters
from sandloop.actors.learner.settings import LearnerSettings
from sandloop.actors.modeling.digests import digest
from sandloop.actors.modeling.settings import Hardware, ModelSettings
from sandloop.actors.modeling.weights import into_buckets
from sandloop.actors.plugins import resolve
from sandloop.orchestrator.cluster.engine_spec import for_policy
from tests.support.models import plain_logprobs, plain_model, save_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = np.random.default_rng(0).integers(0, 256, 40).astype(np.int32)
LORA = LearnerSettings(lora_rank=5, lora_alpha=7.5, lora_modules=["q_proj", "o_proj", "up_proj"])


def save_export(folder):
    """Its merged weights are another model's, so that it shows if an engine uses them."""
    base = save_tiny_model(folder / "base", "glm4_moe")
    export = save_tiny_model(folder / "export", "glm4_moe", seed=1)
    adapters = Adapters(plain_model(base), LORA)
    matrices = {matrix.name: torch.randn_like(matrix.base) / 10 for matrix in adapters.matrices}
    adapters.export(Path(export, "adapter"), matrices, ModelSettings(name=base))
    return base, export, matrices


def spec_of(kind, name, **settings):
    model = ModelSettings(name=name, dtype="bfloat16")
    return EngineSpec(EngineSettings(kind=kind, cache_size="64MB", **settings), model, Hardware(sharing=2), 4096)


@pytest_asyncio.fixture(
    scope="module", loop_scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.exhaustive)]
)
async def served(request, tmp_path_factory):
    base, export, matrices = save_export(tmp_path_factory.mktemp("lora"))
    spec = for_policy(spec_of(request.param, export), None)
    engine = resolve("engine.kind", request.param, ENGINES)(replace(spec, model=ModelSettings(name=export)))
    try:
        await engine.start()
        adapted = peft.PeftModel.from_pretrained(plain_model(base), f"{export}/adapter")
        first = await engine.generate(Request(PROMPT, 12))
        sent = {name: matrix * 1.5 if "lora_B" in name else matrix for name, matrix in matrices.items()}
        yield SimpleNamespace(kind=request.param, engine=engine, base=base, adapted=adapted, first=first, sent=sent)
    finally:
        await engine.close()


@torch.no_grad()
def errors(reply, model):
    return np.abs(plain_logprobs(model, [*PROMPT, *reply.token_ids], 1)[len(PROMPT) - 1 :].numpy() - reply.logprobs)


async def test_an_export_is_served_as_its_adapter_on_its_base(served):
    assert errors(served.first, served.adapted).max() < 1e-3
    assert errors(served.first, plain_model(served.base)).max() > 0.1


async def test_an_adapter_arrives_in_flight_and_each_token_names_its_version(served):
    engine = served.engine
    base = plain_model(served.base)
    # Whole weights take the adapter's place. They need not come with the buffers, which no training changes.
    await engine.load_weights(list(into_buckets(base.named_parameters())), 1)
    length = 600 if served.kind == "vllm" else 60
    shaping = {"temperature": 0, "cache_version": 1}
    long = asyncio.ensure_future(engine.generate(Request(PROMPT, length, **shaping)))
    await engine.generate(Request(PROMPT, 5, **shaping))
    await engine.load_adapter(list(into_buckets(served.sent.items())), 2)
    reply = await long
    old = reply.versions == 1
    assert 0 < old.sum() < len(old) and (np.diff(reply.versions) >= 0).all()
    assert errors(reply, base)[old].max() < 1e-3 < errors(reply, base)[~old][0]
    assert errors(await engine.generate(Request(PROMPT, 12, cache_version=2)), served.adapted).max() < 1e-3


async def test_every_tensor_is_read_back(served):
    await served.engine.load_adapter(list(into_buckets(served.sent.items())), 3)
    tensors = plain_model(served.base).state_dict() | served.sent
    found = await served.engine.weight_digests({name: ("float32", tuple(one.shape)) for name, one in tensors.items()})
    assert found == {name: digest(one) for name, one in tensors.items()}


async def test_the_merged_weights_stand_in_once_the_base_has_changed_and_a_new_run_trains_on_from_them(
    tmp_path, caplog
):
    base, export, _ = save_export(tmp_path)
    spec = spec_of("transformers", export)
    assert for_policy(spec, None).first_weights.name == base
    assert for_policy(spec, LORA).first_weights.name == export
    os.utime(f"{base}/model.safetensors", (0, 0))
    assert for_policy(spec, None).first_weights.name == export
    assert "is not on this machine or has changed" in caplog.text


@pytest.mark.parametrize("damage", [{"r": 0}, {"r": "five"}, {"target_modules": None}, {"base_model_name_or_path": 3}])
async def test_a_damaged_adapter_is_named(tmp_path, damage):
    _, export, _ = save_export(tmp_path)
    config = Path(export, "adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | damage))
    with pytest.raises(BadInputError, match=r"the adapter in .*export/adapter cannot be read"):
        for_policy(spec_of("transformers", export), None)


@pytest.mark.exhaustive
async def test_a_failed_start_of_vllms_core_says_why(tmp_path):
    spec = spec_of("vllm", save_tiny_model(tmp_path), options={"worker_cls": "json.None"})
    engine = resolve("engine.kind", "vllm", ENGINES)(spec)
    with pytest.raises(RunError, match=r"^vLLM could not start: AttributeError: module 'json' has no attribute 'None'"):
        await engine.start()
