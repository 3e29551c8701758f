"""Sets the reasoning of a whole reply apart, and says where it cannot be told from an action. Pure.

It starts from what the engines saw while they sampled. The whole reply shows more: which marks are only text in an
action's arguments, and whether the one that seemed to close the reasoning was quoted.
"""

import contextlib
import json
import re
from dataclasses import dataclass

from sandloop.actors.engines.fences import FENCE
from sandloop.actors.engines.reasoning import AnswerFilter, Reasoning, may_be_quoted
from sandloop.actors.tokens.call_reader import CallForm, MalformedCallError
from sandloop.actors.tokens.tool_calls import fenced_blocks

_LABEL = "\ue000"
_UNCLEAR = (
    "Nothing was run, since {mark} leaves it unclear whether your action is part of your reasoning. "
    "End the reasoning first, and then give the action. To mention that mark, put it between backticks."
)
_ONLY_THOUGHT = "Nothing was run, since your tool call is inside your reasoning. End the reasoning, and then call."


@dataclass(frozen=True, slots=True)
class Split:
    """A reply's reasoning and its answer. With `unclear`, which is for the model to read, nothing may be run."""

    reasoning: str
    answer: str
    unclear: str | None = None


@dataclass(frozen=True)
class ReasoningReader:
    """Reads one reply.

    A call or a block inside reasoning is not run. Where a model misplaces its marks, these rules apply:
    - If it ends its turn on one complete call without closing its reasoning, the call is run. Any other reply whose
      only calls are in its reasoning, and that has no answer, is malformed.
    - If it quotes the closing mark in a sentence and closes its reasoning later, the later mark counts.
    - An action before a stray closing mark, or after a stray opening one, makes the reply malformed. Marks between
      backticks are exempt, and so is an opening mark in a sentence before calls that end the turn.
    """

    marks: Reasoning
    calls: CallForm
    with_calls: bool
    cut_short: bool
    """Whether anything but the model's end token ended the reply."""
    knows_the_prompt: bool

    def split(self, text: str) -> Split:
        seen = AnswerFilter(self.marks)
        seen.answer_in(text)
        thoughts: list[str] = []
        prose = ""
        at = 0
        for start, end in seen.spans:
            prose += text[at:start]
            if end is None or self._ends_inside_a_call(text[start:], end - start):
                return self._without_a_seen_end(thoughts, prose, text[start:], was_closed=end is not None)
            thoughts.append(text[start:end])
            at = end
        return self._with_later_marks(thoughts, prose + text[at:], seen.in_doubt)

    def _ends_inside_a_call(self, text: str, end: int) -> bool:
        if self._calls_in(text[:end]) is not None or not self._calls_in(text):
            return False
        return all(mark.end() != end for mark in self._loose_marks(text))

    def _without_a_seen_end(self, thoughts: list[str], prose: str, rest: str, was_closed: bool) -> Split:
        """Some models end their turn on a call without closing their reasoning. That one call is meant."""
        closing = self._closing_marks(rest) if was_closed else []
        if closing:
            end = closing[0].end()
            in_doubt = _may_be_quoted(closing[0])
            return self._with_later_marks([*thoughts, rest[:end]], prose + rest[end:], in_doubt)
        start = self.calls.position_in(rest) if self.with_calls and not self.cut_short else None
        if start is None:
            return Split(self._joined([*thoughts, rest]), prose)
        call = rest[start:].rstrip()
        if self._calls_in(call) == 1 and self._calls_in(call[:-1]) is None:
            return Split(self._joined([*thoughts, rest[:start]]), prose + call)
        return Split(self._joined([*thoughts, rest]), prose, _ONLY_THOUGHT)

    def _with_later_marks(self, thoughts: list[str], answer: str, in_doubt: bool) -> Split:
        closing = self._closing_marks(answer) if in_doubt or not thoughts else []
        end = next((mark for mark in closing if not _may_be_quoted(mark)), None)
        if not thoughts and closing:  # Some models leave the first mark out.
            end = end or closing[0]
            before = answer[: end.start()]
            has_call = self.calls.position_in(before) is not None
            if (has_call and self.knows_the_prompt) or (_may_be_quoted(end) and (has_call or FENCE in before)):
                end = None
        if end:
            thoughts = [*thoughts, answer[: end.end()]]
            answer = answer[end.end() :]
            in_doubt = _may_be_quoted(end)
        reasoning = self._joined(thoughts)
        return Split(reasoning, answer, self._unclear(answer, in_doubt) or self.only_thought(reasoning, answer))

    def only_thought(self, reasoning: str, answer: str) -> str | None:
        """What to tell a model that ended its turn with a call in its reasoning, and nothing else."""
        is_silent = self.with_calls and not self.cut_short and not answer.strip()
        return _ONLY_THOUGHT if is_silent and self.calls.position_in(reasoning) is not None else None

    def _unclear(self, answer: str, in_doubt: bool) -> str | None:
        """Whether an action stands before a closing mark, or after an opening one."""
        has_calls = self.with_calls and self.calls.position_in(answer) is not None

        def acts(text: str) -> bool:
            return self.calls.position_in(text) is not None if has_calls else FENCE in text

        if in_doubt and self.cut_short and acts(answer):
            return _UNCLEAR.format(mark=self.marks.closes)
        opened = None
        at = 0
        for mark in self._loose_marks(answer):
            if _is_in_backticks(mark) and not in_doubt:
                continue
            if mark[0] in self.marks.pairs:
                opened = opened or mark
                continue
            if acts(answer[opened.end() if opened else at : mark.start()]):
                return _UNCLEAR.format(mark=mark[0])
            opened = None
            at = mark.end()
        if not opened or not acts(answer[opened.end() :]):
            return None
        # A block ends the reply, so nothing shows whether a closing mark would have come. After calls it did not.
        is_a_mention = has_calls and not self.cut_short and _may_be_quoted(opened)
        return None if is_a_mention else _UNCLEAR.format(mark=opened[0])

    def _closing_marks(self, text: str) -> list[re.Match[str]]:
        return [mark for mark in self._loose_marks(text) if mark[0] not in self.marks.pairs]

    def _loose_marks(self, text: str) -> list[re.Match[str]]:
        """Those that are in no action. Each is replaced by its place, which is then sought in the actions."""
        pattern = re.compile("|".join(re.escape(mark) for pair in self.marks.pairs.items() for mark in pair))
        marks = list(pattern.finditer(text))
        if not marks:
            return []
        labelled = pattern.sub(lambda mark: f"{_LABEL}{mark.start()}{_LABEL}", text.replace(_LABEL, "?"))
        actions = []
        with contextlib.suppress(MalformedCallError):
            actions = [json.dumps(call.arguments, ensure_ascii=False) for call in self.calls.read(labelled)]
        if not actions:
            actions = [block.text for block in fenced_blocks(labelled, "bash", self.cut_short) if block.closed]
        inside = set(re.findall(rf"{_LABEL}(\d+){_LABEL}", "".join(actions)))
        return [mark for mark in marks if str(mark.start()) not in inside]

    def _calls_in(self, text: str) -> int | None:
        """None if one is broken."""
        try:
            return len(self.calls.read(text))
        except MalformedCallError:
            return None

    def _joined(self, thoughts: list[str]) -> str:
        bare = [thought.strip() for thought in thoughts]
        for opens, closes in self.marks.pairs.items():
            bare = [thought.removeprefix(opens).removesuffix(closes).strip() for thought in bare]
        return "\n\n".join(filter(None, bare))


def _may_be_quoted(mark: re.Match[str]) -> bool:
    return may_be_quoted(mark.string[max(mark.start() - 3, 0) : mark.start()])


def _is_in_backticks(mark: re.Match[str]) -> bool:
    return _may_be_quoted(mark) and mark.string.startswith(f"`{mark[0]}`", mark.start() - 1)
