"""Powers. Whole exponents are done by multiplying where they can be, and others by `pow`."""

from __future__ import annotations

import functools
import math

import numpy as np

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import F32, I32
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node

_MOST_FACTORS = 64


def to_constant(solver: Solver, x: Node, exponent: float) -> Node:
    """`x ** exponent`. As in PyTorch, ±0.5 takes a square root."""
    make = functools.partial(compute, solver)
    if exponent in (0.5, -0.5):
        return make("sqrt" if exponent > 0 else "rsqrt", x)
    is_float = isinstance(exponent, float) or exponent < 0
    result = x = build.cast(x, build.common_type([x.dtype, F32 if is_float else I32]))
    if abs(exponent) > _MOST_FACTORS or exponent % 1 != 0:
        if x.dtype == F32:
            return make("pow", x, exponent)
        if exponent >= 2**63:
            raise FusewrightError("An integer's exponent must fit int64. Use a smaller one.")
        return _by_squaring(solver, x, int(exponent))
    if exponent == 0:
        return build.stretch(solver, build.cast(build.constant(1), x.dtype), x.shape)
    for _ in range(int(abs(exponent)) - 1):
        result = make("mul", result, x)
    return make("div", 1.0, result) if exponent < 0 else result


def _by_squaring(solver: Solver, x: Node, exponent: int) -> Node:
    if exponent == 1:
        return x
    half = _by_squaring(solver, x, exponent // 2)
    square = compute(solver, "mul", half, half)
    return compute(solver, "mul", square, x) if exponent % 2 else square


def of_tensors(solver: Solver, x: Node, y: Node) -> Node:
    """`x ** y`. Integers wrap, and their negative powers are truncated, as in PyTorch."""
    make = functools.partial(compute, solver)
    dtype = build.common_type([x.dtype, y.dtype, I32])
    if dtype == F32:
        return make("pow", x, y)
    factor = x = build.cast(x, dtype)
    result = build.cast(build.constant(1), dtype)
    low_bits = math.ceil(8 * dtype.size / 3) - 2
    for bit in range(low_bits):
        result = make("mul", result, make("select", make("bitand", y, 1 << bit), factor, 1))
        factor = make("mul", factor, factor)
    # An even base has wrapped to 0 by now. An odd one is 1 + t, where t has `low_bits + 2` trailing
    # zeros. So t cubed wraps to 0, and three terms of the binomial series do the other bits.
    rest, t = build.cast(make("shr", y, low_bits), dtype), make("sub", factor, 1)
    pairs = make("shr", make("mul", rest, make("sub", rest, 1)), 1)
    series = make("add", make("mul", make("add", make("mul", pairs, t), rest), t), 1)
    result = make("mul", result, make("select", factor, series, make("eq", rest, 0)))
    vanishes = make("bitand", make("lt", y, 0), make("ne", make("abs", x), 1))
    return make("select", vanishes, 0, result)


def of_constant(solver: Solver, base: float, x: Node, *, from_exp: bool) -> Node:
    """`base ** x`. With `from_exp`, a positive base uses `exp`, which is fast and approximate."""
    make = functools.partial(compute, solver)
    if x.dtype.kind != "float":
        return _to_integers(solver, base if isinstance(base, float) else int(base), x)
    if not from_exp or not 0 <= build.constant(base).attrs["value"] < math.inf:
        return make("pow", base, x)
    if base == 1:
        return build.stretch(solver, build.constant(1.0), x.shape)
    if math.frexp(base)[0] == 0.5:
        # The base is a power of two, so whole exponents give exact results.
        return make("exp2", make("mul", x, math.log2(base)))
    result = make("exp", make("mul", x, make("log", base)))
    return make("select", make("eq", x, 0), 1.0, result) if base == 0 else result


def _to_integers(solver: Solver, base: float, x: Node) -> Node:
    """`base ** x` by one factor for each bit of x, so that a representable result is exact."""
    make = functools.partial(compute, solver)
    dtype = build.common_type([x.dtype, I32, build.constant(base).dtype])
    x = build.cast(x, build.common_type([x.dtype, I32]))
    if base == 2 and dtype != F32:
        return make("shl", build.cast(build.constant(1), dtype), x)
    count, negative = make("abs", x), make("lt", x, 0)
    result, factor = build.cast(build.constant(1), dtype), base
    for bit in range(8 * x.dtype.size - 1):
        square = _square(factor, 8 * dtype.size)
        if square == factor:
            # All higher bits have the effect of this one.
            result = make("mul", result, make("select", make("shr", count, bit), factor, 1))
            break
        result = make("mul", result, make("select", make("bitand", count, 1 << bit), factor, 1))
        factor = square
    if abs(base) == 1:
        return result
    return make("select", negative, make("div", 1.0, result) if dtype == F32 else 0, result)


def _square(factor: float, bits: int) -> float:
    """The square. An integer wraps at `bits`, and a float underflows and overflows as fp32."""
    if isinstance(factor, int):
        half = 1 << (bits - 1)
        return (factor * factor + half) % (2 * half) - half
    with np.errstate(over="ignore", under="ignore"):
        rounded = float(np.float32(factor * factor))
    return rounded if rounded in (0, math.inf) else factor * factor
