"""The offsets of groups, from any form that callers have to the one that kernels read."""

from __future__ import annotations

from collections.abc import Hashable

from fusewright.frontend import build
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import I32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size

_MOST_ROWS = 2**31 - 1


def _identity(offsets: Node) -> Hashable:
    """A key that is equal for offsets that are the same view or cast of one value."""
    steps = []
    while offsets.op in ("slice", "reshape", "cast"):
        if offsets.op == "slice":
            steps.append((offsets.attrs["starts"], offsets.attrs["steps"], offsets.shape))
        offsets = offsets.operand
    return offsets, *steps


def _has_start(solver: Solver, offsets: Node, groups: Size | None) -> bool:
    """Whether the offsets begin with the first group's start. By default they do."""
    active, (length,) = ACTIVE.get(), offsets.shape
    known, key = active.offsets_have_start if active else {}, _identity(offsets)
    if groups is None:
        return known.setdefault(key, True)
    has_start = solver.unify(length, groups + 1)
    if not has_start and not solver.unify(length, groups):
        raise FusewrightError(
            f"There are {solver.hint(length)} offsets for {solver.hint(groups)} groups. Give the "
            "first row of each group and then the end of the last, or only the end of each."
        )
    if known.setdefault(key, has_start) != has_start:
        raise FusewrightError(
            f"These offsets are for {solver.hint(groups)} groups here, and were read otherwise "
            "before. Give `fw.group_of_row` the number of groups, as `groups=`."
        )
    return has_start


def boundaries(solver: Solver, offsets: Node, groups: Size | None) -> Node:
    """G + 1 int32 values: the first row of each group, and then the end of the last."""
    if offsets.dtype not in (I32, I64) or len(offsets.shape) != 1:
        raise FusewrightError(
            f"`offsets` is {offsets.dtype.torch_name} of shape "
            f"{build.describe(solver, offsets.shape)}. Give a vector of int32 or int64."
        )
    has_start = _has_start(solver, offsets, groups)
    if offsets.dtype == I64:
        raised = build.elementwise(solver, "max", [offsets, build.constant(0)])
        clamped = build.elementwise(solver, "min", [raised, build.constant(_MOST_ROWS)])
        offsets = build.cast(clamped, I32)
    if not has_start:
        offsets = build.concat(solver, [build.stretch(solver, build.constant(0), (1,)), offsets], 0)
    if not solver.at_most(2, offsets.shape[0]):
        raise FusewrightError("`offsets` describe no group. Give those of at least one.")
    return offsets
