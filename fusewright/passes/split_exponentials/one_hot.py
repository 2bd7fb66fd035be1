"""Reductions over `arange(n) == index` that need only ask whether the index is in range."""

from __future__ import annotations

from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import I32
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size
from fusewright.passes.nodes import is_per_row, peel_views, with_last, without_views
from fusewright.passes.patterns import Apply, Variable, match

_hit, _places = Variable(), Variable()
_value, _index = Variable(is_per_row), Variable(is_per_row)


def _counts_columns(node: Node, width: Size) -> bool:
    base, views = peel_views(node)
    in_order = all(view.op in ("reshape", "permute") for view in views)
    return in_order and base.op == "iota" and base.shape == node.shape[-1:] == (width,)


def _index_of(hit: Node, width: Size) -> Node | None:
    """The index, if `hit` is `arange(width) == index` along the last axis."""
    compared = match(Apply("eq", _places, _index), without_views(hit))
    return compared[_index] if compared and _counts_columns(compared[_places], width) else None


def any_hit(build: Builder, hit: Node, width: Size) -> Node | None:
    """Whether each row has a hit."""
    if (index := _index_of(hit, width)) is None:
        return None
    op = build.pointwise
    return op("bitand", op("le", 0, index), op("lt", index, build.size(width)))


def in_32_bits(build: Builder, hit: Node, width: Size) -> Node:
    """The same hits, by a comparison that takes half the instructions."""
    index = _index_of(hit, width)
    if index is None or not isinstance(width, int) or width >= 1 << 31:
        return hit
    op = build.pointwise
    index = build.cast(op("min", op("max", index, -1), width), I32)
    return op("eq", build.cast(build.iota(width), I32), index)


def one_hot_sum(node: Node) -> Node | None:
    """The sum of `where(hit, value, 0)`, which a cross-entropy's gradient has."""
    if node.op != "reduce" or node.attrs["kind"] != "sum" or len(node.attrs["axes"]) != 1:
        return None
    build, (axis,), shape = Builder(node.origin), node.attrs["axes"], node.operand.shape
    terms = without_views(with_last(build, node.operand, axis))
    chosen = match(Apply("select", _hit, _value, 0), terms)
    if not chosen or not (inside := any_hit(build, chosen[_hit], shape[axis])):
        return None
    total = build.pointwise("add", build.pointwise("select", inside, chosen[_value], 0), 0)
    return build.reshape(build.broadcast(total, (*node.shape, 1)), node.shape)
