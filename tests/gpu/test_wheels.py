"""Staging wheels with the real pip, from a folder that its configuration names, and using them on a bare machine."""

import re
import subprocess
import sys
import zipfile

import pytest
from gpu_checks import staging

from tests.conftest import ROOT

NATIVE = "manylinux_2_27_x86_64"


def write_wheel(folder, name, version, needs=(), tag="py3-none-any", padding=0):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"shared/{name}.py", f"VERSION = {version}\n" + "#" * padding)
        wheel.writestr(
            f"{name}-{version}.dist-info/METADATA", metadata + "".join(f"Requires-Dist: {n}\n" for n in needs)
        )
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")


@pytest.fixture
def index(tmp_path, monkeypatch):
    (folder := tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


def test_what_the_other_machine_lacks_is_staged_in_loads_and_in_versions_that_agree(index, tmp_path):
    left_out = ["torch>=2", "present>=1", "old; python_version < '3.13'", "docs; extra == 'docs'"]
    write_wheel(index, "top", 1, [*left_out, "native>=2", "new; python_version >= '3.13'"], padding=5000)
    write_wheel(index, "new", 1, ["native<3"], padding=5000)
    for version, python in [(3, "cp313"), (2, "cp313"), (2.5, "cp311")]:
        write_wheel(index, "native", version, tag=f"{python}-{python}-{NATIVE}")
    (tmp_path / "freeze").write_text("# There\nPresent==1.5\nnative==1\n-e .\n")
    target = staging.Target("3.13", "x86_64", staging.read_freeze(tmp_path / "freeze"))
    loads = staging.stage([["top"]], target, tmp_path / "wheels", 8000)
    assert [sorted(wheel.name for wheel in load.iterdir()) for load in loads] == [
        [f"native-2-cp313-cp313-{NATIVE}.whl", "top-1-py3-none-any.whl"],
        ["new-1-py3-none-any.whl"],
    ]


def test_a_staging_that_fails_says_why_and_leaves_the_folder_as_it_was(index, tmp_path):
    target = staging.Target("3.12", "x86_64", {})
    write_wheel(index, "top", 1)
    with pytest.raises(staging.CannotCheckError, match="is not an empty folder"):
        staging.stage([["top"]], target, index, 8000)
    with pytest.raises(staging.CannotCheckError, match=r"pip got no top>1 for Python 3\.12"):
        staging.stage([["top>1"]], target, tmp_path / "wheels", 8000)
    assert not (tmp_path / "wheels").exists() and len(list(index.iterdir())) == 1


def test_the_manuals_command_asks_pip_for_a_version_that_sandloop_declares(index, tmp_path):
    words = re.search(r"^python3 (scripts/gpu_check_wheels.py[^#]*)", (ROOT / "docs/gpus.md").read_text(), re.MULTILINE)
    command = [sys.executable, *words[1].split(), tmp_path / "wheels"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    (declared,) = re.findall(r"pip got no deepspeed<([\d.]+),>=([\d.]+) for Python 3.12", done.stderr)
    assert done.returncode == 2 and '"deepspeed>={1},<{0}"'.format(*declared) in (ROOT / "pyproject.toml").read_text()


def test_loads_that_come_one_after_another_add_up_and_a_new_version_replaces_the_old(checkout):
    seen = "check.record(first=first.VERSION, second=second.VERSION)"
    checkout.replace_stage("resume", "from shared import first, second", seen)

    def check_with(*wheels):
        (folder := checkout.temporary / str(wheels)).mkdir()
        for name, version in wheels:
            write_wheel(folder, name, version)
        checkout.check("resume", "--device", "cpu", "--wheels", folder)
        return checkout.parts["resume"]

    assert "cannot import name 'second'" in check_with(("first", 1))["reason"]
    assert check_with(("second", 1))["cases"][""] == {"first": 1, "second": 1}
    assert check_with(("first", 2), ("second", 1))["cases"][""] == {"first": 2, "second": 1}
    assert len(list(checkout.root.glob("build/*/first-*.dist-info"))) == 1
