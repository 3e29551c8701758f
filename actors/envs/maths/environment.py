"""Asks for one reply, and gives 1 if its final answer equals the reference.

A task's files are `reference.txt`, and `solution.txt`, a reply that `sandloop check` expects to pass.

An answer of up to four words is compared as text, in any letter case. The answer is found here and not by math-verify,
which would accept "18 or 19" and "not 18" for 18. A reference that is empty, is a sentence or cannot be parsed makes
its task broken.
"""

import re

from sandloop.actors.envs.maths.extraction import final_answers
from sandloop.actors.envs.maths.quantities import read_quantity, without_text_commands
from sandloop.actors.envs.maths.verifier import Verifier
from sandloop.actors.envs.protocol import EpisodeSandbox, Grade
from sandloop.actors.envs.settings import EnvSettings
from sandloop.actors.errors import GraderTimeoutError, NoRewardError, TaskBrokenError
from sandloop.actors.plugins import require_extra
from sandloop.actors.records import GraderLog, Outcome, Task, Turn
from sandloop.actors.tokens.generate import Generate

REFERENCE_FILE = "reference.txt"
SOLUTION_FILE = "solution.txt"
_CPU_SECONDS = 10.0
_LONGEST_ANSWER = 1000
_MOST_WORDS = 4
_SHOWN = 200
_COMMAND = re.compile(
    r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|sqrt"
)


def _as_words(text: str) -> str:
    return " ".join(without_text_commands(text).strip("$().\"' ").casefold().split())


def _is_in_words(reference: str) -> bool:
    """As an expression, `east` would be a product of four variables, and equal to `seat`."""
    words = _as_words(reference)
    if not re.fullmatch(r"[^\W\d_]+([ '-][^\W\d_]+)*", words):
        return False
    return "\\text" in reference or bool(re.search(r"\w{4}|^(yes|no|odd|[a-e])$", words))


def _words_in(text: str) -> list[str]:
    """math-verify would read each as a product of its letters, and slowly. Fewer letters may well be variables."""
    return re.findall(r"[A-Za-z]{4,}", _COMMAND.sub(" ", text))


def _right_side(answer: str) -> str:
    """The `1,250 pens` of `50 * 25 = 1,250 pens`. A list or an inequality stays whole."""
    left, _, right = answer.rpartition("=")
    return answer if re.search(r"[,;<>!=]|\b(?:or|and|not)\b", left) else right


class MathsEnvironment:
    """Numbers and words are compared here. Other answers go to math-verify, in a process apart."""

    lowest_reward = 0.0
    highest_reward = 1.0
    needs_sandbox = False

    def __init__(self, settings: EnvSettings) -> None:
        require_extra("env.kind (these are maths tasks)", "math", "math_verify")
        self._settings = settings
        self._verifier = Verifier(settings.command_timeout or _CPU_SECONDS)
        self._readable: set[str] = set()

    async def set_up(self, task: Task, sandbox: EpisodeSandbox) -> None:
        """There is nothing to prepare."""

    async def rollout(self, task: Task, sandbox: EpisodeSandbox, generate: Generate) -> Grade:
        if REFERENCE_FILE not in task.files:
            raise TaskBrokenError(f"it needs {' and '.join(task.unsupported) or 'a reference answer'}")
        reference = task.files[REFERENCE_FILE].data.decode()
        await self._refuse_unreadable(task, reference)
        reply = await generate(self._settings.opening_messages(task, None))
        answers = final_answers(reply.text, reply.truncated)
        given = ", ".join(answers)[:_SHOWN]
        found = f"The final answer is {given}" if answers else "The reply has no final answer"
        comparison = f"{found}, and the reference is {reference[:_SHOWN]}."
        try:
            is_right = await self._are_right(task, reference, answers)
        finally:
            sandbox.record(Turn(reply.text, comparison, 0))
        sandbox.record(GraderLog(f"{'Right' if is_right else 'Wrong'}. {comparison}", 0 if is_right else 1))
        return Grade(float(is_right), Outcome.TOKEN_LIMIT if reply.truncated else Outcome.SUBMITTED)

    async def _refuse_unreadable(self, task: Task, reference: str) -> None:
        """Before the reply, so that it breaks every episode of the task alike, and no tokens are spent."""
        if reference in self._readable:
            return
        if not reference:
            raise TaskBrokenError("it has no reference answer")
        if not await self._is_readable(task, reference):
            raise TaskBrokenError(f"its reference answer cannot be read as maths: {reference[:_SHOWN]}")
        self._readable.add(reference)

    async def _is_readable(self, task: Task, reference: str) -> bool:
        if read_quantity(reference, in_reference=True):
            return True
        if _is_in_words(reference):
            return len(_as_words(reference).split()) <= _MOST_WORDS
        if _words_in(reference):
            return False
        try:
            return await self._is_equal(task, reference, reference)
        except (GraderTimeoutError, NoRewardError):
            return False

    async def _are_right(self, task: Task, reference: str, answers: list[str]) -> bool:
        """Several answers are right as the parts of a reference that is a list, or if each of them is right."""
        together = ", ".join(answers)
        if not answers or len(together) > _LONGEST_ANSWER + len(reference):
            return False
        for answer in answers:
            if not await self._is_equal(task, reference, answer):
                may_be_a_list = len(answers) > 1 and not read_quantity(reference, in_reference=True)
                return may_be_a_list and await self._is_equal(task, reference, together)
        return True

    async def _is_equal(self, task: Task, reference: str, answer: str) -> bool:
        expected = read_quantity(reference, in_reference=True)
        given = read_quantity(_right_side(answer))
        if expected and given:
            return expected.equals(given)
        if _is_in_words(reference):
            return _as_words(reference) == _as_words(answer)
        if len(_words_in(answer)) > _MOST_WORDS:
            return False
        deadline = self._settings.grader_timeout_for(task)
        return await self._verifier.is_equal(reference, answer, deadline)
