"""Schedules, operand layouts, batches and edges."""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Pinned, Value
from fusewright.conformance.cases.common import (
    BF16,
    BOTH,
    COOPERATIVE,
    F16,
    F32,
    MANY_TILES,
    PINGPONG,
    K,
    N,
    W,
    X,
)


def linear(x: Value, w: Value) -> Any:
    return x @ w.mT


def rounded(x: Value, w: Value) -> Any:
    return (x @ w.mT).to(x.dtype)


def schedule(tile: tuple[int, int], cluster: tuple[int, int], pingpong: bool) -> Case:
    kind = "pingpong" if pingpong else "cooperative"
    name = f"{kind}-{tile[0]}x{tile[1]}-cluster-{cluster[0]}x{cluster[1]}"
    pinned = {"tile": tile, "cluster": cluster, "pingpong": pingpong}
    return Case(name, rounded, linear, [X, W], [BF16], sizes=(*MANY_TILES, 1), pinned=pinned)


def majors(a: str, b: str, pinned: Pinned) -> Case:
    x = Data((K, M), F16, view=lambda t: t.T) if a == "m" else Data((M, K), F16)
    w = Data((K, N), F16, view=lambda t: t.T) if b == "n" else Data((N, K), F16)
    return Case(
        f"fp16-{a}-major-a-{b}-major-b", linear, linear, [x, w], sizes=(776, 131, 1), pinned=pinned
    )


def into_slice(x: Value, w: Value, out: Value) -> None:
    out[:, 8:108].copy_(x @ w[:100].T)


def mlp(x: Value, up: Value, down: Value) -> Any:
    return (fw.relu(x @ up.T).to(x.dtype) @ down.T + x).to(x.dtype)


def offset_by_one(rows: int | str, cols: int) -> Data:
    return Data((rows, cols + 3), view=lambda t: t[:, 1:-2])


CASES = [
    schedule((128, 256), (2, 1), False),
    schedule((128, 256), (1, 2), False),
    schedule((256, 128), (1, 2), False),
    schedule((256, 192), (2, 1), False),
    schedule((128, 64), (1, 1), False),
    schedule((128, 192), (2, 1), True),
    schedule((128, 128), (1, 2), True),
    schedule((64, 256), (2, 1), True),
    schedule((64, 64), (1, 1), True),
    majors("k", "n", COOPERATIVE),
    majors("m", "k", PINGPONG),
    majors("m", "n", {"tile": (256, 192), "cluster": (1, 2)}),
    Case("any-row-count", rounded, linear, [X, W], [BF16], sizes=(777, 0, 1, 5, 64, 512, 513)),
    Case("long-k", linear, linear, [Data((M, 1096)), Data((72, 1096))], sizes=(300,)),
    Case("one-k-step", linear, linear, [Data((M, 8)), Data((8, 8))], sizes=MANY_TILES),
    Case("no-k", lambda x, w: x @ w.T + 1, lambda x, w: x @ w.T + 1, [Data((M, 0)), Data((N, 0))]),
    Case(
        "dynamic-k",
        lambda x, y: x.T @ y + 1,
        lambda x, y: x.T @ y + 1,
        [Data((M, 72)), Data((M, 136))],
        sizes=(300, 0, 1, 64),
        dynamic={"x": [0]},
    ),
    Case(
        "dynamic-n",
        linear,
        linear,
        [Data((70, K)), Data((M, K))],
        sizes=(300, 1, 0),
        dynamic={"w": [0]},
        pinned=PINGPONG,
    ),
    Case("matrix-vector", lambda x, v: x @ v, lambda x, v: x @ v, [X, Data((K,))]),
    Case("vector-matrix", lambda v, w: v @ w.T, lambda v, w: v @ w.T, [Data((K,)), W], sizes=(1,)),
    *(
        Case(
            f"batched-{name}",
            rounded,
            linear,
            [Data((3, M, K)), Data((3, N, K))],
            [BF16],
            pinned=pinned,
        )
        for name, pinned in BOTH.items()
    ),
    Case("batch-of-shared-weights", rounded, linear, [Data((3, M, K)), W], [BF16], sizes=(259, 1)),
    Case("batch-of-shared-rows", linear, linear, [X, Data((3, N, K))], pinned=PINGPONG),
    Case(
        "batch-broadcast", linear, linear, [Data((2, 1, M, 72)), Data((1, 3, 40, 72))], sizes=(70,)
    ),
    Case("odd-n-and-k", rounded, linear, [Data((M, 131)), Data((77, 131))], [BF16]),
    Case(
        "other-layouts-at-run-time",
        lambda x, w, r, out: out.copy_(x @ w.T + r),
        lambda x, w, r, out: out.copy_(x @ w.T + r),
        [X, W, Data((M, N)), Data((M, N))],
        [BF16],
        also=[
            offset_by_one(M, K),
            Data((K, N), view=lambda t: t.T),
            Data((1, N), view=lambda t: t.expand(130, N)),
            offset_by_one(M, N),
        ],
        sizes=(130,),
    ),
    Case(
        "rows-of-a-wider-tensor",
        linear,
        linear,
        [Data((M, 3 * K), view=lambda t: t[:, K : 2 * K]), W],
        pinned=PINGPONG,
    ),
    Case("into-a-slice", into_slice, into_slice, [X, W, Data((M, 256))], []),
    Case(
        "transposed-result",
        lambda x, w: (x @ w.T).T,
        lambda x, w: (x @ w.T).T,
        [X, W],
        pinned=PINGPONG,
    ),
    Case(
        "two-gemms",
        mlp,
        lambda x, up, down: torch.relu(x @ up.T).to(BF16).double() @ down.T + x,
        [Data((M, K), whole=True), Data((N + 1, K), whole=True), Data((K, N + 1))],
        [BF16],
        kernels=2,
    ),
    Case(
        "norm-then-gemm",
        lambda x, w: (x * x.abs().amax(-1, keepdim=True)).to(BF16) @ w.T,
        lambda x, w: (x * x.abs().amax(-1, keepdim=True)) @ w.T,
        [Data((M, K), F32, whole=True), W],
        kernels=2,
    ),
]
