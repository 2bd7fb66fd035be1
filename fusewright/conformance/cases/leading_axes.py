"""Reductions over a leading axis, whose length picks the variant."""

from typing import Any

import torch

from fusewright.conformance.case import Data, M, Value
from fusewright.conformance.cases.common import F32, same
from fusewright.conformance.cases.rows import row_numbers
from fusewright.conformance.cases.splits import ranges


def experts_sum(y: Value, place: Value, weight: Value) -> Any:
    return (y[place] * weight).sum(1)


def normalised_experts_sum(y: Value, place: Value, logits: Value) -> Any:
    return (y[place] * logits.softmax(-1)[..., None]).sum(1)


def over_the_middle(x: Value) -> Any:
    # The offsets make terms past the end count, unless they are masked.
    return (x.abs() + 1).sum(1), (-x.abs() - 1).amax(1)


def down_the_columns(x: Value, weight: Value) -> Any:
    return ((x * weight).abs() + 1).sum(0), (-x.abs() - 1).amax(0)


def gathered_total(table: Value, rows: Value) -> Any:
    return (table[rows].abs() + 1).sum()


CASES = [
    same(
        "sum-of-chosen-experts",
        experts_sum,
        [Data((50, 72)), Data((9, M), torch.int64, fill=row_numbers), Data((9, M, 1), F32)],
        sizes=(8, 2, 3, 17),
    ),
    same("middle-axis", over_the_middle, [Data((5, M, 67))], 2, sizes=(5, 1, 2, 4, 40, 300)),
    same(
        "column-sums-in-ranges",
        down_the_columns,
        [Data((M, 37)), Data((M, 1), F32)],
        2,
        sizes=(1500, 512, 1),
        pinned=ranges(512),
    ),
    same(
        "total-in-ranges",
        gathered_total,
        [Data((50, 72)), Data((M,), torch.int64, fill=row_numbers)],
        sizes=(777, 32, 5, 0),
        pinned=ranges(32),
    ),
]
