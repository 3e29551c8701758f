"""Stored tokens as text, cut where their loss mask changes. It needs a tokenizer's file, and no model."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from sandloop.actors.engines.scripted import byte_vocabulary
from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.store.saved_run import SavedRun

Piece = dict[str, Any]
"""One of: `given`, text that was not sampled; `sampled`, its tokens as text and log-probability; `cut`, a count."""

_FILE = "tokenizer.json"
_MAX_BYTES_A_CHARACTER = 4
# So many characters of a prompt must come back for a tokenizer to count as the run's.
_MATCHED_CHARACTERS = 40


class Decoder:
    """Turns token ids into the pieces of a transcript, with one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space at the start of a text, so each piece is decoded behind this.
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._skipped = len(tokenizer.decode(self._anchor))

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([*self._anchor, *ids], skip_special_tokens=False)[self._skipped :])

    def fits(self, ids: NDArray[np.int32], messages: Sequence[dict[str, Any]]) -> bool:
        """Another model's tokenizer would show plausible nonsense. With the right one, the prompt comes back."""
        text = self.text(ids[:8192].tolist())
        starts = [(message["content"] or "").strip()[:_MATCHED_CHARACTERS] for message in messages[:8]]
        return any(start and start in text for start in starts)

    def _tokens(self, ids: list[int], logprobs: list[float]) -> Iterator[tuple[str, float | None]]:
        """Tokens that share a character are shown as one."""
        first = 0
        for end in range(1, len(ids) + 1):
            text = self.text(ids[first:end])
            if not text.endswith("\ufffd") or end - first >= _MAX_BYTES_A_CHARACTER or end == len(ids):
                logprob = sum(logprobs[first:end])
                first = end
                yield text, round(logprob, 2) if math.isfinite(logprob) else None

    def pieces(
        self, ids: NDArray[np.int32], mask: NDArray[np.bool_], logprobs: NDArray[np.float32], most: float
    ) -> list[Piece]:
        """Of more than `most` tokens, only both ends are kept."""
        if len(ids) > most:
            half = int(most // 2)
            head = self.pieces(ids[:half], mask[:half], logprobs[:half], most)
            tail = self.pieces(ids[-half:], mask[-half:], logprobs[-half:], most)
            return [*head, {"cut": len(ids) - 2 * half}, *tail]
        pieces: list[Piece] = []
        for start, end in stretches(mask):
            stretch = ids[start:end].tolist()
            if mask[start]:
                pieces.append({"sampled": list(self._tokens(stretch, logprobs[start:end].tolist()))})
            else:
                pieces.append({"given": self.text(stretch)})
        return pieces


def stretches(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Where each stretch of equal values starts and ends."""
    changes = (np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist()
    return list(itertools.pairwise([0, *changes, len(mask)])) if len(mask) else []


def _file_of(model: str, revision: str | None = None) -> Path:
    """A tokenizer's file, a model's folder, or a model in Hugging Face's cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    path = Path(model).expanduser()
    if not path.exists():
        with contextlib.suppress(ValueError):
            cached = try_to_load_from_cache(model, _FILE, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
    return path if path.is_file() else path / _FILE


def named_decoder(name: str) -> Decoder:
    try:
        return Decoder(Tokenizer.from_file(str(_file_of(name))))
    except Exception as error:  # The library raises no narrower type.
        raise BadInputError(f"--tokenizer: {name} is no {_FILE}, and no model here that has one: {error}.") from None


def possible_decoders(run: SavedRun, model: str) -> Iterator[Decoder]:
    """With the tokenizer that the run saved, then this model's, then the scripted engine's."""
    files = sorted(run.path.glob(f"models/*/{_FILE}"))[:1]
    if model:
        files.append(_file_of(model, run.setting("model.revision") if model == run.setting("model.name") else None))
    for file in files:
        with contextlib.suppress(BadInputError):
            yield named_decoder(str(file))
    yield Decoder(Tokenizer.from_str(byte_vocabulary().tokenizer_json))
