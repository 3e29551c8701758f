"""`surface.txt` is what users may rely on. A released line is never taken out of it."""

import runpy
from pathlib import Path

import pytest

from tests.conftest import ROOT

PROMISED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def offered():
    return set(runpy.run_path(str(ROOT / "scripts/public_surface.py"))["surface"]())


def test_no_public_name_flag_or_setting_disappears(offered):
    assert sorted(PROMISED - offered) == []


def test_a_new_one_is_promised_on_purpose(offered):
    assert sorted(offered - PROMISED) == [], "Run: python scripts/public_surface.py > tests/release/surface.txt"
