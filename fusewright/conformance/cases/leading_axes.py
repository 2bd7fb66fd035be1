"""Reductions over a leading axis, whose length picks the variant."""

from typing import Any

import torch

from fusewright.conformance.case import Data, M, Value
from fusewright.conformance.cases.common import F32, same
from fusewright.conformance.cases.rows import row_numbers


def experts_sum(y: Value, place: Value, weight: Value) -> Any:
    return (y[place] * weight).sum(1)


def over_the_middle(x: Value) -> Any:
    # The offsets make terms past the end count, unless they are masked.
    return (x.abs() + 1).sum(1), (-x.abs() - 1).amax(1)


CASES = [
    same(
        "sum-of-chosen-experts",
        experts_sum,
        [Data((50, 72)), Data((9, M), torch.int64, fill=row_numbers), Data((9, M, 1), F32)],
        sizes=(8, 2, 3, 17),
    ),
    same("middle-axis", over_the_middle, [Data((5, M, 67))], 2, sizes=(5, 1, 2, 4, 40, 300)),
]
