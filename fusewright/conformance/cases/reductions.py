"""Reductions across the tiles of a GEMM, and what consumes them."""

import math
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import (
    BF16,
    BOTH,
    COOPERATIVE,
    MANY_TILES,
    PINGPONG,
    SWAPPED,
    WHOLE_W,
    WHOLE_X,
    K,
    N,
    W,
    X,
    same,
)


def sums(x: Value, w: Value) -> Any:
    # The offset makes rows and columns past the edge count, unless they are masked.
    y = (x @ w.mT).square() + 1
    return y.sum(-1), y.sum(-2), y.sum()


def extremes(x: Value, w: Value) -> Any:
    y = -(x @ w.T).abs() - 1
    return y.amax(-1), y.amax(0, keepdim=True), y.amax(), (-y).amin(-1)


def counts(x: Value, w: Value) -> Any:
    positive = x @ w.T >= 0
    return positive.sum(-1), positive.sum(0), positive.sum()


def over_batch(x: Value, w: Value) -> Any:
    y = (x @ w.mT).abs()
    return y.sum((0, 1)), y.amax((1, 2))


def centred_columns(x: Value, w: Value) -> Any:
    y = x @ w.T
    return y - y.mean(0)


def scaled_by_peak(x: Value, w: Value, v: Value) -> Any:
    return (x @ v.T) / (x @ w.T).abs().amax(-1, keepdim=True)


def residual_norm(x: Value, w: Value, residual: Value, gain: Value) -> Any:
    h = (x @ w.T + residual).to(BF16)
    return h, fw.rms_norm(h, gain).to(BF16)


def residual_norm_exactly(x: Value, w: Value, residual: Value, gain: Value) -> Any:
    h = (x @ w.T + residual).to(BF16).double()
    return h, functional.rms_norm(h, [N], gain, eps=1e-6)


CASES = [
    *(
        case
        for name, pinned in BOTH.items()
        for case in (
            same(
                f"sums-{name}", sums, [X, W], 3, kernels=4, sizes=(*MANY_TILES, 1, 0), pinned=pinned
            ),
            same(f"extremes-{name}", extremes, [X, W], 4, kernels=4, pinned=pinned),
        )
    ),
    same("sums-at-any-row-count", sums, [X, W], 3, kernels=4, sizes=(777, 512, 3)),
    same("sums-per-batch", sums, [Data((3, M, K)), Data((3, N, K))], 3, kernels=4, pinned=PINGPONG),
    same("sums-per-sequence", sums, [Data((3, M, K)), W], 3, kernels=4, pinned=PINGPONG),
    same(
        "reductions-over-the-batch",
        over_batch,
        [Data((3, M, K)), Data((3, N, K))],
        2,
        kernels=3,
        pinned=PINGPONG,
    ),
    same(
        "nan-propagates",
        extremes,
        [Data((M, K), plant={(5, 7): math.nan}), W],
        4,
        kernels=4,
        sizes=(130,),
        pinned=PINGPONG,
    ),
    same(
        "counts", counts, [WHOLE_X, WHOLE_W], dtypes=[torch.int64] * 3, kernels=4, pinned=PINGPONG
    ),
    same(
        "sum-per-head",
        lambda x, w: (x @ w.T).unflatten(-1, (4, -1)).abs().sum(-1),
        [X, W],
        kernels=2,
        pinned=PINGPONG,
    ),
    same("centred-columns", centred_columns, [X, W], kernels=3, sizes=(777, 2), pinned=PINGPONG),
    *(
        same(
            f"reduction-into-another-gemm{name}",
            scaled_by_peak,
            [X, Data((width, K)), Data((72, K))],
            kernels=2,
            pinned=pinned,
        )
        for name, width, pinned in (
            ("", N, PINGPONG),
            ("-many-partials", 9000, COOPERATIVE),
            ("-swapped", 2200, SWAPPED),
        )
    ),
    Case(
        "residual-then-norm",
        residual_norm,
        residual_norm_exactly,
        [WHOLE_X, WHOLE_W, Data((M, N), whole=True, scale=0.125), Data((N,))],
        [BF16, BF16],
        kernels=2,
    ),
    Case(
        "logsumexp-of-logits",
        lambda x, w: fw.logsumexp(x @ w.T),
        lambda x, w: (x @ w.T).logsumexp(-1),
        [X, W],
        kernels=2,
        pinned=PINGPONG,
    ),
]
