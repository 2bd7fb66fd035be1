"""The k best elements along an axis, as k reductions of a row that is read once.

The keys are those of an argmax, so no two are equal. Each round takes the least key that is above
the one before. That suits a router's few experts, but the code grows with k.
"""

from __future__ import annotations

import functools

from fusewright.frontend import build, selection
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import F32, I32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.ops import identity

LARGEST_K = 64
_LONGEST_AXIS = 1 << 31
"""The lower half of a key holds the position and one more bit."""


def _reduced(solver: Solver, kind: str, x: Node, among: Node | None, axis: int) -> Node:
    """The "max" or "min" of those elements of `x`, with `axis` kept."""
    if among is not None:
        x = compute(solver, "select", among, x, identity(kind, I64))
    return build.reduce_keeping(solver, kind, x, [axis])


def _by_keys(solver: Solver, x: Node, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    make = functools.partial(compute, solver)
    # As in PyTorch, NaN counts as the largest value in either direction.
    ranks = selection.rank(solver, "max", x)
    lower = make("shl", build.positions(solver, x, [axis]), 1)
    if x.dtype == F32:
        # A rank does not tell the two zeros apart, so the key's last bit is the sign.
        lower = make("bitor", lower, make("lt", build.bitcast(x, I32), 0))
    keys = selection.key(solver, ranks if largest else make("invert", ranks), lower)

    found = [_reduced(solver, "min", keys, None, axis)]
    while len(found) < k:
        found.append(_reduced(solver, "min", keys, make("lt", found[-1], keys), axis))

    ranks, lower = selection.halves(solver, build.concat(solver, found, axis))
    ranks = ranks if largest else make("invert", ranks)
    if x.dtype == F32:
        sign = make("shl", build.cast(lower, I32), 31)
        values = build.bitcast(make("bitor", make("abs", ranks), sign), F32)
    else:
        values = make("invert", ranks)
    return values, make("shr", lower, 1)


def _by_pairs(solver: Solver, x: Node, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    """An int64 fills a key by itself, so each round finds a value and then its position."""
    make = functools.partial(compute, solver)
    positions = build.positions(solver, x, [axis])
    values, indices, left = [], [], None
    for _ in range(k):
        values.append(best := _reduced(solver, "max" if largest else "min", x, left, axis))
        tied = make("eq", x, best)
        first = tied if left is None else make("bitand", tied, left)
        indices.append(at := _reduced(solver, "min", positions, first, axis))
        worse = make("lt", x, best) if largest else make("lt", best, x)
        left = make("bitor", worse, make("bitand", tied, make("lt", at, positions)))
    return build.concat(solver, values, axis), build.concat(solver, indices, axis)


def top_k(solver: Solver, x: Node, k: object, dim: int, largest: bool) -> tuple[Node, Node]:
    """The values and their positions, the best first. A tie goes to the lowest position."""
    axis = build.axis_of(dim, len(x.shape))
    if not isinstance(k, int) or not 0 <= k <= LARGEST_K:
        raise FusewrightError(
            f"`topk` takes a constant k from 0 to {LARGEST_K}, and got {k!r}. For a k of each "
            "row's own, take the largest and mask the rest."
        )
    length = x.shape[axis]
    if not solver.at_most(k, length) or not solver.at_most(length, _LONGEST_AXIS):
        raise FusewrightError(
            f"Axis {axis} has {solver.hint(length)} elements, and `topk({k})` needs from {k} to "
            f"2^31. Use a smaller k, or another axis."
        )
    x = build.cast(x, build.common_type([x.dtype, I32]))
    if k == 0:
        nothing = build.narrow(x, axis, 0, 0)
        return nothing, build.cast(nothing, I64)
    return (_by_pairs if x.dtype == I64 else _by_keys)(solver, x, k, axis, largest)
