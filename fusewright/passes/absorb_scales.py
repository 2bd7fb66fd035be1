"""Move scales that are the same all along K out of a matmul, and into its epilogue."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.dtypes import F32, I8, I32
from fusewright.ir.graph import Graph, Node, elements_of
from fusewright.passes.context import Context


def _factors_out(operand: Node, k_axis: int) -> bool:
    """Whether it has one scale for each row or column of the product, or one for all."""
    if elements_of(operand) is operand:
        return False
    counts, mn_axis = operand.operands[1].shape, -2 if k_axis == -1 else -1
    return counts[k_axis] == 1 and 1 in (counts[mn_axis], operand.attrs["block"][mn_axis])


def _absorbed(node: Node) -> Node:
    # Outside its groups a matmul gives zeros, even where those rows' scales were never written.
    if node.op != "matmul" or len(node.operands) > 2:
        return node
    operands = [(x, _factors_out(x, k)) for x, k in zip(node.operands, (-1, -2), strict=True)]
    a, b = (elements_of(x) if moves else x for x, moves in operands)
    product = replace(node, operands=(a, b), dtype=I32 if a.dtype == b.dtype == I8 else F32)
    if product.dtype != node.dtype:
        product = replace(node, op="cast", operands=(product,))
    for scales in (x.operands[1] for x, moves in operands if moves):
        product = replace(node, op="mul", operands=(product, scales))
    return product


def absorb_scales(graph: Graph, context: Context) -> Graph:
    return graph.rewritten(_absorbed)
