"""Grouped GEMMs, with empty groups and with rows before and after all of them."""

import itertools
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import MANY_ROWS, Case, Data, M, Pinned, Value
from fusewright.conformance.cases.common import BF16, F32, PINGPONG, SWAPPED, K, N, X
from fusewright.conformance.cases.scaled import DEPTH, ROWS, Side
from fusewright.conformance.quantization import Quantization

SIZES = (777, 1, MANY_ROWS, 0)


def offsets(groups: int) -> Data:
    def fill(shape: list[int], generator: torch.Generator) -> torch.Tensor:
        marks = torch.randint(shape[0] + 1, [groups + 1], generator=generator).sort().values
        marks[groups // 2] = marks[groups // 2 + 1]
        return marks

    return Data((M,), torch.int32, fill=fill)


def grouped(x: Value, w: Value, marks: Value) -> tuple[Value, Value]:
    """The product, and the nearest group of each row."""
    y, group = x.new_zeros(len(x), w.shape[1]), marks.new_zeros(len(x))
    for number, (start, end) in enumerate(itertools.pairwise(marks)):
        y[start:end], group[start if number else 0 :] = x[start:end] @ w[number].T, number
    return y, group


def with_everything(name: str, groups: int, pinned: Pinned) -> Case:
    def finish(y: Value, group: Value, bias: Value, weight: Value, residual: Value) -> Any:
        y = (y + bias[group]) * weight[:, None] + residual
        return y, y.square().sum(-1)

    def fn(x: Value, w: Value, marks: Value, *rest: Value) -> Any:
        y, total = finish(
            fw.grouped_matmul(x, w.mT, marks), fw.group_of_row(marks, x.shape[0]), *rest
        )
        return y.to(BF16), total

    return Case(
        f"grouped-{name}",
        fn,
        lambda x, w, marks, *rest: finish(*grouped(x, w, marks), *rest),
        [
            X,
            Data((groups, N, K)),
            offsets(groups),
            Data((groups, N)),
            Data((M,), F32),
            Data((M, N)),
        ],
        [BF16, F32],
        kernels=2,
        sizes=SIZES,
        pinned=pinned,
    )


def experts(name: str, pinned: Pinned) -> Case:
    weights = Side((5, 512, DEPTH), fw.FP8_128x128)

    def fn(x: Value, xs: Value, w: Value, ws: Value, marks: Value) -> Any:
        y = fw.grouped_matmul(ROWS.traced(x, xs), weights.traced(w, ws).mT, marks) / 16
        return fw.quantize(fw.silu(y[:, :256]) * y[:, 256:], fw.FP8_1x128)

    def expect(x: Value, xs: Value, w: Value, ws: Value, marks: Value) -> Any:
        y = grouped(ROWS.exact(x, xs), weights.exact(w, ws), marks)[0] / 16
        return Quantization(functional.silu(y[:, :256]) * y[:, 256:], fw.FP8_1x128)

    args = [*ROWS.args(), *weights.args(), offsets(5)]
    return Case(f"grouped-fp8-{name}", fn, expect, args, [None], sizes=SIZES[:3], pinned=pinned)


CASES = [
    with_everything("cooperative", 4, {"tile": (128, 256), "cluster": (2, 1)}),
    with_everything("pingpong", 70, PINGPONG),
    with_everything("swapped", 30, SWAPPED),
    experts("swiglu", {"tile": (128, 256), "cluster": (1, 2)}),
    experts("swiglu-swapped", {"tile": (16, 256), "split_k": 1}),
    Case(
        "grouped-unaligned-n-major",
        lambda x, w, marks: fw.grouped_matmul(x, w, marks),
        lambda x, w, marks: grouped(x, w.mT, marks)[0],
        [Data((M, 130)), Data((3, 130, 77)), offsets(3)],
        sizes=SIZES[:2],
        pinned={"tile": (128, 64), "threaded": "ab"},
    ),
    Case(
        "group-of-row-alone",
        lambda x, marks, bias: x + bias[fw.group_of_row(marks, x.shape[0])],
        lambda x, marks, bias: x + bias[grouped(x, bias[:, None], marks)[1]],
        [X, offsets(6), Data((6, K))],
        kernels=2,
    ),
]
