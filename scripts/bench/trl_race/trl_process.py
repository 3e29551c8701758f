"""TRL's process. It prints a line of JSON for each step, and waits for a line. All else goes to stderr."""

import dataclasses
import json
import math
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import datasets
import transformers
import trl

from trl_race.cases import Race, Step
from trl_race.grading import TrlReward
from trl_race.modes import MODES


class Meter(transformers.TrainerCallback):
    """Times the phases of each step, counts its tokens, and reports it to the parent."""

    def __init__(self, parent: TextIO, save: bool) -> None:
        self._parent = parent
        self._save = save
        self._phases: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._episodes = 0

    def watch_grpo(self, trainer: Any) -> None:
        self._trainer = trainer
        self._time(trainer, "_generate_single_turn", "sampling")
        self._time(trainer, "_calculate_rewards", "rewards")
        self._time(trainer, "training_step", "forward and backward")
        if trainer.use_vllm:
            self._time(trainer.vllm_generation, "sync_weights", "weight sync")
        compute_loss = trainer.compute_loss

        def counting(model: Any, inputs: dict[str, Any], **options: Any) -> Any:
            sampled = int(inputs["completion_mask"].sum())
            read = inputs["prompt_ids"].numel() + inputs["completion_ids"].numel()
            self._tokens.update(sampled=sampled, trained=sampled, read=read)
            self._episodes += len(inputs["prompt_ids"])
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = counting

    def watch_async(self, trainer: Any) -> None:
        self._trainer = trainer
        self._time(trainer, "get_batch_samples", "waiting for samples and rewards")
        self._time(trainer, "training_step", "forward and backward")
        self._time(trainer, "_sync_weight_merged", "weight sync")

    def _time(self, owner: object, method: str, phase: str) -> None:
        """The time of a phase that runs inside another counts only for the inner one."""
        original: Callable[..., Any] = getattr(owner, method)

        def timed(*arguments: Any, **options: Any) -> Any:
            began = time.monotonic()
            counted = self._phases.total()
            result = original(*arguments, **options)
            inner = self._phases.total() - counted
            self._phases[phase] += time.monotonic() - began - inner
            return result

        setattr(owner, method, timed)

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._began = time.monotonic()
        self._times = os.times()

    def on_step_end(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        seconds = time.monotonic() - self._began
        times = os.times()
        if not self._episodes:  # The asynchronous trainer counts for itself.
            self._episodes = int(trainer._step_samples)
            trained = trainer._step_trained_tokens
            self._tokens.update(sampled=trained, trained=trained, read=trainer._step_forward_tokens)
        # Between the last backward pass and here, the gradient is clipped, applied and freed.
        phases = {**self._phases, "optimiser": seconds - self._phases.total()}
        cpu = {"trainer": times.user - self._times.user, "trainer in the kernel": times.system - self._times.system}
        step = Step(seconds, phases, self._episodes, dict(self._tokens), cpu)
        if self._save:
            trainer.save_model()
        print(json.dumps(dataclasses.asdict(step)), file=self._parent, flush=True)
        if not sys.stdin.readline():
            sys.exit("The benchmark has gone.")
        self._phases.clear()
        self._tokens.clear()
        self._episodes = 0
        self.on_train_begin()


def _same_as_ours(race: Race) -> dict[str, object]:
    config = race.config
    return {
        "seed": race.seed,
        "use_cpu": True,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "max_steps": config.run.steps,
        "num_generations": config.grpo.samples_per_prompt,
        "max_completion_length": config.rollout.turn_tokens,
        "temperature": config.rollout.temperature,
        "learning_rate": config.learner.learning_rate,
        "lr_scheduler_type": "constant",
        "epsilon_high": config.grpo.clip_higher,
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }


def _tokens_of_a_batch(race: Race) -> int:
    """About how many a step has when its prompts are shared. The asynchronous trainer's step is a number of tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(race.config.model.name)
    prompt = tokenizer.apply_chat_template(list(race.plan.train_tasks[0].messages), add_generation_prompt=True)
    return race.config.grpo.prompts_per_step * len(prompt["input_ids"]) + race.batch * race.config.rollout.turn_tokens


def _in_float32(model: str, folder: Path) -> str:
    """A copy of the model. TRL gives vLLM no type, so that takes the model's own, and most CPUs emulate bfloat16."""
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def train(order: dict[str, Any], parent: TextIO) -> None:
    race = Race(order["overrides"], order["seed"])
    mode = MODES[order["mode"]]
    tasks = race.plan.train_tasks
    options = _same_as_ours(race) | mode.options
    if mode.has_server:
        options["vllm_server_base_url"] = order["url"]
    model = race.config.model.name
    if options.get("vllm_mode") == "colocate":
        model = _in_float32(model, Path(order["folder"], "start"))
    meter = Meter(parent, order["save"])
    rows = datasets.Dataset.from_list([{"prompt": list(task.messages), "number": n} for n, task in enumerate(tasks)])
    reward = TrlReward(race.config, tasks)
    if mode.asynchronous:
        options |= {
            "token_budget": _tokens_of_a_batch(race),
            "max_concurrent_rollouts": race.batch * (1 + race.config.grpo.async_steps),
        }
        arguments = trl.AsyncGRPOConfig(order["folder"], **options)
        trainer = trl.AsyncGRPOTrainer(model, reward, arguments, rows, callbacks=[meter])
        meter.watch_async(trainer)
    else:
        per_pass = math.gcd(order["per_pass"], race.batch)
        options |= {"per_device_train_batch_size": per_pass, "gradient_accumulation_steps": race.batch // per_pass}
        arguments = trl.GRPOConfig(order["folder"], scale_rewards="none", **options)
        trainer = trl.GRPOTrainer(model, reward, arguments, rows, callbacks=[meter])
        meter.watch_grpo(trainer)
    trainer.train()


def main() -> None:
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        train(json.loads(sys.argv[1]), parent)
    except Exception as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        file = place.filename.rpartition("site-packages/")[2]
        print(json.dumps({"error": f"{file}:{place.lineno}: {error!r}"}), file=parent, flush=True)


if __name__ == "__main__":
    main()
