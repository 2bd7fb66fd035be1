"""Keep a region from storing a wide tensor of which a gather takes only a few elements.

A cross-entropy picks one element from each row of an fp32 log-softmax. The gather stays with
Inductor, which checks its indices. It gets its own copy of the elementwise work that leads to it,
and computes that for the picked elements alone.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from fusewright.integrations.inductor.nodes import (
    aten,
    before_writes,
    byte_count,
    element_count,
    is_elementwise,
)

_GATHERS = aten.gather.default, aten.index.Tensor


def _worth_copying(table: Node) -> list[Node]:
    """The work that leads to `table` and is as large, if what it starts from is smaller."""
    work, sources, pending = set[Node](), set[Node](), [table]
    while pending:
        node = pending.pop()
        if not is_elementwise(node) or byte_count(node) < byte_count(table):
            sources.add(node)
        elif node not in work:
            work.add(node)
            pending += node.all_input_nodes
    is_smaller = sum(map(byte_count, sources)) < max(map(byte_count, work), default=0)
    return sorted(work) if is_smaller else []


def _copy_for(gather: Node, work: list[Node]) -> list[Node]:
    copies: dict[Node, Node] = {}
    with gather.graph.inserting_before(gather):
        for node in work:
            copies[node] = gather.graph.node_copy(node, lambda x: copies.get(x, x))
            gather.replace_input_with(node, copies[node])
    return list(copies.values())


def copy_work_for_gathers(graph: Graph) -> set[Node]:
    """Returns the copies, which no region may take."""
    made: set[Node] = set()
    for gather in (node for node in before_writes(graph) if node.target in _GATHERS):
        table = gather.all_input_nodes[0]
        if len(table.users) == 1 and 2 * element_count(gather) <= element_count(table):
            made.update(_copy_for(gather, _worth_copying(table)))
    graph.eliminate_dead_code()
    return made
