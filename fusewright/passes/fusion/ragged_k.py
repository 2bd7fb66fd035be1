"""A matmul that is ragged in K, as two plain ones, for a backend whose mainloop cannot take it.

Each group's part of K is gathered into blocks of one length, with zeros after its end. One matmul
multiplies the blocks, and a second adds up each group's products, which are rounded to 16 bits.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import F32, I64
from fusewright.ir.graph import Graph, Node

_BLOCKS = 64, 256, 1024, 4096


def _decomposed(node: Node) -> Node:
    (a, b, offsets), (groups, m, n), build = node.operands, node.shape, Builder(node.origin)
    op, k, column = build.pointwise, b.shape[0], build.unsqueeze
    long_enough = (x for x in _BLOCKS if sizes.estimate(k) <= 2 * x * sizes.estimate(groups))
    block = next(long_enough, _BLOCKS[-1])
    count, end = sizes.blocks(k, block) + groups, build.size(k)
    marks = op("min", op("max", build.cast(offsets, I64), 0), end)

    def gather(table: Node, index: Node) -> Node:
        return build.node("gather", [table, index], table.dtype, (*index.shape, *table.shape[1:]))

    # Group g has the blocks from `offsets[g] // block + g` on, so no running total is needed.
    firsts = op("add", op("floordiv", marks, block), build.iota(groups + 1))
    later = build.node("slice", [firsts], I64, (groups - 1,), starts=(1,), steps=(1,))
    group = build.reduce("sum", build.cast(op("le", later, column(build.iota(count))), I64))
    skipped = op("mul", op("sub", build.iota(count), gather(firsts, group)), block)
    start, stop = (column(gather(marks, at)) for at in (group, op("add", group, 1)))
    row = op("add", op("add", start, column(skipped)), build.iota(block))
    inside = column(op("bitand", op("le", start, row), op("lt", row, stop)))
    nearest = op("max", op("min", row, op("sub", end, 1)), 0)

    def in_blocks(x: Node) -> Node:
        return build.cast(op("select", inside, build.cast(gather(x, nearest), F32), 0), x.dtype)

    blocks = build.transpose(in_blocks(build.transpose(a))), in_blocks(b)
    partials = build.cast(build.node("matmul", blocks, F32, (count, m, n)), a.dtype)
    owns = build.cast(build.cast(op("eq", column(build.iota(groups)), group), F32), a.dtype)
    total = build.node(
        "matmul", [owns, build.reshape(partials, (count, m * n))], F32, (groups, m * n)
    )
    return build.reshape(total, node.shape)


def with_ragged_k_decomposed(graph: Graph, objection_to: Callable[[Node], str | None]) -> Graph:
    ragged = (node for node in graph.nodes if node.op == "matmul" and "ragged" in node.attrs)
    refused = {node: _decomposed(node) for node in ragged if objection_to(node)}
    return graph.substituted(refused).rewritten(folded) if refused else graph
