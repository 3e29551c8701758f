"""What `sandloop launch` would send."""

import os
import shlex

import pytest
import yaml

from sandloop.orchestrator.config import load_config
from tests.support.launching import AWKWARD, LAUNCH, MASON, as_received

beaker = pytest.importorskip("beaker", reason="pip install '.[beaker]'")

TOY = shlex.quote(str(LAUNCH / "configs/toy.toml"))
ON_WEKA = "--cluster ai2/jupiter ai2/ceres --image ada/sandloop"
WEKA_RUNS = "/weka/oe-adapt-default/allennlp/deletable_checkpoint_states/ada"
HOUR = 3600 * 10**9
UNEVEN = "--learner.count 12 --learner.per_node [6,6] --engine.count 1 --engine.tensor_parallel 4"
MIXED = """
model.name = "a/b"
tasks.path = "c/d"
environments = [{ name = "one", sandbox.app = "own" }, { name = "two", sandbox.backend = "modal" }]
"""


@pytest.fixture
def dry(sandloop):
    return lambda flags, *words, config=TOY: sandloop(f"launch beaker {config} --dry-run --json {flags}", *words).fields


def task_of(fields):
    return fields["spec"]["tasks"][0]


def variables_of(fields):
    return {one.pop("name"): one for one in task_of(fields)["envVars"]}


def test_masons_flags_make_a_spec_that_round_trips_through_beaker_py(sandloop, tmp_path):
    line = f"""launch beaker {TOY} --dry-run {ON_WEKA} --workspace team/agents --budget team/money --priority urgent
        --description 'a: "b"' --task_name main --min_runtime 1h30m --timeout 2d --max_retries 3 --num_nodes 3 --gpus 4
        --shared_memory 64gb --env A=b=c --secret K=ada_K --beaker_datasets /data:01ABC --pure_docker_mode
        --no_auto_dataset_cache"""
    spec = sandloop(f"{line} --json").fields["spec"]
    (tmp_path / "printed.yaml").write_text(sandloop(line).out)
    assert beaker.BeakerExperimentSpec.from_json(spec).to_json() == spec
    assert beaker.BeakerExperimentSpec.from_file(tmp_path / "printed.yaml").to_json() == spec
    (task,) = spec.pop("tasks")
    assert spec == {
        "version": "v2",
        "description": 'a: "b"',
        "budget": "team/money",
        "retry": {"allowedTaskRetries": 3},
    }
    assert {"name": "A", "value": "b=c"} in task["envVars"] and {"name": "K", "secret": "ada_K"} in task["envVars"]
    assert {key: value for key, value in task.items() if key not in ("envVars", "arguments")} == {
        "name": "main",
        "image": {"beaker": "ada/sandloop"},
        "command": ["/bin/bash", "-c"],
        "context": {"priority": "urgent", "minRuntime": 1.5 * HOUR, "autoResume": True},
        "constraints": {"cluster": ["ai2/jupiter", "ai2/ceres"]},
        "datasets": [
            {"mountPath": "/weka/oe-adapt-default", "source": {"weka": "oe-adapt-default"}},
            {"mountPath": "/weka/oe-training-default", "source": {"weka": "oe-training-default"}},
            {"mountPath": "/data", "source": {"beaker": "01ABC"}},
        ],
        "result": {"path": "/output"},
        "resources": {"gpuCount": 4, "sharedMemory": "64gb"},
        "replicas": 3,
        "timeout": 48 * HOUR,
        "synchronizedStartTimeout": HOUR / 2,
        **dict.fromkeys(("hostNetworking", "leaderSelection", "propagateFailure", "propagatePreemption"), True),
    }


def test_the_variables_name_the_cluster_and_workspace_unless_flags_do(dry):
    os.environ |= {"BEAKER_CLUSTER": "a/one, a/two", "BEAKER_WORKSPACE": "team/mine"}
    usual, flagged = dry(""), dry("--cluster a/three --workspace team/ours")
    assert (task_of(usual)["constraints"], usual["workspace"]) == ({"cluster": ["a/one", "a/two"]}, "team/mine")
    assert (task_of(flagged)["constraints"], flagged["workspace"]) == ({"cluster": ["a/three"]}, "team/ours")
    assert task_of(dry("--hostname h1 h2"))["constraints"] == {"hostname": ["h1", "h2"]}


@pytest.mark.parametrize(
    ("config", "flags", "folder", "app"),
    [
        ("quickstart", ON_WEKA, f"{WEKA_RUNS}/quickstart", "quickstart"),
        ("quickstart", f"{ON_WEKA} --run.name 'my run é'", f"{WEKA_RUNS}/my run é", "my-run"),
        ("quickstart", "--cluster a/b", "/output/quickstart", "quickstart"),
        ("quickstart", "--cluster a/b --weka ours --preemptible", "/weka/ours/sandloop/ada/quickstart", "quickstart"),
        ("old.toml", "--preemptible", "/weka/ours/old-folder", "old-app"),
        ("old.toml", "--run.name new", "/weka/ours/new", "new"),
        ("old.toml", "--run.name new --runs-dir /weka/theirs", "/weka/theirs/new", "new"),
        ("old.toml", "--run.name new --run.dir /weka/ours/x --sandbox.app y", "/weka/ours/x", "y"),
    ],
)
def test_one_name_sets_the_folder_the_tag_and_the_run(dry, tmp_path, config, flags, folder, app):
    old = 'model.name = "/nowhere/model"\ntasks.path = "/nowhere/tasks"\nsandbox.app = "old-app"\n'
    (tmp_path / "old.toml").write_text(old + 'run.dir = "/weka/ours/old-folder"')
    fields = dry(flags, config=config)
    node, ((_, received),) = as_received(task_of(fields)["arguments"][0], tmp_path)
    assert (received.run.dir, received.sandbox.app, received.run.name) == (folder, app, fields["name"])
    assert f"--sweep={folder}" in node
    mounts = [mount["mountPath"] for mount in task_of(fields)["datasets"]]
    assert folder.startswith((*mounts, "/output"))


@pytest.mark.parametrize(
    ("flags", "apps"),
    [
        ("", ["own", "mixed"]),
        ("--run.name new", ["new", "new"]),
        ("--sandbox.app all", ["all", "all"]),
        ("--run.name new --environments.two.sandbox.app mine", ["new", "mine"]),
    ],
)
def test_each_environment_gets_the_tag_that_is_printed(dry, tmp_path, flags, apps):
    (tmp_path / "mixed.toml").write_text(MIXED)
    fields = dry(flags, config="mixed.toml")
    _, ((_, received),) = as_received(task_of(fields)["arguments"][0], tmp_path)
    assert [one.sandbox.app for one in received.environments] == apps and set(fields["app"].split(",")) == set(apps)


def test_a_load_test_is_of_one_environment(sandloop, dry, tmp_path):
    (tmp_path / "mixed.toml").write_text(MIXED)
    for flags in ("", "--environment three"):
        assert (
            "Choose one of one, two" in sandloop(f"launch ray mixed.toml --dry-run --loadtest 1 {flags}", status=2).err
        )
    fields = dry("--loadtest 1 --environment one", config="mixed.toml")
    _, ((words, _),) = as_received(task_of(fields)["arguments"][0], tmp_path)
    assert "--environment=one" in words and "MODAL_TOKEN_ID" not in variables_of(fields)


def test_named_hosts_get_weka_and_infiniband_only_from_a_flag(dry):
    os.environ["BEAKER_CLUSTER"] = "ai2/jupiter"
    bare, told = dry("--hostname h1 h2"), dry("--hostname h1 h2 --cluster ai2/jupiter")
    assert not task_of(bare).get("datasets") and "NCCL_IB_HCA" not in str(bare) and bare["run_dir"] == "/output/toy"
    assert task_of(told)["datasets"] and "NCCL_IB_HCA" in variables_of(told)


@pytest.mark.parametrize("target", ["ray --address 127.0.0.1:0", f"beaker {ON_WEKA}"])
def test_a_recipes_example_hosts_stop_a_real_launch(sandloop, target):
    os.environ["OPEN_SANDBOX_DOMAIN"] = "sandbox.test"
    recipe = LAUNCH / "configs/tmax-4b.toml"
    refusal = sandloop(f"launch {target} --submit-timeout 1", recipe, status=2).err.splitlines()[-1]
    warnings = sandloop(f"launch {target} --dry-run", recipe).err
    for host in ("sandbox.example.org", "mirror.example.org/docker-hub"):
        assert f"{host} is only an example" in refusal and f"{host} is only an example" in warnings
    assert "wins over OPEN_SANDBOX_DOMAIN (sandbox.test)" in warnings
    assert ("the weka bucket checkpoints is mounted" in warnings) == target.startswith("beaker")
    own = "--sandbox.opensandbox.domain https://sandbox.test/ --sandbox.image_prefix example.org.test/hub"
    assert "sandbox." not in sandloop(f"launch {target} --dry-run {own}", recipe).err


def test_a_ray_job_names_what_its_nodes_need_and_has_time_to_sweep(sandloop):
    line = f"launch ray {TOY} --dry-run --json --sandbox.backend opensandbox"
    printed = sandloop(line)
    assert "does not carry OPEN_SANDBOX_DOMAIN, OPEN_SANDBOX_API_KEY." in printed.err
    grace = int(printed.fields["entrypoint"].split("--grace ")[1].split()[0])
    assert int(printed.fields["runtime_env"]["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) >= grace + 600
    os.environ |= {"OPEN_SANDBOX_DOMAIN": "sandbox.test", "OPEN_SANDBOX_API_KEY": "value-of-one"}
    assert not sandloop(f"{line} --secret OPEN_SANDBOX_API_KEY").err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_config_and_its_overrides_reach_the_job_unchanged(sandloop, tmp_path, encoding):
    text = f"# key = old-key\nmodel.name = 'a/b'\ntasks.path = 'c/d'\nenv.system_prompt = '''{AWKWARD}'''\n"
    (path := tmp_path / "my 'run'.toml").write_text(text, encoding=encoding, newline="\r\n")
    overrides = {
        "env.options.note": AWKWARD,
        "run.dir": "/runs/a b",
        "sandbox.app": "app",
        "engine.options": '{"a": 1}',
    }
    words = [word for key, value in overrides.items() for word in (f"--{key}", value)]
    printed = yaml.safe_load(sandloop("launch ray --dry-run", path, *words).out)
    _, ((_, received),) = as_received(printed["entrypoint"], tmp_path)
    assert received == load_config(path, overrides) and received.env.system_prompt == AWKWARD
    assert "old-key" not in printed["entrypoint"]


@pytest.mark.parametrize(
    ("flags", "nodes", "gpus"),
    [
        ("", 1, 2),
        ("--engine.share_gpu true", 1, 1),
        ("--learner.count 8 --engine.count 24", 4, 8),
        ("--learner.count 8 --engine.count 24 --gpus 4", 8, 4),
        ("--learner.count 2 --engine.count 2 --engine.tensor_parallel 4", 2, 6),
        ("--learner.count 12 --learner.per_node [6,6] --engine.tensor_parallel 4", 3, 6),
        ("--learner.count 4 --learner.per_node [3,1]", 2, 3),
        ("--run.device cpu", 1, 0),
        ("--loadtest 2", 1, 0),
    ],
)
def test_a_job_asks_for_what_the_run_needs(dry, flags, nodes, gpus):
    task = task_of(dry(f"--run.device auto {flags}", config="quickstart"))
    assert (task["replicas"], task["resources"]["gpuCount"], task["leaderSelection"]) == (nodes, gpus, nodes > 1)


def test_secrets_go_by_name_and_addresses_by_value(sandloop, dry):
    os.environ |= {"OPEN_SANDBOX_API_KEY": "value-of-one", "WANDB_API_KEY": "value-of-two", "WANDB_ENTITY": "team"}
    os.environ |= {"OPEN_SANDBOX_DOMAIN": "sandbox.example.org"}
    flags = "--sandbox.backend opensandbox --wandb.enabled true"
    assert variables_of(dry(f"{flags} --secret WANDB_API_KEY=ada_wandb")) == {
        "OPEN_SANDBOX_DOMAIN": {"value": "sandbox.example.org"},
        "WANDB_ENTITY": {"value": "team"},
        "OPEN_SANDBOX_API_KEY": {"secret": "OPEN_SANDBOX_API_KEY"},
        "WANDB_API_KEY": {"secret": "ada_wandb"},
    }
    for target in ("ray", f"beaker --mason {MASON}"):
        printed = sandloop(f"launch {target} {TOY} --dry-run {flags} --secret OPEN_SANDBOX_API_KEY")
        assert "OPEN_SANDBOX_API_KEY" in printed.out and "value-of" not in printed.out + printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("beaker --min_runtime 7200", "argument --min_runtime: needs a unit, as in 7200s"),
        ("beaker --min_runtime soon", "should be a duration such as 90m, not 'soon'"),
        ("beaker --timeout 1h30", "should be a duration"),
        ("beaker --preemptible --cluster a/no-weka", "run.dir: /output/toy would not outlive this preemptible job"),
        ("beaker --min_runtime 2h --cluster ai2/jupiter a/no-weka", "would not outlive"),
        (f"beaker --preemptible {ON_WEKA} --run.dir runs/toy", "Put it under /weka/oe-adapt-default or"),
        (f"beaker --preemptible {ON_WEKA} --run.dir /weka/oe-adapt-default/../../tmp/x", "/tmp/x would not outlive"),
        (f"beaker --preemptible {ON_WEKA} --run.dir /weka/ours/x --mason {MASON}", "would not outlive"),
        (f"beaker --preemptible {ON_WEKA} --checkpoint.enabled false", "checkpoint.enabled: must be true"),
        ("beaker --num_nodes 2 --gpus 1", "the run needs 4 GPUs (learner.count 2, engine.count 2)"),
        (f"beaker {UNEVEN} --num_nodes 2 --gpus 8", "which is 10 on each of 2 nodes, not 8"),
        (f"beaker {UNEVEN} --num_nodes 2", "Give more nodes"),
        ("beaker --preemptible --cluster a/no-weka", "or pass --no-preemptible"),
        ("beaker --no-preemptible --min_runtime 2h", "Leave one out"),
        ("ray --environment a", "--environment: it is for a job with --loadtest"),
        ("beaker --num_nodes 1", "learner.per_node puts learners on 2 nodes"),
        ("beaker --num_nodes 2 --engine.count 30", "which is 16 on each of 2 nodes"),
        ("beaker --num_nodes 0", "should be a whole number from 1"),
        ("beaker --beaker_datasets 01ABC", "should be /MOUNT/PATH:DATASET"),
        ("beaker --mason nowhere/mason.py", "--mason: nowhere/mason.py is neither a file nor a command"),
        ("beaker --env MY_TOKEN=hunter2-hunter2", "MY_TOKEN: looks like a secret"),
        ("beaker --env URL=https://me:hunter2@example.org", "URL: looks like a secret"),
        ("beaker --env hunter2", "--env: should be NAME=VALUE"),
        ("beaker --secret SERVICE_KEY=hunter2-in-the-shell", "the name of a Beaker secret, not its value"),
        ("beaker --env.options.api_key hunter2", "env.options.api_key: looks like a secret"),
        ("ray --env.system_prompt 'use hunter2-in-the-shell'", "env.system_prompt: looks like a secret"),
        ("ray --secret SERVICE_KEY=hunter2", "give only the name of a variable that is set"),
        ("ray --secret UNSET_KEY", "give only the name of a variable that is set"),
        ("ray --address ray://127.0.0.1:10001", "--address: should be the job server's"),
        ("ray --working-dir nowhere", "--working-dir: nowhere: no such folder"),
        ("ray --working-dir . --run.dir runs/x", "which Ray deletes"),
        ("ray --pool.sise 4", "Did you mean pool.size?"),
        ("ray --rollout.temperature 0", "rollout.temperature: must be above 0"),
        ("ray --tasks.path=", "tasks.path: not set"),
        ("ray --run.name ..", "cannot name a folder"),
        ("ray --turns 3", "--turns: it is for a job with --loadtest"),
        ("ray --loadtest 2 --max_failure_rate 2", "--max-failure-rate: should be at most 1"),
        ("ray --loadtest 2 --duration never", "--duration: should be seconds"),
        pytest.param(f"ray --env.system_prompt {'x' * 140_000}", "the limit is 131,071", id="too long"),
    ],
)
def test_bad_input_gets_one_message_without_the_secret(sandloop, arguments, message):
    os.environ["SERVICE_KEY"] = "hunter2-in-the-shell"
    target, flags = arguments.split(" ", 1)
    printed = sandloop(f"launch {target} {TOY} --dry-run {flags}", status=2)
    assert message in printed.err.splitlines()[-1] and "hunter2" not in printed.out + printed.err


def test_only_the_nodes_need_to_have_a_users_algorithm_and_sampler(sandloop):
    own = "--grpo.algorithm on_the_nodes:Algorithm --grpo.sampler on_the_nodes:Sampler"
    sent = sandloop(f"launch ray {TOY} --dry-run {own}").out
    assert "on_the_nodes:Algorithm" in sent and "on_the_nodes:Sampler" in sent


def test_what_stays_behind_or_would_be_lost_is_named(sandloop, tmp_path):
    (tmp_path / "mine.jsonl").touch()
    warnings = sandloop(f"launch beaker {TOY} --dry-run --tasks.path mine.jsonl --run.dir /tmp/run").err
    assert "tasks.path: mine.jsonl is not sent" in warnings and "/tmp/run is neither on weka nor in /output" in warnings
    assert "--image: not given" in warnings and "--cluster: not given" in warnings
    assert "mine.jsonl is not sent" in sandloop(f"launch ray {TOY} --dry-run --tasks.path mine.jsonl").err
    assert not sandloop(f"launch ray {TOY} --dry-run --tasks.path mine.jsonl --working-dir .").err


def test_tasks_and_modules_that_the_uploaded_folder_lacks_are_named(sandloop, tmp_path):
    (tmp_path / "upload").mkdir()
    for name in ("mine.jsonl", "brevity.py"):
        (tmp_path / name).touch()
    launch = f"launch ray {TOY} --dry-run --tasks.path mine.jsonl --env.reward brevity:reward --working-dir upload"
    warnings = sandloop(launch).err
    assert "tasks.path: mine.jsonl is not sent" in warnings and "env.reward: brevity.py is not sent" in warnings
    for name in ("mine.jsonl", "brevity.py"):
        (tmp_path / "upload" / name).touch()
    assert not sandloop(launch).err


@pytest.mark.parametrize("path", sorted(LAUNCH.glob("configs/*.toml")), ids=lambda path: path.name)
def test_every_recipe_passes_a_dry_run_and_is_in_the_docs(sandloop, path):
    assert sandloop("train --dry-run --json", path).fields["model"]["name"] == load_config(path).model.name
    assert task_of(sandloop("launch beaker --dry-run --json", path).fields)["resources"]["gpuCount"] > 0
    assert f"`{path.name}`" in (LAUNCH.parent / "docs/launching.md").read_text()
