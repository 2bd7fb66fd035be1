"""Sums a row's products by blocks of columns, which an epilogue reduces within a tile.

Each block measures its logits from an anchor of its own. With f affine and s its slope:

    sum(w * exp(f(y))) = exp(f(anchor)) * sum(w * exp(s * (y - anchor)))
    sum(w * f(y))      = f(anchor) * sum(w) + s * sum(w * (y - anchor))

Only f(anchor) needs the row's statistics. An exponential's anchor is the block's largest exponent,
so nothing overflows. A linear factor's is the logit with the largest weight, so a large offset that
all logits share costs no digits, and neither does an outlier that has no weight.
"""

from __future__ import annotations

import functools
import math

from fusewright.ir import sizes
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size
from fusewright.passes.nodes import with_last
from fusewright.passes.split_exponentials.picks import where_selected
from fusewright.passes.split_exponentials.rows import Dependencies, Row
from fusewright.passes.split_exponentials.terms import (
    Affine,
    NotSeparable,
    Product,
    Step,
    apply_steps,
    products,
)

_LONGEST_BLOCK = 128


def block_length(width: Size) -> int:
    """A power of two that gives the row two blocks or more."""
    if isinstance(width, int) and width <= _LONGEST_BLOCK:
        return 1 << (width - 1).bit_length() - 1
    return _LONGEST_BLOCK


class Blocks:
    """The blocks of one row, of which only the columns under `mask` count."""

    def __init__(self, row: Row, mask: Node | None) -> None:
        self.row, self.mask, self.build, self.op = row, mask, row.build, row.build.pointwise
        *leading, self.width = row.shape
        length = block_length(self.width)
        count = sizes.blocks(self.width, length)
        self.padded = (*leading, count * length)
        self.shape = (*leading, count, length)

    def split(self, x: Node, fill: float) -> Node:
        """`x` in blocks, with `fill` outside the mask and past the end of the row."""
        build = self.build
        if self.mask:
            x = self.op("select", self.mask, x, fill)
        x = build.pad(build.broadcast(x, self.row.shape), self.padded)
        if self.padded != self.row.shape and fill != 0:
            x = self.op("select", self._inside(), x, fill)
        return build.reshape(x, self.shape)

    def _inside(self) -> Node:
        return self.op("lt", self.build.iota(self.padded[-1]), self.build.size(self.width))

    def inside_row(self, x: Node, fill: float) -> Node:
        """`x`, which is in blocks, with `fill` past the end of the row."""
        if self.padded == self.row.shape:
            return x
        return self.op("select", self.build.reshape(self._inside(), self.shape[-2:]), x, fill)

    def sum(self, x: Node) -> Node:
        return self.build.reduce("sum", x)

    def spread(self, x: Node) -> Node:
        """A value for each block or each row, so that it broadcasts over a block's columns."""
        return self.build.unsqueeze(x) if x.shape else x

    def distances(self, logits: Node, anchor: Node) -> tuple[Node, Node]:
        """The anchor with 0 in place of infinity and NaN, and the logits measured from that."""
        op = self.op
        anchor = op("select", op("lt", op("abs", anchor), math.inf), anchor, 0.0)
        return anchor, op("sub", logits, self.spread(anchor))

    def exponentials(self, power: str, exponent: Affine) -> tuple[Node, Node]:
        """A value of at most 1 for each column, and a factor for each block."""
        build, op = self.build, self.op
        slope = apply_steps(build, build.const(1), exponent.scaling)
        known = slope.op == "const" and 0 < abs(slope.attrs["value"]) < math.inf
        if known:
            sign = build.const(math.copysign(1, slope.attrs["value"]))
        elif self.mask:
            # A slope of 0 would turn the -inf outside the mask into NaN.
            raise NotSeparable
        else:
            sign = op("select", op("lt", slope, 0.0), -1.0, 1.0)
        oriented = (Step("mul", sign),)

        logits = self.split(apply_steps(build, exponent.logits, oriented), -math.inf)
        largest = build.reduce("max", logits)
        scaling = tuple(Step(o, self.spread(x)) for o, x in oriented + exponent.scaling)
        values = op(power, apply_steps(build, self.distances(logits, largest)[1], scaling))
        if not known:
            values = self.inside_row(values, 0.0)
        return values, op(power, apply_steps(build, largest, oriented + exponent.steps))

    def weighted_sums(self, weights: Node, linear: Affine) -> Node:
        """For each block, the sum of `weights` times the linear factor."""
        build, op = self.build, self.op
        logits, magnitudes = self.split(linear.logits, 0.0), op("abs", weights)
        heaviest = op("eq", magnitudes, self.spread(build.reduce("max", magnitudes)))
        anchor = build.reduce("max", op("select", heaviest, logits, -math.inf))
        anchor, distances = self.distances(logits, anchor)
        at_anchor = op("mul", apply_steps(build, anchor, linear.steps), self.sum(weights))
        rest = apply_steps(build, self.sum(op("mul", weights, distances)), linear.scaling)
        return op("add", at_anchor, rest)


def _sum_of(row: Row, product: Product) -> Node:
    build, op = row.build, row.build.pointwise
    mask = (
        functools.reduce(functools.partial(op, "bitand"), product.masks) if product.masks else None
    )
    blocks = Blocks(row, mask)

    factors, block_factor = [], None
    if product.weights or not product.exponent:
        weights = apply_steps(build, build.const(1), product.weights)
        factors.append(blocks.split(row.in_epilogue(weights), 0.0))
    if product.exponent:
        values, block_factor = blocks.exponentials(product.power, product.exponent)
        factors.append(values)
    terms = functools.reduce(functools.partial(op, "mul"), factors)

    sums = blocks.weighted_sums(terms, product.linear) if product.linear else blocks.sum(terms)
    if block_factor:
        sums = op("mul", sums, block_factor)
    total = apply_steps(build, build.unsqueeze(build.reduce("sum", sums)), product.scales)
    # Under an empty mask the statistics may be infinite, and the sum is 0 all the same.
    return where_selected(row, mask, total, 0.0) if mask else total


def sum_by_blocks(row: Row) -> Node | None:
    try:
        sums = [_sum_of(row, product) for product in products(row)]
    except NotSeparable:
        return None
    return functools.reduce(functools.partial(row.build.pointwise, "add"), sums)


def extremes_by_blocks(row: Row, result: Node, dependencies: Dependencies) -> dict[Node, Node]:
    """Replacements for the maxima and minima along the row that `result` needs.

    The row's maximum then follows from the anchors, and one kernel finishes all of its blocks.
    """
    build, gemm, found = row.build, dependencies.gemm(row.logits), {}
    for node in postorder([result], lambda x: () if x.op == "matmul" else x.operands):
        if node.op != "reduce" or node.attrs["kind"] == "sum" or len(node.attrs["axes"]) > 1:
            continue
        kind, terms = node.attrs["kind"], with_last(build, node.operand, *node.attrs["axes"])
        is_at_hand = dependencies.gemm(terms) == gemm and not dependencies.is_late(terms)
        if is_at_hand and terms.shape == row.shape:
            blocks = Blocks(row, None).split(terms, identity(kind, terms.dtype))
            found[node] = build.reduce(kind, build.reduce(kind, blocks))
    return found
