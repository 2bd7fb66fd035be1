"""Sums of matmuls, such as a LoRA layer's, as one product for one set of accumulators.

The op `matmul_sum` exists only during fusion. Its operands are the A and the B of each matmul in
turn. With the attribute `factor`, that scalar multiplies the first of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.dtypes import BF16, F16, F32
from fusewright.ir.graph import Graph, Node

PRODUCTS = frozenset({"matmul", "matmul_sum"})
MOST_PRODUCTS = 4


class _Addend(NamedTuple):
    value: Node
    negated: bool


class _Term(NamedTuple):
    addend: _Addend
    matmul: Node
    factor: Node | None


def operand_pairs(product: Node) -> list[tuple[Node, Node]]:
    """The A and the B of each matmul in a product."""
    operands = product.operands[:2] if product.op == "matmul" else product.operands
    return list(zip(operands[::2], operands[1::2], strict=True))


def _is_inner_sum(node: Node, outer: Node, uses: Mapping[Node, int]) -> bool:
    return node.op in ("add", "sub") and node.shape == outer.shape and uses[node] == 1


def _addends(total: Node, uses: Mapping[Node, int]) -> list[_Addend]:
    found, pending = [], [_Addend(total, False)]
    while pending:
        node, negated = pending.pop()
        if node is total or _is_inner_sum(node, total, uses):
            pending.append(_Addend(node.operands[1], negated != (node.op == "sub")))
            pending.append(_Addend(node.operands[0], negated))
        else:
            found.append(_Addend(node, negated))
    return found


def _term(addend: _Addend, total: Node, uses: Mapping[Node, int]) -> _Term | None:
    """The addend as a plain 16-bit matmul that has no other user, perhaps times a scalar."""
    node, factor = addend.value, None
    if node.op == "mul" and uses[node] == 1:
        node, factor = sorted(node.operands, key=lambda operand: operand.op != "matmul")
    if node.op != "matmul" or uses[node] > 1 or node.shape != total.shape or node.operands[2:]:
        return None
    if any(operand.dtype not in (BF16, F16) for operand in node.operands):
        return None
    if addend.negated and (factor is None or factor.op == "const"):
        factor = Node(
            "const", (), F32, attrs={"value": -(factor.attrs["value"] if factor else 1.0)}
        )
    elif addend.negated or (factor and factor.op not in ("const", "scalar")):
        return None
    return _Term(addend, node, factor)


def _terms(addends: list[_Addend], total: Node, uses: Mapping[Node, int]) -> list[_Term]:
    """The matmuls that can share accumulators, starting with the one that has a factor."""
    terms = [term for addend in addends if (term := _term(addend, total, uses))]
    terms = [t for t in terms if t.matmul.operands[0].dtype == terms[0].matmul.operands[0].dtype]
    scaled, plain = [t for t in terms if t.factor], [t for t in terms if not t.factor]
    return [*scaled[:1], *plain][:MOST_PRODUCTS]


def with_matmul_sums(
    graph: Graph, objection_to: Callable[[Node], str | None]
) -> tuple[Graph, dict[Node, str]]:
    """Turn the matmuls of each sum into one `matmul_sum`, if the backend has a kernel for it.

    Also returns the matmuls of the sums that it has none for, with its objection.
    """
    sums = [node for node in graph.nodes if node.op in ("add", "sub") and node.dtype == F32]
    inner = {x for node in sums for x in node.operands if _is_inner_sum(x, node, graph.uses)}
    replacements: dict[Node, Node] = {}
    declined: dict[Node, str] = {}
    for total in (node for node in sums if node not in inner):
        addends = _addends(total, graph.uses)
        terms = _terms(addends, total, graph.uses)
        # Matmuls of one A are parts of one tile, which loads that A only once.
        if len({term.matmul.operands[0] for term in terms}) < 2:
            continue
        operands = tuple(operand for term in terms for operand in term.matmul.operands)
        attrs = {"factor": terms[0].factor} if terms[0].factor else {}
        result = replace(total, op="matmul_sum", operands=operands, attrs=attrs)
        if objection := objection_to(result):
            declined |= {term.matmul: objection for term in terms}
            continue
        taken = {term.addend for term in terms}
        for value, negated in (addend for addend in addends if addend not in taken):
            result = replace(total, op="sub" if negated else "add", operands=(result, value))
        replacements[total] = result
    return graph.substituted(replacements), declined
