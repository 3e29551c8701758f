"""Continuous batching over a transformers model: each step is one forward pass for every request that is running.

transformers' own continuous batching shares whole pages of finished prefills only. The samples of a group share
their prompt and often their reply, and computing each distinct token once is several times as fast on a CPU.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import PreTrainedModel

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.prefix_tree import PrefixTree, TokenPath
from sandloop.actors.engines.protocol import Request
from sandloop.actors.engines.sampling import TokenDistribution, shaped
from sandloop.actors.modeling.attention import Branch, KeyValueCache, TreeLayout

# Long enough to keep the matrix products efficient, short enough that running replies are not held up for long.
_PREFILL_TOKENS = 1024


@dataclass(eq=False)
class BatchedRequest:
    """A request, with how far it has got. The engine makes it, and the `Batcher` moves it on."""

    request: Request
    partial: PartialCompletion
    random: np.random.Generator
    path: TokenPath = field(init=False)
    reserved: int = 0
    """Cache slots promised for the rest of the reply, so that a running request never has to be evicted."""


class Batcher:
    """Chooses what each pass computes, and samples from its logits. The engine calls it from one thread only."""

    def __init__(self, model: PreTrainedModel, cache_bytes: int, max_requests: int) -> None:
        self._model = model
        self._max_requests = max_requests
        self._cache = KeyValueCache(model, cache_bytes)
        self._tree = PrefixTree(self._cache.capacity)
        self._waiting: deque[BatchedRequest] = deque()
        self._running: list[BatchedRequest] = []
        self.tokens_computed = 0

    @property
    def capacity(self) -> int:
        return self._cache.capacity

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, job: BatchedRequest) -> None:
        if job.request.urgent:
            self._waiting.appendleft(job)
        else:
            self._waiting.append(job)

    def remove(self, job: BatchedRequest) -> None:
        if job in self._running:
            self._running.remove(job)
            self._tree.close(job.path)
        elif job in self._waiting:
            self._waiting.remove(job)

    @torch.inference_mode()
    def step(self, version: int) -> list[BatchedRequest]:
        """Sample a token for each request whose prompt is computed, and return those that it completes."""
        self._admit()
        logits, logits_rows = self._forward()
        finished = []
        distributions: dict[tuple[int, float], TokenDistribution] = {}
        for job, row in logits_rows.items():
            temperature = job.request.temperature
            if job.request.shaping:
                distribution = TokenDistribution(shaped(logits[row], job.request, job.partial.ids), temperature)
            else:
                if (row, temperature) not in distributions:
                    distributions[row, temperature] = TokenDistribution(logits[row], temperature)
                distribution = distributions[row, temperature]
            token, logprob = distribution.draw(job.random)
            if job.partial.add(token, logprob, version):
                finished.append(job)
            else:
                job.reserved -= 1
                self._tree.extend(job.path, token)
        for job in finished:
            self.remove(job)
        return finished

    def _forward(self) -> tuple[torch.Tensor, dict[BatchedRequest, int]]:
        """Runs one pass. Returns logits, and which of them are for each request that is ready for its next token."""
        branches, tokens, row_of_slot = self._plan()
        ready = [job for job in self._running if job.path.slots[-1] in row_of_slot]
        # Requests with equal tokens end in the same slot, which is projected once.
        last_slots = dict.fromkeys(job.path.slots[-1] for job in ready)
        logits_row_of_slot = {slot: index for index, slot in enumerate(last_slots)}
        rows = np.array([row_of_slot[slot] for slot in last_slots], np.int64)
        layout = TreeLayout(branches, self._model.device, self._cache)
        logits = layout.logits(self._model, np.array(tokens), rows).float()
        self.tokens_computed += len(tokens)
        return logits, {job: logits_row_of_slot[job.path.slots[-1]] for job in ready}

    def _admit(self) -> None:
        """Starts waiting requests, in order, while the cache has room for their prompts and longest replies."""
        promised = sum(job.reserved for job in self._running)
        while self._waiting and len(self._running) < self._max_requests:
            request = self._waiting[0].request
            if self._tree.in_use + promised + len(request.prompt_ids) + request.max_tokens > self.capacity:
                return
            job = self._waiting.popleft()
            job.path = self._tree.open(request.cache_version)
            job.reserved = request.max_tokens
            promised += job.reserved
            for token in request.prompt_ids.tolist():
                self._tree.extend(job.path, token)
            # A token that another running request has is computed once for both.
            job.partial.cached_tokens = sum(node.computed or node.users > 1 for node in job.path.nodes)
            self._running.append(job)

    def _plan(self) -> tuple[list[Branch], list[int], dict[int, int]]:
        """The branches to compute, their tokens, and each computed slot's row in the pass."""
        branches = []
        tokens: list[int] = []
        rows: dict[int, int] = {}
        budget = _PREFILL_TOKENS
        for job in self._running:
            path = job.path
            if path.slots[-1] in rows:
                continue
            # Logits are not cached, so the last token is computed even if its keys are there.
            first = min(path.computed(), len(path.nodes) - 1)
            count = len(path.nodes) - first
            if count > 1:  # A prefill, which takes from the pass's budget.
                count = min(count, budget)
                budget -= count
            if count:
                branches.append(Branch(np.array(path.slots[: first + count]), count))
                for node in path.nodes[first : first + count]:
                    node.computed = True
                    rows[node.slot] = len(tokens)
                    tokens.append(node.token)
        return branches, tokens, rows
