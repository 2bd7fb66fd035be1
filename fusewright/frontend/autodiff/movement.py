"""The gradients of the ops that only move elements."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.autodiff.pointwise import unchanged
from fusewright.frontend.scatter_add import added_to_zeros
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size

_MOST_COMPARED = 64
"""With no more indices for each row than this, comparing with them all is cheaper than a sort."""


def _reshape(solver: Solver, node: Node, number: int, g: Node) -> Node:
    return build.node("reshape", [g], g.dtype, node.operand.shape)


def _permute(solver: Solver, node: Node, number: int, g: Node) -> Node:
    order = node.attrs["order"]
    return build.permute(g, [order.index(axis) for axis in range(len(order))])


def _between_zeros(solver: Solver, g: Node, axis: int, before: Size, after: Size) -> Node:
    def zeros(count: Size) -> list[Node]:
        shape = (*g.shape[:axis], count, *g.shape[axis + 1 :])
        return [build.zeros(g.dtype, shape)] if solver.resolve(count) != 0 else []

    parts = [*zeros(before), g, *zeros(after)]
    return build.concat(solver, parts, axis) if parts[1:] else g


def _unsliced(solver: Solver, g: Node, axis: int, start: Size, step: int, length: Size) -> Node:
    """Along `axis`, `length` zeros with `g` at every `step`-th place from `start` on."""
    count, outer, inner = g.shape[axis], g.shape[:axis], g.shape[axis + 1 :]
    if step > 1:
        within = solver.specialise(start) % step
        start, runs = start - within, build.reshape(solver, g, (*outer, count, 1, *inner))
        runs = _between_zeros(solver, runs, axis + 1, within, step - 1 - within)
        g = build.reshape(solver, runs, (*outer, count * step, *inner))
        if not solver.at_most(start + count * step, length):
            g = build.narrow(g, axis, 0, length - start)
    return _between_zeros(solver, g, axis, start, length - start - g.shape[axis])


def _slice(solver: Solver, node: Node, number: int, g: Node) -> Node:
    ranges = zip(node.attrs["starts"], node.attrs["steps"], node.operand.shape, strict=True)
    for axis, (start, step, length) in enumerate(ranges):
        g = _unsliced(solver, g, axis, start, step, length)
    return g


def _concat(solver: Solver, node: Node, number: int, g: Node) -> Node:
    axis = node.attrs["axis"]
    start = sizes.total(part.shape[axis] for part in node.operands[:number])
    return build.narrow(g, axis, start, node.operands[number].shape[axis])


def _pad(solver: Solver, node: Node, number: int, g: Node) -> Node:
    for axis, size in enumerate(node.operand.shape):
        g = build.narrow(g, axis, 0, size)
    return g


def _gather(solver: Solver, node: Node, number: int, g: Node) -> Node:
    """Rows that are read several times get the sum of their cotangents, in a fixed order."""
    (table, index), rank = node.operands, node.attrs.get("batch", 0)
    batch, (length, *row) = table.shape[:rank], table.shape[rank:]
    count = solver.resolve(sizes.product(index.shape[rank:]))
    if isinstance(count, int) and count <= (1 if row else _MOST_COMPARED):
        ones = [1] * len(row)
        places = build.reshape(solver, build.builder().iota(length), (length, 1, *ones))
        hits = compute(
            solver, "eq", build.reshape(solver, index, (*batch, 1, count, *ones)), places
        )
        terms = compute(
            solver, "select", hits, build.reshape(solver, g, (*batch, 1, count, *row)), 0
        )
        return build.reduce("sum", terms, [rank + 1])
    if batch:
        starts = compute(
            solver, "mul", build.positions(solver, index, range(rank)), build.size_node(length)
        )
        index = compute(solver, "add", starts, index)
    totals = added_to_zeros(solver, sizes.product((*batch, length)), index, g)
    return build.reshape(solver, totals, table.shape)


RULES: dict[str, Callable[[Solver, Node, int, Node], Node]] = {
    "broadcast": unchanged,
    "strided": unchanged,
    "reshape": _reshape,
    "permute": _permute,
    "slice": _slice,
    "concat": _concat,
    "pad": _pad,
    "gather": _gather,
}
