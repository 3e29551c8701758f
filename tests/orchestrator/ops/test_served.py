"""`cost`, `failures`, `report` and `export` on a service's folder. tests/e2e/test_clients.py has a real one."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sandloop.orchestrator.store.episodes import EpisodeStore
from tests.support.runs import json_lines
from tests.support.saved_runs import HOUR, created, destroyed, ended, event, segment, started, stored, write_run

MARKUP = "<img src=x onerror=alert(1)>"


def rollout(number, client, hours, outcomes, status="completed", detail=""):
    group = f"g{number}"
    events = [event("rollout_accepted", 1, group_id=group, rollout_id=f"r{number}", client=client, task_id="task")]
    for index, outcome in enumerate(outcomes):
        name = f"{group}-{index}"
        waits = {"pool_size": 10 * hours, "engines": 1}
        events += [
            created(name, 1),
            destroyed(name, 1 + hours * HOUR, hours * HOUR),
            ended("task", outcome, 1 + hours * HOUR, episode_id=name, group_id=group, stage_seconds=waits),
        ]
    fields = {"group_id": group, "client": client, "status": status, "detail": detail, "seconds": hours * HOUR}
    return [*events, event("rollout_ended", 1 + hours * HOUR, **fields)]


@pytest.fixture
def folder(tmp_path):
    """Ada has the service's own model. Bob has one with a tokenizer of its own, and a server that fails."""
    words = Tokenizer(models.WordLevel({"a": 0, "Hello": 1, "there": 2, "friend": 3}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.decoder = decoders.WordPiece()
    (tmp_path / "bobs").mkdir()
    words.save(str(tmp_path / "bobs/tokenizer.json"))
    folder = write_run(
        tmp_path / "service",
        started(),
        event("service_listening", url="http://127.0.0.1:8700"),
        event("client_registered", client="ada", model=""),
        event("client_registered", client="bob", model=str(tmp_path / "bobs")),
        *rollout(1, "ada", 1, ["submitted", "submitted"]),
        *rollout(2, "bob", 3, ["submitted", "engine_lost"]),
        event("client_server_failed", 2, client="bob", error="refused"),
        *rollout(3, "bob", 0, ["cancelled"], "failed", MARKUP),
        event("client_left", 3 * HOUR, client="bob", why=MARKUP),
        event("run_ended", 4 * HOUR, ok=True),
    )
    adas = [stored(f"g1-{n}", segment("Say hi.", "Hi."), fate="served") for n in range(2)]
    bobs = stored("g2-0", segment("Hello there", "friend", tokenizer=words), fate="served")
    EpisodeStore(folder / "episodes").write_served([*adas, bobs])
    return folder


def test_the_cost_is_split_by_client_at_any_price(folder, sandloop):
    assert sandloop.json("cost", folder)["clients"] == {
        "bob": {"sandboxes": 3, "sandbox_hours": 6, "usd": 12},
        "ada": {"sandboxes": 2, "sandbox_hours": 2, "usd": 4},
    }
    text = sandloop.text("cost", folder, "--cluster-usd-per-hour", 10)
    assert ["bob", "3", "6.000", "75.0%", "$30.00"] in [line.split() for line in text.splitlines()]


def test_failures_are_counted_for_their_client(folder, sandloop):
    (found,) = sandloop.json("failures", folder)["runs"]
    kinds = {"excluded_engine_lost": 1, "client_server_failed": 1, "rollout_failed": 1}
    assert found["clients"] == {
        "ada": {"episodes": 2, "cancelled": 0, "excluded": 0, "failed_rollouts": 0, "kinds": {}},
        "bob": {"episodes": 2, "cancelled": 1, "excluded": 1, "failed_rollouts": 1, "kinds": kinds},
    }
    lines = [line.split() for line in sandloop.text("failures", folder).splitlines()]
    assert ["bob", "2", "1", "1", "1", "excluded_engine_lost"] in lines


def test_the_page_shows_each_client_and_decodes_with_its_own_tokenizer(folder, sandloop, open_page):
    report = sandloop.json("report", folder)
    ada, bob = report["clients"]
    assert (ada["slot_wait_s"], ada["rollout_p50_s"], ada["mean_reward"], ada["left"]) == (10, HOUR, 1, None)
    assert bob["rollouts"] == {"completed": 1, "failed": 1, "unfinished": 0}
    assert report["verdict"]["limited_by"] == "pool_size" and report["notes"] == []
    assert "Client bob lost 50% of its episodes, mostly as engine_lost." in str(report["verdict"]["findings"])
    page = open_page(folder / "report.html")
    assert MARKUP in page.inner_text("#clients") and "Reward by client" in page.inner_text("#plots")
    for client, rows, reply in (("bob", 1, "friend"), ("ada", 2, "Hi.")):
        page.select_option("#filters [name=client]", client)
        assert page.locator("#list tbody tr").count() == rows
        assert page.inner_text("#episode .sampled").strip() == reply
    assert sandloop.json("report", folder, "--client", "bob")["episodes_stored"] == 1
    assert "has no client eve. Its clients: ada, bob." in sandloop.error("report", folder, "--client", "eve")


def test_an_export_names_each_episodes_client_and_model(folder, sandloop, tmp_path):
    assert sandloop.json("export", folder, "--client", "bob")["left_out"] == {"of other clients": 2}
    (row,) = json_lines(folder / "chat.jsonl")
    assert (row["client"], row["model"], row["step"]) == ("bob", str(tmp_path / "bobs"), None)
    assert sandloop.json("export", folder, "--format", "atif")["episodes"] == 3
    assert "has no steps" in sandloop.error("export", folder, "--step", 1, "--force")
