"""Scalar operations that emitted bodies call. Narrow values live in wide registers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from fusewright.backends.cute.device.bits import decode, encode, register
from fusewright.backends.cute.device.control import Value, ptx, select
from fusewright.backends.cute.device.maths import *  # noqa: F403
from fusewright.ir.dtypes import BF16, BOOL, E5M2, F32, I32, DType


def packed(op: str, *operands: Sequence[Value]) -> Sequence[Value]:
    """Blackwell's packed "add", "sub", "mul" or "fma.rn" of two floats at once."""
    names = "abc"[: len(operands)]
    moves = " ".join(f"mov.b64 {x}, {{ %{2 * i + 2}, %{2 * i + 3} }};" for i, x in enumerate(names))
    work = f"{op}.f32x2 d, {', '.join(names)}; mov.b64 {{ %0, %1 }}, d;"
    values = (Float32(value) for two in operands for value in two)
    return tuple(ptx(f"{{ .reg .b64 a, b, c, d; {moves} {work} }}", (Float32, Float32), *values))


def floor(x: Value) -> Value:
    return ptx("cvt.rmi.f32.f32 %0, %1;", Float32, x)


def ceil(x: Value) -> Value:
    return ptx("cvt.rpi.f32.f32 %0, %1;", Float32, x)


def roundeven(x: Value) -> Value:
    return ptx("cvt.rni.f32.f32 %0, %1;", Float32, x)


def absolute(x: Value) -> Value:
    return Float32(cute.math.abs(x)) if isinstance(x, Float32) else select(x < 0, -x, x)


def maximum(a: Value, b: Value) -> Value:
    floats = isinstance(a, Float32)
    return ptx("max.NaN.f32 %0, %1, %2;", Float32, a, b) if floats else select(a < b, b, a)


def minimum(a: Value, b: Value) -> Value:
    floats = isinstance(a, Float32)
    return ptx("min.NaN.f32 %0, %1, %2;", Float32, a, b) if floats else select(a < b, a, b)


def floordiv(a: Value, b: Value) -> Value:
    return select(b == 0, 0, a // select(b == 0, 1, b))


def mod(a: Value, b: Value) -> Value:
    return a % select(b == 0, 1, b)


def shl(a: Value, b: Value) -> Value:
    """Shift twice: LLVM turns a select of 0 into a shift that ignores the count's high word."""
    count = select((b < 0) | (b >= type(a).width), type(a).width, b)
    return (a << (count >> 1)) << (count - (count >> 1))


def shr(a: Value, b: Value) -> Value:
    return a >> select((b < 0) | (b >= type(a).width), type(a).width - 1, b)


def invert(x: Value) -> Value:
    return x ^ Boolean(True) if isinstance(x, Boolean) else x ^ -1


def differ(a: Value, b: Value) -> Value:
    return invert(a == b)


def cast(x: Value, dtype: DType) -> Value:
    """Round to `dtype`."""
    if dtype == BOOL:
        return differ(x, type(x)(0))
    if isinstance(x, Boolean):
        return select(x, register(dtype)(1), 0)
    if dtype == E5M2:
        pair = ptx(
            "{ .reg .b16 t; cvt.rn.satfinite.e5m2x2.f32 t, %1, %1; cvt.u32.u16 %0, t; }",
            Int32,
            Float32(x),
        )
        return decode(pair, dtype)
    if dtype == BF16:  # The upper half of a word whose lower half is 0 needs no decoding.
        return encode([Float32(0), Float32(x)], BF16)[0].bitcast(Float32)
    if dtype.kind == "float":
        return Float32(x) if dtype == F32 else decode(encode([Float32(x)], dtype)[0], dtype)
    if isinstance(x, Float32):
        wide = I32 if dtype.limits else dtype
        rounding = "rni" if dtype.limits else "rzi"
        whole = ptx(f"cvt.{rounding}.s{8 * wide.size}.f32 %0, %1;", register(wide), x)
        # A 64-bit conversion does not give 0 for NaN.
        x = whole if wide == I32 else select(x == x, whole, 0)
    if dtype.limits:
        x = minimum(maximum(x, type(x)(dtype.limits[0])), type(x)(dtype.limits[1]))
    return register(dtype)(x)


def bitcast(x: Value, source: DType, target: DType) -> Value:
    return decode(encode([x], source)[0], target)


_E2M1_CODE = """{
    .reg .f32 size, step, code;
    abs.f32 size, %1;
    mul.rn.sat.f32 step, size, 0f3F000000;
    mul.rn.f32 code, step, 0f00000004;
    fma.rn.sat.f32 step, size, 0f3F000000, 0fBF800000;
    fma.rn.f32 code, step, 0f00000002, code;
    fma.rn.sat.f32 step, size, 0f3F000000, 0fC0000000;
    fma.rn.f32 code, step, 0f00000001, code;
    mov.b32 %0, code;
}"""
"""The code rises by 4 from 0 to 2, by 2 more up to 4, and by 1 more up to 6.

Each stretch is exact, and is scaled by the smallest subnormal, whose multiples have their count
as their bits. So the one inexact step rounds the code to the nearest integer, with ties to even.
"""


def pack_e2m1(low: Value, high: Value) -> Value:
    byte = Int32(0)
    for x in (high, low):
        signed = ptx("shf.l.wrap.b32 %0, %1, %2, 1;", Int32, x.bitcast(Int32), byte)
        byte = signed * 8 + ptx(_E2M1_CODE, Int32, x)
    return byte


def pack_e2m1_in_hardware(low: Value, high: Value) -> Value:
    code = "{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %2, %1; cvt.u32.u8 %0, t; }"
    return ptx(code, Int32, low, high)


def identity(kind: str, dtype: DType) -> Value:
    return register(dtype)({"sum": 0, "max": dtype.extremes[0], "min": dtype.extremes[1]}[kind])


def combine(kind: str, a: Value, b: Value) -> Value:
    return a + b if kind == "sum" else maximum(a, b) if kind == "max" else minimum(a, b)


def reduce(kind: str, values: Iterable[Value]) -> Value:
    """Combine in a balanced tree, so that the steps do not wait on each other."""
    level = list(values)
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [combine(kind, a, b) for a, b in pairs] + level[len(level) // 2 * 2 :]
    return level[0]


def reduce_lanes(kind: str, value: Value, first: int, last: int) -> Value:
    """Combine over the lanes whose numbers differ only in the bits from `first` up to `last`."""
    while first < last:
        value, first = combine(kind, value, cute.arch.shuffle_sync_bfly(value, first)), 2 * first
    return value
