"""Concatenations within a head, such as those of a rotation, which an epilogue selects among."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.graph import Graph, Node, dependants

LONGEST_HEAD = 256
"""Longer runs of columns are not offered to a backend as blocks of a tile."""


def _head_parts(node: Node) -> list[int]:
    """The lengths that `node` joins along a short last axis, if it does so."""
    if node.op != "concat" or node.attrs["axis"] != len(node.shape) - 1:
        return []
    lengths = [length for part in node.operands if isinstance(length := part.shape[-1], int)]
    return lengths if sum(lengths) == node.shape[-1] and sum(lengths) <= LONGEST_HEAD else []


def is_within_a_head(node: Node, product: Node) -> bool:
    """Whether `node` joins the columns of one head, and not whole ranges of the product.

    Two single values of a row, such as its top two, are not the halves of a head.
    """
    lengths = _head_parts(node)
    halves = len(lengths) == 2 and lengths[0] == lengths[1] > 1
    return halves or (bool(lengths) and len(node.shape) > len(product.shape))


def with_halves_joined_first(graph: Graph) -> Graph:
    """`cat([low, high, rest])` as `cat([cat([low, high]), rest])`: a rotation of part of a head."""
    nested: dict[Node, Node] = {}
    nodes = graph.nodes
    after_matmul = dependants((node for node in nodes if node.op == "matmul"), nodes)
    for node in nodes:
        lengths = _head_parts(node) if node in after_matmul else []
        if len(lengths) == 3 and len(set(lengths)) == 2 and lengths[0] != lengths[2]:
            start, parts = 0 if lengths[0] == lengths[1] else 1, node.operands
            shape = (*node.shape[:-1], 2 * lengths[1])
            halves = replace(node, operands=parts[start : start + 2], shape=shape)
            nested[node] = replace(node, operands=(*parts[:start], halves, *parts[start + 2 :]))
    return graph.substituted(nested)
