"""The ways to put threads on a row kernel besides aligned chunks of one row."""

from typing import Any

import torch

from fusewright.conformance.case import Data, M, Value
from fusewright.conformance.cases.common import F32, same
from fusewright.conformance.cases.leading_axes import (
    down_the_columns,
    experts_sum,
    normalised_experts_sum,
    over_the_middle,
)
from fusewright.conformance.cases.rows import row_numbers
from fusewright.conformance.cases.splits import ranges
from fusewright.ir.kernels import EACH_STEP

_ACROSS = {"transposed": True, "row_chunk": 8}
_SPREAD = {"transposed": True, "row_chunk": 4}
_TURNED = {"hold": "shared"}


def scaled_rows(x: Value, residual: Value, gain: Value) -> Any:
    residual.copy_(residual + x)
    y = (x.abs() + 1) * gain
    return y / y.abs().amax(-1, keepdim=True), (x.abs() + 1).sum(-1)


def total_and_place(x: Value) -> Any:
    return (x.abs() + 1).sum(-1), x.argmax(-1)


def transposed_sum(x: Value, y: Value, z: Value) -> Any:
    return (x.T * y.T + z).contiguous()


def normalised_transpose(x: Value, bias: Value) -> Any:
    z = (x + bias).T
    return (z / z.abs().amax(-1, keepdim=True)).contiguous()


def over_batch_and_tokens(x: Value) -> Any:
    return (x.abs() + 1).sum((0, 1)), (-x.abs() - 1).amax((0, 1))


def over_pixels(x: Value) -> Any:
    return (x.abs() + 1).sum((0, 1, 2))


def to_channels_last(x: Value) -> Any:
    return (x.permute(0, 2, 3, 1) * 2).contiguous()


def norm_of_heads(x: Value, gain: Value) -> Any:
    heads = x.unflatten(-1, (5, 80))
    largest = heads.abs().amax(-1, keepdim=True) + 1
    return heads / largest * gain, largest


def shifted_pixels(x: Value, shift: Value) -> Any:
    x.copy_(x * 2)
    return x.unflatten(-1, (9, 197)) + shift


def positive_total(x: Value, y: Value) -> Any:
    return ((x * y).abs() + 1).sum()


def _peeled(hold: str, width: int, **pins: Any) -> Any:
    wide = Data((M, width), whole=True)
    pinned = {"peel": True, "hold": hold, **pins}
    args = [wide, wide, Data((width,))]
    return same(f"peeled-in-{hold}", scaled_rows, args, 2, sizes=(19, 1), pinned=pinned)


CASES = [
    same(
        "vectors-of-rows-gathered",
        experts_sum,
        [Data((50, 72)), Data((9, M), torch.int64, fill=row_numbers), Data((9, M, 1), F32)],
        sizes=(8, 3, 70),
        pinned=_ACROSS,
    ),
    same(
        "vectors-of-rows-with-a-shared-softmax",
        normalised_experts_sum,
        [Data((50, 72)), Data((M, 6), torch.int64, fill=row_numbers), Data((M, 6), F32)],
        sizes=(70, 1),
    ),
    same(
        "vectors-of-rows-in-ranges",
        down_the_columns,
        [Data((M, 264)), Data((M, 1), F32)],
        2,
        sizes=(1500, 32, 1),
        pinned={**_ACROSS, **ranges(32), "threads_per_row": 4},
        also=[Data((M, 265), view=lambda x: x[:, 1:]), Data((M, 1), F32)],
    ),
    same("spread-rows", over_the_middle, [Data((5, M, 67))], 2, sizes=(40, 1), pinned=_SPREAD),
    same(
        "several-short-rows",
        scaled_rows,
        [Data((M, 7), whole=True), Data((M, 7), whole=True), Data((7,))],
        2,
        pinned={"row_chunk": 4},
    ),
    _peeled("registers", 301),
    _peeled("shared", 20011, ctas_per_row=2),
    _peeled("global", 9001, threads_per_row=64),
    same(
        "peeled-at-any-width",
        total_and_place,
        [Data((5, M), view=lambda x: x[:, 3:])],
        dtypes=[F32, torch.int64],
        sizes=(1003, 4, 12, 19, 40),
        pinned={"peel": True},
        dynamic={"x": [1]},
    ),
    same(
        "transposed-tiles",
        transposed_sum,
        [Data((M, 200)), Data((M, 200), F32), Data((200, M))],
        sizes=(776, 777, 8, 1, 0),
        pinned=_TURNED,
    ),
    same(
        "transposed-blocks",
        normalised_transpose,
        [Data((M, 200)), Data((200,))],
        sizes=(776, 777, 8),
        pinned={"transposed": True, "chunk": 4},
    ),
    same(
        "several-leading-axes",
        over_batch_and_tokens,
        [Data((M, 301, 72))],
        2,
        sizes=(3, 1),
        pinned=ranges(128),
    ),
    same(
        "images-in-steps",
        over_pixels,
        [Data((3, M, 5, 72))],
        sizes=(40, 1, 0),
        pinned=ranges(EACH_STEP),
    ),
    same("heads-as-rows", norm_of_heads, [Data((M, 400)), Data((80,))], 2),
    same("odd-lines-as-rows", shifted_pixels, [Data((M, 1773)), Data((9, 1))], sizes=(77, 1)),
    same(
        "colours-in-steps",
        lambda x: (x.abs() + 1).sum((1, 2)),
        [Data((3, M, 57, 3))],
        sizes=(40, 1),
        pinned=ranges(EACH_STEP),
    ),
    same("transposed-channels", to_channels_last, [Data((M, 24, 7, 9))], sizes=(5, 1)),
    same(
        "vector-in-ranges",
        positive_total,
        [Data((M,)), Data((M,))],
        sizes=(70001, 1024, 1023, 0),
        pinned=ranges(128),
        dynamic={"x": [0], "y": [0]},
    ),
    same(
        "total-of-each-row-first",
        positive_total,
        [Data((M, 387)), Data((387,))],
        sizes=(777, 1, 0),
        pinned=ranges(EACH_STEP),
    ),
]
