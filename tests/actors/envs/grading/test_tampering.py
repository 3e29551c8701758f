"""Every cheat and every awkward solution, under default settings."""

import pytest

from sandloop.actors.records import Blame
from tests.support.cheats import CHEATS
from tests.support.episodes import Rig
from tests.support.graded_tasks import graded_task
from tests.support.honest import HONEST
from tests.support.services.fixtures import ON_AN_IMAGE
from tests.support.tasks import SUBMIT, fenced

OFFERS = {
    "bubblewrap": ("", "paths"),
    "nono": ("",),
    "docker": ("", "paths", "root"),
    "opensandbox": ("", "paths", "root"),
    ON_AN_IMAGE: ("", "paths", "root"),
}


def marks_of(backend_name, number, case):
    """CI plays every case on the quickest backend that can run it, and another sample on each of the others."""
    if backend_name == "bubblewrap" or (backend_name, case.needs) == (ON_AN_IMAGE, "root"):
        return []
    one_in = 8 if case.needs or backend_name == "nono" else 24
    is_sampled = number % one_in == list(OFFERS).index(backend_name)
    return [pytest.mark.slow if is_sampled else pytest.mark.exhaustive]


def wherever_it_runs(cases):
    return pytest.mark.parametrize(
        ("backend_name", "case"),
        [
            pytest.param(name, case, id=f"{name}-{title}", marks=marks_of(name, number, case))
            for name, offers in OFFERS.items()
            for number, (title, case) in enumerate(cases.items())
            if case.needs in offers
        ],
    )


async def play(sandbox, case):
    rig = Rig(sandbox["backend"], [fenced(case.command), fenced(SUBMIT)], sandbox=sandbox)
    episode = await rig.run(graded_task(case.form, fixed_paths=sandbox["backend"] != "nono"))
    assert episode.turns[0].exit_code == 0, episode.turns[0].observation
    return episode


@wherever_it_runs(CHEATS)
@pytest.mark.slow
async def test_a_cheat_earns_nothing(with_pytest, case):
    episode = await play(with_pytest, case)
    assert episode.reward == 0, (episode.outcome, episode.detail, episode.grader.output)
    if case.named:
        assert (episode.outcome, episode.blame) == ("tampered", Blame.POLICY), episode.grader.output


@wherever_it_runs(HONEST)
@pytest.mark.slow
async def test_honest_work_loses_nothing(with_pytest, case):
    episode = await play(with_pytest, case)
    assert (episode.outcome, episode.reward) == ("submitted", 1), (episode.detail, episode.grader.output)
