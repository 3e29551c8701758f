"""Every shell block of the manual, run by bash in a copy of the stored project.

Each `sandloop` command that bash arrives at is then run as it stands, with the words of `AT_THE_END` added. What needs
a cluster, a GPU or an account therefore stops at its dry run; other tests take those commands further.
"""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.conftest import ROOT
from tests.release.test_stored_run import STORED
from tests.support.agents import examples, require
from tests.support.launching import MASON, shell
from tests.support.pages import path_with, script_of
from tests.support.runs import Run
from tests.support.services.fixtures import on
from tests.support.tasks import HUMANEVAL_ROW, write_files

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {
    f"{page}-{number}": block
    for page, text in PAGES.items()
    for number, block in enumerate(re.findall(r"```bash\n(.*?)```", text, re.DOTALL), 1)
}
ON_A_SERVICE = [name for name, block in BLOCKS.items() if "doctor --sandbox.backend opensandbox" in block]
AT_THE_END = dict.fromkeys(("train", "eval", "serve", "grpo-fast", "launch", "dashboard"), ("--dry-run",)) | {
    "doctor": ("--egress", "127.0.0.1:9"),
    "loadtest": ("--pool.size", "2", "--duration", "2s", "--think", "0", "--turns", "1", "--run.name", "load"),
}
# In place of each program. `.ci/run` runs the real setup.sh and pytest, and test_image.py the real build-image.sh.
STAND_INS = {
    "bin/sandloop": f"""exec {sys.executable} -ISc 'import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]), file=open(os.environ["CALLS"], "a"))' "$@" """,
    "bin/ray": 'while [ "$1" != -- ]; do shift; done; shift; exec "$@"',
    "bin/python": f'shift; {sys.executable} {MASON} "$@"; while [ "$1" != sandloop ]; do shift; done; exec "$@"',
    "bin/pip": '[ "$1" = install ]',
    "scripts/setup.sh": f"[ -x {ROOT}/scripts/setup.sh ]",
    "launch/build-image.sh": "echo ada/sandloop",
    ".venv/bin/pytest": 'exec sandloop --version "$@"',
    ".venv/bin/sandloop": 'exec sandloop "$@"',
    ".venv/bin/activate": ":",
}
USER = {"BEAKER_IMAGE": "ada/sandloop", "BEAKER_WORKSPACE": "team/agents", "RUN": "/weka/run"}
OTHER_FLAGS = "--model_name_or_path Qwen/Qwen3.5-4B --dataset_mixer_list a/b 1.0 --tools swerl_sandbox"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "open-instruct").mkdir()
    shutil.copy(MASON, tmp_path / "open-instruct")
    tmp_path = tmp_path / "sandloop"
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    for name in ("quickstart", "on-spot", "on-demand", "my-run"):
        (tmp_path / "runs" / name).symlink_to("mine")
    (tmp_path / "runs/mine/models/step-20").symlink_to("step-2")
    row = HUMANEVAL_ROW | {"task_id": "HumanEval/0"}
    (tmp_path / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    (tmp_path / "answer.py").write_text(row["prompt"] + row["canonical_solution"])
    write_files(tmp_path, examples("python") | {"secrets.jsonl": '{"prompt": "Guess my number.", "secret": 75}'})
    write_files(tmp_path, {"gsm8k/train.jsonl": '{"question": "9 * 2?", "answer": "#### 18"}', "reply.txt": "18"})
    for name, script in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/bash\nset -e\n{script}\n")
        (tmp_path / name).chmod(0o755)
    return tmp_path


def calls_of(block, project):
    env = shell(CALLS=project / "calls", MASON_SAVES_TO=os.devnull, **USER)
    env["PATH"] = f"{project}/bin:{env['PATH']}"
    script = f"YOUR_OTHER_FLAGS=({OTHER_FLAGS} --tool_parser_type vllm_hermes)\n{block}"
    subprocess.run(["bash", "-ec", script], cwd=project, env=env, check=True)
    lines = (project / "calls").read_text().splitlines()
    return [(words, dict(variables.items() - env.items()) | USER) for words, variables in map(json.loads, lines)]


def run_block(name, project, sandloop, monkeypatch):
    for words, variables in calls_of(BLOCKS[name], project):
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.chdir(project)
        with open(os.devnull) as nothing_typed:
            monkeypatch.setattr(sys, "stdin", nothing_typed)
            if words[0] == "loadtest":
                Run(project, *words, *AT_THE_END["loadtest"]).finish()
            else:
                assert sandloop.text(*words, *AT_THE_END.get(words[0], ()))


@pytest.mark.parametrize("name", [name for name in BLOCKS if name not in ON_A_SERVICE])
def test_each_block_runs(name, request, project, sandloop, monkeypatch):
    if "sandloop loadtest" in BLOCKS[name]:
        request.getfixturevalue("joined")
    if agent := re.search(r"--env.agent ([\w-]+)", BLOCKS[name]):
        require(agent[1])
    run_block(name, project, sandloop, monkeypatch)


@pytest.mark.slow
@on("opensandbox")
@pytest.mark.parametrize("name", ON_A_SERVICE)
def test_each_block_that_needs_a_service_runs(name, service, project, sandloop, monkeypatch):
    monkeypatch.setitem(BLOCKS, name, BLOCKS[name].replace("sandbox.example.org", service.env["OPEN_SANDBOX_DOMAIN"]))
    monkeypatch.setitem(AT_THE_END, "doctor", (*AT_THE_END["doctor"], "--sandbox.image", service.settings["image"]))
    run_block(name, project, sandloop, monkeypatch)


@pytest.mark.slow
def test_the_python_example_trains_and_evaluates(joined, project):
    (project / "main.py").write_text(re.search(r"```python\n(.*?)```", PAGES["runs.md"], re.DOTALL)[1])
    shutil.rmtree(project / "runs")
    assert 0 <= float(Run(project, program=[sys.executable, "main.py"]).finish().stdout) <= 1
    assert (project / "runs/mine/models/step-2").is_dir() and len(list(project.glob("runs/mine/evals/*"))) == 1


@pytest.mark.parametrize("flags", ["--dry-run", pytest.param("", marks=pytest.mark.exhaustive)])
def test_the_readmes_own_task_is_sound_and_can_be_trained(flags, bubblewrap, tmp_path):
    shutil.copytree(ROOT / "docs/examples", tmp_path / "docs/examples")
    block = re.search(r"```sh\n.*?```\n", PAGES["README.md"], re.DOTALL)[0]
    path = path_with(
        tmp_path / "bin", {"train": f'set -- "$@" {flags}', "check": 'exec > check.json; set -- "$@" --json'}
    )
    Run(tmp_path, program=["bash", "-c", script_of(block)], env={"PATH": path}).finish()
    assert json.loads((tmp_path / "my-project/check.json").read_text())["sound"] == 4


@pytest.mark.parametrize("page", PAGES)
def test_every_extra_script_and_setting_that_a_page_names_exists(page):
    text, surface = PAGES[page], (ROOT / "tests/release/surface.txt").read_text().splitlines()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"'\.\[(\w+)\]'", text)) <= extras.keys()
    paths = re.findall(r"(?<![\w/.-])((?:scripts|launch|tests/release|actors|orchestrator)/[\w/.-]*[\w/])", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    sections = "|".join({line.split()[1].partition(".")[0] for line in surface if line.startswith("setting ")})
    named = set(re.findall(rf"`(?:--)?((?:{sections})(?:\.[a-z_0-9]+)+)(?:`| =)", text))
    settings = {re.sub(r"(?<=\.options)\..*", "", key) for key in named if not key.endswith((".toml", ".py", ".log"))}
    assert sorted(key for key in settings if f"setting {key}" not in surface) == []


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]), ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
