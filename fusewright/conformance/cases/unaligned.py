"""Operands and tiles whose rows are not a multiple of 16 bytes apart."""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Pinned, Value
from fusewright.conformance.cases.common import BF16, COOPERATIVE, F32, MANY_TILES, SWAPPED, same
from fusewright.conformance.cases.mainloops import offset_by_one
from fusewright.conformance.cases.scaled import Side, product
from fusewright.conformance.quantization import Quantization


def residual(name: str, x: Data, w: Data, width: int, pinned: Pinned, **options: Any) -> Case:
    return Case(
        f"unaligned-{name}",
        lambda x, w, r: (x @ w.T + r).to(BF16),
        lambda x, w, r: x @ w.T + r,
        [x, w, Data((M, width))],
        [BF16],
        pinned=pinned,
        **options,
    )


def by_threads(tile: tuple[int, int], which: str = "ab", pingpong: bool = False) -> Pinned:
    return {"tile": tile, "pingpong": pingpong, "swap_ab": False, "threaded": which}


def transposed(rows: int | str, depth: int) -> Data:
    return Data((depth, rows), view=lambda t: t.T)


def rotated(x: Value, w: Value, before: Value, stack: Function) -> Any:
    y = x @ w + before
    return stack([-y[:, 1::2], y[:, 0::2]], -1).flatten(-2)


def scaled_by_blocks(x: Value, scales: Value, w: Value) -> Any:
    """The last vector of each row of the operand ends in the workspace's padding."""
    spread = scales[:, :, None].expand(-1, -1, 128).flatten(1)[:, : x.shape[1]]
    return (x * spread).to(BF16).to(w.dtype) @ w


def groupwise(depth: int, pinned: Pinned) -> Case:
    """The short step goes first, and must meet its own scales."""
    sides = Side((M, depth), fw.FP8_1x128), Side((150, depth), fw.FP8_128x128)
    return product(f"unaligned-groupwise-{depth}", *sides, pinned=pinned)


CASES = [
    residual("8-bytes", Data((M, 196)), Data((332, 196)), 332, by_threads((128, 256))),
    residual(
        "4-bytes",
        Data((M, 130)),
        Data((330, 130)),
        330,
        by_threads((128, 128), pingpong=True),
        sizes=(*MANY_TILES, 1),
        also=[offset_by_one(M, 130), transposed(330, 130), offset_by_one(M, 330)],
    ),
    residual("2-bytes", Data((M, 131)), Data((77, 131)), 77, by_threads((128, 64))),
    residual("one-step", Data((M, 3)), Data((5, 3)), 5, by_threads((128, 64), "a")),
    residual(
        "n-major-4-bytes", Data((M, 200)), transposed(330, 200), 330, by_threads((128, 192), "b")
    ),
    residual(
        "n-major-2-bytes", Data((M, 131)), transposed(329, 131), 329, {**SWAPPED, "threaded": "ab"}
    ),
    residual("padded", Data((M, 131)), Data((329, 131)), 329, {**COOPERATIVE, "threaded": ""}),
    Case(
        "unaligned-pairs",
        lambda x, w, before: rotated(x, w, before, fw.stack),
        lambda x, w, before: rotated(x, w, before, torch.stack),
        [Data((M, 72)), Data((72, 154)), Data((M, 154), F32)],
        pinned=by_threads((128, 128), "b"),
    ),
    same(
        "unaligned-sequence-first",
        lambda x, w, r: (x.transpose(0, 1)[1:] @ w.T).transpose(0, 1) + r,
        [Data((5, M, 72)), Data((2056, 72)), Data((5, 1, 2056))],
        sizes=(67, 2),
    ),
    same(
        "unaligned-merged-heads",
        lambda x, w: x.transpose(1, 2).flatten(2) @ w.T,
        [Data((M, 3, 5, 64)), Data((72, 192))],
        sizes=(67, 1),
    ),
    same(
        "unaligned-heads-share-b",
        lambda q, k, bias: q.permute(0, 2, 3, 1, 4) @ k[:, :, None].mT + bias,
        [Data((2, M, 3, 4, 64)), Data((2, 3, 136, 64)), Data((3, 4, 1, 136))],
        sizes=(67, 1),
    ),
    groupwise(300, by_threads((128, 128))),
    groupwise(259, {**SWAPPED, "threaded": "ab"}),
    Case(
        "unaligned-padded-with-a-short-block",
        lambda x, w: fw.quantize(x @ w.T, fw.FP8_128x128),
        lambda x, w: Quantization((x @ w.T).float(), fw.FP8_128x128, exact=True),
        [Data((M, 131), whole=True), Data((141, 131), whole=True)],
        [None],
        pinned={"threaded": ""},
    ),
    same(
        "unaligned-operand-scaled-by-blocks",
        scaled_by_blocks,
        [Data((M, 777), whole=True), Data((M, 7), F32, whole=True), Data((777, 40))],
        kernels=2,
    ),
]
