"""Where the answer starts in a reply that is still being sampled. Pure."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    """How a reply's reasoning is marked. No stop text and no fence inside it ends the reply."""

    opens: str
    """It counts only at the start of the reply. Empty if the reply starts inside its reasoning."""
    closes: str

    def answer_in(self, text: str) -> str:
        return AnswerFilter(self).answer_in(text)


class AnswerFilter:
    """Takes a reply piece by piece, and passes on only what follows its reasoning."""

    def __init__(self, reasoning: Reasoning) -> None:
        self._marks = reasoning
        self._read = self._at_the_start
        self._held = ""

    def answer_in(self, piece: str) -> str:
        return self._read(piece)

    def _at_the_start(self, piece: str) -> str:
        text = self._held + piece
        self._held = ""
        if text.lstrip().startswith(self._marks.opens):
            self._read = self._in_the_reasoning
        elif self._marks.opens.startswith(text.lstrip()):
            self._held = text
            return ""
        else:
            self._read = self._in_the_answer
        return self._read(text)

    def _in_the_reasoning(self, piece: str) -> str:
        before, closed, after = (self._held + piece).partition(self._marks.closes)
        if not closed:
            self._held = before[-len(self._marks.closes) :]
            return ""
        self._read = self._after_the_reasoning
        return self._read(after)

    def _after_the_reasoning(self, piece: str) -> str:
        """The blank lines before the answer are no part of it, so a stop at a line's end does not meet them."""
        if piece.strip():
            self._read = self._in_the_answer
        return piece.lstrip()

    def _in_the_answer(self, piece: str) -> str:
        return piece
