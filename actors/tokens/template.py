"""Renders a chat template and encodes the result, without letting message text turn into control tokens."""

import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from tokenizers import Tokenizer

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.engines.scripted import SCRIPT_TEMPLATE
from sandloop.actors.records import Message
from sandloop.actors.tokens.message_rules import from_the_user, with_arguments_read
from sandloop.actors.tokens.proof import check_variables, first_of, prove
from sandloop.actors.tokens.rendering import Renderer
from sandloop.actors.tokens.rendering import Tools as Tools
from sandloop.actors.tokens.tool_calls import ToolCall, written

log = logging.getLogger("sandloop")

_HOW_TO_CALL = "You have these tools:\n{tools}\nTo use one, write:\n{example}"
_EXAMPLE_CALL = written(ToolCall("NAME", {"PARAMETER": "VALUE"}))


def _any_of(tokens: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # Without tokens, it matches nothing.
    return re.compile(f"({choices})")


def _is_markup(token: str, source: str) -> bool:
    """Whether the template writes it, and it is more than a word, spaces or punctuation."""
    return token in source and bool(re.search(r"\w", token)) and bool(re.search(r"[^\w\s]", token))


@dataclass(frozen=True, slots=True)
class Ending:
    """All that a template needs to know of a reply to write what follows it."""

    end_id: int | None = None
    """None if the reply stopped without an end token."""
    called: tuple[str, ...] = ()
    """The names of the tools whose results follow."""


class ChatTemplate:
    """A model's chat template and tokenizer: messages in, token ids out. An env worker has one for each model.

    It proves the model's `dialect` when it is made.
    Where a message spells a control token, it is *shielded*: a random mark splits the spelling until it is encoded.
    """

    def __init__(self, vocabulary: Vocabulary, variables: Mapping[str, Any] | None = None) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        added = self.tokenizer.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        # Some vocabularies add plain words or runs of spaces, which mean nothing to a template.
        markers = [token.content for token in added.values() if token.special or token.content[0] in "<["]
        markers += [token for token in self._added_ids if _is_markup(token, vocabulary.chat_template)]
        self._markers = _any_of(markers)
        self._special = _any_of([token.content for token in added.values() if token.special])
        # Digits pass unchanged through whatever a template does to a text, such as `repr` or `upper`.
        self._shield = f"0{secrets.randbelow(10**20):020}"
        self._aliases = {token: f"\ue000{self._shield}:{self._added_ids[token]}\ue000" for token in markers}
        check_variables(vocabulary.chat_template, vocabulary.special_tokens, variables or {})
        self._stand_in_reply = f"sandloop-stand-in-reply-{secrets.token_hex(8)}"
        self._renderer = Renderer(vocabulary.chat_template, {**vocabulary.special_tokens, **(variables or {})})
        declared_ends = [added[token_id].content for token_id in vocabulary.end_ids if token_id in added]
        self._found = prove(self._renderer, frozenset(markers), declared_ends)
        self.dialect = self._found.dialect
        self.end_ids = vocabulary.end_ids | {self._added_ids[token] for token in self._found.ends}
        """The model's own, and those with which its template ends a turn."""
        self._told: set[str] = set()

    @property
    def tool_format(self) -> str | None:
        """The name of the form in which the template writes tool calls. None if none was proved."""
        return None if self._found.no_calls_because else self.dialect.calls.name

    def tell_of_fallback(self, consequence: str) -> None:
        """Says once why the model's own tool calls are not used. A script is no model, and has none to miss."""
        why = self._found.no_calls_because
        if why and consequence not in self._told and self.vocabulary.chat_template != SCRIPT_TEMPLATE:
            self._told.add(consequence)
            log.warning("The model's chat template %s, so %s.", why, consequence)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def opening(self, messages: Sequence[Message], tools: Tools | None) -> list[int]:
        """The prompt for the first reply. Its author may use markers such as `<think>`, but no special token."""
        shielded = [self._shielded(m, self._markers if m["role"] == "tool" else self._special) for m in messages]
        shielded_tools = self._shielded_texts(tools, self._special)
        if tools and not self._describes_tools:
            shielded = self._with_tools_described(shielded, shielded_tools)
        return self._encode(self._render(shielded, shielded_tools))

    def ending_of(self, text: str, end_id: int | None, following: Sequence[Message], tools: Tools | None) -> Ending:
        """Of a reply with this text. Its calls matter only if results follow it."""
        results = len(list(takewhile(lambda message: message["role"] == "tool", following)))
        if not (tools and self.tool_format and results):
            return Ending(end_id)
        called = tuple(call.name for call in self.dialect.read(text).tool_calls[:results])
        awaits_a_result = end_id is not None and self.decode([end_id]) in self.dialect.calls.ends
        if awaits_a_result and not called:
            # The call was malformed, but only a result can follow that token.
            names = [str(tool.get("function", tool).get("name")) for tool in tools]
            called = (max(names, key=text.rfind),)
        return Ending(end_id, called)

    def continuation(self, messages: Sequence[Message], tools: Tools | None, ending: Ending) -> list[int]:
        """All that follows a reply, up to the start of the next. It ends the turn, unless the reply did so itself.

        It is rendered after a stand-in history: templates rewrite earlier turns, and the real ones must stay as they
        were sampled. The cost does not grow with the conversation either.
        """
        messages, ending = self._in_the_opened_role(messages, ending)
        stand_in = [{"role": "user", "content": "."}, self._stand_in(ending.called)]
        shielded = [self._shielded(message, self._markers) for message in messages]
        text = self._render([*stand_in, *shielded], tools).rpartition(self._stand_in_reply)[2]
        if "tool_calls" in stand_in[1]:
            text = text[first_of(self._found.ends, text) :]
        elif ending.end_id is not None:
            text = text.removeprefix(self._found.closing)
        ids = self._encode(text)
        return ids[1:] if ids and self._stands_for(ending.end_id, ids[0]) else ids

    def _in_the_opened_role(self, messages: Sequence[Message], ending: Ending) -> tuple[Sequence[Message], Ending]:
        """Where a reply ends with the header of the next message, the model has chosen that message's role."""
        if not (self._found.opens_user and messages) or ending.end_id is None:
            return messages, ending
        end = self.decode([ending.end_id])
        first, *rest = messages
        if end == self._found.opens_user:
            results = list(takewhile(lambda message: message["role"] == "tool", messages))
            opened = [from_the_user(result) for result in results] or [{**first, "role": "user"}]
            return [*opened, *messages[len(opened) :]], Ending(ending.end_id)
        if end in self.dialect.calls.ends:
            return [{**first, "role": "tool"}, *rest], ending
        return messages, ending

    def _stand_in(self, called: Sequence[str]) -> Message:
        rules = self._found.rules
        if not called or rules.calls_as == "content":
            return {"role": "assistant", "content": self._stand_in_reply}
        names = self._shielded_texts(called if rules.takes_several_calls else called[:1], self._markers)
        calls = [{"name": name, "arguments": {"text": self._stand_in_reply}} for name in names]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _stands_for(self, sampled_id: int | None, written_id: int) -> bool:
        if sampled_id is None or sampled_id == written_id:
            return sampled_id is not None
        return self.dialect.ends.get(self.decode([sampled_id])) == self.decode([written_id])

    @property
    def _describes_tools(self) -> bool:
        return bool(self.tool_format) and not self._found.example_call

    def _with_tools_described(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """In the system prompt, with a call in the template's own form if it has one, and else in Qwen's."""
        how = _HOW_TO_CALL.format(
            tools="\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools),
            example=self._found.example_call or self._shielded_texts(_EXAMPLE_CALL, self._special),
        )
        if messages and messages[0]["role"] == "system":
            return [{"role": "system", "content": f"{messages[0]['content']}\n\n{how}"}, *messages[1:]]
        return [{"role": "system", "content": how}, *messages]

    def _render(self, messages: Sequence[Message], tools: Tools | None) -> str:
        rules = self._found.rules
        if tools and not self.tool_format:  # Results then come from the user, all in one message.
            rules = replace(rules, takes_lone_results=False, takes_users_in_a_row=False)
        return self._renderer.render(rules.fit(messages), tools if self._describes_tools else None)

    def _shielded(self, message: Message, tokens: re.Pattern[str]) -> Message:
        """Arguments in JSON text are read first, since an escape in them could spell a token."""
        if message.get("tool_calls"):
            message = {**message, "tool_calls": [with_arguments_read(call) for call in message["tool_calls"]]}
        return {key: self._shielded_texts(value, tokens) for key, value in message.items()}

    def _shielded_texts(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Breaks each token's spelling, so that neither the template nor the tokenizer recognises it."""
        if isinstance(value, Mapping):
            return {self._shielded_texts(k, tokens): self._shielded_texts(v, tokens) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._shielded_texts(item, tokens) for item in value]
        if not isinstance(value, str):
            return value
        # A lone surrogate, which JSON can carry, cannot be encoded.
        return tokens.sub(lambda token: self._shield.join(token[0]), value.encode(errors="replace").decode())

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the markers only by their aliases, and the true ids of its added tokens."""
        described = json.loads(self.vocabulary.tokenizer_json)
        for token in described["added_tokens"]:
            if token["content"] in self._aliases:
                token |= {"content": self._aliases[token["content"]], "normalized": False, "single_word": False}
        tokenizer = Tokenizer.from_str(json.dumps(described | {"truncation": None, "padding": None}))
        known = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {known[self._aliases.get(token, token)]: true for token, true in self._added_ids.items()}

    def _encode(self, text: str) -> list[int]:
        """Always in one piece, since a token may take in the spaces beside it, and only the start gets a prefix."""
        if self._shield not in text:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        tokenizer, true_ids = self._aliased
        pieces = [self._markers.sub(lambda token: self._aliases[token[0]], one) for one in text.split(self._shield)]
        return [true_ids.get(one, one) for one in tokenizer.encode("".join(pieces), add_special_tokens=False).ids]
