"""Merge equal nodes, drop dead ones, and apply the folds in each op's definition."""

from __future__ import annotations

from fusewright.ir.definitions import folded
from fusewright.ir.graph import Graph
from fusewright.passes.context import Context


def simplify(graph: Graph, context: Context) -> Graph:
    return graph.rewritten(folded)
