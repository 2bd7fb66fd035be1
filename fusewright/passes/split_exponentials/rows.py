"""Which values are late, and a late value as pointwise arithmetic along the reduced axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.ir.sizes import Shape
from fusewright.passes.nodes import is_per_row, with_operands, without_views

_NO_GEMM = -1
_SHORT_REDUCTIONS = (2, 4, 8, 16, 32, 64, 128)
"""The lengths that an epilogue reduces within a tile, as in the norm of a head."""
MOST_NODES = 128
"""Of the arithmetic that is examined for one reduction, which keeps the pass linear in time."""


class _Stage(NamedTuple):
    gemm: int
    """The last GEMM from whose result the value follows element by element."""
    waits_for: int
    """The last GEMM that must be complete before the value can be computed."""


def _stays_in_tile(node: Node) -> bool:
    if node.op == "reduce":
        length = sizes.product(node.operand.shape[axis] for axis in node.attrs["axes"])
        return length in _SHORT_REDUCTIONS
    return node.op == "concat"


class Dependencies:
    """How each value depends on the graph's GEMMs, which are numbered in topological order."""

    def __init__(self) -> None:
        self._stages: dict[Node, _Stage] = {}

    def _stage(self, node: Node) -> _Stage:
        for new in postorder([node], lambda n: () if n in self._stages else n.operands):
            if new not in self._stages:
                self._stages[new] = self._from_operands(new)
        return self._stages[node]

    def _from_operands(self, node: Node) -> _Stage:
        if node.op == "matmul":
            return _Stage(len(self._stages), _NO_GEMM)
        stages = [self._stages[x] for x in node.operands]
        gemm = max((stage.gemm for stage in stages), default=_NO_GEMM)
        waits_for = max((stage.waits_for for stage in stages), default=_NO_GEMM)
        if node.op in POINTWISE or node.op in VIEWS:
            # One column of a product that meets a statistic is a statistic itself.
            follows = waits_for < gemm or not is_per_row(node)
        else:
            follows = waits_for < gemm and _stays_in_tile(node)
        return _Stage(gemm, waits_for) if follows else _Stage(_NO_GEMM, max(gemm, waits_for))

    def gemm(self, node: Node) -> int:
        return self._stage(node).gemm

    def waits_for(self, node: Node, gemm: int) -> bool:
        return self._stage(node).waits_for >= gemm

    def is_late(self, node: Node) -> bool:
        """Whether it follows from a GEMM's elements and also needs that GEMM to be complete."""
        gemm, waits_for = self._stage(node)
        return _NO_GEMM < gemm <= waits_for


@dataclass(frozen=True)
class Row:
    """The terms of a reduction along the last axis of `shape`, as a tree of late pointwise ops.

    Each leaf is either one value for each row, or is known in the GEMM's epilogue.
    """

    build: Builder
    shape: Shape
    terms: Node
    late: frozenset[Node]
    """The inner nodes of the tree."""
    logits: Node
    """A leaf that follows from the GEMM's result."""
    is_statistic: Callable[[Node], bool]
    """Whether a value for each row is known only after the GEMM."""

    def reduce(self, kind: str, terms: Node) -> Node:
        """Along the last axis, which is kept with size 1."""
        build = self.build
        return build.unsqueeze(build.reduce(kind, build.broadcast(terms, self.shape)))

    def in_epilogue(self, value: Node) -> Node:
        """`value`, made to depend on the logits so that the epilogue reduces it with them.

        Weights that are reduced apart from the logits would cost a second pass over all columns.
        """
        return self.build.after(value, self.logits)

    def substituted(self, node: Node, leaf: Callable[[Node], Node]) -> Node:
        """A subtree, with `leaf` applied to each leaf that varies along the row."""
        if node not in self.late:
            return node if is_per_row(node) else leaf(node)
        return with_operands(node, tuple(self.substituted(x, leaf) for x in node.operands))


def late_row(build: Builder, terms: Node, dependencies: Dependencies) -> Row | None:
    """None if the arithmetic is too long, or uses a statistic that varies along the last axis."""
    gemm = dependencies.gemm(terms)
    late: set[Node] = set()
    leaves: list[Node] = []
    budget = iter(range(MOST_NODES))

    def tree(node: Node) -> Node:
        inner = dependencies.is_late(node) and dependencies.gemm(node) == gemm
        if inner and next(budget, None) is not None:
            node = without_views(node)
            if node.op in POINTWISE and not is_per_row(node):
                node = with_operands(node, tuple(map(tree, node.operands)))
                late.add(node)
                return node
        if not is_per_row(node):
            leaves.append(node)
        return node

    root = tree(terms)
    logits = next((x for x in leaves if dependencies.gemm(x) == gemm and x.dtype == F32), None)
    if logits is None or any(dependencies.waits_for(x, gemm) for x in leaves):
        return None
    return Row(
        build, terms.shape, root, frozenset(late), logits, lambda x: dependencies.waits_for(x, gemm)
    )
