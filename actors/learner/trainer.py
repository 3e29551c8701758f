"""One rank of the DeepSpeed learner. Every method is collective: all ranks call it, in the same order."""

import math
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from transformers import AutoTokenizer

from actors.errors import RunError
from actors.learner.losses import token_terms
from actors.learner.packing import Pack, packs_for_rank
from actors.learner.settings import LearnerSpec
from actors.modeling.attention import TreeLayout, has_plain_attention
from actors.modeling.loading import load_model
from actors.records import Batch

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_TAG = "deepspeed"
# These are averaged over every trained token. The others are known only for the tokens that were computed.
_OVER_WHOLE_BATCH = ("loss/policy_avg", "loss/kl_avg", "loss/total_avg", "policy/clipfrac_avg")


def _import_deepspeed(device: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device
    import deepspeed

    # It would compile this shared-memory op on first use, which takes a minute and a C++ compiler. gloo will do.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


class Trainer:
    def __init__(self, spec: LearnerSpec, rank: int, host: str, port: int, listening: int | None) -> None:
        """The ranks meet at `host` and `port`. Rank 0 passes the descriptor of the socket that listens there."""
        self._spec, self._rank, self._ranks = spec, rank, spec.settings.count
        settings, device = spec.settings, spec.hardware.device
        # Ray shows each actor its own GPU only.
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(self._ranks), "LOCAL_RANK": "0"}
        self._deepspeed = _import_deepspeed(device)
        store = TCPStore(host, port, is_master=rank == 0, wait_for_workers=False, master_listen_fd=listening)
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(
            backend, store=store, rank=rank, world_size=self._ranks, timeout=_COLLECTIVE_TIMEOUT
        )
        self._model = load_model(spec.model, spec.hardware)
        self._plain = has_plain_attention(self._model.config)
        self._reference = load_model(spec.model, spec.hardware).requires_grad_(False) if spec.loss.beta else None
        if settings.gradient_checkpointing:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        self._stage = settings.zero_stage if settings.zero_stage is not None else 3 if device == "cuda" else 0
        optimizer = torch.optim.AdamW(
            self._model.parameters(), lr=settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": settings.max_grad_norm,
            "bf16": {"enabled": self._model.dtype == torch.bfloat16},
            "zero_optimization": {"stage": self._stage},
            # Each rank is its node's first, so it saves and loads a folder that needs no other rank's.
            "checkpoint": {"use_node_local_storage": True},
        }
        self._engine = self._deepspeed.initialize(model=self._model, optimizer=optimizer, config=config)[0]
        # With no optimiser wrapper DeepSpeed reports no gradient norm, so we reduce the gradients and take it.
        self._bare_optimizer = self._stage == 0 and self._model.dtype == torch.float32
        self._engine.enable_backward_allreduce = not self._bare_optimizer
        self._model.train()
        _turn_dropout_off(self._model)

    def step(self, batch: Batch) -> dict[str, float]:
        trained_tokens = sum(int(sample.segment.loss_mask.sum()) for sample in batch.samples)
        # With no advantage and no KL a sample has no gradient, though its tokens still count in the average.
        samples = [s for s in batch.samples if s.segment.loss_mask.any() and (s.advantage or self._spec.loss.beta)]
        if not samples:
            return dict.fromkeys((*_OVER_WHOLE_BATCH, "optim/grad_norm", "learner/computed_tokens"), 0.0)
        # Other layers carry state from one token to the next, so they get one sequence a pass.
        packs = packs_for_rank(
            samples,
            self._rank,
            self._ranks,
            pack_length=self._spec.settings.pack_length if self._plain else 0,
            share_prefixes=self._spec.settings.share_prefixes and self._plain,
        )
        sums: dict[str, torch.Tensor] = {}
        for pack in packs:
            terms = self._terms(pack)
            # DeepSpeed averages gradients over the ranks.
            self._engine.backward(terms["loss/total_avg"].sum() * self._ranks / trained_tokens, scale_wrt_gas=False)
            terms["learner/computed_tokens"] = torch.tensor(float(len(pack.tokens)), device=self._model.device)
            sums = {name: term.detach().sum() + sums.get(name, 0) for name, term in terms.items()}
        totals = torch.stack(list(sums.values()))
        torch.distributed.all_reduce(totals)
        grad_norm = self._apply_gradients()
        if not math.isfinite(grad_norm):
            raise RunError(f"Step {batch.step} gave a gradient that is not finite. Lower learner.learning_rate.")
        computed = sum(int(sample.segment.loss_mask.sum()) for sample in samples)
        divisors = dict.fromkeys(_OVER_WHOLE_BATCH, trained_tokens) | {"learner/computed_tokens": 1}
        stats = {name: total / divisors.get(name, computed) for name, total in zip(sums, totals.tolist(), strict=True)}
        return stats | {"optim/grad_norm": grad_norm}

    def _terms(self, pack: Pack) -> dict[str, torch.Tensor]:
        device = self._model.device
        sources, targets = (torch.tensor(ids, dtype=torch.int64, device=device) for ids in (pack.sources, pack.targets))
        reference = None
        if self._reference is not None:
            with torch.no_grad():
                reference = self._logprobs(self._reference, pack)[sources, targets]
        logprobs = self._logprobs(self._engine, pack)
        sampled, advantages = (
            torch.tensor(values, device=device) for values in (pack.sampling_logprobs, pack.advantages)
        )
        terms = token_terms(logprobs[sources, targets], sampled, reference, advantages, self._spec.loss)
        with torch.no_grad():
            return terms | {"policy/entropy_avg": -torch.linalg.vecdot(logprobs.exp(), logprobs)[sources]}

    def _logprobs(self, model: Callable[..., Any], pack: Pack) -> torch.Tensor:
        device = self._model.device
        if self._plain:
            logits = TreeLayout(pack.branches, device).logits(model, pack.tokens, pack.projected)
        else:
            tokens, rows = (
                torch.tensor(ids, dtype=torch.int64, device=device) for ids in (pack.tokens, pack.projected)
            )
            logits = model(input_ids=tokens[None], logits_to_keep=rows, use_cache=False).logits[0]
        return torch.log_softmax(logits.float() / self._spec.temperature, dim=-1)

    def _apply_gradients(self) -> float:
        """Take the optimiser's step, and return the gradient's norm before clipping."""
        if not self._bare_optimizer:
            self._engine.step()
            return float(self._engine.get_global_grad_norm())
        if self._ranks > 1:
            self._engine.buffered_allreduce_fallback()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._model.parameters() if p.grad is not None])
        self._engine.step()
        return float(norm)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors, valid until the next step. A tied weight comes once."""
        for name, parameter in self._model.named_parameters():
            with self._deepspeed.zero.GatheredParameters(parameter, enabled=self._stage == 3):
                tensor = parameter.detach().to("cpu", copy=self._stage == 3)
            yield name, tensor

    def save(self, folder: str) -> None:
        """A step draws no random number, so weights and optimiser are all of its state."""
        self._engine.save_checkpoint(folder, tag=_TAG, save_latest=False)
        # On loading, DeepSpeed wants every rank's optimiser file to exist, though it reads only its own.
        for own in list(Path(folder, _TAG).glob("*_optim_states.pt")):
            for rank in range(self._ranks):
                own.with_name(own.name.replace(f"pp_rank_{self._rank}_", f"pp_rank_{rank}_")).touch()

    def load(self, folder: str) -> None:
        if self._engine.load_checkpoint(folder, tag=_TAG)[0] is None:
            raise RunError(f"Learner {self._rank} found no state in {folder}.")

    def export(self, folder: str) -> None:
        """Rank 0 writes the model and its tokenizer in Hugging Face format."""
        weights = {name: tensor for name, tensor in self.weights() if self._rank == 0}
        if self._rank == 0:
            buffers = dict(self._model.named_buffers())
            kept = {name: buffers[name] for name in self._model.state_dict() if name in buffers}
            self._model.save_pretrained(folder, state_dict=weights | kept)
            AutoTokenizer.from_pretrained(self._spec.model.name, revision=self._spec.model.revision).save_pretrained(
                folder
            )


def _turn_dropout_off(model: torch.nn.Module) -> None:
    """The engines sample without dropout. Gradient checkpointing needs training mode, so `eval` will not do."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
