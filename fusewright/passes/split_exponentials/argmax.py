"""Reductions that compare each logit with the row's maximum, as an argmax or an accuracy does.

A block reduces its terms twice: as if its own maximum were the row's, and as if it were not.
The row's maximum then chooses between the two.
"""

from __future__ import annotations

import math

from fusewright.ir.graph import Node
from fusewright.ir.ops import identity
from fusewright.passes.nodes import is_per_row, reduces_rows, with_operands
from fusewright.passes.split_exponentials.blocks import Blocks
from fusewright.passes.split_exponentials.rows import Row


def _row_maximum(comparison: Node, logits: Node) -> Node | None:
    """The row's maximum, if the comparison is true exactly where the logits equal it."""
    operands = [x for x in comparison.operands if x is not logits]
    if len(operands) != 1 or operands[0].op != "reshape":
        return None
    maximum, reduce = operands[0], operands[0].operand
    if not reduces_rows(reduce, "max", logits):
        return None
    compares = comparison.op == "eq" or (comparison.op, comparison.operands[0]) == ("le", maximum)
    return maximum if compares and maximum.shape == (*reduce.shape, 1) else None


def by_blocks(kind: str, row: Row) -> Node | None:
    """None unless such comparisons are the only use of a statistic."""
    uses = [n for n in row.late if any(is_per_row(x) and row.is_statistic(x) for x in n.operands)]
    maxima = {_row_maximum(node, row.logits) for node in uses}
    if len(maxima) != 1 or (maximum := maxima.pop()) is None:
        return None
    build, blocks = row.build, Blocks(row, None)
    logits = blocks.split(row.logits, -math.inf)
    largest = build.reduce("max", logits)

    def reduced(comparison: str) -> Node:
        def in_blocks(node: Node) -> Node:
            if node in uses:
                return build.pointwise(comparison, blocks.spread(largest), logits)
            if node in row.late:
                return with_operands(node, tuple(map(in_blocks, node.operands)))
            return blocks.split(row.in_epilogue(node), 0) if node.shape else node

        terms = in_blocks(row.terms)
        return build.reduce(kind, blocks.inside_row(terms, identity(kind, terms.dtype)))

    # No logit is above its block's maximum, so "lt" is false everywhere.
    holds_maximum = build.pointwise("eq", largest, maximum)
    chosen = build.pointwise("select", holds_maximum, reduced("eq"), reduced("lt"))
    return build.unsqueeze(build.reduce(kind, chosen))
