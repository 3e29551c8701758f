import dataclasses
import functools
import shlex

import pytest

from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.compat.grpo_fast.parsing import read_flags
from sandloop.orchestrator.compat.grpo_fast.table import TABLE
from tests.support.grpo_fast import translated


def assert_settings(config, expected):
    assert {key: functools.reduce(getattr, key.split("."), config) for key in expected} == expected


@pytest.mark.parametrize(
    "line",
    [
        "--seed 7 --num_learners_per_node 2 --active_sampling true --push_to_hub false",
        "--seed=7 --num-learners-per-node=2 --active-sampling --push-to-hub=False",
        "--seed 1 --seed 7 --active_sampling YES --no_push_to_hub --num_learners_per_node 2",
        "--no-push-to-hub --active_sampling 1 --num_learners_per_node 8 8 --num_learners_per_node 2 --seed 7",
    ],
)
def test_flags_are_read_in_every_form_that_transformers_takes(line):
    assert read_flags(line.split()) == {
        "--seed": 7,
        "--num_learners_per_node": [2],
        "--active_sampling": True,
        "--push_to_hub": False,
    }


def test_the_reading_agrees_with_transformers_own_parser():
    from transformers import HfArgumentParser

    @dataclasses.dataclass
    class Flags:
        learning_rate: float = 0
        local_eval_every: int = 0
        exp_name: str = ""
        with_tracking: bool = False
        save_traces: bool = False
        inflight_updates: bool = True
        num_learners_per_node: list[int] = dataclasses.field(default_factory=list)

    words = ["--learning-rate=1e-6", "--local_eval_every", "-1", "--with_tracking", "--exp_name=a=b"]
    words += ["--no_inflight_updates", "--num_learners_per_node", "8", "4", "--save_traces", "f"]
    (theirs,) = HfArgumentParser(Flags).parse_args_into_dataclasses(words, look_for_args_file=False)
    assert read_flags(words) == {f"--{name}": value for name, value in vars(theirs).items()}


def test_omitted_flags_take_grpo_fasts_defaults_not_sandloops():
    expected = {"run.steps": 100_000 // 64, "run.seed": 42, "run.dir": "output/grpo", "run.export_every": 200}
    expected |= {"grpo.prompts_per_step": 16, "grpo.samples_per_prompt": 4, "grpo.async_steps": 8, "grpo.beta": 0.05}
    expected |= {"grpo.active_sampling": False, "grpo.old_logprobs": "learner"}
    expected |= {"rollout.temperature": 0.7, "rollout.turn_tokens": 256, "rollout.max_tokens": 512}
    expected |= {"learner.learning_rate": 2e-5, "learner.schedule": "linear", "learner.zero_stage": 0}
    expected |= {
        "env.max_turns": 5,
        "pool.size": 64,
        "checkpoint.every": 200,
        "eval.every": 100,
        "eval.held_out_share": 0,
    }
    expected |= {"sandbox.backend": "docker", "sandbox.network": "host", "sandbox.memory": 4 << 30}
    assert_settings(translated().config, expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--total_episodes 100 --num_unique_prompts_rollout 3", {"run.steps": 8, "pool.size": 12}),
        ("--total_episodes 6400 --warmup_ratio 0.1", {"learner.warmup_steps": 10}),
        ("--warmup_ratio 0.1 --lr_scheduler_type constant", {"learner.warmup_steps": 0}),
        (
            "--total_episodes 640 --warmup_ratio 0.5 --lr_scheduler_type constant_with_warmup",
            {"learner.warmup_steps": 5, "learner.schedule": "constant"},
        ),
        ("--output_dir /out --exp_name a", {"run.dir": "/out/a"}),
        ("--output_dir /out --checkpoint_state_dir /state", {"run.dir": "/state"}),
        (
            "--save_freq -1 --local_eval_every -1 --checkpoint_state_freq -1",
            {"run.export_every": 0, "eval.every": 0, "checkpoint.every": 0},
        ),
        ("--keep_last_n_checkpoints -1 --total_episodes 640", {"checkpoint.keep": 10}),
        ("--kl_estimator 0", {"grpo.kl_estimator": "k1"}),
        ("--kl_estimator 3", {"grpo.kl_estimator": "ratio"}),
        ("--num_epochs 2 --num_mini_batches 4", {"grpo.epochs": 2, "grpo.minibatches": 4}),
        ("--num_learners_per_node 2 4", {"learner.count": 6, "learner.per_node": [2, 4]}),
        ("--deepspeed_stage 3 --deepspeed_offload_param", {"learner.offload": "parameters"}),
        ("--deepspeed_stage 3 --deepspeed_offload_param --deepspeed_offload_optimizer", {"learner.offload": "both"}),
        ("--lora_r 8", {"learner.lora_rank": 0, "learner.lora_alpha": None}),
        ("--lora_r 8 --use_peft", {"learner.lora_rank": 8, "learner.lora_alpha": 32}),
        ("--single_gpu_mode --vllm_enforce_eager", {"engine.share_gpu": True, "engine.options": {"enforce_eager": 1}}),
        ("--dataset_mixer_list a/b 100", {"tasks.path": "a/b", "tasks.limit": 100}),
        ("--dataset_mixer_list a/b 0.25", {"tasks.limit": 0.25}),
        ("--dataset_mixer_list a/b 2.0", {"tasks.limit": None}),
        (
            "--dataset_mixer_eval_list a/b 1.0 --dataset_mixer_eval_list_splits dev --eval_pass_at_k 4",
            {"eval.path": "a/b", "eval.split": "dev", "eval.samples": 4},
        ),
    ],
)
def test_a_flag_becomes_the_setting_that_means_the_same(line, expected):
    assert_settings(translated(line).config, expected)


def test_several_datasets_become_environments_that_share_the_pool():
    config = translated("--dataset_mixer_list a/b 300 c/d 100 --dataset_mixer_list_splits train dev").config
    assert config.weights() == {"dataset-1": 300, "dataset-2": 100}
    assert [(p.tasks.path, p.tasks.split, p.tasks.limit, p.pool.size) for p in config.parts().values()] == [
        ("a/b", "train", 300, 48),
        ("c/d", "dev", 100, 16),
    ]
    assert not any(part.env.grade_at_limit for part in config.parts().values())


def test_task_data_comes_from_the_folder_if_it_is_there_and_else_from_the_hub(tmp_path):
    def data(line="", **tool_config):
        return translated(line, **tool_config).config.tasks.folders

    assert data(task_data_hf_repo="team/tasks") is None
    assert data("--dataset_mixer_eval_list team/held-out 1.0", task_data_hf_repo="team/tasks") == "team/tasks"
    assert data(task_data_hf_repo="team/other", task_data_dir=str(tmp_path)) == str(tmp_path)
    assert data(task_data_hf_repo="team/other", task_data_dir=str(tmp_path / "gone")) == "team/other"


@pytest.mark.parametrize(
    ("backend", "variables", "expected"),
    [
        ("opensandbox", {"SWERL_OPENSANDBOX_DOMAIN": "a.test"}, {"sandbox.opensandbox.domain": "http://a.test"}),
        ("opensandbox", {"SWERL_OPENSANDBOX_CPU": " "}, {"sandbox.cpus": 1, "sandbox.opensandbox.domain": None}),
        (
            "modal",
            {"SWERL_MODAL_APP_NAME": "mine", "SWERL_MODAL_CPU": "0.5", "SWERL_OPENSANDBOX_CPU": "8"},
            {"sandbox.app": "mine", "sandbox.cpus": 0.5, "sandbox.lifetime": 3600, "sandbox.network": None},
        ),
        (
            "docker",
            {"SWERL_PODMAN_DOCKER_HOSTS": "unix:///a, unix:///b,", "SWERL_MAX_CONSECUTIVE_TOOL_TIMEOUTS": "-1"},
            {"sandbox.docker.hosts": ["unix:///a", "unix:///b"], "env.breaker_timeouts": 0},
        ),
    ],
)
def test_only_the_chosen_backends_variables_apply(backend, variables, expected):
    assert_settings(translated(variables=variables, backend=backend).config, expected)


def test_sandloops_own_settings_win_and_another_backend_inherits_no_network():
    overrides = {"run.steps": "3", "env.max_turns": "none", "sandbox.backend": "bubblewrap", "env.system_prompt": "Hi"}
    config = translated("--max_steps 9 --system_prompt_override_file gone.txt", overrides=overrides).config
    assert_settings(config, {"run.steps": 3, "env.max_turns": None, "sandbox.network": None, "env.system_prompt": "Hi"})


@pytest.mark.parametrize(
    ("line", "overrides", "expected"),
    [
        ("--num_learners_per_node 8 8", {"learner.count": "2"}, {"learner.count": 2, "learner.per_node": []}),
        ("--total_episodes 10 --warmup_ratio 0.4", {"run.steps": "5"}, {"run.steps": 5, "learner.warmup_steps": 2}),
        ("--output_dir gs://bucket", {"run.dir": "/here"}, {"run.dir": "/here"}),
    ],
)
def test_a_flag_is_not_held_against_the_setting_that_replaces_it(line, overrides, expected):
    assert_settings(translated(line, overrides=overrides).config, expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_system_prompt_is_the_files_text_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("Be brief.\r\nSoyez précis.\r\n", encoding=encoding)
    config = translated(f"--system_prompt_override_file {tmp_path}/prompt.txt").config
    assert config.env.system_prompt == "Be brief.\nSoyez précis."


def test_exactly_what_has_no_effect_is_named_in_a_warning():
    assert translated("--seed 1 --with_tracking --wandb_project p").warnings == []
    line = "--save_traces --vllm_top_p 1 --lora_r 4 --seed 1 --tokenizer_name_or_path team/model"
    variables = {"SWERL_MODAL_CPU": "2", "SWERL_OPENSANDBOX_DOMIAN": "a-private-value", "HOME": "/"}
    warnings = translated(line, variables, penalty=-1).warnings
    assert [warning.partition(": no effect")[0] for warning in warnings] == [
        *("--save_traces", "--vllm_top_p", "--lora_r", "--tokenizer_name_or_path"),
        *("tool_configs.penalty", "SWERL_MODAL_CPU", "SWERL_OPENSANDBOX_DOMIAN"),
    ]
    assert warnings[-1].endswith("Did you mean SWERL_OPENSANDBOX_DOMAIN?") and "private" not in warnings[-1]


@pytest.mark.parametrize(
    ("topic", "line", "overrides"),
    [
        ("is replayed", "", {"env.recoveries": "0", "env.restarts": "0"}),
        ("may lag", "", {"grpo.max_staleness": "8"}),
        ("counts replies", "", {"env.max_turns": "none"}),
        ("stay in the batch", "--no_filter_zero_std_samples", {}),
        ("not pushed", "--push_to_hub false", {}),
        ("legacy parser", "--tool_parser_type vllm_hermes", {}),
    ],
)
def test_a_difference_is_told_until_it_is_removed(topic, line, overrides):
    assert topic in " ".join(translated().differences)
    assert topic not in " ".join(translated(line, overrides=overrides).differences)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning_rte 1", "--learning_rte: no such flag. Did you mean --learning_rate?"),
        ("--no_seed", "--no_seed: no such flag"),
        ("--seed", "--seed: needs a value"),
        ("--seed 1 2", "--seed: takes one value, but '2' follows it"),
        ("--no_push_to_hub true", "--no_push_to_hub: takes no value"),
        ("--seed 1.5", "--seed: should be a whole number, not '1.5'"),
        ("--beta nan", "--beta: should be a number, not 'nan'"),
        ("--push_to_hub maybe", "--push_to_hub: should be true or false"),
        ("--pool_size 0", "pool.size: should be at least 1, not 0. It comes from --pool_size."),
        ("--response_length 0", "It comes from --response_length."),
        ("--total_episodes 63", "--total_episodes: 63 is less than the 64 episodes of one step"),
        ("--output_dir gs://bucket", "--output_dir: the run folder must be on a disk"),
        ("--load_ref_policy false", "--load_ref_policy: --beta 0.05 needs the reference model"),
        ("--loss_fn tvpo", "--loss_fn tvpo: not supported. Choose one of dapo, cispo, dppo"),
        ("--loss_fn dppo", "Pass --use_vllm_logprobs."),
        ("--tools python", "--tools python: not supported"),
        ("--tools swerl_sandbox search", "--tools swerl_sandbox search: not supported"),
        ("--vllm_top_p 0.9", "--vllm_top_p 0.9: not supported, since only the temperature"),
        ("--mask_truncated_completions", "--mask_truncated_completions true: not supported"),
        ("--inflight_updates false", "--inflight_updates false: not supported"),
        ("--no_resampling_pass_rate 0.9", "--no_resampling_pass_rate 0.9: not supported"),
        ("--tokenizer_name_or_path other/model", "--tokenizer_name_or_path other/model: not supported"),
        ("--dataset_mixer_list a/b", "--dataset_mixer_list: each dataset needs an amount"),
        ("--dataset_mixer_list a/b c/d", "'c/d' should be a count of rows or a share"),
        ("--dataset_mixer_list a/b 1.0 c/d 1.0", "give each a count of rows"),
        ("--dataset_mixer_list_splits train test", "not 2 for 1"),
        ("--dataset_mixer_eval_list a/b 1.0 c/d 1.0", "--dataset_mixer_eval_list: sandloop evaluates on one"),
        ("--tool_configs {backend:docker}", "--tool_configs: not valid JSON"),
        ("--tool_configs []", "--tool_configs: should be one JSON object"),
        ("""--tool_configs '{"timout": 5}'""", "no such key as timout. Did you mean tool_configs.timeout?"),
        ("""--tool_configs '{"backend": "lxc"}'""", "It comes from tool_configs.backend."),
        ("""--tool_configs '{"last_step_warning": true}'""", "tool_configs.last_step_warning true: not supported"),
        ("--system_prompt_override_file gone.txt", "--system_prompt_override_file: gone.txt: No such file"),
        ("--model_name_or_path ''", "--model_name_or_path: not given"),
    ],
)
def test_bad_or_unsupported_input_is_refused_by_its_name(line, message):
    with pytest.raises(BadInputError) as refusal:
        translated(line)
    assert message in str(refusal.value)


def test_a_folder_of_grpo_fasts_checkpoints_is_not_taken_for_a_new_run(tmp_path):
    (tmp_path / "global_step40").mkdir()
    with pytest.raises(BadInputError, match="holds grpo_fast's checkpoints"):
        translated(f"--checkpoint_state_dir {tmp_path}")


@pytest.mark.parametrize("text", ["", "0", "-1", "0.5", "1e308", "9" * 400, "none", "a b"], ids=lambda text: text[:9])
def test_no_odd_value_causes_anything_but_bad_input(text):
    for name in (name for name, option in TABLE.items() if option.settings):
        key, line = name.removeprefix("tool_configs."), f"--use_peft {name} {shlex.quote(text)}"
        try:
            if name.startswith("--"):
                translated(line)
            elif name.startswith("SWERL_"):
                translated(variables={name: text}, backend=TABLE[name].backend or "docker")
            else:
                translated(**{key: text})
        except BadInputError as error:
            assert name in str(error)
