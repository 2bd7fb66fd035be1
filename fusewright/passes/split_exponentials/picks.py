"""Reductions that one column decides: take that column's logit first, and compute on it after."""

from __future__ import annotations

import math

from fusewright.ir.dtypes import BOOL, I32, I64
from fusewright.ir.graph import Node
from fusewright.ir.ops import REDUCTIONS, VIEWS, identity
from fusewright.passes.nodes import is_per_row, without_views
from fusewright.passes.patterns import Apply, Variable, match
from fusewright.passes.split_exponentials.one_hot import any_hit, in_32_bits
from fusewright.passes.split_exponentials.rows import MOST_NODES, Row

_MONOTONE = {"neg", "exp", "exp2", "log", "sqrt", "tanh", "cast", "add", "sub", "mul", "max", "min"}

_varying = Variable(lambda node: not is_per_row(node))
_per_row = Variable(is_per_row)
_any = Variable()


def _differs_by_column(node: Node) -> bool:
    """Whether it is the column's index, perhaps offset, so that no value occurs twice in a row."""
    for _ in range(MOST_NODES):
        node = without_views(node)
        varying = [x for x in node.operands if not is_per_row(x)]
        if node.op in VIEWS and node.op != "broadcast":
            node = node.operand
        elif node.op in ("cast", "add", "sub") and node.dtype in (I32, I64) and len(varying) == 1:
            node = varying[0]
        else:
            break
    return node.op == "iota"


def _is_one_hot(mask: Node, depth: int = 3) -> bool:
    """Whether it is true in at most one column of each row. It may be narrowed `depth` times."""
    mask = without_views(mask)
    if mask.op == "bitand" and depth:
        return any(_is_one_hot(x, depth - 1) for x in mask.operands)
    found = match(Apply("eq", _varying, _per_row), mask)
    return found is not None and _differs_by_column(found[_varying])


def _extremes(row: Row, mask: Node, logits: Node) -> tuple[Node, Node]:
    """The smallest and the largest logit under `mask`."""
    op = row.build.pointwise
    smallest = row.reduce("min", op("select", mask, logits, math.inf))
    return smallest, row.reduce("max", op("select", mask, logits, -math.inf))


def where_selected(row: Row, mask: Node, value: Node, otherwise: float) -> Node:
    """`value` for the rows in which `mask` selects a column. A target may be out of range."""
    op = row.build.pointwise
    if inside := any_hit(row.build, mask, row.shape[-1]):
        return op("select", inside, value, otherwise)
    smallest, largest = _extremes(row, mask, row.logits)
    return op("select", op("lt", largest, smallest), otherwise, value)


def _at_target(row: Row, hit: Node, value: Node) -> Node:
    """`value` in the column that the one-hot `hit` selects."""
    build, hit = row.build, in_32_bits(row.build, hit, row.shape[-1])

    def picked(leaf: Node) -> Node:
        number = build.cast(leaf, I32) if leaf.dtype == BOOL else leaf
        if leaf is not row.logits:
            number = row.in_epilogue(number)
        others = identity("max", number.dtype)
        largest = row.reduce("max", build.pointwise("select", hit, number, others))
        return build.cast(largest, leaf.dtype)

    return row.substituted(value, picked)


def _monotone_in(row: Row, value: Node) -> Node | None:
    """The one leaf of which `value` is a rising or a falling function in each row."""
    while value in row.late:
        varying = [x for x in value.operands if not is_per_row(x)]
        divides_by_row = value.op == "div" and is_per_row(value.operands[1])
        monotone = value.op in _MONOTONE or divides_by_row
        if not monotone or len(varying) != 1 or varying[0].dtype.kind != "float":
            return None
        value = varying[0]
    return value


def _selected(kind: str, row: Row, terms: Node) -> Node | None:
    """For `where(hit, value, fill)`."""
    if terms.op != "select":
        return None
    hit, value, fill = terms.operands
    if hit in row.late or not _is_one_hot(hit) or fill.op != "const":
        return None
    if kind == "sum" and fill.attrs["value"] != 0:
        return None
    result = row.build.pointwise(REDUCTIONS[kind], _at_target(row, hit, value), fill)
    return where_selected(row, hit, result, fill.attrs["value"])


def _multiplied(row: Row, terms: Node) -> Node | None:
    """For the sum of `hit * value`, which is NaN if the value is not finite in another column."""
    op = row.build.pointwise

    def is_one_hot_weight(node: Node) -> bool:
        if node in row.late or (node := without_views(node)).op != "cast":
            return False
        return node.operand.dtype == BOOL and _is_one_hot(node.operand)

    weight = Variable(is_one_hot_weight)
    if (found := match(weight * _any, terms)) is None:
        return None
    hit, value = without_views(found[weight]).operand, found[_any]
    if (logits := _monotone_in(row, value)) is None:
        return None
    result = where_selected(row, hit, _at_target(row, hit, value), 0.0)
    for end in _extremes(row, op("invert", hit), logits):
        result = op("add", result, op("mul", _at(row, value, end), 0.0))
    return result


def _at(row: Row, value: Node, logit: Node) -> Node:
    return row.substituted(value, lambda _: logit)


def one_hot(kind: str, row: Row) -> Node | None:
    """The reduction, if a comparison with the column's index leaves one term in each row."""
    negated = kind == "sum" and row.terms.op == "neg"
    terms = row.terms.operand if negated else row.terms
    result = _selected(kind, row, terms)
    if result is None and kind == "sum":
        result = _multiplied(row, terms)
    return row.build.pointwise("sub", 0.0, result) if result and negated else result


def extreme(kind: str, row: Row) -> Node | None:
    """The maximum or minimum of a monotone function, which is at one of the extreme logits."""
    if (logits := _monotone_in(row, row.terms)) is None:
        return None
    ends = (_at(row, row.terms, row.reduce(end, logits)) for end in ("min", "max"))
    return row.build.pointwise(kind, *ends)
