import json

import pytest
import torch

from tests.support.gateway import call
from tests.support.models import plain_model
from tests.support.runs import Run
from tests.support.tasks import SUBMIT, write_rows, write_task_folders

FLAGS = """--exp_name tiny --dataset_mixer_list rows.jsonl 1.0 --tools swerl_vanillux_sandbox --max_steps 3
--tool_parser_type vllm_hermes --system_prompt_override_file prompt.txt --mask_infra_failed_completions true
--num_unique_prompts_rollout 2 --num_samples_per_prompt_rollout 8 --total_episodes 16 --beta 0 --use_vllm_logprobs
--max_prompt_token_length 1500 --response_length 1000 --learning_rate 1e-3 --lr_scheduler_type constant
--active_sampling --push_to_hub false"""


@pytest.mark.slow
def test_grpo_fasts_flags_train_a_model_on_tmax_rows(joined, tmp_path, tiny_model, nono):
    write_task_folders(tmp_path / "folders", count=2)
    prompt = {"messages": [{"role": "user", "content": "Write 42."}]}
    write_rows(tmp_path / "rows.jsonl", *(prompt | {"env_config": {"task_id": f"task-{n}"}} for n in range(2)))
    (tmp_path / "prompt.txt").write_text("Use the tool.\n")
    tool = json.dumps({"backend": nono, "task_data_dir": "folders"})
    # Every episode solves its task, and half of them then fail to submit.
    script = [call(command="echo 42 > answer"), [call(command=SUBMIT), "Solved."]]
    run = Run(
        tmp_path,
        *("grpo-fast", *FLAGS.split(), "--model_name_or_path", tiny_model, "--tool_configs", tool, "--json"),
        settings={"engine.kind": "scripted", "engine.script": script},
    ).finish()

    episodes = run.episodes("step-*")
    assert len(episodes) == 16 and [row["training_step"] for row in run.metrics] == [1]
    assert {(row["outcome"], row["reward"]) for row in episodes} == {("submitted", 1), ("malformed_call", 0)}
    assert all("Use the tool." in str(row["messages"]) for row in episodes)
    before, after = (plain_model(name).lm_head.weight for name in (tiny_model, run.result["model"]))
    assert not torch.equal(before, after) and not run.processes()
