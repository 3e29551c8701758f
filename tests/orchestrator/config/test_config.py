import re

import pytest
import tomli_w

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.config import load_config, sections


def test_the_settings_of_the_backends_own_caches_apply_to_the_one_cache(tmp_path):
    stored = '[sandbox.docker]\nimage_disk = "5GB"\n[sandbox.apptainer]\ncache_dir = "~/.cache/sandloop/apptainer"\n'
    (tmp_path / "config.toml").write_text(stored)
    images = load_config(tmp_path / "config.toml").images
    assert (images.disk, images.cache_dir) == (5 << 30, "~/.cache/sandloop/images")
    assert load_config(None, {"sandbox.apptainer.cache_dir": "/scratch"}).images.cache_dir == "/scratch"


def test_overrides_win_and_are_read_by_the_settings_type():
    overrides = {"run.steps": "3", "run.name": "007", "sandbox.lease": "1h30m", "sandbox.memory": "1.5GB"}
    overrides |= {"grpo.mask-infra-failed": "false", "engine.script": "['a']", "env.command_timeout": "none"}
    config = load_config("quickstart", overrides | {"engine.options.block_size": 32})
    assert (config.run.steps, config.run.name, config.sandbox.lease, config.sandbox.memory) == (3, "007", 5400, 3 << 29)
    assert (config.grpo.mask_infra_failed, config.engine.script, config.env.command_timeout) == (False, ["a"], None)
    assert (config.engine.options, config.rollout.temperature) == ({"block_size": 32}, 0.7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_loads_as_windows_saves_it_and_names_its_run(tmp_path, encoding):
    (tmp_path / "mine.toml").write_bytes('[env]\r\nsystem_prompt = """é\r\nb"""\r\n'.encode(encoding))
    config = load_config(tmp_path / "mine.toml")
    assert (config.env.system_prompt, str(config.run.folder)) == ("é\nb", "runs/mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grpo]\nasync_step = 1", "bad.toml: grpo.async_step: no such setting. Did you mean grpo.async_steps?"),
        ("[grpo]\ntemperature = 1", "Did you mean rollout.temperature?"),
        ("steps = 1", "Did you mean run.steps?"),
        ("[sandboxes]\nbackend = 'nono'", "Did you mean sandbox?"),
        ("[run]\nname = '../elsewhere'", "has a slash, which a folder's name cannot. To choose the path, set run.dir."),
        ("[run]\nname = ''", "run.name: should not be empty. Give a name"),
        ("[[environments]]\nname = 'my env'", "number 1: name: should be a letter and then at most 29 letters"),
        ("[wandb]\nteam = 'a'", "wandb.team: no such setting. [wandb] has enabled, project, entity, exit_timeout."),
        ("[optimizer]\nlr = 1", "optimizer: no such setting. The sections are run, model, "),
        ("[engine]\nurl = 'localhost:8000'", "engine.url: should be a whole address, such as http://"),
        ("[gateway]\npublic_url = 'http://node:port'", "gateway.public_url: should be a URL with a host"),
        ("[learner]\nper_node = [8, 0]", "learner.per_node: each item should be at least 1, not 0."),
        ("[tasks]\nlimit = 1.5", "tasks.limit: should be a number of tasks such as 100, or a share"),
        ("[grpo]\nsampler_options.a = 1", "Name one in grpo.sampler, or remove them."),
        ("pool = 3", "pool: should be a table"),
        ("[run]\n\nsteps = = 3", "line 3"),
        ("[sandbox]\nlease = 15m", 'Write text, such as "90m", in quotes'),
        ('[run]\ndir = "C:\\Users"', "Put text that has backslashes in single quotes"),
        ("[run]\nsteps =\u00a03", "U+00A0 (no-break space)"),
        ("```toml\n[run]\n```", "Remove the Markdown fence"),
        ("[Run]\nsteps = 3", "Did you mean run?"),
        ("[run]\ndevice = 'CPU'", "should be 'auto', 'cpu' or 'cuda', not 'CPU'"),
        ("[sandbox]\nlease = true", "sandbox.lease: should be a number, not true."),
        ("[rollout]\ntop_p = 0.9", "the learner must reproduce it"),
        (
            "[sandbox]\nlease = '5 weeks'",
            "sandbox.lease: should be seconds, or a duration such as \"90m\", not '5 weeks'.",
        ),
        ("[sandbox]\nbackend = 'chroot'", "should be auto, bubblewrap, nono"),
        ("[rollout]\ntemperature = nan", "rollout.temperature: should be a finite number"),
        ("[pool]\nsize = 2\nworkers = 3", "pool.workers is 3, more than the 2 slots of pool.size"),
        ("[grpo]\nasync_steps = 2\nmax_staleness = 1", "grpo.max_staleness is 1, less than grpo.async_steps (2)"),
        ("[grpo]\nsamples_per_prompt = 1", "grpo.samples_per_prompt: should be at least 2, not 1."),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    (tmp_path / "bad.toml").write_bytes(text.encode())
    with pytest.raises(BadInputError) as caught:
        load_config(tmp_path / "bad.toml")
    assert message in str(caught.value)


KEYS = [f"{section}.{name}" for section, kind in sections().items() for name in kind.model_fields]
MISTAKES = ["", "-1", -1, 0, 1.5, "a/b c", True, [1], [[]], {"a": 1}, "[1,"]
NOT_FOR_USERS = re.compile(r"\bvalid\b|Input|String|Value|pattern|instance of|equal to|Error|\^|\n")


def test_every_wrong_value_of_every_setting_is_refused_in_plain_words():
    for key in KEYS:
        refusals = []
        for value in MISTAKES:
            try:
                load_config(None, {key: value})
            except BadInputError as error:
                refusals.append(str(error))
        assert any(message.startswith(key) for message in refusals), refusals
        assert not any(map(NOT_FOR_USERS.search, refusals)), refusals


def test_a_setting_with_a_doubled_letter_is_told_its_right_name():
    for key in KEYS:
        with pytest.raises(BadInputError) as caught:
            load_config(None, {key + key[-1]: 1})
        assert str(caught.value).endswith(f"Did you mean {key}?")


def test_saved_settings_load_again_and_hold_no_secret(tmp_path):
    options = {"max_num_batched_tokens": 64}
    config = load_config("quickstart", {"engine.options": options | {"hf_token": "hunter2"}})
    (tmp_path / "config.toml").write_text(tomli_w.dumps(config.shareable()))
    assert load_config(tmp_path / "config.toml") == load_config("quickstart", {"engine.options": options})


@pytest.mark.parametrize("word", ["false", "False"])
def test_false_in_a_table_of_options_is_not_text(word):
    config = load_config(None, {"rollout.template_variables.enable_thinking": word})
    assert config.rollout.template_variables == {"enable_thinking": False}


def test_a_stored_config_with_a_setting_that_is_gone_still_opens(tmp_path):
    environment = '[[environments]]\nname = "shell"\nsandbox.stop_before_grading = true\nsandbox.cpus = 3\n'
    (tmp_path / "config.toml").write_text(f"[sandbox]\nstop_before_grading = true\ncpus = 2\n{environment}")
    config = load_config(tmp_path / "config.toml")
    assert (config.sandbox.cpus, config.environments[0].sandbox.cpus) == (2, 3)
