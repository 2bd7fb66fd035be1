"""The value that an argument has after the function's writes, as far as its gradient goes."""

from __future__ import annotations

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.custom_gradients import refused, with_gradient_of
from fusewright.frontend.mutation import Contents
from fusewright.frontend.scatter_add import added_to_zeros
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Node

_PAGED = "`scatter_rows` has no gradient where it indexes several axes, as in a paged cache"


def final_value(contents: Contents) -> Node:
    """A scatter replaces the rows that it names by the sum of those that go there."""
    if not contents.scatters or contents.initial.dtype.kind != "float":
        return contents.current
    solver, initial = contents.solver, contents.initial
    after = Contents(solver, initial, initial.dtype)
    for place, scatter in contents.scatters:
        index, rows = scatter.operands
        if place.op == "as_strided":
            return refused(initial, _PAGED, initial, *(x.operands[1] for _, x in contents.scatters))
        views: tuple[Node, ...] = ()
        while place is not initial:
            views, place = (place, *views), place.operand
        old = after.read(views)
        ones = build.stretch(solver, build.constant(1.0), index.shape)
        counts = added_to_zeros(solver, old.shape[0], index, ones)
        counts = build.reshape(solver, counts, (old.shape[0], *[1] * (len(old.shape) - 1)))
        totals = added_to_zeros(solver, old.shape[0], index, build.cast(rows, F32))
        new = compute(solver, "select", compute(solver, "lt", 0, counts), totals, old)
        after.write(views, build.cast(new, initial.dtype))
    return with_gradient_of(initial, lambda: after.current)
