"""Tasks that cannot run on the backend. `nono` has no images."""

import json
import tomllib

import pytest

from sandloop.actors.errors import BadInputError
from sandloop.actors.records import Build, Need
from sandloop.actors.sandboxes.needs import Offer, by_reason
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import plan_evaluation, plan_training
from sandloop.orchestrator.config.skipping import find_skipped
from sandloop.orchestrator.store.identity import digest_of
from sandloop.orchestrator.store.run_folder import open_run_folder
from tests.support.tasks import terminal_task, write_files, write_task_folders

WHY = "needs a container image, which the nono backend cannot give"


def with_images(folder, count, numbers):
    write_task_folders(folder, count)
    return write_files(folder, {f"task-{number}/image.txt": "debian" for number in numbers})


def config(tasks, **settings):
    given = {"tasks.path": str(tasks), "sandbox.backend": "nono", "eval.held_out_share": 0.25}
    return load_config("quickstart", given | settings)


def ids(tasks):
    return {task.id for task in tasks}


def test_check_goes_on_with_the_tasks_that_can_run(tmp_path, sandloop, nono):
    tasks = with_images(tmp_path / "tasks", 3, [0, 2])
    result = sandloop.json("check", tasks, "--sandbox.backend", nono)
    assert (result["tasks"], result["sound"]) == (1, 1)
    assert result["skipped"] == [{"id": "task-0", "why": WHY}, {"id": "task-2", "why": WHY}]
    assert f"Task task-0 {WHY}" in sandloop.error("check", tasks, "--sandbox.backend", nono, "--task", "task-0")
    assert sandloop.json("play", tasks, "--sandbox.backend", nono, "-c", "true")["task_id"] == "task-1"


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_dry_run_counts_them_and_refuses_as_the_real_command_does(tmp_path, sandloop, nono, command):
    line = (command, "quickstart", "--sandbox.backend", nono, "--tasks.path")
    printed = sandloop.text(*line, with_images(tmp_path / "some", 6, range(4)), "--dry-run")
    assert "# Skipped: 4 of 6 tasks; 2 can run." in printed and tomllib.loads(printed)
    assert f"Each of 4 tasks (task-0, task-1, task-2, ...) {WHY}" in printed
    assert len(sandloop.json(*line, "some", "--dry-run")["skipped"]) == 4

    refused = sandloop.error(*line, with_images(tmp_path / "all", 2, range(2)))
    assert "No task is left" in refused and sandloop.error(*line, "all", "--dry-run") == refused
    assert not (tmp_path / "runs").exists()


def test_skipping_moves_no_task_across_the_held_out_split(tmp_path, nono):
    tasks = with_images(tmp_path / "tasks", 40, range(0, 40, 2))
    whole = plan_training(config(tasks, **{"sandbox.backend": "apptainer"}))
    part = plan_training(config(tasks))
    odd = {f"task-{number}" for number in range(1, 40, 2)}
    assert not whole.skipped and len(whole.eval_tasks) == 10 and 0 < len(part.eval_tasks) < 10
    assert (ids(part.train_tasks), ids(part.eval_tasks)) == (ids(whole.train_tasks) & odd, ids(whole.eval_tasks) & odd)
    assert ids(plan_evaluation(config(tasks, **{"eval.held_out_only": True})).eval_tasks) == ids(part.eval_tasks)


def test_a_run_stops_if_only_held_out_tasks_are_left(tmp_path, nono):
    held_out = str(write_task_folders(tmp_path / "held-out"))
    with pytest.raises(BadInputError, match="No task is left to train on"):
        plan_training(config(with_images(tmp_path / "tasks", 1, [0]), **{"eval.path": held_out}))


def test_the_run_folder_lists_them_and_resumes_only_with_the_same(tmp_path, sandloop, nono):
    tasks = with_images(tmp_path / "tasks", 3, [1])
    plan = plan_training(config(tasks))
    run = tmp_path / "run"
    with open_run_folder(run, plan.config, plan.train_tasks, plan.skipped) as folder:
        state = {"tasks": digest_of(plan.train_tasks), "untrained_files": []}
        folder.checkpoints.commit(folder.checkpoints.stage(), 1, {}, state, keep=1)
    assert json.loads((run / "skipped.jsonl").read_text()) == {"id": "task-1", "why": WHY}
    again = plan_training(config(tasks))
    with open_run_folder(run, again.config, again.train_tasks, again.skipped) as folder:
        assert folder.step == 1
    other = plan_training(config(tasks, **{"sandbox.ignore_needs": True}))
    with pytest.raises(BadInputError, match="which of them are skipped"):
        open_run_folder(run, other.config, other.train_tasks).__enter__()
    for ignore_needs in (False, True):
        sandloop.text(
            "train", run / "config.toml", "--run.dir", run, "--sandbox.ignore_needs", ignore_needs, "--dry-run"
        )
        assert ("A real run would be refused" in sandloop.stderr) is ignore_needs


def test_a_dockerfile_counts_as_an_image_and_what_no_backend_gives_is_named():
    built = terminal_task(needs=frozenset({Need.IMAGE}), build=Build({}))
    gpu = terminal_task(task_id="render", needs=frozenset({Need.UNSUPPORTED}), unsupported=("a GPU",))
    skipped = Offer("docker", frozenset({Need.IMAGE})).unfit([built, gpu])
    assert by_reason(skipped) == ["Task render needs a GPU, which sandloop does not support."]


@pytest.mark.parametrize(("backend", "skipped"), [("bubblewrap", []), ("huggingface", ["offline"])])
def test_an_agent_that_needs_a_network_for_the_gateway_gets_no_task_that_forbids_one(backend, skipped):
    settings = load_config("quickstart", {"sandbox.backend": backend, "env.kind": "agent", "env.command": "agent"})
    tasks = [terminal_task(task_id="offline", offline=True), terminal_task(task_id="other")]
    assert [task.id for task in find_skipped(settings, tasks, on_a_cluster=True)] == skipped
