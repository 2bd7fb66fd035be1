"""Where PyTorch's arithmetic depends on types: promotion, booleans and powers."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence

import numpy as np

from fusewright.frontend import build
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import BOOL, F32, FP8, I8, I16, I32, U8, DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node

_KINDS = ("bool", "int", "float", "bits")
_LOGICAL = {"add": "bitor", "max": "bitor", "mul": "bitand", "min": "bitand"}
_LARGEST_EXPONENT = 64


class Precedence(enum.IntEnum):
    """Among operands of one kind of type, those of the highest precedence decide the result's."""

    NUMBER = 0
    SCALAR_TENSOR = 1
    TENSOR = 2


def eager_dtype(operands: Sequence[tuple[Precedence, DType]], ours: DType) -> DType:
    """The type that PyTorch gives a result which we compute in `ours`."""
    alike = [(precedence, dtype) for precedence, dtype in operands if dtype.kind == ours.kind]
    highest = max((precedence for precedence, _ in alike), default=None)
    types = {dtype for precedence, dtype in alike if precedence == highest}
    if len(types) == 1:
        return types.pop()
    if not types or ours.kind != "int":
        return ours
    return I16 if types == {U8, I8} else max(types, key=lambda dtype: dtype.size)


def fits(result: DType, place: DType) -> bool:
    """Whether PyTorch lets an operator such as `+=` write a `result` to a tensor of `place`."""
    return place not in FP8 and _KINDS.index(result.kind) <= _KINDS.index(place.kind)


def on_tensors(solver: Solver, op: str, operands: Sequence[Node]) -> Node:
    """An elementwise op. Tensors of booleans stay so, where Python's booleans become integers."""
    if all(x.dtype == BOOL for x in operands):
        if op == "abs":
            return operands[0]
        op = _LOGICAL.get(op, op)
    return build.elementwise(solver, op, operands)


def constant_power(solver: Solver, x: Node, exponent: object) -> Node:
    """`x ** exponent`, by multiplying."""
    if exponent in (0.5, -0.5) and isinstance(exponent, float):
        return build.elementwise(solver, "sqrt" if exponent > 0 else "rsqrt", [x])
    whole = isinstance(exponent, int | float) and math.isfinite(exponent) and exponent % 1 == 0
    if not isinstance(exponent, int | float) or not whole or abs(exponent) > _LARGEST_EXPONENT:
        raise FusewrightError(
            f"`**` takes a constant exponent: an integer up to {_LARGEST_EXPONENT}, or ±0.5. "
            "For any other, write `fw.exp(y * fw.log(x))`."
        )
    is_float = isinstance(exponent, float) or exponent < 0
    result = x = build.cast(x, build.common_type([x.dtype, F32 if is_float else I32]))
    if exponent == 0:
        return build.stretch(solver, build.cast(build.constant(1), x.dtype), x.shape)
    solver.count(int(abs(exponent)))
    for _ in range(int(abs(exponent)) - 1):
        result = build.elementwise(solver, "mul", [result, x])
    return (
        build.elementwise(solver, "div", [build.constant(1.0), result]) if exponent < 0 else result
    )


def _make(solver: Solver, op: str, *operands: Node | float) -> Node:
    solver.count()
    nodes = [x if isinstance(x, Node) else build.constant(x) for x in operands]
    return build.select(solver, *nodes) if op == "select" else build.elementwise(solver, op, nodes)


def power_of_constant(solver: Solver, base: float, x: Node) -> Node:
    """`base ** x`."""
    if x.dtype.kind != "float":
        return _integer_power(solver, base if isinstance(base, float) else int(base), x)
    if base < 0:
        raise FusewrightError(
            f"{base} has no real power for most floats. Cast the exponent to an integer type."
        )
    make = functools.partial(_make, solver)
    if base == 1:
        return build.stretch(solver, build.constant(1.0), x.shape)
    if math.frexp(base)[0] == 0.5:
        # The base is a power of two, so whole exponents give exact results.
        return make("exp2", make("mul", x, math.log2(base)))
    result = make("exp", make("mul", x, make("log", base)))
    return make("select", make("eq", x, 0), 1.0, result) if base == 0 else result


def _integer_power(solver: Solver, base: float, x: Node) -> Node:
    """`base ** x` by one factor for each bit of x, so that a representable result is exact."""
    make = functools.partial(_make, solver)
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
