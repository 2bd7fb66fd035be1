"""With `reassociate`: scale a matmul's rows after it, so that it need not wait for a norm.

round(x * r * w) @ b becomes (round(x * w) @ b) * r, where r is one value for each row.
A division by such a value moves in the same way.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, dependants
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.passes.context import Context
from fusewright.passes.rounded_rows import RoundedRows, rounded_rows


class _Factor(NamedTuple):
    op: str
    """Either "mul" or "div"."""
    value: Node


def _factors(product: Node, uses: Counter[Node]) -> list[_Factor]:
    """The factors and divisors of a product, as far as nothing else uses its partial products."""
    found, pending = [], [_Factor("mul", product)]
    while pending:
        op, node = factor = pending.pop()
        if op == "mul" and node.op in ("mul", "div") and uses[node] == 1:
            pending += [_Factor(node.op, node.operands[1]), _Factor("mul", node.operands[0])]
        else:
            found.append(factor)
    return found


def _row_statistics(nodes: Sequence[Node]) -> set[Node]:
    """The values that follow from a reduction and have one element for each row."""
    elementwise = (node for node in nodes if node.op in POINTWISE or node.op in VIEWS)
    reduced = dependants((node for node in nodes if node.op == "reduce"), elementwise)
    return {node for node in reduced if node.shape[-1:] == (1,)}


def _scaled(build: Builder, x: Node, factors: Sequence[_Factor]) -> Node:
    for op, value in factors:
        x = build.pointwise(op, x, value)
    return x


def _deferred(
    matmul: Node, a: RoundedRows, factors: list[_Factor], statistics: set[Node]
) -> Node | None:
    first = next((f for f in factors if f.op == "mul" and f.value.shape == a.source.shape), None)
    if first is None:
        return None
    factors.remove(first)
    before = [factor for factor in factors if factor.value not in statistics]
    build = Builder(matmul.origin)
    after = [_Factor(op, a.rearranged(build, x)) for op, x in factors if x in statistics]
    if not after:
        return None
    rounded = a.of(_scaled(Builder(a.steps[0].origin), first.value, before))
    return _scaled(build, replace(matmul, operands=(rounded, matmul.operands[1])), after)


def defer_row_scale(graph: Graph, context: Context) -> Graph:
    if not context.reassociate:
        return graph
    nodes = graph.nodes
    statistics = _row_statistics(nodes)
    matmuls = [node for node in nodes if node.op == "matmul"]
    uses_as_a = Counter(matmul.operands[0] for matmul in matmuls)
    replacements = {}
    for matmul in matmuls:
        given, _, *offsets = matmul.operands
        # Outside its groups a grouped matmul gives zeros, whatever those rows' scales are.
        a = None if offsets else rounded_rows(given)
        if a is None or any(graph.uses[x] != (uses_as_a[x] or 1) for x in a.steps):
            continue
        if deferred := _deferred(matmul, a, _factors(a.source, graph.uses), statistics):
            replacements[matmul] = deferred
    return graph.substituted(replacements)
