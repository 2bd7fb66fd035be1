"""What several passes ask of a Graph's nodes: their views, their rows and their bytes."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.builder import Builder, broadcast_shape
from fusewright.ir.definitions import folded, view_of_broadcast
from fusewright.ir.graph import Node
from fusewright.ir.ops import POINTWISE, VIEWS

_MOST_VIEWS = 128
"""A longer chain is only followed this far, which keeps the passes linear in time."""


def estimated_bytes(node: Node) -> int:
    return node.dtype.size * sizes.estimate(sizes.product(node.shape))


def is_per_row(node: Node) -> bool:
    """Whether it does not vary along the last axis."""
    return node.shape[-1:] in ((), (1,))


def reduces_rows(node: Node, kind: str, x: Node) -> bool:
    """Whether `node` is that reduction of `x`, along the last axis alone."""
    along_rows = {"kind": kind, "axes": (len(x.shape) - 1,)}
    return node.op == "reduce" and node.operand is x and node.attrs == along_rows


def elementwise_operands(node: Node) -> tuple[Node, ...]:
    """The operands of a pointwise op or a view. A walk along these stops at any other op."""
    return node.operands if node.op in POINTWISE or node.op in VIEWS else ()


def peel_views(node: Node) -> tuple[Node, list[Node]]:
    """What `node` is a view of, and the views in the order in which they were taken."""
    views: list[Node] = []
    while node.op in VIEWS and len(views) < _MOST_VIEWS:
        views.append(node)
        node = node.operand
    return node, views[::-1]


def without_views(node: Node) -> Node:
    """A view of a pointwise op as that op on views of its operands. Any other node as it is."""
    inner, views = peel_views(node)
    if not views or inner.op not in POINTWISE:
        return node
    operands = inner.operands
    for view in views:
        operands = tuple(view_of_broadcast(view, x) for x in operands)
    return with_operands(inner, operands)


def with_last(build: Builder, node: Node, axis: int) -> Node:
    """`node` with that axis moved to the end."""
    others = (other for other in range(len(node.shape)) if other != axis)
    return folded(build.permute(node, [*others, axis]))


def with_operands(pointwise: Node, operands: tuple[Node, ...]) -> Node:
    shape = broadcast_shape([x.shape for x in operands])
    assert shape is not None
    return replace(pointwise, operands=operands, shape=shape)
