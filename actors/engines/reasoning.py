"""What is reasoning and what is answer, in a reply that is whole or still being sampled. Pure."""

from dataclasses import dataclass

THINK_MARKS = ("<think>", "</think>")
"""Models write these under any template."""
_ACTION_SIGNS = ("<", "{", "[", "```")
"""Every form of call, and every block, has one of these before its arguments."""
_MOST_BLANKS = 64
"""Of those that start a reply. A model can repeat one for thousands of tokens."""


def may_be_quoted(before: str) -> bool:
    """Whether a mark after this text stands as a word of a sentence would."""
    return before.endswith((" ", "`", "'", '"', "(")) and not before.endswith("```")


@dataclass(frozen=True, slots=True)
class Reasoning:
    """How a reply's reasoning is marked. No stop text and no fence inside it ends the reply."""

    opens: str
    """Empty where a reply is a row of messages, and `closes` is in the header of the answer."""
    closes: str
    is_open: bool = False
    """Whether the reply starts inside its reasoning."""
    header_end: str = ""
    """The answer starts only once this has followed `closes`."""

    @property
    def pairs(self) -> dict[str, str]:
        """From each mark that opens reasoning to the one that closes it."""
        return dict([THINK_MARKS, (self.opens, self.closes)] if self.opens else [THINK_MARKS])

    def answer_in(self, text: str) -> str:
        return AnswerFilter(self).answer_in(text)


class AnswerFilter:
    """Takes a reply piece by piece, and passes on only what is no reasoning. Engines and the reader both use it.

    Reasoning opens at the start of a line, or right after other reasoning, until an action may have begun.

    If reasoning quotes its closing mark, a block or a stop text after that can end the reply too early. Blocks are safe
    when the mark follows a space, a quote or a bracket, but not when it starts a line.
    """

    def __init__(self, reasoning: Reasoning) -> None:
        self._pairs = reasoning.pairs
        self._awaited = [mark for mark in (reasoning.closes, reasoning.header_end) if mark and reasoning.is_open]
        self._position = 0
        self._held = ""
        self._tail = ""
        self._is_at_line_start = True
        self._is_at_the_start = True
        self._action_may_have_begun = False
        self.spans: list[tuple[int, int | None]] = [(0, None)] if reasoning.is_open else []
        """Where each stretch of reasoning starts and ends, with its marks. The last may have no end."""
        self.in_doubt = False
        """Whether the mark that closed the reasoning may have been only quoted. The rest of the reply will tell."""

    def answer_in(self, piece: str) -> str:
        passed = []
        for index, character in enumerate(piece):
            if self._action_may_have_begun:
                passed.append(piece[index:])
                break
            self._position += 1
            if self._awaited:
                self._in_the_reasoning(character)
            else:
                passed.append(self._in_the_prose(character))
        return "".join(passed)

    def _in_the_reasoning(self, character: str) -> None:
        mark = self._awaited[0]
        self._tail = self._tail[-len(mark) - 2 :] + character
        if not self._tail.endswith(mark):
            return
        self.in_doubt = mark in self._pairs.values() and may_be_quoted(self._tail.removesuffix(mark))
        self._tail = ""
        del self._awaited[0]
        if not self._awaited:
            self.spans[-1] = (self.spans[-1][0], self._position)
            self._is_at_the_start = True

    def _in_the_prose(self, character: str) -> str:
        text = self._held + character
        self._held = ""
        word = text.lstrip()
        if self._is_at_line_start and word in self._pairs:
            self._awaited = [self._pairs[word]]
            self.spans.append((self._position - len(word), None))
            self._tail = ""
            return ""
        if self._is_at_the_start and not word:
            # The blank lines before the answer are no part of it, so a stop at a line's end does not meet them.
            self._held = "" if self.spans else text[-_MOST_BLANKS:]
            return ""
        if self._is_at_line_start and word and any(mark.startswith(word) for mark in self._pairs):
            self._held = text
            return ""
        self._is_at_the_start = False
        self._is_at_line_start = character == "\n" or (self._is_at_line_start and not word)
        self._tail = self._tail[-2:] + text
        self._action_may_have_begun = any(sign in self._tail for sign in _ACTION_SIGNS)
        return text
