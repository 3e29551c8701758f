"""Inputs that the property tests share."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def examples(count):
    """A test that takes `tmp_path` writes its files anew for each example. A busy machine is no failure."""
    return settings(
        max_examples=count, suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
    )


def mixtures(*pieces, size=10):
    """Text that comes close to a grammar, which wholly random text never does."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=size).map("".join)


names = st.text("abcxyz_", min_size=1, max_size=5)
scalars = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8)
json_values = st.recursive(
    st.none() | scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)
ODD = [None, True, 0, -1, 1.5, 10**400, float("inf"), float("nan"), "", " ", "a", "\0", "\ud800", "[", "[" * 5000]
ODD += ["{}", "[1]", "null", [], [None], ["a"], [[]], [{}], {}, {"a": None}]


def _places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from _places(value[key], (*path, key))


def with_one_odd_value(sound):
    """Every copy of a JSON value in which one item, at any depth, is left out or odd."""
    for *parents, key in _places(sound):
        for odd in (..., *ODD):
            holder = changed = copy.deepcopy(sound)
            for parent in parents:
                holder = holder[parent]
            if odd is ...:
                del holder[key]
            else:
                holder[key] = odd
            yield changed


@st.composite
def damaged(draw, data):
    """The bytes with a stretch replaced, and perhaps cut short."""
    at, noise = draw(st.integers(0, len(data) - 1)), draw(st.binary(max_size=3))
    return (data[:at] + noise + data[at + len(noise) :])[: draw(st.none() | st.integers(0, len(data)))]
