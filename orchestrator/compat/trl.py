"""A dataset, a `rollout_func` and a reward function for TRL's `GRPOTrainer`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from sandloop.actors.errors import BadInputError, RunError
from sandloop.actors.plugins import require_extra
from sandloop.actors.records import Episode, Task
from sandloop.orchestrator.client.blocking import Client
from sandloop.orchestrator.config import Config
from sandloop.orchestrator.rollouts.groups import Group


class _InProcess(Protocol):
    """A `RolloutService`. It is not imported, since a client may lack the packages that it needs."""

    config: Config
    tasks: list[Task]

    def run(self, tasks: Sequence[Task], samples: int | None, temperature: float | None) -> list[Group]: ...

    def load_weights(self, tensors: Iterable[tuple[str, Any]] = ()) -> int: ...


class TrlRollouts:
    """Lets TRL train on the episodes of a `RolloutService` or a `Client`, which the caller owns.

    TRL passes only prompts to a `rollout_func`, so each prompt here is a task's id.

    The dataset lists each task once, whatever its environment's weight. The engines get the trainer's weights and
    temperature before each batch. An episode's reward includes its turns' rewards.

    With PEFT or several processes, use the `server` engine and have TRL update that server. That combination has never
    been run.
    """

    def __init__(self, service: _InProcess | Client, update_server: Callable[[Any], object] | None = None) -> None:
        """`update_server(trainer)` gives your vLLM server the trainer's weights, where TRL itself does not."""
        if isinstance(service, Client):
            if service.server is None:
                raise BadInputError("TrlRollouts: give the Client a server, or the trained weights would never sample.")
            self._has_server = True
        else:
            self._has_server = service.config.engine.traits.weights == "external"
        if update_server and not self._has_server:
            raise BadInputError("TrlRollouts: update_server is for a Client, or for the server engine.")
        self._service = service
        self._update_server = update_server
        self._tasks = {task.id: task for task in service.tasks}
        self._synced_step: int | None = None

    @property
    def dataset(self) -> Any:
        require_extra("TrlRollouts", "trl")
        from datasets import Dataset

        return Dataset.from_dict({"prompt": list(self._tasks)})

    def rollout_func(self, prompts: list[str], trainer: Any) -> dict[str, list[Any]]:
        """Runs one episode for each prompt, with the trainer's weights. Returns TRL's columns."""
        for prompt in prompts:
            if not isinstance(prompt, str) or prompt not in self._tasks:
                raise BadInputError(f"The prompt {str(prompt)[:80]!r} is no task's id. Train on TrlRollouts.dataset.")
        self._sync_weights(trainer)
        counts = Counter(prompts)
        episodes: dict[str, list[Episode]] = {}
        for size in set(counts.values()):
            tasks = [self._tasks[prompt] for prompt, count in counts.items() if count == size]
            groups = self._service.run(tasks, size, trainer.args.temperature)
            episodes |= {group.task.id: list(group.episodes) for group in groups}
        ordered = [episodes[prompt].pop() for prompt in prompts]
        if all(episode.excluded for episode in ordered):
            raise RunError(
                f"Every episode was excluded. The first ended with {ordered[0].outcome}: {ordered[0].detail}"
            )
        rows = [_row(episode) for episode in ordered]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def reward(self, sandloop_reward: list[float | None], **_: Any) -> list[float | None]:
        """TRL leaves an episode whose reward is None out of its group."""
        return sandloop_reward

    def _sync_weights(self, trainer: Any) -> None:
        if self._synced_step == trainer.state.global_step:
            return
        model = trainer.accelerator.unwrap_model(trainer.model)
        if isinstance(self._service, Client) or self._has_server:
            self._sync_server(trainer)
            self._service.load_weights()
        elif hasattr(model, "peft_config") or trainer.accelerator.num_processes > 1:
            raise BadInputError("engine.kind: with PEFT or several processes, use server, and let TRL update it.")
        else:
            self._service.load_weights(model.named_parameters())
        self._synced_step = trainer.state.global_step

    def _sync_server(self, trainer: Any) -> None:
        """In its server mode, TRL has sent the weights just before it asks for rollouts."""
        if self._update_server:
            self._update_server(trainer)
        elif not trainer.args.use_vllm or trainer.args.vllm_mode != "server":
            raise BadInputError(
                'TRL updates a server\'s weights only with use_vllm=True and vllm_mode="server". '
                "Set those, or give TrlRollouts an update_server function."
            )
        # Only the main process knows when the server has them.
        trainer.accelerator.wait_for_everyone()


def _row(episode: Episode) -> dict[str, Any]:
    """TRL takes one sequence an episode, so of several segments it gets the one with the most sampled tokens."""
    if episode.excluded or not episode.sampled_tokens:
        return {"prompt_ids": [0], "completion_ids": [0], "logprobs": [0.0], "env_mask": [0], "sandloop_reward": None}
    segment = max(episode.segments, key=lambda segment: int(segment.loss_mask.sum()))
    start = int(np.argmax(segment.loss_mask))
    return {
        "prompt_ids": segment.token_ids[:start].tolist(),
        "completion_ids": segment.token_ids[start:].tolist(),
        "logprobs": segment.logprobs[start:].tolist(),
        "env_mask": segment.loss_mask[start:].astype(int).tolist(),
        "sandloop_reward": episode.reward,
    }
