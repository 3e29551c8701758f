import json
import re
import shlex
import sysconfig

import pytest

from sandloop.orchestrator.config import load_config
from tests.support.clients import PROGRAMS
from tests.support.installs import CLEAN, USERS_MODULES, USERS_REWARD
from tests.support.launching import AWKWARD, LAUNCH, ON_ONE_ADDRESS, private, run, shell
from tests.support.runs import RunFolder, flags
from tests.support.tasks import write_files

RAY = "python -m ray.scripts.scripts"
RAY_TOKEN = f"{RAY} get-auth-token --generate >/dev/null"
RAY_START = f"{RAY} start --head --node-ip-address 10.77.0.1 --num-cpus 2 --disable-usage-stats"
NO_CLUSTER = "no-cluster-started"
WHERE_FROM = "import sandloop.actors.records as a, sandloop.orchestrator as o; print('FROM', a.__file__, o.__file__)"


def run_on_a_cluster(venv, script, folder):
    """The cluster's sandloop is this install. Its other packages are the tests' own, which include the job server."""
    venv.borrow_packages_of(sysconfig.get_path("purelib"))
    start = f"{RAY_TOKEN}; {RAY_START} || {{ echo {NO_CLUSTER}; exit 0; }}"
    command = private(*ON_ONE_ADDRESS, "bash", "-c", f"{start}\n{script}")
    variables = CLEAN | {"no_proxy": "127.0.0.1,10.77.0.1", "PATH": f"{venv.bin}:{shell()['PATH']}"}
    # On a busy machine Ray's own start can time out, before anything of the test has run.
    for _ in range(3):
        done = run(*command, cwd=folder, **variables)
        if NO_CLUSTER not in done.stdout:
            return done
    pytest.fail(f"Ray does not start: {done.stderr}")


@pytest.mark.slow
def test_jobs_reach_a_real_job_server_and_end_as_their_runs_do(root_user, tmp_path, scripted, installs):
    laptop = tmp_path / "laptop"
    write_files(laptop, USERS_MODULES | {"orchestrator.py": "import os\nFACTOR = len(os.environ['MY_KEY'])\n"})
    scripted.pop("tasks.path").rename(laptop / "tasks")
    (tmp_path / "my run.toml").write_text(f"tasks.path = 'tasks'\nenv.system_prompt = '''{AWKWARD}'''\n")
    settings = scripted | USERS_REWARD | {"run.steps": 1}
    train = [
        "sandloop",
        "launch",
        "ray",
        "my run.toml",
        "--working-dir",
        laptop,
        "--secret",
        "MY_KEY",
        *flags(settings),
    ]
    load = [LAUNCH / "loadtest-opensandbox.sh", "ray", "--sandbox.backend", "bubblewrap", "--run.name", "load"]
    load += flags({"pool.size": 4, "pool.workers": 1, "episodes": 8, "think": 0, "turns": 2, "max_create_p95": 500})
    jobs = {"train": train, "load": load, "bad": [*train, "--tasks.path", "nowhere.jsonl", "--run.name", "bad"]}
    script = ""
    for name, words in jobs.items():
        command = shlex.join([*map(str, words), "--json", "--runs-dir", str(tmp_path)])
        script += f"MY_KEY=twelve-chars {command} > {name}.json; echo $? >> statuses\n"
    # The namespace cannot look up this machine's name, so the service is given its address.
    serving = {name: scripted[name] for name in ("engine.kind", "engine.script")} | {"serve.host": "10.77.0.1"}
    serve = ["sandloop", "launch", "ray", "my run.toml", "--serve", "--working-dir", laptop, "--runs-dir", tmp_path]
    serve += ["--json", *flags(serving | {"run.name": "pool"})]
    write_files(tmp_path, PROGRAMS)
    script += f"export SANDLOOP_API_KEY=the-services-key; {shlex.join(map(str, serve))} > serve.json\n"
    script += "python first_client.py http://10.77.0.1:8700 > served\n"
    done = run_on_a_cluster(installs.install("wheel", tmp_path / "venv"), script, tmp_path)

    assert (tmp_path / "statuses").read_text().split() == ["0", "0", "1"], done.stderr
    printed = [(tmp_path / f"{name}.json").read_text() for name in jobs]
    endings = [(one["status"], one["exit_code"]) for one in map(json.loads, printed)]
    assert endings == [("SUCCEEDED", 0), ("SUCCEEDED", 0), ("FAILED", 2)]
    assert "Joining the Ray cluster" in done.stderr and "nowhere.jsonl: no such file" in done.stderr
    assert "twelve-chars" not in done.stderr + "".join(printed)
    assert load_config(tmp_path / "my run/config.toml").env.system_prompt == AWKWARD
    assert {row["reward"] for row in RunFolder(tmp_path / "my run").episodes("step-*")} == {0, 12}
    for half in ("1", "2"):
        (verdict,) = RunFolder(tmp_path / "load" / half).events("loadtest_judged")
        assert (verdict["passed"], verdict["episodes"]) == (True, 8)
    assert done.stderr.count("Destroyed 0 sandboxes") == 3
    service = (tmp_path / "serve.json").read_text()
    assert json.loads(service)["service_url"] == "http://10.77.0.1:8700"
    assert "the-services-key" not in service + done.stderr + done.stdout
    assert len((tmp_path / "served").read_text().splitlines()) == 4


@pytest.mark.slow
def test_ray_job_submit_takes_a_users_folder_or_the_checkout_itself(root_user, tmp_path, scripted, installs):
    write_files(tmp_path / "laptop", USERS_MODULES)
    settings = scripted | USERS_REWARD | {"run.steps": 1, "eval.every": 0, "run.dir": tmp_path / "run"}
    jobs = {"laptop": ["sandloop", "train", *flags(settings)], installs.checkout: ["python", "-c", WHERE_FROM]}
    script = "set -e\n"
    for folder, words in jobs.items():
        submit = ["ray", "job", "submit", "--address", "http://127.0.0.1:8265", "--working-dir", str(folder)]
        script += shlex.join([*submit, "--", *words]) + "\n"
    done = run_on_a_cluster(installs.install("editable", tmp_path / "venv"), script, tmp_path)

    assert {row["reward"] for row in RunFolder(tmp_path / "run").episodes("step-*")} == {0, 12}
    # Ray's copy of the checkout has folders in place of the links.
    assert re.search(r"FROM( /\S*/working_dir_files/\S*/sandloop/\S+){2}", done.stdout), done.stdout
