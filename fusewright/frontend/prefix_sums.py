"""Running totals, as sums over a triangle.

Each element of a short axis adds up those before it. A longer axis is cut into blocks, and each
block starts from the running total of the blocks' sums.
"""

from __future__ import annotations

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32, I64
from fusewright.ir.graph import Node

_SHORT, _BLOCK = 256, 16


def _triangle(solver: Solver, x: Node, comparison: str) -> Node:
    *outer, length = x.shape
    terms = build.reshape(solver, x, (*outer, 1, length))
    source = build.node("iota", (), I64, [length])
    included = compute(solver, comparison, source, build.reshape(solver, source, (length, 1)))
    # This is a select and not a product, so that a later infinity or NaN has no effect.
    return build.reduce("sum", compute(solver, "select", included, terms, 0), [len(x.shape)])


def _along_last(solver: Solver, x: Node, comparison: str) -> Node:
    """With "le" each total includes its own element, and with "lt" it does not."""
    *outer, length = x.shape
    if solver.at_most(length, _SHORT):
        return _triangle(solver, x, comparison)
    count = sizes.blocks(solver.resolve(length), _BLOCK)
    padded = (*outer, count * _BLOCK)
    blocks = build.reshape(solver, build.node("pad", [x], x.dtype, padded), (*outer, count, _BLOCK))
    starts = _along_last(solver, build.reduce("sum", blocks, [len(x.shape)]), "lt")
    starts = build.reshape(solver, starts, (*outer, count, 1))
    totals = compute(solver, "add", starts, _triangle(solver, blocks, comparison))
    return build.narrow(build.reshape(solver, totals, padded), len(outer), 0, length)


def cumsum(solver: Solver, x: Node, dim: int) -> Node:
    """Floats add in fp32, and integers and booleans in int64."""
    rank = len(x.shape)
    axis = build.axis_of(dim, max(rank, 1))
    x = build.cast(x, F32 if x.dtype.kind == "float" else I64)
    if not rank:
        return x
    swapped = [*range(rank)]
    swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
    return build.permute(_along_last(solver, build.permute(x, swapped), "le"), swapped)
