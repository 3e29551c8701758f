"""`format-2/` is a project as release 0.2.0 left it, with `format-1/`'s model and tasks. Its files never change.

runs/mine     got SIGTERM in step 2, with one group finished and the other under way
runs/branch   began from its checkpoint, and got SIGTERM before its first step
runs/lora     trained a LoRA adapter for one step
runs/service  got SIGTERM with one rollout finished, one half done and one queued. finished.json is its answer then
"""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from sandloop.actors.modeling.exported_adapter import ExportedAdapter
from sandloop.actors.records import Batch, Sample, Segment
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import plan_training
from sandloop.orchestrator.store.run_folder import open_run_folder
from tests.release.test_stored_run import COLUMNS
from tests.support.history import assert_whole_history
from tests.support.learning import reference_step
from tests.support.models import plain_model
from tests.support.over_http import Caller, until
from tests.support.runs import Run, RunFolder, json_lines
from tests.support.stored import RELEASE, copy_stored

MINE, SERVICE = (RunFolder(RELEASE / "format-2/runs" / name) for name in ("mine", "service"))


@pytest.fixture
def project(tmp_path):
    for name in ("model", "my-tasks"):
        copy_stored(f"format-1/{name}", tmp_path / name)
    return copy_stored("format-2", tmp_path)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


def tensors_in(checkpoint):
    """As torch's own converter reads it."""
    dcp_to_torch_save(checkpoint / "learners", "converted.pt")
    return torch.load("converted.pt")


def opened(name, **settings):
    plan = plan_training(load_config("my-run.toml", {"run.name": name} | settings))
    return open_run_folder(plan.config.run.folder, plan.config, plan.train_tasks)


@pytest.mark.parametrize(("name", "exported"), [("mine", "step-*"), ("lora", "step-*"), ("service", "served-*")])
def test_every_reader_opens_it_whole(project, sandloop, name, exported):
    stored = RunFolder(project / "runs" / name)
    cost = sandloop.json("cost", stored.dir)
    lives = stored.events("sandbox_created") + stored.events("sandbox_destroyed")
    # A cent a second.
    assert (cost["usd"], cost["unreadable_lines"]) == (pytest.approx(sum(one["seconds"] for one in lives) / 100), 0)
    (failures,) = sandloop.json("failures", stored.dir)["runs"]
    assert failures["episodes"] == len(stored.events("episode_ended"))
    report = sandloop.json("report", stored.dir)
    assert report["transcripts"] == len(stored.episodes("*")) and not report["notes"]
    sandloop.text("export", stored.dir)
    rows = json_lines(stored.dir / "chat.jsonl")
    expected = [(row["episode_id"], row["reward"]) for row in stored.episodes(exported)]
    assert expected and [(row["episode_id"], row["reward"]) for row in rows] == expected


@pytest.mark.slow
def test_it_resumes_with_its_weights_its_optimiser_and_its_work_in_flight(joined, project):
    run = Run(project, "train", "my-run.toml", run_dir="runs/mine").finish()
    assert "Resuming after step 1" in run.stderr and run.metrics[: len(MINE.metrics)] == MINE.metrics
    assert "Trained 2 steps in all. This resume took" in run.stdout
    assert_whole_history(run, 2, right="echo hi")
    ended = [event["episode_id"] for event in run.events("episode_ended")]
    assert len(ended) == len(set(ended))
    # Of step 2, only these had not ended. No other gets a sandbox again.
    assert {event["episode_id"] for event in run.events("episode_continued")} == {"g4-2", "g4-3"}
    created = run.events("sandbox_created")[len(MINE.events("sandbox_created")) :]
    assert {event["episode_id"] for event in created} == {"g4-2", "g4-3", "eval2.0-0"}
    assert [task["id"] for task in json_lines(run.dir / "skipped.jsonl")] == ["render"]

    model = plain_model(project / "model")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    for step in (1, 2):
        rows = run.episodes(f"step-{step:06}")
        segments = [Segment(*(np.array(row[name], kind) for name, kind in COLUMNS.items())) for row in rows]
        samples = tuple(Sample(segment, row["advantage"]) for segment, row in zip(segments, rows, strict=True))
        reference_step(model, None, optimizer, Batch(step, samples), max_norm=1)
    assert (weights(plain_model(run.dir / "models/step-2")) - weights(model)).abs().mean() < 1e-5


def test_a_branch_starts_from_its_own_copy_once_its_source_is_gone(project, sandloop):
    source = tensors_in(Path("runs/mine").rename("moved") / "checkpoints/step-000001")
    with opened("branch", **{"run.init_from": "runs/mine"}) as folder:
        assert (folder.step, folder.initial.step) == (0, 1)
        torch.testing.assert_close(tensors_in(folder.initial.path), source, rtol=0, atol=0)


def test_a_lora_runs_checkpoint_adapter_and_merged_weights_agree(project, sandloop):
    from peft import PeftModel

    export = project / "runs/lora/models/step-1"
    adapter = ExportedAdapter.of(str(export))
    assert (adapter.rank, adapter.scale, Path(adapter.base.name).name) == (2, 2, "model")
    by_peft = PeftModel.from_pretrained(plain_model("model"), adapter.folder)
    with opened("lora", **{"learner.lora_rank": 2, "learner.lora_modules": ["up_proj"], "eval.every": 0}) as folder:
        saved = tensors_in(folder.resumed.path)
    matrices = {name.removeprefix("base_model."): one for name, one in by_peft.named_parameters() if "lora_" in name}
    assert matrices and all(one.any() and torch.equal(saved[name], one) for name, one in matrices.items())
    torch.testing.assert_close(weights(by_peft.merge_and_unload()), weights(plain_model(export)))


@pytest.mark.slow
def test_the_service_gives_its_stored_result_and_finishes_its_other_rollouts(joined, project):
    with Run(project, "serve", "my-run.toml", env={"SANDLOOP_API_KEY": "stored"}, run_dir="runs/service") as run:
        until(lambda: run.process.poll() is not None or "Serving at" in run.stderr)
        assert "Going on with 2 unfinished rollouts" in run.stderr
        caller = Caller(run.events("service_listening")[-1]["url"], "stored")
        assert caller.state("finished") == json.loads((project / "finished.json").read_bytes())
        assert [episode["recoveries"] for episode in caller.result("halfway")["episodes"]] == [0, 1]
        assert caller.result("brought")["status"] == "completed"
        run.process.send_signal(signal.SIGTERM)
        run.finish()
    ended = [event["episode_id"] for event in run.events("episode_ended")]
    assert len(ended) == 5 and sorted(row["episode_id"] for row in run.episodes("served-*")) == sorted(ended)
    assert run.episodes("served-*")[:2] == SERVICE.episodes("served-*")
