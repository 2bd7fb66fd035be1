"""The position of a maximum or a minimum, as an ordinary reduction.

Each element becomes an int64 with its rank in the upper half and its position in the lower. The
least of those is the first of the best elements, in whatever order they are combined. So the
elements are read once, and the reduction can be split, or done in an epilogue, like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import I32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node

_POSITION_BITS = 32
_POSITION_MASK = (1 << _POSITION_BITS) - 1
_MAGNITUDE_MASK = 0x7FFFFFFF
_LEAST_NAN = 0x7F800001


def axes_to_search(solver: Solver, x: Node, dim: int | None) -> list[int]:
    """One axis, or all of them for None. As in PyTorch, none may be empty."""
    count = len(x.shape)
    axes = range(count) if dim is None else [build.axis_of(dim, max(count, 1))][:count]
    for axis in axes:
        if not solver.at_most(1, x.shape[axis]):
            raise FusewrightError(
                f"Axis {axis} is empty, so it has no largest or smallest element. Pass a tensor "
                "that has some."
            )
    return list(axes)


def rank(solver: Solver, kind: str, x: Node) -> Node:
    """An int32 that is lower for a better element. NaN is the best, and the two zeros are equal."""
    make = functools.partial(compute, solver)
    if x.dtype == I32:
        return make("invert", x) if kind == "max" else x
    # A float's bits rise with its magnitude. All NaNs get the bits just above those of infinity.
    magnitude = make("min", make("bitand", build.bitcast(x, I32), _MAGNITUDE_MASK), _LEAST_NAN)
    worse_than_zero = make("lt", x, 0) if kind == "max" else make("lt", 0, x)
    return make("select", worse_than_zero, magnitude, make("neg", magnitude))


def key(solver: Solver, upper: Node, lower: Node) -> Node:
    """An int64 that orders by the int32 `upper`, and then by `lower`."""
    shifted = compute(solver, "shl", build.cast(upper, I64), _POSITION_BITS)
    # The mask changes no position. It tells the compiler that the halves do not overlap.
    return compute(solver, "bitor", shifted, compute(solver, "bitand", lower, _POSITION_MASK))


def halves(solver: Solver, keys: Node) -> tuple[Node, Node]:
    """The inverse of `key`."""
    upper = build.cast(compute(solver, "shr", keys, _POSITION_BITS), I32)
    return upper, compute(solver, "bitand", keys, _POSITION_MASK)


def position(solver: Solver, kind: str, x: Node, axes: Sequence[int]) -> Node:
    """Where the first "max" or "min" is, among the elements of `axes` in row-major order."""
    make = functools.partial(compute, solver)
    x = build.cast(x, build.common_type([x.dtype, I32]))
    positions = build.positions(solver, x, axes)
    count = sizes.product(x.shape[axis] for axis in axes)
    if x.dtype != I64 and solver.at_most(count, 1 << _POSITION_BITS):
        keys = key(solver, rank(solver, kind, x), positions)
        return halves(solver, build.reduce("min", keys, axes))[1]
    # The rank and the position do not fit one key, so a second reduction finds the first match.
    ranks = x if x.dtype == I64 else rank(solver, kind, x)
    best = build.reduce_keeping(solver, kind if x.dtype == I64 else "min", ranks, axes)
    matches = make("eq", ranks, best)
    return build.reduce("min", make("select", matches, positions, I64.extremes[1]), axes)
