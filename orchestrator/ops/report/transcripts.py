"""Stored episodes as the page shows them, read a few rows at a time."""

import json
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from sandloop.actors.envs.rewards import finite
from sandloop.actors.errors import BadInputError
from sandloop.orchestrator.ops.clients import Owners
from sandloop.orchestrator.ops.report.decoding import Decoder, named_decoder, possible_decoders, stretches
from sandloop.orchestrator.store.saved_run import SavedRun

Row = dict[str, Any]
_ARRAYS = ("token_ids", "loss_mask", "logprobs")
_FACTS = ("blame", "image", "seconds")
_TEXTS = ("detail", "grader_output")
_AMOUNTS = ("reward_parts", "turn_rewards", "turn_advantages")
# What a hosted model's reply carries besides its text, and a reader has no use for.
_UNSHOWN = ("usage", "tool_call_id")
_MIN_SEGMENT_TOKENS = 200
_MIN_MESSAGE = 80
_CHARACTERS_A_TOKEN = 4
_ROWS_A_READ = 8


def _clipped(text: str | None, most: float) -> str:
    text = text or ""
    if len(text) <= most:
        return text
    half = int(most // 2)
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _amounts(row: Row) -> dict[str, Any]:
    """Only those that it has. Older files lack these columns, and JSON has no NaN."""
    amounts = {
        "reward_parts": [(name, finite(value)) for name, value in row.get("reward_parts") or ()],
        "turn_rewards": [finite(value) for value in row.get("turn_rewards") or ()],
        "turn_advantages": [finite(value) for value in row.get("turn_advantages") or ()],
    }
    return {name: values for name, values in amounts.items() if values}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _call_in_words(call: Any) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return f"[call] {_as_text(call)}"
    return f"[call] {function.get('name')} {_as_text(function.get('arguments', ''))}"


def _text_of(message: Row) -> str:
    """Its reasoning, its content, its tool calls, and then whatever else it has."""
    extra = {key: value for key, value in json.loads(message["extra"] or "{}").items() if value and key not in _UNSHOWN}
    reasoning = extra.pop("reasoning_content", None)
    calls = extra.pop("tool_calls") if isinstance(extra.get("tool_calls"), list) else []
    lines = [
        f"[reasoning] {_as_text(reasoning)}" if reasoning else "",
        message["content"],
        *map(_call_in_words, calls),
        *(f"[{key}] {_as_text(value)}" for key, value in extra.items()),
    ]
    return "\n".join(filter(None, lines))


def _rows(path: Path, wanted: set[str], columns: list[str]) -> Iterator[Row]:
    """An episode's rows lie next to each other, so reading stops at the first row after the last wanted one."""
    unseen = set(wanted)
    with pq.ParquetFile(path) as file:
        columns = [*columns, *(name for name in _AMOUNTS if name in file.schema_arrow.names)]
        for batch in file.iter_batches(_ROWS_A_READ, columns=["episode_id", *columns, *_ARRAYS], use_threads=False):
            for number, episode_id in enumerate(batch["episode_id"].to_pylist()):
                if episode_id in wanted:
                    unseen.discard(episode_id)
                    arrays = {name: batch[name][number].values.to_numpy(zero_copy_only=False) for name in _ARRAYS}
                    yield arrays | {name: batch[name][number].as_py() for name in ("episode_id", *columns)}
                elif not unseen:
                    return


class Transcripts:
    """Reads episodes for one report. For each model, the first with a prompt decides which tokenizer decodes."""

    def __init__(self, run: SavedRun, owners: Owners, tokenizer: str | None, most_tokens: float) -> None:
        self.most_tokens = most_tokens
        self._named = tokenizer
        self._named_decoders = [named_decoder(tokenizer)] if tokenizer else []
        self._run = run
        self._owners = owners
        self._decoders: dict[str, Decoder | None] = {}
        """By model. None if no tokenizer here fits it."""

    @property
    def lacks_tokenizer(self) -> bool:
        return None in self._decoders.values()

    def read(self, path: Path, wanted: set[str]) -> dict[str, dict[str, Any]]:
        columns = [*_FACTS, *_TEXTS]
        if self._owners.is_service or not any(self._decoders.values()):
            columns.append("messages")  # To choose a tokenizer by, or to show in place of tokens.
        rows = _rows(path, wanted, columns)
        return {name: self._episode(list(own)) for name, own in groupby(rows, lambda row: row["episode_id"])}

    def _episode(self, rows: list[Row]) -> dict[str, Any]:
        most = max(self.most_tokens / len(rows), _MIN_SEGMENT_TOKENS)
        return (
            {name: rows[0][name] for name in _FACTS}
            | {name: _clipped(rows[0][name], self.most_tokens / 4) for name in _TEXTS}
            | _amounts(rows[0])
            | {"segments": [self._segment(row, most) for row in rows if len(row["token_ids"]) or row.get("messages")]}
        )

    def _choose_decoder(self, row: Row, model: str) -> Decoder | None:
        """A service has several models, and one tokenizer that is named need not fit them all."""
        must_fit = self._named and not self._owners.is_service
        candidates = chain(self._named_decoders, () if must_fit else possible_decoders(self._run, model))
        decoder = next((one for one in candidates if one.fits(row["token_ids"], row["messages"])), None)
        if must_fit and not decoder:
            raise BadInputError(f"--tokenizer: {self._named} does not turn this run's tokens into its prompts.")
        return decoder

    def _segment(self, row: Row, most: float) -> dict[str, Any]:
        has_tokens = len(row["token_ids"]) > 0
        model = self._owners.of_episode(row["episode_id"]).model
        if has_tokens and model not in self._decoders and row["messages"]:
            self._decoders[model] = self._choose_decoder(row, model)
        decoder = self._decoders.get(model)
        ids, mask, logprobs = (row[name] for name in _ARRAYS)
        segment = {"tokens": len(ids), "sampled": [(start, end) for start, end in stretches(mask) if mask[start]]}
        if decoder and has_tokens:
            return segment | {"pieces": decoder.pieces(ids, mask, logprobs, most)}
        each = max(_CHARACTERS_A_TOKEN * most / max(len(row["messages"]), 1), _MIN_MESSAGE)
        return segment | {"messages": [(one["role"], _clipped(_text_of(one), each)) for one in row["messages"]]}
