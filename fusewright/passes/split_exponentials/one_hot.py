"""Reductions over `arange(n) == index` that need only ask whether the index is in range."""

from __future__ import annotations

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size
from fusewright.passes.patterns import Apply, Variable, match
from fusewright.passes.split_exponentials.rows import is_per_row, peel_views, without_views

_hit, _places = Variable(), Variable()
_value, _index = Variable(is_per_row), Variable(is_per_row)


def _counts_columns(node: Node, width: Size) -> bool:
    base, views = peel_views(node)
    in_order = all(view.op in ("reshape", "permute") for view in views)
    return in_order and base.op == "iota" and base.shape == node.shape[-1:] == (width,)


def any_hit(build: Builder, hit: Node, width: Size) -> Node | None:
    """For `arange(width) == index` along the last axis: whether each row has a hit."""
    compared = match(Apply("eq", _places, _index), without_views(hit))
    if not compared or not _counts_columns(compared[_places], width):
        return None
    op, index = build.pointwise, compared[_index]
    return op("bitand", op("le", 0, index), op("lt", index, build.size(width)))


def one_hot_sum(node: Node) -> Node | None:
    """The sum of `where(hit, value, 0)`, which a cross-entropy's gradient has."""
    if node.op != "reduce" or node.attrs["kind"] != "sum" or len(node.attrs["axes"]) != 1:
        return None
    build, (axis,), shape = Builder(node.origin), node.attrs["axes"], node.operand.shape
    order = [*(other for other in range(len(shape)) if other != axis), axis]
    terms = without_views(folded(build.permute(node.operand, order)))
    chosen = match(Apply("select", _hit, _value, 0), terms)
    if not chosen or not (inside := any_hit(build, chosen[_hit], shape[axis])):
        return None
    total = build.pointwise("add", build.pointwise("select", inside, chosen[_value], 0), 0)
    return build.reshape(build.broadcast(total, (*node.shape, 1)), node.shape)
