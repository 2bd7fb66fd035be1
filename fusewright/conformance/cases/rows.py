"""Functions without a matmul, and every pointwise primitive."""

import math
from typing import Any

import torch
from torch.nn import functional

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


def add_norm(x: Value, residual: Value, gain: Value) -> Any:
    residual.copy_(x + residual)
    return fw.rms_norm(residual, gain).to(x.dtype)


def add_norm_exactly(x: Value, residual: Value, gain: Value) -> Any:
    residual.copy_((x + residual).to(BF16))
    return functional.rms_norm(residual, gain.shape, gain, eps=1e-6)


def swap_and_shift(a: Value, b: Value) -> None:
    old = a + 0
    a.copy_(b)
    b[:, 1:] = old[:, :-1]


def rearranged(lib: Any) -> Function:
    return lambda x, y: lib.cat(
        [x[:, ::3].T, y.reshape(-1, 2 * 35)[:1, :1].expand(4, x.shape[0])]
    ).flatten()[1:]


def norm(width: int) -> Case:
    def expect(x: Value, gain: Value, bias: Value) -> Any:
        return functional.layer_norm(x, [width], gain, bias)

    return Case(
        f"layer-norm-{width}",
        lambda x, g, b: fw.layer_norm(x, g, b),
        expect,
        [Data((M, width)), Data((width,)), Data((width,))],
        sizes=(33, 1, 0),
    )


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
    *map(norm, (3, 40, 200, 5001)),
    Case(
        "add-and-norm-in-place",
        add_norm,
        add_norm_exactly,
        [Data((M, 520)), Data((M, 520)), Data((520,))],
        [BF16],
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
