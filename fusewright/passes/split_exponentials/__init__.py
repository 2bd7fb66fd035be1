"""Reduce a GEMM's rows in its epilogue even where the terms need a statistic of the whole row.

In a cross-entropy, exp(y - m) needs the row's maximum m, which is known only after the GEMM. So
the logits y would have to be stored. This pass rewrites each reduction of such *late* values into
reductions that need only y, and a little work on their results:

- `picks` takes a target's column, or the row's extreme, from y, and applies the function after.
- `terms` and `blocks` sum exponentials and differences by blocks, each around a value of its own.
- `argmax` compares the logits with the maximum of their block, in place of their row's.

Picks keep every bit. Sums change in order and in fp32's last bits. No cast is added or moved.
"""

from __future__ import annotations

from collections.abc import Iterator

import networkx as nx

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Graph, Node
from fusewright.passes.context import Context
from fusewright.passes.nodes import with_last
from fusewright.passes.split_exponentials import argmax, blocks, picks
from fusewright.passes.split_exponentials.orientation import oriented
from fusewright.passes.split_exponentials.rows import Dependencies, Row, late_row
from fusewright.passes.split_exponentials.slices import with_rows_sliced_first

_SHORTEST_ROW = 33
"""A shorter row is hardly larger than the partial results that would replace it."""


def _along_last_axis(kind: str, row: Row) -> Node | None:
    """The reduction, with a last axis of size 1."""
    if ties := argmax.by_blocks(kind, row):
        return ties
    if row.terms.dtype != F32:
        return None
    if picked := picks.one_hot(kind, row):
        return picked
    return blocks.sum_by_blocks(row) if kind == "sum" else picks.extreme(kind, row)


def _rewritten(reduce: Node, dependencies: Dependencies) -> dict[Node, Node] | None:
    """The replacements that leave the reduction with no late terms, if there are any."""
    if reduce.op != "reduce":
        return None
    build, terms = Builder(reduce.origin), reduce.operand
    kind, axes = reduce.attrs["kind"], reduce.attrs["axes"]
    for axis in reversed(axes):
        width = terms.shape[axis]
        if isinstance(width, int) and width < _SHORTEST_ROW:
            continue
        others = [other for other in range(len(terms.shape)) if other != axis]
        row = late_row(build, with_last(build, terms, axis), dependencies)
        if row is None or (swaps := oriented(row, dependencies)) is None:
            continue
        if result := _along_last_axis(kind, row):
            swaps |= blocks.extremes_by_blocks(row, result, dependencies)
            result = build.reshape(build.broadcast(result, (*row.shape[:-1], 1)), row.shape[:-1])
            remaining = [others.index(other) for other in axes if other != axis]
            return swaps | {reduce: build.reduce(kind, result, remaining) if remaining else result}
    return None


def _users_of_late_values(graph: Graph, dependencies: Dependencies) -> Iterator[list[Node]]:
    """For each connected set of late values that holds no output: the other nodes that use it."""
    nodes = graph.nodes
    late: nx.Graph[Node] = nx.Graph()
    late.add_nodes_from(node for node in nodes if dependencies.is_late(node))
    users: dict[Node, list[Node]] = {node: [] for node in late}
    for node in nodes:
        for operand in filter(dependencies.is_late, node.operands):
            if node in late and dependencies.gemm(node) == dependencies.gemm(operand):
                late.add_edge(node, operand)
            else:
                users[operand].append(node)
    outputs = set(graph.roots)
    for connected in nx.connected_components(late):
        if outputs.isdisjoint(connected):
            yield [user for node in connected for user in users[node]]


def split_exponentials(graph: Graph, context: Context) -> Graph:
    dependencies = Dependencies()
    graph = with_rows_sliced_first(graph, dependencies)
    replacements: dict[Node, Node] = {}
    for users in _users_of_late_values(graph, dependencies):
        # If one user still needs the late values, the GEMM's result is stored and nothing is won.
        rewritten = [_rewritten(user, dependencies) for user in dict.fromkeys(users)]
        if all(rewritten):
            for found in filter(None, rewritten):
                replacements |= found
    return graph.substituted(replacements).rewritten(folded) if replacements else graph
