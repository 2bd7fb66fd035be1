"""Sum exponentials of a GEMM's rows without storing the rows, as in a cross-entropy.

sum(exp(x - s)) cannot run in the epilogue where s, such as the row's maximum, needs the whole row.
Each block of the row can sum against its own maximum m, and exp(m - s) puts that right afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fusewright.ir.dtypes import BOOL, F32, I64, DType
from fusewright.ir.graph import Graph, Node
from fusewright.ir.sizes import Shape, ceil_div
from fusewright.passes.context import Context

_BLOCK = 128
_SHORTEST_ROW = 2 * _BLOCK


def _in_blocks(total: Node, x: Node, shift: Node, width: int) -> Node:
    def make(op: str, shape: Shape, *operands: Node, dtype: DType = F32, **attrs: Any) -> Node:
        return Node(op, operands, dtype, shape, attrs, total.origin)

    count, nothing = ceil_div(width, _BLOCK), make("const", (), value=-math.inf)
    each, padded = (*total.shape, count), (*total.shape, count * _BLOCK)
    if padded != x.shape:
        column = make("iota", padded[-1:], dtype=I64)
        end = make("const", (), dtype=I64, value=width)
        inside = make("lt", padded[-1:], column, end, dtype=BOOL)
        x = make("select", padded, inside, make("pad", padded, x), nothing)
    blocks, last = make("reshape", (*each, _BLOCK), x), (len(each),)

    top = make("reduce", each, blocks, kind="max", axes=last)
    finite = make("lt", each, make("abs", each, top), make("const", (), value=math.inf), dtype=BOOL)
    own = make("select", each, finite, top, make("const", (), value=0.0))
    below = make("sub", blocks.shape, blocks, make("reshape", (*each, 1), own))
    sums = make("reduce", each, make("exp", blocks.shape, below), kind="sum", axes=last)
    weights = make("exp", each, make("sub", each, top, shift))
    return replace(total, operands=(make("mul", each, sums, weights),))


def _sums_exponentials(node: Node, uses: Mapping[Node, int]) -> bool:
    """Whether it is sum(exp(x - s)) with one s a row, and its terms have no other use."""
    if node.op != "reduce" or node.attrs != {"kind": "sum", "axes": (len(node.shape),)}:
        return False
    if (power := node.operand).op != "exp" or (difference := power.operand).op != "sub":
        return False
    x, shift = difference.operands
    return (
        uses[power] == uses[difference] == 1 and x.shape == power.shape and shift.shape[-1:] == (1,)
    )


def _in_epilogues(graph: Graph) -> set[Node]:
    """The values that follow from a matmul with no reduction of it on the way."""
    found: set[Node] = set()
    reduced: set[Node] = set()
    for node in graph.nodes:
        follows = not found.isdisjoint(node.operands)
        if node.op == "matmul":
            found.add(node)
        elif (follows and node.op == "reduce") or not reduced.isdisjoint(node.operands):
            reduced.add(node)
        elif follows:
            found.add(node)
    return found


def split_exponentials(graph: Graph, context: Context) -> Graph:
    if not (totals := {node for node in graph.nodes if _sums_exponentials(node, graph.uses)}):
        return graph
    in_epilogues = _in_epilogues(graph)

    def split(total: Node) -> Node | None:
        if total not in totals or (difference := total.operand.operand) in in_epilogues:
            return None
        (x, shift), width = difference.operands, difference.shape[-1]
        if x in in_epilogues and isinstance(width, int) and width >= _SHORTEST_ROW:
            return _in_blocks(total, x, shift, width)
        return None

    return graph.substituted({total: new for total in totals if (new := split(total))})
