"""An engine with no model, for tests and load. It replies from `engine.script`, one byte a token."""

import asyncio
import random
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import Completion, Request, Vocabulary
from sandloop.actors.engines.settings import EngineSpec
from sandloop.actors.records import WeightBucket

_START = "<|im_start|>"
_END = "<|im_end|>"
SCRIPT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_vocabulary() -> Vocabulary:
    """A token for each byte, and ChatML's two control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    end_ids = frozenset(tokenizer.encode(_END).ids)
    return Vocabulary(tokenizer.to_str(), SCRIPT_TEMPLATE, end_ids, {"eos_token": _END}, has_model=False)


class ScriptedEngine:
    """Replies from a script. Its log-probabilities are all 0, and of new weights it keeps only the version."""

    def __init__(self, spec: EngineSpec) -> None:
        self._script = spec.settings.script or [""]
        self._latency = spec.settings.latency
        self._vocabulary = byte_vocabulary()
        self._tokenizer = Tokenizer.from_str(self._vocabulary.tokenizer_json)
        self._version = 0

    async def start(self) -> Vocabulary:
        return self._vocabulary

    async def generate(self, request: Request) -> Completion:
        await asyncio.sleep(self._latency)
        entry = self._script[min(request.turn, len(self._script) - 1)]
        text = entry if isinstance(entry, str) else random.Random(request.seed).choice(entry)
        partial = PartialCompletion(request, self._tokenizer, self._vocabulary.end_ids)
        for token in self._tokenizer.encode(text + _END).ids:
            if partial.add(token, 0.0, self._version):
                break
        return partial.completion()

    async def load_weights(self, buckets: Sequence[WeightBucket], version: int) -> None:
        self._version = version

    async def seconds_stuck(self) -> float:
        return 0.0

    async def close(self) -> None:
        """It holds nothing."""
