"""What is settled, or refused, before Ray starts."""

import pytest
import tomli_w

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.config.plan import plan_evaluation
from tests.support.tasks import write_rows

REWARD = "tests.support.plugins:hits"
MIX = f"""
engine.kind = "scripted"
tasks.limit = 3
sandbox = {{ backend = "modal", memory = "1GB", budget_usd = 5 }}

[[environments]]
name = "shell"
tasks.path = "builtin:shell"
sandbox.cpus = 2

[[environments]]
name = "sums"
tasks.path = "rows.jsonl"
env.reward = "{REWARD}"
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_the_mix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mix.toml").write_text(MIX)
    talk = [{"role": "user", "content": "1 + 4?"}]
    write_rows(
        tmp_path / "rows.jsonl", {"ID": 7.0, "Prompt": "2 + 3?", "Target": 5}, {"messages": talk, "prompt": None}
    )
    write_rows(tmp_path / "questions.jsonl", {"question": "2 + 3?"})


def test_each_environment_starts_from_the_runs_tables_and_is_saved_whole(tmp_path):
    plan = plan_evaluation(load_config("mix.toml", {"environments.sums.tasks.limit": "none"}))
    shell, sums = plan.config.parts().values()
    assert (shell.sandbox.backend, shell.sandbox.memory, shell.sandbox.cpus) == ("modal", 1 << 30, 2)
    assert (sums.sandbox.backend, sums.env.kind, len(plan.tasks_of("shell"))) == ("none", "reply", 3)
    first, second = plan.tasks_of("sums")
    assert (first.id, first.data["target"], second.messages[0]["content"]) == ("sums/7", 5, "1 + 4?")
    (tmp_path / "saved.toml").write_text(tomli_w.dumps(plan.config.shareable()))
    assert load_config("saved.toml").environments == plan.config.environments


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"environments.sum.weight": "2"}, "no .* with the name sum"),
        ({"environments.sums.weight": "0"}, "number 2: weight: should be above 0"),
        ({"environments.sums.pool.sise": "2"}, "Did you mean pool.size"),
        ({"environments.sums.grpo.beta": "1"}, "has only a weight and the tables"),
        ({"environments.shell.sandbox.budget_usd": "9"}, "it is for the whole run"),
        ({"environments.shell.sandbox.backend": "nono"}, "environment shell: sandbox.budget_usd: .* no known price"),
        (
            {"environments.sums.tasks.path": "questions.jsonl"},
            r"environment sums: .* has no prompt. .* only in question",
        ),
        ({"environments.sums.env.reward": "none"}, "no tests .* Such rows need env.reward"),
        ({"environments.shell.env.command": "true"}, "gateway.public_url: not set"),
        ({"environments.shell.env.command": "true", "sandbox.network": "false"}, "sandbox.network: must be true"),
        ({"environments": [{"name": "a_b"}, {"name": "a-b"}]}, "two have the same name"),
        ({"environments": [{"weight": 1}]}, "number 1: name: not set"),
        ({"environments": {"name": "a"}}, "should be a list of tables"),
        ({"engine.kind": "server", "model.name": "any"}, "engine.url: not set"),
        ({"grpo.algorithm": "nowhere:Mine"}, "grpo.algorithm: cannot load nowhere:Mine"),
        ({"grpo.sampler": "nowhere:Mine"}, "grpo.sampler: cannot load nowhere:Mine"),
    ],
)
def test_what_cannot_work_is_named(overrides, message):
    with pytest.raises(BadInputError, match=message):
        plan_evaluation(load_config("mix.toml", overrides))
