"""Reads the tool calls in a reply with transformers' response parser, given a description of how they are written."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

# The parser holds back a match that reaches the end of its text, since more might follow. Nothing matches this.
_PAST_THE_END = "\n\0"


class MalformedCallError(ValueError):
    """Its message is written for the model to read."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call of a tool, as the model wrote it. Nothing has checked the name or the arguments."""

    name: str
    arguments: Mapping[str, Any]
    """Where each value has tags of its own, as in Qwen's XML form and GLM's, every value is a string."""


@dataclass(frozen=True, slots=True)
class Region:
    """One way of writing a call. The patterns are those of the `regex` package, in which a dot matches any line."""

    opens: str
    """It may have a group called `name`."""
    body: str
    """All that may come before `closes`. A closing tag inside a value therefore does not end the call."""
    closes: str
    read: Callable[[str, Any], list[ToolCall]]
    """Makes calls of the name and the body."""
    ending: str
    """How the call must end, in words for the model."""
    tags: str | None = None
    """A pattern with the groups `key` and `value`. With it, `read` gets the body as a mapping."""

    def as_field(self) -> dict[str, Any]:
        """A field of one of transformers' response templates."""
        # Each pair must follow the last, or a reply full of open tags would be read to its end once for each.
        tagged: dict[str, Any] = {"content": "xml-inline", "content_args": {"tag_pattern": rf"\G\s*+{self.tags}"}}
        return (tagged if self.tags else {}) | {
            "open_pattern": self.opens,
            "close_pattern": rf"\G{self.body}\K{self.closes}",
            "repeats": True,
            "transform": ["{name}" if "(?P<name>" in self.opens else "", "{content}"],
        }


@dataclass(frozen=True, eq=False)
class CallForm:
    """How one family of models writes its tool calls."""

    name: str
    starts: str
    """A pattern for what starts a call. A reply that has it must go on with one of the `regions`."""
    regions: tuple[Region, ...]
    wrapper: str = "(?!)"
    """A pattern for what stands before all of a reply's calls together."""
    stray: str = "(?!)"
    """A pattern for a call out of its place. It is only quoted in a reply without calls, and else is a fault."""
    ends: Mapping[str, str] = field(default_factory=dict)
    """Tokens that end a turn with calls, each with the token that the template writes in its place."""

    def position_in(self, text: str) -> int | None:
        """Where the first call starts, be it well formed or not."""
        found = re.search(f"{self.wrapper}|{self.starts}", text)
        return found.start() if found else None

    def read(self, text: str) -> list[ToolCall]:
        """All the calls in a text without reasoning. If one is broken or cut off, none is returned."""
        if self.position_in(text) is None:
            return []
        parser = _parsing().ResponseParser(self._response_template, prefix="")
        calls = []
        is_open = False
        for event in parser.feed(text + _PAST_THE_END):
            if event["field"] == "broken":
                raise self._not_a_call()
            is_open = event["type"] != "region_close"
            if not is_open:
                calls += self.regions[int(event["field"])].read(*event["value"])
        for event in parser.finalize()[1]:
            if is_open and event["type"] == "region_close":
                region = self.regions[int(event["field"])]
                name, body = event["value"]
                region.read(name, body if region.tags else body.removesuffix("\0"))  # It may know a better reason.
                raise MalformedCallError(f"The tool call does not end with {region.ending}.")
            if not is_open:
                raise self._not_a_call()
        if not calls:
            raise self._not_a_call()
        return calls

    def _not_a_call(self) -> MalformedCallError:
        return MalformedCallError("The tool call does not start as it should, with the name of a tool.")

    @cached_property
    def _response_template(self) -> Any:
        fields = {str(number): region.as_field() for number, region in enumerate(self.regions)}
        # Of two fields that open at one place the parser takes the longer match, and then the first by name.
        fields["broken"] = {"open_pattern": f"{self.starts}|{self.stray}"}
        return _parsing().response_templates.load_response_template({"start_anchor": "\0", "fields": fields})


def _parsing() -> Any:
    """Imported late, since it takes most of a second that a model without tool calls can save. It loads no torch."""
    from transformers.utils import chat_parsing

    return chat_parsing
