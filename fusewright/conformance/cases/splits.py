"""Reductions that a backend without clusters shares among CTAs, with a second kernel to finish."""

from typing import Any

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Pinned, Value
from fusewright.conformance.cases.common import F32, same
from fusewright.conformance.cases.scaled import Side, interleaved, product
from fusewright.conformance.quantization import Quantization
from fusewright.passes.candidates import SPLIT_PIN

N, K = 72, 3072
X, W = Data((M, K)), Data((N, K), scale=K**-0.5)
SIZES = (37, 1, 130)


def ranges(count: int) -> Pinned:
    return {SPLIT_PIN: count}


def residual_and_squares(x: Value, w: Value, bias: Value, residual: Value) -> Any:
    y = x @ w.T + bias + residual
    residual.copy_(y)
    return (y * y).sum(-1)


def gated(x: Value, w: Value) -> Any:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return gate.clamp(min=0) * up


def segments(x: Value, w: Value, bias: Value) -> Any:
    y = x @ w.T
    return y[:, :64] * y[:, :64], y[:, 64:] + bias


def over_largest(x: Value) -> Any:
    return x / x.abs().amax(-1, keepdim=True), x.sum(-1)


CASES = [
    same(
        "split-k-residual-and-squares",
        residual_and_squares,
        [X, W, Data((N,)), Data((M, N))],
        kernels=2,
        sizes=SIZES,
        pinned=ranges(6),
    ),
    same("split-k-gated", gated, [X, W], sizes=SIZES, pinned=ranges(4)),
    same(
        "split-k-segments",
        segments,
        [X, Data((96, K), scale=K**-0.5), Data((32,))],
        2,
        sizes=SIZES,
        pinned=ranges(2),
    ),
    product(
        "split-k-groupwise-interleaved",
        Side((M, K), fw.FP8_1x128),
        Side((N, K), fw.FP8_128x128),
        interleaved,
        sizes=SIZES,
        pinned=ranges(3),
    ),
    product(
        "split-k-nvfp4",
        Side((M, 4096), fw.NVFP4, "swizzled"),
        Side((N, 4096), fw.NVFP4, "swizzled"),
        kernels=2,
        sizes=SIZES,
        pinned=ranges(2),
    ),
    Case(
        "split-k-to-swizzled-mxfp8",
        lambda x, w: fw.quantize(x @ w.T, fw.MXFP8, layout="swizzled"),
        lambda x, w: Quantization((x @ w.T).float(), fw.MXFP8, "swizzled", exact=True),
        [Data((M, K), whole=True), Data((96, K), whole=True)],
        [None],
        sizes=SIZES,
        pinned=ranges(3),
    ),
    same("split-row", over_largest, [Data((M, 1 << 16), F32)], 2, sizes=(3, 1), pinned=ranges(16)),
]
