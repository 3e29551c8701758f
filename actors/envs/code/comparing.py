"""Whether a result or an output is the expected one, by a data set's rules. It runs inside the sandbox.

LiveCodeBench compares output line by line, with numbers by their exact value, and takes a returned tuple for a list.
TACO compares output word by word, and lets a decimal differ by 1e-5 of its value. It takes nested tuples for lists too.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Those of `numpy.isclose`, which DeepCoder's grader for TACO uses.
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-8


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def with_whole_number_keys(value: Any) -> Any:
    """JSON has only text for keys. TACO's grader reads them as numbers if all of them are."""
    try:
        return {int(key): item for key, item in value.items()} if isinstance(value, dict) else value
    except ValueError:
        return value


def same_result(got: Any, expected: Any, rules: str) -> bool:
    got = _as_list(got)
    if got == expected:
        return True
    if rules != "taco":
        return False
    if isinstance(got, list):
        got = [_as_list(item) for item in got]
    return bool(got == with_whole_number_keys(expected))


def _same_numbers(got: str, expected: str) -> bool:
    """Exactly, since floats cannot tell large numbers apart."""
    from decimal import Decimal  # Most outputs are the same text.

    try:
        return [Decimal(word) for word in got.split()] == [Decimal(word) for word in expected.split()]
    except ArithmeticError:
        return False


def _close_word(got: str, expected: str) -> bool:
    """TACO's grader also takes any word for any other, and a whole number for one near it. Those answers are wrong."""
    if got == expected or _same_numbers(got, expected):
        return True
    try:
        error = abs(float(got) - float(expected))
    except ValueError:
        return False
    if expected.lstrip("+-").isdigit():
        return 0 < error <= _ABSOLUTE_TOLERANCE
    return error <= _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(float(expected)) < float("inf")


def _close_line(got: str, expected: str) -> bool:
    got_words = got.split()
    expected_words = expected.split()
    return len(got_words) == len(expected_words) and all(map(_close_word, got_words, expected_words))


def _same_line(got: str, expected: str) -> bool:
    return got == expected or _same_numbers(got, expected)


def _lines(output: str, rules: str) -> list[str]:
    lines = [line.strip() for line in output.strip().split("\n")]
    return [line for line in lines if line] if rules == "taco" else lines


def same_output(got: str, expected: str, rules: str) -> bool:
    got_lines = _lines(got, rules)
    expected_lines = _lines(expected, rules)
    same_line = _close_line if rules == "taco" else _same_line
    return len(got_lines) == len(expected_lines) and all(map(same_line, got_lines, expected_lines))
