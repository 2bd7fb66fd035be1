"""By the model, a memory-bound program takes at most three times its floor on an H100.

The floor is that of the bytes that the program must move, so a needless pass counts against it.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from benchmarks import any_rows, known_cases, programs, suite
from fusewright.backends.costs import h100

MOST = 3
WORKLOADS = [*map(any_rows.workload, programs.draw(seed=0, count=112)), *known_cases.WORKLOADS]


class Cliff(NamedTuple):
    kinds: set[str]
    cause: str
    applies: Callable[[programs.Shape], bool] = lambda shape: True


CLIFFS = {
    "gathered-sum": Cliff(
        {"gather-reduce"}, "a thread loads and checks a row's number again for each single element"
    ),
    "tensor-scale": Cliff(
        {"quantize-tensor"},
        "each thread group reduces the maxima of all rows again",
        lambda shape: shape[0] > 4 * shape[1],
    ),
    "transpose": Cliff({"transpose"}, "without a tile, the load or the store is uncoalesced"),
    "narrow-odd-rows": Cliff(
        {"reduce-short", "gather", "scatter", "quantize-row"},
        "a thread moves one or two single elements, and many threads are idle",
        lambda shape: shape[-1] % 2 == 1 and shape[-1] < 128,
    ),
}
"""What is over the limit today. Fixing one makes its test fail until it is removed from here."""


def group_of(workload):
    """The name of its cliff, or else its kind."""
    kind, shape = workload.case.kind, workload.case.shape
    return next((name for name, c in CLIFFS.items() if kind in c.kinds and c.applies(shape)), kind)


def times_its_floor(workload):
    seconds = suite.lower_for_one_call(workload, "sm90")._forecast().times.seconds
    return seconds / h100.floor(workload.traffic)


def parameter(group):
    if group not in CLIFFS:
        return group
    expected = pytest.mark.xfail(reason=CLIFFS[group].cause, raises=AssertionError, strict=True)
    return pytest.param(group, marks=expected)


@pytest.mark.parametrize("group", [*map(parameter, sorted({*map(group_of, WORKLOADS), *CLIFFS}))])
def test_programs_are_near_their_floor(group):
    ratios = {w.label: times_its_floor(w) for w in WORKLOADS if group_of(w) == group}
    assert not {label: round(ratio, 1) for label, ratio in ratios.items() if ratio > MOST}
