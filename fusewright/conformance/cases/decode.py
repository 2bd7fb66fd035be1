"""Few rows: swapped operands, and the depth split over a cluster."""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Pinned, Value
from fusewright.conformance.cases.common import BF16, F32, N, same
from fusewright.conformance.cases.gating import HALVES
from fusewright.conformance.cases.reductions import sums
from fusewright.conformance.cases.scaled import ROWS, WEIGHTS, Side, everything, product

K = 1096
X, W = Data((M, K)), Data((N, K), scale=K**-0.5)
SIZES = (37, 1, 16, 130)


def swapped(rows: int, cols: int, split: int) -> Pinned:
    return {"tile": (rows, cols), "swap_ab": True, "split_k": split}


def in_place(x: Value, w: Value, bias: Value, scale: Value, residual: Value) -> Any:
    residual.copy_((x @ w.T + bias).clamp(min=0) * scale[:, None] + residual)


def gated(order: str, weights: Data, pinned: Pinned) -> Case:
    def fn(x: Value, w: Value) -> Any:
        gate, up = HALVES[order](x @ w.T)
        return gate.clamp(min=0) * up

    return same(f"decode-{order}-gate", fn, [X, weights], sizes=SIZES, pinned=pinned)


CASES = [
    *(
        same(
            f"decode-{rows}x{cols}-split-{split}",
            in_place,
            [X, W, Data((N,)), Data((M,), F32), Data((M, N))],
            dtypes=[],
            sizes=SIZES,
            pinned=swapped(rows, cols, split),
        )
        for rows, cols, split in ((16, 128, 8), (32, 256, 1), (128, 128, 3))
    ),
    gated("concatenated", W, swapped(64, 256, 4)),
    gated("interleaved", Data((K, N), view=lambda t: t.T), swapped(32, 128, 2)),
    same(
        "decode-batch-with-sums",
        sums,
        [Data((2, M, K)), Data((2, N, K))],
        3,
        kernels=4,
        sizes=SIZES,
        pinned=swapped(128, 128, 2),
    ),
    Case(
        "decode-as-the-model-chooses",
        lambda x, w: (x @ w.T).to(BF16),
        lambda x, w: x @ w.T,
        [Data((M, 4096)), Data((N, 4096))],
        [BF16],
        sizes=(1, 32, 33, 256),
    ),
    product("decode-groupwise", ROWS, WEIGHTS, sizes=SIZES, pinned=swapped(64, 128, 4)),
    product(
        "decode-groupwise-with-everything",
        ROWS,
        Side((N, ROWS.shape[1]), fw.FP8_1x128),
        everything,
        more=[Data((N,)), Data((M, N))],
        dtypes=[F32] * 3,
        kernels=3,
        sizes=SIZES,
        pinned=swapped(64, 256, 2),
    ),
    same(
        "decode-int8",
        lambda x, w: x @ w.T,
        [Data((M, 1104), torch.int8, 40), Data((N, 1104), torch.int8, 40)],
        dtypes=[torch.int32],
        sizes=SIZES,
        pinned=swapped(16, 128, 6),
    ),
]
