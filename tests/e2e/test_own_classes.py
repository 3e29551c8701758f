"""A whole run with the algorithm and the task sampler that the manual shows."""

import json
import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.support.runs import Run


@pytest.mark.slow
def test_the_manuals_algorithm_and_sampler_train_and_resume(joined, tmp_path, scripted):
    examples = re.findall(r"```python\n(# (\S+)\n.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    examples.append(((ROOT / "docs/examples/own-environment/unsolved.py").read_text(), "unsolved.py"))
    for text, name in examples:
        assert len(text.splitlines()) < 30
        (tmp_path / name).write_text(text)
    settings = scripted | {"grpo.algorithm": "leave_one_out:LeaveOneOut", "grpo.algorithm_options": {"price": 0.01}}
    settings |= {"grpo.sampler": "unsolved:Unsolved", "grpo.async_steps": 0, "eval.every": 0}
    Run(tmp_path, "train", settings=settings | {"run.steps": 1}).finish()
    run = Run(tmp_path, "train", settings=settings | {"run.steps": 2}).finish()

    groups = defaultdict(list)
    for row in run.episodes("step-*"):
        groups[row["group_id"]].append((row["reward"] - 0.01 * sum(row["loss_mask"]), row["advantage"]))
    for group in groups.values():
        scores, advantages = np.array(group).T
        assert advantages.any()
        assert advantages == pytest.approx((scores - scores.mean()) * len(scores) / (len(scores) - 1))
    state = json.loads((run.dir / "checkpoints/step-000002/state.json").read_text())
    passes = Counter(row["task_id"] for row in run.episodes("*") if row["reward"] == 1)
    assert +Counter(state["content"]["state"]["scheduler"]["own_sampler"]["state"]) == passes != Counter()
