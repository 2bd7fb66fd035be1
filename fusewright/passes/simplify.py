"""Merge equal nodes, drop dead ones, and apply the folds in each op's definition.

A sum of a one-hot row is folded too, which takes a look at more than one op.
"""

from __future__ import annotations

from fusewright.ir.definitions import folded
from fusewright.ir.graph import Graph
from fusewright.passes.context import Context
from fusewright.passes.split_exponentials.one_hot import one_hot_sum


def simplify(graph: Graph, context: Context) -> Graph:
    return graph.rewritten(lambda node: folded(one_hot_sum(node) or node))
