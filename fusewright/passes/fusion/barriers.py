"""The values that must be in memory whatever the backend can do."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.ops import ELEMENTWISE
from fusewright.passes.fusion.memory import Memory, Readers, is_view
from fusewright.passes.fusion.sums import PRODUCTS

_REREAD = "fusing further would compute it too many times"

_MANY_PAIRS = 16
_MOST_PATHS = 24
_MOST_NESTED_CONCATS = 16
_CHEAP_DEPTH = 4
"""A value that is this few ops away from memory may be computed any number of times."""


def _compared_with_itself(node: Node, memory: Memory) -> Node | None:
    """The value of which an op takes every pair of elements, as in `x[:, None] < x`."""
    if node.op not in ELEMENTWISE or len(node.operands) != 2:
        return None
    base, other = map(memory.base, node.operands)
    repeats = sizes.divide(sizes.product(node.shape), sizes.product(base.shape))
    many = repeats is not None and sizes.estimate(repeats) >= _MANY_PAIRS
    is_position = base.op == "cast" and memory.base(base.operand).op == "iota"
    is_computed = bool(base.operands) and not is_view(base) and not is_position
    return base if base is other and many and is_computed else None


def store_addressed(nodes: Sequence[Node], memory: Memory) -> None:
    """Store what is addressed and not streamed, such as scattered rows and gathers' tables."""
    for node in nodes:
        for operand in node.operands:
            if operand.op == "scatter":
                memory.store(operand, "scattered rows are in order only in memory")
        if paired := _compared_with_itself(node, memory):
            memory.store(paired, "each of its elements meets all the others")
        if node.op == "gather":
            memory.store(memory.base(node.operands[0]), "a gather reads its table from memory")


class _Path(NamedTuple):
    """A way from a stored value back to a value that it needs. Equal paths share their code."""

    views: int = 0
    """Identifies the slices and permutations on the way."""
    loop: Hashable = None
    """The shape and the axes of the last reduction on the way."""
    turns: int = 0
    """How often the way passes from one kind of reduction to another."""
    concats: int = 0


def limit_recomputation(nodes: Sequence[Node], roots: Sequence[Node], memory: Memory) -> None:
    """Store each value that too many different paths lead to.

    A value is compiled once for each path, and paths multiply in a butterfly or in reductions that
    alternate between axes. The limit keeps the size of the code in proportion to the graph.
    """
    depth: dict[Node, int] = {}
    for node in nodes:
        below = max((depth[operand] for operand in node.operands), default=0)
        if node.op in PRODUCTS:
            depth[node] = 0
        else:
            depth[node] = below if is_view(node) else below + 1

    view_numbers: dict[Hashable, int] = {}

    def through(node: Node, path: _Path) -> _Path:
        if node.op in ("slice", "permute"):
            view = path.views, node.shape, *node.attrs.items()
            return path._replace(views=view_numbers.setdefault(view, len(view_numbers) + 1))
        if node.op == "concat":
            return path._replace(concats=path.concats + 1)
        if node.op == "reduce" and (loop := (node.operand.shape, node.attrs["axes"])) != path.loop:
            return path._replace(loop=loop, turns=path.turns + 1, concats=0)
        return path

    paths: dict[Node, set[_Path]] = {root: {_Path()} for root in roots}
    for node in reversed(nodes):
        found = paths.pop(node, set())
        nested = any(path.concats > _MOST_NESTED_CONCATS for path in found)
        worth_storing = depth[node] > _CHEAP_DEPTH and not is_view(node)
        if worth_storing and (nested or len(found) > _MOST_PATHS):
            memory.store(node, _REREAD)
        if memory.readers(node) is Readers.ALL or node.op in PRODUCTS:
            found = {_Path()}
        found = {through(node, path) for path in found}
        for operand in node.operands:
            paths.setdefault(operand, set()).update(found)
