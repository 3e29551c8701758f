"""The real chat templates in the trl wheel, each over a vocabulary of one byte a token and its own control tokens."""

import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer

from sandloop.actors.engines.partial_completion import PartialCompletion
from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.engines.scripted import byte_vocabulary
from sandloop.actors.records import Assignment
from sandloop.actors.tokens.template import ChatTemplate
from sandloop.actors.worker.policy import EngineRouter, Policy
from sandloop.actors.worker.settings import RolloutSettings

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# The tokenizer's `eos_token`, which for many models is not the token that ends a turn.
EOS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": DEEPSEEK_END,
    "diffusion_gemma": "<eos>",
    "gemma": "<eos>",
    "gptoss": "<|return|>",
    "llama": "<|end_of_text|>",
    "llava": "</s>",
    "mistral": "</s>",
    "": "<|endoftext|>",
}
CONTROL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?assistant>"
)


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def vocabulary_of(name, source=None):
    source = source or source_of(name)
    eos = next(token for family, token in EOS.items() if name.startswith(family))
    tokenizer = Tokenizer.from_str(byte_vocabulary().tokenizer_json)
    unwritten = ["<|python_tag|>", "<|eom_id|>", "<|constrain|>"]
    tokenizer.add_special_tokens(sorted({"<s>", eos, *unwritten, *CONTROL_TOKEN.findall(source)}))
    names = {"bos_token": "<s>", "eos_token": eos}
    return Vocabulary(tokenizer.to_str(), source, frozenset({tokenizer.token_to_id(eos)}), names, has_model=False)


class Speaker:
    """An engine that writes each turn's text, with the end token that is in it, and would go on writing after that."""

    def __init__(self, vocabulary, script):
        self.script = list(script)
        self._vocabulary = vocabulary
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)

    async def generate(self, request):
        partial = PartialCompletion(request, self._tokenizer, self._vocabulary.end_ids)
        for token in self._tokenizer.encode(self.script[request.turn] + " and on and on").ids:
            if partial.add(token, 0.0, 0):
                break
        return partial.completion()


def policy_on(name, script, source=None, **variables):
    vocabulary = vocabulary_of(name, source)
    engines = EngineRouter({0: Speaker(vocabulary, script).generate}, lambda *_: None)
    settings = RolloutSettings(max_tokens=100_000)
    return Policy(ChatTemplate(vocabulary, variables), engines, settings, Assignment("episode", "group"))
