"""Sums of matmuls, such as a LoRA layer's, as one product for one set of accumulators.

The op `matmul_sum` exists only during fusion. Its operands are the A and the B of each matmul in
turn. With the attribute `factor`, that scalar multiplies the first of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.ir.dtypes import BF16, F16, F32
from fusewright.ir.graph import Graph, Node

PRODUCTS = frozenset({"matmul", "matmul_sum", "attention"})
_MOST_PRODUCTS = 4
_LEAST_FACTOR = 2.0**-20
"""Constants beyond this or its reciprocal stay where they are, as moving them could overflow."""


class _Addend(NamedTuple):
    value: Node
    negated: bool


class _Term(NamedTuple):
    addend: _Addend
    matmul: Node
    constant: float
    scalar: Node | None
    """The addend is the matmul times `constant`, and times this scalar argument."""


def operand_pairs(product: Node) -> list[tuple[Node, Node]]:
    """The A and the B of each matmul in a product."""
    operands = product.operands if product.op == "matmul_sum" else product.operands[:2]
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
    """The addend as a plain 16-bit matmul that has no other user, perhaps times some numbers."""
    node, constant, scalar = addend.value, -1.0 if addend.negated else 1.0, None
    while node.op in ("mul", "div", "neg") and uses[node] == 1:
        x, by = (node.operand, _constant(-1.0)) if node.op == "neg" else node.operands
        if node.op == "mul" and x.op in ("const", "scalar"):
            x, by = by, x
        if by.op == "const" and _LEAST_FACTOR < abs(by.attrs["value"]) < 1 / _LEAST_FACTOR:
            constant *= 1 / by.attrs["value"] if node.op == "div" else by.attrs["value"]
        elif by.op == "scalar" and node.op == "mul" and scalar is None:
            scalar = by
        else:
            return None
        node = x
    if node.op != "matmul" or uses[node] > 1 or node.shape != total.shape or node.operands[2:]:
        return None
    plain = all(operand.dtype in (BF16, F16) for operand in node.operands)
    moderate = _LEAST_FACTOR < abs(constant) < 1 / _LEAST_FACTOR
    return _Term(addend, node, constant, scalar) if plain and moderate else None


def _terms(addends: list[_Addend], total: Node, uses: Mapping[Node, int]) -> list[_Term]:
    """The matmuls that can share accumulators. All but the first have the same constant."""
    terms = [term for addend in addends if (term := _term(addend, total, uses))]
    terms = [t for t in terms if t.matmul.operands[0].dtype == terms[0].matmul.operands[0].dtype]
    constants = Counter(term.constant for term in terms if term.scalar is None)
    if not constants:
        return []
    common = max(constants, key=lambda constant: (constants[constant], constant == 1))
    plain = [t for t in terms if t.scalar is None and t.constant == common]
    # A factor is one number, so it cannot be a scalar argument and a constant at once.
    scaled = [t for t in terms if (t.scalar is None) != (t.constant == common)]
    return [*scaled[:1], *plain][:_MOST_PRODUCTS]


def _constant(value: float) -> Node:
    return Node("const", (), F32, attrs={"value": float(np.float32(value))})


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
        first, common = terms[0], terms[-1].constant
        attrs = {}
        if first.scalar or first.constant != common:
            attrs["factor"] = first.scalar or _constant(first.constant / common)
        result = replace(total, op="matmul_sum", operands=operands, attrs=attrs)
        if objection := objection_to(result):
            declined |= {term.matmul: objection for term in terms}
            continue
        if common != 1:
            result = replace(total, op="mul", operands=(result, _constant(common)))
        taken = {term.addend for term in terms}
        for value, negated in (addend for addend in addends if addend not in taken):
            result = replace(total, op="sub" if negated else "add", operands=(result, value))
        replacements[total] = result
    return graph.substituted(replacements), declined
