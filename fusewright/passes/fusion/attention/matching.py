"""Find `exp(scores - max(scores)).to(dtype) @ values`, and make it one product.

Two ops exist only during fusion. `scores` is a matmul whose result stays in the kernel. `attention`
takes scores, values and each row's range of keys. Its `part` is "values" for the product. For "max"
and "sum" it is that statistic of the row, repeated for every feature of the values.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import BF16, F16, F32
from fusewright.ir.graph import Graph, Node, postorder
from fusewright.passes.fusion.attention.key_ranges import with_key_range
from fusewright.passes.nodes import elementwise_operands, reduces_rows
from fusewright.passes.rounded_rows import rounded_rows

_NEEDS_FLAG = (
    "an attention kernel rounds its weights before it divides them. With `reassociate=True`, this "
    "attention is one kernel and stores no scores"
)
_USED_ELSEWHERE = "the scores or the weights of this attention have other users"


class _Softmax(NamedTuple):
    weights: Node
    scores: Node
    maximum: Node


def _softmax_of(weights: Node) -> _Softmax | None:
    """The shift is the row's maximum, or 0 in place of a maximum of -inf."""
    if weights.op != "exp" or weights.operand.op != "sub":
        return None
    scores, shift = weights.operand.operands
    if shift.op == "select":
        is_empty, zero, shift = shift.operands
        limits = [x.attrs.get("value") for x in (zero, *is_empty.operands[1:])]
        if is_empty.op != "eq" or is_empty.operands[0] is not shift or limits != [0, -math.inf]:
            return None
    if shift.op != "reshape" or shift.shape != (*scores.shape[:-1], 1):
        return None
    is_maximum = reduces_rows(shift.operand, "max", scores)
    return _Softmax(weights, scores, shift.operand) if is_maximum else None


def _scoring(scores: Node, op: str = "matmul") -> tuple[list[Node], list[Node]]:
    """The products of queries and keys, and all the work from those up to `scores`."""
    count, products, work = sizes.product(scores.shape), [], dict[Node, None]()
    for node in postorder([scores], elementwise_operands):
        plain = node.op == op and all(x.dtype in (BF16, F16) for x in node.operands)
        if plain and sizes.product(node.shape) == count:
            products.append(node)
        if node in products or any(x in work for x in elementwise_operands(node)):
            work[node] = None
    return products, list(work)


def is_scores(node: Node) -> bool:
    """Whether it follows element by element from products of queries and keys."""
    return node.dtype == F32 and bool(_scoring(node)[0])


def _kept_inside(scores: Node) -> Node:
    """With the op `scores` in place of each product of queries and keys."""
    products, work = _scoring(scores)
    made = {product: replace(product, op="scores") for product in products}
    for node in work:
        if node not in made:
            made[node] = replace(node, operands=tuple(made.get(x, x) for x in node.operands))
    return made.get(scores, scores)


class _Match(NamedTuple):
    product: Node
    scores: Node
    products: list[Node]
    replacements: dict[Node, Node]
    objection: str | None


def _match(graph: Graph, product: Node, sums: dict[Node, Node], reassociate: bool) -> _Match | None:
    if product.op != "matmul" or len(product.operands) != 2:
        return None
    a, values = product.operands
    if (rounded := rounded_rows(a)) is None or a.dtype != values.dtype:
        return None
    weights = folded(rounded.source)
    candidates = weights.operands if weights.op in ("mul", "div") else [weights]
    softmax = next(filter(None, map(_softmax_of, candidates)), None)
    products, work = _scoring(softmax.scores) if softmax else ([], [])
    if softmax is None or not products or product.shape[:-1] != a.shape[:-1]:
        return None

    build = Builder(product.origin)
    ranged = with_key_range(softmax.scores, reassociate)
    scores, first, end = (rounded.rearranged(build, x) for x in ranged)
    operands = _kept_inside(scores), values, first, end
    attention = build.node("attention", operands, product.dtype, product.shape, part="values")
    statistics = {"max": softmax.maximum, "sum": sums.get(softmax.weights)}
    replacements = {product: attention}
    for part, node in statistics.items():
        if node:
            each = build.unsqueeze(build.reduce("max", replace(attention, attrs={"part": part})))
            replacements[node] = build.reshape(rounded.restored(build, each), node.shape)

    inside = {*work, softmax.weights.operand, softmax.weights, rounded.source, *rounded.steps}
    uses = Counter(x for user in {*inside, *replacements} for x in user.operands)
    objection = None
    if not reassociate and (weights is not softmax.weights or "online" not in product.attrs):
        objection = _NEEDS_FLAG
    elif weights is not softmax.weights or any(uses[x] != graph.uses[x] for x in inside):
        objection = _USED_ELSEWHERE
    return _Match(product, softmax.scores, products, replacements, objection)


def _matches(graph: Graph, reassociate: bool) -> Iterator[_Match]:
    nodes = graph.nodes
    reductions = (node for node in nodes if node.op == "reduce")
    sums = {node.operand: node for node in reductions if reduces_rows(node, "sum", node.operand)}
    return filter(None, (_match(graph, node, sums, reassociate) for node in nodes))


def attended_scores(graph: Graph) -> list[Node]:
    """The scores that need not be stored, given `reassociate` and a backend with the skeleton."""
    return [found.scores for found in _matches(graph, True) if found.objection is None]


def with_attention(
    graph: Graph, reassociate: bool, objection_to: Callable[[Node, Sequence[Node]], str | None]
) -> tuple[Graph, dict[Node, str]]:
    """Also returns the products of queries and keys that stay, each with the reason."""
    replacements: dict[Node, Node] = {}
    declined: dict[Node, str] = {}
    for found in _matches(graph, reassociate):
        attention = found.replacements[found.product]
        _, work = _scoring(attention.operands[0], "scores")
        if objection := objection_to(attention, work) or found.objection:
            declined |= dict.fromkeys(found.products, objection)
        else:
            replacements |= found.replacements
    return graph.substituted(replacements), declined
