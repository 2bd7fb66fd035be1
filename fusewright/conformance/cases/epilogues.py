"""Each kind of load, store and pointwise op after a GEMM."""

from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import (
    BF16,
    BOTH,
    COOPERATIVE,
    F16,
    F32,
    MANY_TILES,
    PINGPONG,
    WHOLE_W,
    WHOLE_X,
    K,
    N,
    W,
    X,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def every_load(
    x: Value, w: Value, alpha: Value, beta: Value, bias: Value, scale: Value, residual: Value
) -> Any:
    return (x @ w.T * alpha + bias) * scale[:, None] + beta * residual


def several_tiles(x: Value, w: Value, a: Value, b: Value, dtype: torch.dtype) -> Any:
    """It loads and stores as many as the backward pass of a gated MLP."""
    y = x @ w.T
    return [each.to(dtype) for each in (y * a, y * b, y + a * b)]


def both_vectors(x: Value, w: Value, u: Value, v: Value) -> Any:
    return (x @ w.T) * u[:, None] * v


def causal(x: Value, w: Value, lib: Any = fw) -> Any:
    rows, cols = lib.arange(x.shape[0])[:, None], lib.arange(w.shape[0])
    return lib.where(cols <= rows, x @ w.T + (rows - cols) % 7, -float("inf")), x @ w.T / x.shape[0]


def several_types(x: Value, w: Value) -> Any:
    y = x @ w.T
    return y, y.to(F16), (y * 200).to(E4M3), (y * 3e4).to(E5M2), y.to(BF16) * 0


def integer_outputs(x: Value, w: Value) -> Any:
    y = x @ w.T
    return (
        (y * 4.5).to(torch.int8),
        (y * 4.5).to(torch.uint8),
        (y / 4).to(torch.int32),
        y > 0,
        y.to(torch.int64) << 33,
    )


def integer_outputs_exactly(x: Value, w: Value) -> Any:
    y = x @ w.T
    return (
        (y * 4.5).round().clamp(-128, 127),
        (y * 4.5).round().clamp(0, 255),
        (y / 4).trunc(),
        y > 0,
        y.long() << 33,
    )


def tile_types(
    x: Value, w: Value, mask: Value, counts: Value, small: Value, wide: Value, lib: Any = fw
) -> Any:
    return lib.where(mask, x @ w.T + counts, small * wide)


def diamond(x: Value, w: Value, bias: Value, lib: Any = fw) -> Any:
    e = lib.relu(x @ w.T)
    _unused = e + bias
    return (e + 2) + e


def accumulate(x: Value, w: Value, residual: Value) -> None:
    residual += x @ w.T


def activations(x: Value, w: Value) -> Any:
    y = x @ w.T
    return fw.gelu(y), fw.gelu(y, approximate="tanh") + fw.sigmoid(y), fw.softcap(y * 40, 30.0)


def activations_exactly(x: Value, w: Value) -> Any:
    y = x @ w.T
    return (
        functional.gelu(y),
        functional.gelu(y, approximate="tanh") + y.sigmoid(),
        30 * (y * 40 / 30).tanh(),
    )


def per_batch(x: Value, w: Value, alpha: Value, bias: Value, scale: Value, table: Value) -> Any:
    return x @ w.mT * alpha[:, None, None] + bias[:, None] + scale[..., None] * table


def heads_first(x: Value, w: Value) -> Any:
    return (x @ w.T).unflatten(-1, (4, -1)).transpose(1, 2)


def split_three_ways(x: Value, w: Value, lib: Any = fw) -> Any:
    q, k, v = (x @ w.T).split([200, 64, 64], dim=-1)
    return q * 2, lib.relu(k), v


def in_torch(fn: Function) -> Function:
    return lambda *args: fn(*args, lib=torch)


def in_fusewright(fn: Function) -> Function:
    return lambda *args: fn(*args)


EVERY_LOAD: list[Data | float] = [
    X,
    W,
    0.75,
    Data((), F32),
    Data((N,)),
    Data((M,), F32),
    Data((M, N)),
]
PER_BATCH = [Data((3,), F32), Data((3, N)), Data((3, M), F16), Data((M, N))]

CASES = [
    *(
        case
        for name, pinned in BOTH.items()
        for case in (
            Case(
                f"every-load-{name}",
                every_load,
                every_load,
                EVERY_LOAD,
                sizes=(*MANY_TILES, 1),
                pinned=pinned,
            ),
            Case(
                f"in-place-{name}",
                accumulate,
                accumulate,
                [X, W, Data((M, N))],
                [],
                sizes=MANY_TILES,
                pinned=pinned,
            ),
        )
    ),
    Case(
        "several-tiles-beside-the-most-sums",
        lambda x, w, a, b: several_tiles(x, w, a, b, BF16),
        lambda x, w, a, b: several_tiles(x, w, a, b, torch.float64),
        [X, W, Data((M, N)), Data((M, N))],
        [BF16] * 3,
        sizes=(*MANY_TILES, 1),
        pinned={**PINGPONG, "tile": (128, 192)},
    ),
    Case(
        "square-with-both-vectors",
        both_vectors,
        both_vectors,
        [Data((M, 64)), Data((256, 64)), Data((M,)), Data((256,))],
        sizes=(256, 77),
    ),
    Case("indices", in_fusewright(causal), in_torch(causal), [X, W], [F32, F32], pinned=PINGPONG),
    Case(
        "outputs-of-several-types",
        several_types,
        lambda x, w: (
            (y := x @ w.T),
            y,
            (y * 200).clamp(-448, 448),
            (y * 3e4).clamp(-57344, 57344),
            y * 0,
        ),
        [X, Data((336, K), scale=K**-0.5)],
        [F32, F16, E4M3, E5M2, F32],
    ),
    Case(
        "integer-outputs",
        integer_outputs,
        integer_outputs_exactly,
        [WHOLE_X, Data((336, K), whole=True)],
        [torch.int8, torch.uint8, torch.int32, torch.bool, torch.int64],
        pinned=PINGPONG,
    ),
    *(
        Case(
            f"tiles-of-several-types-{name}",
            in_fusewright(tile_types),
            in_torch(tile_types),
            [
                X,
                Data((n, K)),
                Data((M, n), torch.bool),
                Data((M, n), torch.int8, 40),
                Data((M, n), E4M3),
                Data((M, n), F32),
            ],
            pinned=PINGPONG,
        )
        for name, n in (("aligned", 336), ("odd", 77))
    ),
    Case(
        "diamond", in_fusewright(diamond), in_torch(diamond), [X, W, Data((N,))], pinned=COOPERATIVE
    ),
    Case(
        "rounding-inside",
        lambda x, w: (x @ w.T * 33).to(BF16) + (x @ w.T).to(E4M3),
        lambda x, w: (x @ w.T * 33).to(BF16).double() + (x @ w.T).to(E4M3).double(),
        [WHOLE_X, WHOLE_W],
        pinned=PINGPONG,
    ),
    Case("activations", activations, activations_exactly, [X, W], [F32] * 3, pinned=PINGPONG),
    Case(
        "loads-per-batch",
        per_batch,
        per_batch,
        [Data((3, M, K)), Data((3, N, K)), *PER_BATCH],
        pinned=PINGPONG,
    ),
    Case(
        "loads-per-sequence",
        per_batch,
        per_batch,
        [Data((3, M, K)), W, *PER_BATCH],
        sizes=(100, 1),
        pinned=PINGPONG,
    ),
    Case(
        "heads-first",
        heads_first,
        heads_first,
        [Data((2, M, K)), W],
        sizes=(100, 1),
        pinned=PINGPONG,
    ),
    Case(
        "ranges-of-columns",
        in_fusewright(split_three_ways),
        in_torch(split_three_ways),
        [X, W],
        [F32] * 3,
        kernels=2,
        pinned=PINGPONG,
    ),
]
