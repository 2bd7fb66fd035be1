"""The elementary functions of fp32. Emitted bodies reach them through `ops`.

A GEMM's epilogue holds a copy of each function for every element of a tile. libdevice's `sinf`,
`cosf` and `powf` have branches, with which that takes many seconds to build, so ours have none.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32, Uint64
from cutlass._mlir.dialects import arith

from fusewright.backends.cute.device.control import Value, ptx, select

__all__ = [
    "cos",
    "div",
    "erf",
    "erf_fixed_point",
    "exp",
    "exp2",
    "expm1",
    "fma",
    "log",
    "log1p",
    "power",
    "rcp",
    "rsqrt",
    "sin",
    "sqrt",
    "tanh",
    "tanh_fixed_point",
]

_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB
"""The first 224 bits after the point."""
_SIGN = -(1 << 31)
_ROUNDER = 1.5 * 2**23

# These are minimax fits in the square of the argument, without their first term.
_SINE = -0.16666667, 0.008333317, -0.00019836212, 2.6953126e-06
_COSINE = -0.49999997, 0.04166646, -0.0013882959, 2.411864e-05
_ATANH = 0.3333333, 0.20000167, 0.14268652, 0.117911436
_LOG2_ERFC = (
    *(-1.62790942, -0.918402076, -0.148563564, 0.0284658112),
    *(-0.0010559404, -0.00129246328, 0.000376643991, -3.59426522e-05),
)
"""A minimax fit of log2(erfc(x)) / x up to 4. It keeps falling after that, so x needs no clamp."""


def exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def exp2(x: Value) -> Value:
    return ptx("ex2.approx.ftz.f32 %0, %1;", Float32, x)


def rcp(x: Value) -> Value:
    return ptx("rcp.approx.ftz.f32 %0, %1;", Float32, x)


def rsqrt(x: Value) -> Value:
    return ptx("rsqrt.approx.f32 %0, %1;", Float32, x)


def sqrt(x: Value) -> Value:
    return ptx("sqrt.rn.f32 %0, %1;", Float32, x)


def div(a: Value, b: Value) -> Value:
    return ptx("div.rn.f32 %0, %1, %2;", Float32, a, b)


def fma(a: Value, b: Value, c: Value) -> Value:
    return Float32(cute.math.fma(a, b, c))


def log(x: Value) -> Value:
    return Float32(cute.math.log(x))


def tanh_fixed_point(x: Value) -> Value:
    """It is off by a few parts in ten million of 1, and so has few right digits near 0."""
    return fma(rcp(1.0 + exp2(x * (2 * math.log2(math.e)))), Float32(-2), Float32(1))


def tanh(x: Value) -> Value:
    """`tanh.approx` is too coarse once a soft cap multiplies it."""
    far, square = tanh_fixed_point(x), x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - 17 / 315 * square))
    return select(square < 1 / 16, near, far)


def erf(x: Value) -> Value:
    return Float32(cute.math.erf(x))


def erf_fixed_point(x: Value) -> Value:
    """It is off by about a part in ten million of 1, in under half the instructions of `erf`."""
    size = ptx("abs.f32 %0, %1;", Float32, x)
    rest = exp2(size * _polynomial(size, _LOG2_ERFC))
    return ptx("copysign.f32 %0, %1, %2;", Float32, x, 1.0 - rest)


def log1p(x: Value) -> Value:
    return Float32(cute.math.log1p(x))


def expm1(x: Value) -> Value:
    return Float32(cute.math.expm1(x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = Float32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, Float32(coefficient))
    return total


def _high_and_low(constant: float) -> tuple[Value, Value]:
    """Two floats whose sum has twice the digits of one."""
    (high,) = struct.unpack("f", struct.pack("f", constant))
    return Float32(high), Float32(constant - high)


def _in_quadrant(size: Value) -> tuple[Value, Value]:
    """An angle within 1 of zero, and the quarter turns that lead from it to `size`.

    This is Payne and Hanek's reduction. The exponent picks 96 bits of 2 / pi, since earlier ones
    only add whole turns. Their product with the mantissa counts quarter turns, in fixed point.
    """
    bits = size.bitcast(Int32)
    exponent, mantissa = (bits >> 23) - 127, Uint64(bits & 0x7FFFFF | 0x800000)
    words = [Uint32(_TWO_OVER_PI >> 25 + 32 * n & 0xFFFFFFFF) for n in reversed(range(7))]
    for skipped in (2, 1):
        skips = (exponent & 32 * skipped) != 0
        words = [select(skips, b, a) for a, b in zip(words, words[skipped:], strict=False)]
    shift = Uint64(exponent & 31)
    high, middle, low = (
        (Uint64(a) << 32 | Uint64(b)) << shift >> 32 for a, b in itertools.pairwise(words)
    )
    turns = Int64((mantissa * high << 32) + mantissa * middle + (mantissa * low >> 32))

    fraction, (step, step_low) = Float32(turns << 2), _high_and_low(math.pi * 2**-65)
    # The product with zero turns infinity into NaN.
    angle = fma(fraction, step, fma(fraction, step_low, size * 0.0))
    nearest = Int32(turns >> 32) + (1 << 29) >> 30
    return select(size < 1, size, angle), select(size < 1, 0, nearest)


def _sine(x: Value, more_quarters: int) -> Value:
    """The bits of sin(|x| + more_quarters * pi / 2)."""
    angle, quarters = _in_quadrant(Float32(cute.math.abs(x)))
    square, quarters = angle * angle, quarters + more_quarters
    sine = fma(angle * square, _polynomial(square, _SINE), angle)
    cosine = fma(square, _polynomial(square, _COSINE), Float32(1))
    return select((quarters & 1) != 0, cosine, sine).bitcast(Int32) ^ (quarters << 30 & _SIGN)


def sin(x: Value) -> Value:
    return (_sine(x, 0) ^ (x.bitcast(Int32) & _SIGN)).bitcast(Float32)


def cos(x: Value) -> Value:
    return _sine(x, 1).bitcast(Float32)


def _log2(size: Value) -> tuple[Value, Value]:
    """As a sum of two floats. For a mantissa m near 1, ln(m) is 2 * atanh((m - 1) / (m + 1))."""
    subnormal = size < 2**-126
    bits = select(subnormal, size * 2.0**24, size).bitcast(Int32)
    exponent = bits - 0x3F3504F3 >> 23  # This puts m between the square roots of 1/2 and 2.
    above = (bits - (exponent << 23)).bitcast(Float32) - 1.0
    whole = Float32(select(subnormal, exponent - 24, exponent))

    inverse = rcp(above + 2.0)
    ratio = above * inverse
    ratio_low = inverse * fma(-ratio, above, fma(ratio, Float32(-2), above))
    square = ratio * ratio
    rest = fma(square, fma(ratio, _polynomial(square, _ATANH), ratio_low), ratio_low)

    scale, scale_low = _high_and_low(2 / math.log(2))
    high = fma(ratio, scale, whole)
    low = fma(rest, scale, fma(ratio, scale_low, fma(ratio, scale, whole - high)))
    total = high + low
    return total, high - total + low


def _clamped(x: Value, limit: float) -> Value:
    """NaN stays."""
    below = Float32(arith.minimumf(x.ir_value(), Float32(limit).ir_value()))
    return Float32(arith.maximumf(below.ir_value(), Float32(-limit).ir_value()))


def _is_whole(x: Value) -> Value:
    return Float32(cute.math.floor(x)) == x


def power(a: Value, b: Value) -> Value:
    """2 ** (b * log2|a|), with the special cases of C's `pow`."""
    size, b = Float32(cute.math.abs(a)), _clamped(b, 2.0**40)
    high, low = _log2(size)
    # The sum has a whole number in its last bits.
    shifted = _clamped(b * high, 200.0) + _ROUNDER
    whole = shifted.bitcast(Int32) - Float32(_ROUNDER).bitcast(Int32)
    result = exp2(_clamped(fma(b, low, fma(b, high, _ROUNDER - shifted)), 1.0))
    # Two factors reach subnormals and infinity with one rounding.
    for part in (whole >> 1, whole - (whole >> 1)):
        result = result * (part + 127 << 23).bitcast(Float32)

    extreme = size + size == size
    limit = select((size < 1) ^ (b < 0), Float32(0), Float32(math.inf))
    result = select(extreme & (b == b), limit, result)
    odd = _is_whole(b) & (Float32(cute.math.floor(b * 0.5)) < b * 0.5)
    result = select(odd & (a.bitcast(Int32) < 0), -result, result)
    real = (a >= 0) | extreme | ((a < 0) & _is_whole(b))
    return select((a == 1) | (b == 0), Float32(1), select(real, result, Float32(math.nan)))
