"""Moves a slice of a late value's rows up to the GEMM's result.

In `log_softmax(y)[:, :-1]` the statistics cover all rows and the loss only some, and one epilogue
cannot serve both. In `log_softmax(y[:, :-1])` they agree.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TypeAlias

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.graph import Graph, Node
from fusewright.ir.ops import POINTWISE
from fusewright.ir.sizes import Size
from fusewright.passes.split_exponentials.rows import MOST_NODES, Dependencies

_Range: TypeAlias = tuple[Size, int, Size]
"""A start, a step and a count."""
_Ranges: TypeAlias = tuple[_Range, ...]
"""One range for each axis of a value."""


def _whole(size: Size) -> _Range:
    return 0, 1, size


def _operand_ranges(node: Node, ranges: _Ranges, x: Node) -> _Ranges | None:
    """The part of the operand `x` that these ranges of `node` are computed from."""
    if node.op in POINTWISE or node.op == "broadcast":
        aligned = zip(x.shape, ranges[len(ranges) - len(x.shape) :], strict=True)
        return tuple(_whole(1) if size == 1 else own for size, own in aligned)
    if node.op == "reduce":
        kept, axes = iter(ranges), node.attrs["axes"]
        return tuple(_whole(n) if axis in axes else next(kept) for axis, n in enumerate(x.shape))
    if node.op == "reshape" and [n for n in x.shape if n != 1] == [n for n in node.shape if n != 1]:
        kept = (own for size, own in zip(node.shape, ranges, strict=True) if size != 1)
        return tuple(_whole(1) if size == 1 else next(kept) for size in x.shape)
    return None


def _moved_up(view: Node, graph: Graph, dependencies: Dependencies) -> Node | None:
    """None unless the slice is the only use of everything that it would pass."""
    gemm = dependencies.gemm(view)
    made: dict[tuple[Node, _Ranges], Node] = {}
    passed: set[Node] = set()
    uses = Counter([view.operand])

    def sliced(node: Node, ranges: _Ranges) -> Node:
        if (node, ranges) not in made:
            made[node, ranges] = recomputed(node, ranges)
        return made[node, ranges]

    def recomputed(node: Node, ranges: _Ranges) -> Node:
        starts, steps, shape = (tuple(own[field] for own in ranges) for field in range(3))
        needed = [
            own for x in node.operands if (own := _operand_ranges(node, ranges, x)) is not None
        ]
        passes = dependencies.waits_for(node, gemm) and len(needed) == len(node.operands)
        if not passes or node in passed or len(passed) == MOST_NODES:
            attrs = {"starts": starts, "steps": steps}
            return Builder(view.origin).node("slice", [node], node.dtype, shape, **attrs)
        passed.add(node)
        uses.update(node.operands)
        return replace(node, operands=tuple(map(sliced, node.operands, needed)), shape=shape)

    result = sliced(
        view.operand, tuple(zip(view.attrs["starts"], view.attrs["steps"], view.shape, strict=True))
    )
    # A value that is needed in two different ranges would be computed twice.
    once = len(passed) == sum(node in passed for node, _ in made)
    return result if once and all(uses[node] == graph.uses[node] for node in passed) else None


def with_rows_sliced_first(graph: Graph, dependencies: Dependencies) -> Graph:
    """Only for slices that keep whole rows, since a statistic needs all of its row."""
    slices = (
        node
        for node in graph.nodes
        if node.op == "slice"
        and node.shape[-1:] == node.operand.shape[-1:]
        and dependencies.is_late(node)
        and 0 not in node.shape
    )
    moved = {view: new for view in slices if (new := _moved_up(view, graph, dependencies))}
    return graph.substituted(moved).rewritten(folded) if moved else graph
