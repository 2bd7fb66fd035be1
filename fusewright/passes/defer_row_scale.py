"""With `reassociate`: scale a matmul's rows after it, so that it need not wait for a norm.

round(x * r * w) @ b becomes (round(x * w) @ b) * r, where r is one value for each row.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from fusewright.ir.dtypes import BF16, F16, F32
from fusewright.ir.graph import Graph, Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.passes.context import Context


def _factors(node: Node, uses: Counter[Node]) -> list[Node]:
    """Of a product whose partial products nothing else needs."""
    found, pending = [], [node]
    while pending:
        node = pending.pop()
        if node.op == "mul" and uses[node] == 1:
            pending += reversed(node.operands)
        else:
            found.append(node)
    return found


def _is_statistic(node: Node) -> bool:
    """Whether it is one value a row that comes from a reduction."""
    if node.shape[-1:] != (1,):
        return False
    made_of = postorder([node], lambda n: n.operands if n.op in POINTWISE | VIEWS else ())
    return any(source.op == "reduce" for source in made_of)


def _product(factors: list[Node], like: Node) -> Node:
    """`like` has the shape of the first factor, against which all others broadcast."""
    return reduce(lambda x, y: Node("mul", (x, y), F32, like.shape, {}, like.origin), factors)


def defer_row_scale(graph: Graph, context: Context) -> Graph:
    if not context.reassociate:
        return graph
    uses = graph.uses
    as_rows = Counter(node.operands[0] for node in graph.nodes if node.op == "matmul")

    def deferred(matmul: Node, made: Mapping[Node, Node]) -> Node | None:
        if matmul.op != "matmul":
            return None
        # Outside its groups a matmul gives zeros, whatever those rows' scales are.
        a, b, *offsets = matmul.operands
        rounded = a.op == "cast" and a.dtype in (BF16, F16) and a.operand.dtype == F32
        if offsets or not rounded or uses[a] != as_rows[a]:
            return None
        first, *others = sorted(_factors(a.operand, uses), key=lambda x: x.shape != a.shape)
        early, late = [made[first]], list[Node]()
        for factor in others:
            (late if _is_statistic(factor) else early).append(made[factor])
        if not late or first.shape != a.shape:
            return None
        rows = replace(a, operands=(_product(early, a),))
        return _product([replace(matmul, operands=(rows, made[b])), *late], matmul)

    return graph.replacing(deferred)
