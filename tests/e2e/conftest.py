import pytest

from tests.support.tasks import SUBMIT, fenced, write_task_folders


@pytest.fixture
def scripted(tmp_path, tiny_model):
    """Settings for a quick real run: Ray, sandboxes and DeepSpeed, with a policy that is right half the time."""
    return {
        "model.name": tiny_model,
        "tasks.path": write_task_folders(tmp_path / "tasks", count=4),
        "engine.kind": "scripted",
        "engine.script": [[fenced("echo 42 > answer"), fenced("echo 41 > answer")], fenced(SUBMIT)],
        "grpo.prompts_per_step": 2,
        "grpo.samples_per_prompt": 4,
        "run.steps": 3,
    }


@pytest.fixture
def unrepeated(tmp_path, scripted):
    """Settings under which no task is drawn twice, so that one which comes twice shows a fault."""
    tasks = write_task_folders(tmp_path / "many", count=200)
    return scripted | {"tasks.path": tasks, "eval.every": 0, "grpo.sampler": "shuffled"}
