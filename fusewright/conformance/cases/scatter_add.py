"""Scatter-add, with runs of equal indices that cross the blocks of every level."""

from typing import Any

import torch

from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F32, same

_ROWS = 37


def skewed(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Over half of them are 0, and the last rows get few or none."""
    return (torch.rand(shape, generator=generator, device="cpu") ** 6 * _ROWS).long()


def some_out_of_range(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return 20 * skewed(shape, generator) - 30 * (skewed(shape, generator) > 9)


def combined(x: Value, token: Value, y: Value, weight: Value) -> Any:
    return x.index_add(0, token, y * weight, alpha=0.5)


def accumulate(table: Value, index: Value, rows: Value) -> None:
    table.index_add_(0, index, rows)


def accumulate_exactly(table: Value, index: Value, rows: Value) -> None:
    inside = (index >= 0) & (index < len(table))
    table.index_add_(0, index[inside], rows[inside])


def in_range(x: Value, limit: Value) -> Any:
    last = limit * 8 - 1
    index = (last & -8) + x
    return index.minimum(last).clamp(min=0) == index, x.clamp(min=0).minimum(limit) == x


CASES = [
    same(
        "clamped-index-is-itself",
        in_range,
        [Data((M, 8), torch.int32, scale=4), Data((M, 1), torch.int32, scale=3)],
        dtypes=[torch.bool] * 2,
    ),
    same(
        "index-add-skewed",
        combined,
        [Data((_ROWS, 24)), Data((M,), torch.int64, fill=skewed), Data((M, 24)), Data((M, 1), F32)],
        kernels=10,
        sizes=(2100, 9),
    ),
    Case(
        "index-add-in-place-to-few-rows",
        accumulate,
        accumulate_exactly,
        [Data((500, 7), F32), Data((M,), torch.int32, fill=some_out_of_range), Data((M, 7), BF16)],
        dtypes=[],
        kernels=10,
        sizes=(130, 1),
    ),
    same(
        "scatter-add-counts",
        lambda counts, index, votes: counts.scatter_add(1, index, votes),
        [
            Data((3, _ROWS), torch.int64, whole=True),
            Data((3, 50), torch.int64, fill=skewed),
            Data((3, 50), torch.int64, whole=True),
        ],
        dtypes=[torch.int64],
        kernels=11,
        sizes=(1,),
    ),
]
