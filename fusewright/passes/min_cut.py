"""The cheapest values to keep, such that some needed ones follow from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import networkx as nx

from fusewright.ir.graph import Node


def minimum_cut(
    cone: Sequence[Node],
    needed: Iterable[Node],
    sources: Callable[[Node], Sequence[Node]],
    price: Callable[[Node], int | None],
    is_origin: Callable[[Node], bool],
) -> list[Node]:
    """Values that meet every path from an origin to `needed`, in the order of `cone`.

    `cone` lists all that `needed` follow from through `sources`. A value with no price is never
    kept. Of equal cuts this takes the latest, which computes least again.
    """
    # Each value is an edge from its "in" to its "out". An edge with no capacity cannot be cut.
    flow: nx.DiGraph[object] = nx.DiGraph([((node, "out"), "users") for node in needed])
    flow.add_nodes_from(["origins", "users"])
    for node in cone:
        cost = price(node)
        flow.add_edge((node, "in"), (node, "out"), **{} if cost is None else {"capacity": cost})
        flow.add_edges_from(((operand, "out"), (node, "in")) for operand in sources(node))
        if is_origin(node):
            flow.add_edge("origins", (node, "in"))
    _, (before, after) = nx.minimum_cut(flow, "origins", "users", flow_func=nx.flow.dinitz)
    return [node for node in cone if (node, "in") in before and (node, "out") in after]
