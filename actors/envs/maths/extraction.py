"""Finds a reply's final answer. It never sees the reference, so it cannot pick the right one of several.

The last marked answer counts, so that the model may correct itself. Without a mark, the value in the last sentence
counts, leaving aside a closing remark. Text inside `<think>` is ignored.
"""

import re
from dataclasses import dataclass

from sandloop.actors.envs.maths.quantities import DECIMAL, read_quantity, without_decoration

# Only this much of a reply's end is read, which bounds the time that the worker's loop spends here.
_TAIL = 10_000
_LONGEST_SENTENCE = 500

_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\b\s*)"
    r"|(?P<tag><answer>)"
    r"|(?P<hashes>(?<!#)####(?!#)(?![ \t*]*(?:\d+[.):][ *]+[A-Za-z]|(?:final )?answer\b)))"
    r"|\banswers?\b\**(?:[^\n.:]{0,40}? (?:is|are)\b\**:?| ?[:=]|(?<=final answer)\n|(?<=# answer)\n)(?:\*\*(?=\s))?",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)[.!?。](?:\*\*)?(?:\s+|$)(?<![\d)}]!\s)(?<![\d)}]!)|\n")
_REASON = re.compile(r",?\s+\(?(?:because|since|which|as|so|where)\s")
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
# A dollar sign before a digit is a currency, and closes no formula.
_FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$((?:\\.|[^$\\])+)\$(?!\d)",
    re.DOTALL,
)
_CALCULATOR = re.compile(r"<<[^<>]*>>")
_COPULA = re.compile(r"\b(?:is|are|was|(?<!not )(?<!n't )be|equals)\b")
_BOLD = re.compile(r"\*\*(.+?)\*\*")
_NOT_PROSE = re.compile(r"\\(?:text\w*|mbox|math\w+|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+|\b(?:sqrt|sin|cos|tan|log)\b")
_WORD = re.compile(r"[A-Za-z]{3,}|\b(?:or|is|it|so)\b|^[A-Z]:|[\u4e00-\u9fff]")
_NUMBER = re.compile(
    rf"(?<![\w.])-?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|(?:\d+ )?\d+/\d+|{DECIMAL})(?:\\?%| (?:thousand|[mb]illion))?"
)
_STARTS_AS_MATHS = re.compile(r"[\s*]*[-+(\[.]?[\d$\\€£]")
_DENIAL = re.compile(r"(?:not|n't|\bnever|\bthan|\bleast|\bmost)(?: be| equal to)?[ *]+[-$\\\d]", re.IGNORECASE)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|could|might)\b", re.IGNORECASE)
_SECOND_GUESS = re.compile(rf"\d[^\d]{{0,20}}{_HEDGE.pattern}(?: \w+){{0,2}} {_COPULA.pattern}\W+\d", re.IGNORECASE)
_LIST_GAP = re.compile(r"\W*|(?: \w+)?(?:[,;]|,? (?:and|or)) +")
_LINKING_WORDS = re.compile(r"\b(?:and|also|the|final|option|candidate|guess)\b|\\[A-Za-z]+", re.IGNORECASE)
_AFTERTHOUGHT = re.compile(r"(?:\\[)\]]|[\s$.,(*])*(?:(?:or|maybe|perhaps|possibly),? )+(?=[-$\\\d])", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Marked:
    """An answer that the reply marks as one, and where the mark starts and the answer ends."""

    start: int
    end: int
    answers: list[str]
    is_clear: bool = True
    """False where words follow the mark, as in a heading or in "the answer is correct"."""


def final_answers(reply: str, truncated: bool = False) -> list[str]:
    """Several if the reply lists several, and none if it gives none. A reply that was cut short must have marked it."""
    text = _outside_reasoning(reply)[-_TAIL:].replace("\r\n", "\n")
    text = _CALCULATOR.sub("", text)  # Models copy GSM8K's notes, as in `<<9*2=18>>18`.
    marks = _marks(text)
    if truncated:
        # The cut may have come in the middle of a number.
        marks = [mark for mark in marks if mark.end < len(text) or text.endswith(("}", ">"))]
    clear = [mark for mark in marks if mark.is_clear]
    if clear:
        return _last_list(text, clear)
    if truncated:
        return []
    if marks and not re.search(r"\d", text[marks[-1].end :]):
        return _last_list(text, marks)
    return _in_last_sentence(text)


def marked_answer(solution: str) -> str | None:
    """What a data set's worked solution gives after `####` or in boxes. None if it has neither."""
    if not re.search(r"####|\\boxed|\\fbox", solution):
        return None
    if "\\boxed" not in solution and "\\fbox" not in solution:
        return solution.rpartition("####")[2].strip().partition("\n")[0]
    text = solution[-_TAIL:]
    boxes = [mark for mark in _marks(text) if text.startswith("\\", mark.start)]
    return ", ".join(_last_list(text[: boxes[-1].end], boxes)) if boxes else ""


def _outside_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def _marks(text: str) -> list[_Marked]:
    marks: list[_Marked] = []
    for found in _MARK.finditer(text):
        if marks and found.start() < marks[-1].end:
            continue
        if found["box"]:
            mark = _box(text, found)
        elif found["tag"]:
            mark = _tagged(text, found)
        else:
            mark = _statement(text, found)
        if mark and not (marks and _comments_on(text, marks[-1], mark)):
            marks.append(mark)
    return marks


def _comments_on(text: str, earlier: _Marked, mark: _Marked) -> bool:
    """Whether a sentence starts from the boxed number, to check or explain it, as in "the answer: 18 / 2 = 9"."""
    said = text[mark.start : mark.end]
    if not text.startswith("\\", earlier.start) or not said.lower().startswith("answer") or _HEDGE.search(said):
        return False
    numbers = _lists_of_numbers(said)
    if not numbers or numbers[0][:1] != earlier.answers:
        return False
    return len(numbers) > 1 or "=" in said


def _box(text: str, found: re.Match[str]) -> _Marked | None:
    start = found.end()
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]+", text[start : start + _LONGEST_SENTENCE])
        return _Marked(found.start(), start + bare.end(), [bare[0].rstrip(".")]) if bare else None
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            inside = text[start + 1 : brace.start()].strip()
            # An empty box only quotes the instruction.
            return _Marked(found.start(), brace.end(), [inside]) if inside else None
    return _Marked(found.start(), len(text), [])


def _tagged(text: str, found: re.Match[str]) -> _Marked | None:
    inside, closing, _ = text[found.end() :].partition("</answer>")
    if not closing or _MARK.search(inside):
        return None
    answers = _stated(inside.strip()) if len(inside) <= _LONGEST_SENTENCE else _in_last_sentence(inside)
    return _Marked(found.start(), found.end() + len(inside) + len(closing), answers)


def _statement(text: str, found: re.Match[str]) -> _Marked | None:
    """The sentence or the formula after `####` or "the answer is". If it holds another mark, that one counts."""
    rest = text[found.end() : found.end() + _LONGEST_SENTENCE]
    start = len(rest) - len(rest.lstrip())
    display = _DISPLAY.match(rest, start)
    sentence_end = _SENTENCE_END.search(rest, start)
    end = sentence_end.start() if sentence_end else len(rest)
    if display:
        end = display.end()
    sentence = rest[start:end]
    if not sentence or _MARK.search(rest[start : end + 1]):
        return None
    answers = _stated(_REASON.split(sentence)[0])
    return _Marked(found.start(), found.end() + end, answers, is_clear=bool(_STARTS_AS_MATHS.match(sentence)))


def _stated(sentence: str) -> list[str]:
    """What a sentence gives as the answer. One with no formula or number is itself the answer, as "yes" is."""
    bare = _FORMULA.sub(lambda formula: formula[formula.lastindex or 0], sentence).strip("*` \n")
    if read_quantity(bare.replace("**", " ")):
        return [bare.replace("**", " ")]
    if not _WORD.search(_NOT_PROSE.sub(" ", bare)):
        return [bare]
    return _values_in(sentence) or [bare]


def _values_in(sentence: str) -> list[str]:
    """After its last "is": its bold parts, else its formulas, else a number. If it wavers or denies, all of it."""
    predicate = _COPULA.split(sentence)[-1]
    if not re.search(r"[\d$]", predicate):
        predicate = sentence
    prose = _FORMULA.sub(" ", predicate)
    wavers = (_HEDGE.search(prose) and _NUMBER.search(prose)) or _SECOND_GUESS.search(sentence)
    if wavers or _DENIAL.search(predicate):
        return [sentence]
    parts = [part for part in _BOLD.finditer(predicate) if _STARTS_AS_MATHS.match(part[1])]
    parts = parts or list(_FORMULA.finditer(predicate))
    if parts:
        return [part[part.lastindex or 0].strip() for part in parts]
    result = predicate.rpartition("=")[2]
    follows_its_verb = result != sentence and bool(_STARTS_AS_MATHS.match(result))
    lists = _lists_of_numbers(without_decoration(result))
    return lists[0 if follows_its_verb else -1] if lists else []


def _lists_of_numbers(text: str) -> list[list[str]]:
    """Numbers that only a comma or an "and" keeps apart are one list."""
    lists: list[list[str]] = []
    end = 0
    for number in _NUMBER.finditer(text):
        if lists and _LIST_GAP.fullmatch(text, end, number.start()):
            lists[-1].append(number[0])
        else:
            lists.append([number[0]])
        end = number.end()
    return lists


def _in_last_sentence(text: str) -> list[str]:
    text = text.strip()[-_LONGEST_SENTENCE:]
    display = [found for found in _DISPLAY.finditer(text) if not text[found.end() :].strip(".")]
    if display:
        return _stated(display[0][0])
    lines = text.splitlines()
    if len(lines) > 1 and all(read_quantity(line.strip("-*• ")) for line in lines[-2:]):
        return [line.strip() for line in lines[-2:]]
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]
    while len(sentences) > 1 and _is_closing_remark(sentences[-1]):
        sentences.pop()
    return _stated(sentences[-1].strip()) if sentences else []


def _is_closing_remark(sentence: str) -> bool:
    """Such as "I hope this helps". A shorter one may be an answer in words, and a denial takes the answer back."""
    return len(sentence.split()) > 2 and not re.search(r"[\d$\\=]|n't|\b(?:no|\w*not|wrong)\b", sentence, re.IGNORECASE)


def _last_list(text: str, marks: list[_Marked]) -> list[str]:
    """The last answer, with those that are listed beside it. An earlier one that the reply moved on from is left."""
    first = len(marks) - 1
    while first and _links(text[marks[first - 1].end : marks[first].start]):
        first -= 1
    answers = [answer for mark in marks[first:] for answer in mark.answers]
    afterthought = _AFTERTHOUGHT.match(text, marks[-1].end)
    if afterthought:
        answers += _stated(_SENTENCE_END.split(text[afterthought.end() :][:_LONGEST_SENTENCE])[0])
    return list(dict.fromkeys(answers))


def _links(gap: str) -> bool:
    """Whether the text between two answers only joins them, or offers the second as another possibility."""
    if not re.search(r"[A-Za-z]{2}", _MARK.sub(" ", _LINKING_WORDS.sub(" ", gap))):
        return not re.search(r"=.*\d", gap, re.DOTALL)  # That would be a further step of the working.
    return len(gap) < 50 and bool(_HEDGE.search(gap))
