"""One definition for each op of the Graph: its type rule, its folds, and a view's index rule.

To add an op, define it in the module of its kind and give it a meaning in `backends/reference`.
"""

from __future__ import annotations

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import (  # noqa: F401 (importing a module registers its ops)
    composites,
    movement,
    pointwise,
    reductions,
    sources,
    views,
)
from fusewright.ir.definitions.base import DEFINITIONS, Composite, View
from fusewright.ir.graph import Graph, Node
from fusewright.ir.invalid import InvalidIR, require


def check_node(node: Node) -> None:
    """Raise `InvalidIR` unless the node follows the type rule of its op."""
    require(node.op in DEFINITIONS, "there is no such op", node)
    definition = DEFINITIONS[node.op]
    if definition.keeps_type:
        require(all(x.dtype == node.dtype for x in node.operands), "must keep the type", node)
    try:
        definition.check(node, *node.operands, **node.attrs)
    except TypeError:
        raise InvalidIR("has the wrong operands or attributes", node) from None


def first_version(node: Node) -> int:
    """The oldest version of the Graph text that can hold the node."""
    return DEFINITIONS[node.op].first_version(node) if node.op in DEFINITIONS else 1


def folded(node: Node) -> Node:
    """The simplest node with the same bits. Its operands must be folded already."""
    while (simpler := DEFINITIONS[node.op].fold(node)) is not None:
        node = simpler
    return node


def view_of_broadcast(view: Node, x: Node) -> Node:
    """`view` applied to `x`, which broadcasts against its operand. See `View.of_broadcast`."""
    definition = DEFINITIONS[view.op]
    assert isinstance(definition, View)
    if not x.shape:
        return x
    leading = (1,) * (len(view.operand.shape) - len(x.shape))
    aligned = Builder(view.origin).reshape(x, (*leading, *x.shape))
    return folded(definition.of_broadcast(view, folded(aligned)))


def inline(node: Node) -> Node:
    """The definition of a composite over the primitives. Any other node is returned as it is."""
    definition = DEFINITIONS[node.op]
    return definition.inline(node) if isinstance(definition, Composite) else node


def inlined(graph: Graph) -> Graph:
    """The graph with primitives in place of its composites."""
    if not any(isinstance(DEFINITIONS[node.op], Composite) for node in graph.nodes):
        return graph
    return graph.rewritten(inline).rewritten(folded)
