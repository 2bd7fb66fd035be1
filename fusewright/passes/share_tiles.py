"""Compute a matmul's operand in the epilogue of another GEMM that loads the same tiles anyway.

The backward pass of an MLP needs the activation again, for the gradient of the second weights. The
GEMM that applies the activation's derivative has its inputs at hand, which saves reading them.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.passes.context import Context
from fusewright.passes.nodes import peel_views


def _tiles(root: Node) -> list[Node]:
    """`root`, and the values of its shape from which it follows element by element."""

    def operands(node: Node) -> Sequence[Node]:
        return [x for x in node.operands if x.shape == node.shape] if node.op in POINTWISE else ()

    return postorder([root], operands)


def share_tiles(graph: Graph, context: Context) -> Graph:
    nodes = graph.nodes
    given: set[Node] = set()
    """The values that follow from the inputs by elementwise work and views alone."""
    product_of: dict[Node, Node] = {}
    hosts: dict[Node, Node] = {}
    """For each given tile that an epilogue computes or loads, the product of that epilogue."""
    for node in nodes:
        is_plain = node.op in POINTWISE or node.op in VIEWS or not node.operands
        alike = [x for x in node.operands if x.shape == node.shape and node.op in POINTWISE]
        if is_plain and given.issuperset(node.operands):
            given.add(node)
        elif node.op == "matmul":
            product_of[node] = node
        elif product := next(filter(None, map(product_of.get, alike)), None):
            product_of[node] = product
            for tile in (
                tile for x in alike if x in given and x not in hosts for tile in _tiles(x)
            ):
                hosts.setdefault(tile, product)

    moved: dict[Node, Node] = {}

    def needs(node: Node) -> Sequence[Node]:
        return (*node.operands, moved[node]) if node in moved else node.operands

    operands = (x for node in nodes if node.op == "matmul" for x in node.operands[:2])
    for operand, _ in map(peel_views, operands):
        if operand in given and operand.op == "cast" and operand.operand.op in POINTWISE:
            host = next(filter(None, map(hosts.get, _tiles(operand))), None)
            if host and operand not in postorder([host], needs):
                moved[operand] = host

    def in_epilogue(cast: Node, host: Node) -> Node:
        build = Builder(cast.origin)
        return build.cast(build.after(cast.operand, host), cast.dtype)

    return graph.substituted({cast: in_epilogue(cast, host) for cast, host in moved.items()})
