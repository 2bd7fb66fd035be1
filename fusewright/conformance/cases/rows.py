"""Functions without a matmul, and every pointwise primitive."""

import math
from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import BF16, F16, F32

I32, I64 = torch.int32, torch.int64


def float_ops(lib: Any) -> Function:
    def fn(x: Value, y: Value) -> Any:
        positive = x.abs() + 0.5
        unary = [
            lib.exp(x),
            lib.log(positive),
            lib.sqrt(positive),
            lib.rsqrt(positive),
            lib.tanh(x),
            lib.erf(x),
        ]
        return [
            *unary,
            -x - y,
            y / positive,
            lib.maximum(x, y),
            lib.minimum(x, y),
            x != y,
            (x < y) | (x >= 1),
        ]

    return fn


def integer_ops(a: Value, b: Value) -> Any:
    divisor, count = 2 * b + 1, b & 7
    return [
        a // divisor,
        a % divisor,
        a << count,
        a >> count,
        ~a ^ b | 5,
        abs(a) - b * -a,
        a.clamp(-9, 9),
        ~(a == b) & (a > 0),
    ]


def casts(x: Value) -> Any:
    return [(x * 100).to(dtype) for dtype in (torch.int8, torch.int16, I32, I64, torch.bool, F16)]


def casts_exactly(x: Value) -> Any:
    y = (x * 100).nan_to_num(0, math.inf, -math.inf)
    whole = [
        y.round().clamp(-128, 127),
        y.round().clamp(-32768, 32767),
        y.trunc().clamp(-(2**31), 2**31 - 1),
    ]
    return [*whole, y.trunc(), x != 0, (x * 100).to(F16)]


def widen(*tensors: Value) -> Any:
    return [x + tensors[0] for x in tensors]


def swap_and_shift(a: Value, b: Value) -> None:
    old = a + 0
    a.copy_(b)
    b[:, 1:] = old[:, :-1]


def rearranged(lib: Any) -> Function:
    return lambda x, y: lib.cat(
        [x[:, ::3].T, y.reshape(-1, 2 * 35)[:1, :1].expand(4, x.shape[0])]
    ).flatten()[1:]


def embed(table: Value, rows: Value, scale: Value) -> Any:
    return table[rows] * scale[rows][..., None], table[rows[:, 0], 3:9]


def row_numbers(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(-50, 50, shape, generator=generator)


def gated(x: Value) -> Any:
    gate, up = x.chunk(2, dim=-1)
    return gate * up, x[:, 0::2] * x[:, 1::2]


def turned(lib: Any) -> Function:
    return lambda x, cos: lib.stack([x[..., 1::2] * cos, -x[..., 0::2]], -1).flatten(-2)


def block_sums(x: Value) -> Any:
    """Blocks inside a thread, across lanes, and of a size that is no power of two."""
    peaks = x.unflatten(-1, (-1, 96)).amax(-1)
    return x.unflatten(-1, (-1, 4)).sum(-1), peaks, peaks.sum(-1)


def whole_and_columns(x: Value) -> Any:
    return x.abs().sum(0), x / x.abs().amax()


NARROW = (torch.uint8, torch.int8, torch.int16, torch.float8_e4m3fn, torch.float8_e5m2, F16)
SPECIAL = {(0, 0): math.nan, (0, 1): math.inf, (0, 2): -math.inf}

CASES = [
    Case(
        "float-ops",
        float_ops(fw),
        float_ops(torch),
        [Data((M, 37), F32, plant=SPECIAL), Data((37,))],
        [F32] * 10 + [torch.bool] * 2,
    ),
    *(
        Case(
            f"{name}-ops",
            integer_ops,
            integer_ops,
            [Data((M, 37), dtype, 1000), Data((M, 1), dtype, 20)],
            [dtype] * 7 + [torch.bool],
        )
        for name, dtype in (("int32", I32), ("int64", I64))
    ),
    Case(
        "casts",
        casts,
        casts_exactly,
        [
            Data(
                (M, 37),
                F32,
                0.125,
                whole=True,
                plant={(0, 0): math.nan, (0, 1): 2.0**30, (0, 2): -(2.0**30)},
            )
        ],
        [torch.int8, torch.int16, I32, I64, torch.bool, F16],
    ),
    Case(
        "narrow-inputs",
        widen,
        widen,
        [Data((M, 37), dtype, 20) for dtype in NARROW],
        [I32] * 3 + [F32] * 3,
    ),
    Case(
        "gather",
        embed,
        embed,
        [Data((50, 264)), Data((M, 3), I32, fill=row_numbers), Data((50,), F32)],
        [F32, BF16],
        kernels=2,
    ),
    Case("gated-rows", gated, gated, [Data((M, 1040))], [F32, F32]),
    Case("interleaved-store", turned(fw), turned(torch), [Data((M, 4, 64)), Data((M, 1, 32), F32)]),
    Case("block-reductions", block_sums, block_sums, [Data((M, 960))], [F32] * 3, kernels=2),
    Case(
        "sum-of-everything",
        lambda x: x.abs().sum(),
        lambda x: x.abs().sum(),
        [Data((M, 200))],
        sizes=(3000, 1, 0),
    ),
    Case(
        "writes-that-cross",
        swap_and_shift,
        swap_and_shift,
        [Data((M, 40)), Data((M, 40))],
        [],
        kernels=3,
    ),
    Case(
        "views",
        rearranged(fw),
        rearranged(torch),
        [Data((M, 10)), Data((7, 20))],
        [BF16],
        kernels=2,
    ),
    Case(
        "whole-and-columns",
        whole_and_columns,
        whole_and_columns,
        [Data((M, 200))],
        [F32, F32],
        kernels=3,
    ),
    Case(
        "long-vector",
        lambda x: x * 2 + 1,
        lambda x: x * 2 + 1,
        [Data((M,))],
        sizes=(100_001, 0, 1),
        dynamic={"x": [0]},
    ),
]
