"""Put a graph in canonical form, so that equal maths gives equal kernels however it is spelled.

Every rule keeps every bit, the sign of zero included. Only a NaN's payload may change. So `x / y`
and `x * (1 / y)` stay apart unless y is a power of two, and so do `-(a - b)` and `b - a`.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from fusewright.ir.builder import Builder, broadcast_shape
from fusewright.ir.dtypes import BOOL, E5M2, F32, I32, I64
from fusewright.ir.graph import Graph, Node
from fusewright.ir.ops import COMMUTATIVE, POINTWISE, VIEWS
from fusewright.passes.context import Context
from fusewright.passes.patterns import Apply, Rewriter, Rule, Variable


def _float_constant(node: Node) -> float:
    """Its value, or NaN for a node that is no float constant."""
    return node.attrs["value"] if node.op == "const" and node.dtype == F32 else math.nan


def _is_negative(node: Node) -> bool:
    value = _float_constant(node)
    return not math.isnan(value) and math.copysign(1, value) < 0


def _has_exact_reciprocal(node: Node) -> bool:
    mantissa, exponent = math.frexp(_float_constant(node))
    return mantissa == 0.5 and -125 <= exponent <= 127


def _is_widened(node: Node) -> bool:
    """Whether it is a cast that keeps every value, and after which a cast rounds as without it."""
    if node.op != "cast":
        return False
    source = node.operand.dtype
    if source == BOOL:
        return node.dtype in (F32, I32, I64)
    # An infinity in E5M2 saturates when it is cast back, so that round trip is not the identity.
    return node.dtype == source.wide and source != E5M2


a, b, x, y, condition = (Variable() for _ in range(5))
negative = Variable(_is_negative)
power_of_two = Variable(_has_exact_reciprocal)
not_negated = Variable(lambda node: node.op != "neg")
real = Variable(lambda node: node.dtype == F32)
i, j = (Variable(lambda node: node.dtype.kind == "int") for _ in range(2))

select, cast, exp, exp2, absolute = (
    partial(Apply, op) for op in ("select", "cast", "exp", "exp2", "abs")
)
eq, ne, lt, le, maximum, minimum = (
    partial(Apply, op) for op in ("eq", "ne", "lt", "le", "max", "min")
)

_SIGNS = [
    # Signs move out of products, and are absorbed by the next sum or difference.
    Rule(-Apply("neg", a), a),
    Rule(-a * b, -(a * b)),
    Rule(-a / b, -(a / b)),
    Rule(a / -b, -(a / b)),
    Rule(a * negative, -(a * -negative)),
    Rule(a / negative, -(a / -negative)),
    Rule(negative / a, -(-negative / a)),
    Rule(i * -1, -i),
    Rule(not_negated + -b, not_negated - b),
    Rule(a - -b, a + b),
    Rule(-a - b, -a + -b),
    Rule(a + negative, a - -negative),
    Rule(a - negative, a + -negative),
    Rule(absolute(-a), absolute(a)),
    Rule(absolute(absolute(a)), absolute(a)),
    Rule(absolute(a) * absolute(a), a * a),
]

_ZEROS = [
    # These hold only where a zero has no sign, or where its sign cannot be seen.
    Rule(a - 0, a),
    Rule(i + 0, i),
    Rule(Apply("sub", 0, i), -i),
    Rule(-(i - j), j - i),
    *(Rule(f(-(a - b)), f(b - a)) for f in (exp, exp2)),
    *(Rule(f(Apply("sub", 0, a)), f(-a)) for f in (exp, exp2)),
]

_ARITHMETIC = [
    Rule(a / power_of_two, a * (1 / power_of_two)),
    Rule(real + real, real * 2),
    Rule(maximum(a, a), a),
    Rule(minimum(a, a), a),
]

_CONDITIONS = [
    # PyTorch's decomposition of ReLU.
    Rule(select(le(a, 0), 0, a), maximum(a, 0)),
    Rule(~Apply("invert", a), a),
    Rule(~eq(a, b), ne(a, b)),
    Rule(~ne(a, b), eq(a, b)),
    # For floats these two would be wrong at NaN.
    Rule(~lt(i, j), le(j, i)),
    Rule(~le(i, j), lt(j, i)),
    Rule(select(~condition, x, y), select(condition, y, x)),
    Rule(select(ne(a, b), x, y), select(eq(a, b), y, x)),
    Rule(select(le(i, j), x, y), select(lt(j, i), y, x)),
    Rule(select(condition, x, x), x),
    Rule(select(condition, 1, 0), cast(condition)),
    Rule(select(condition, 0, 1), cast(~condition)),
]


class _Canonical(Rewriter):
    """The rules, after three rewrites that hold for a whole class of ops or constants."""

    def rewrite(self, node: Node) -> Node:
        build = Builder(node.origin)
        if node.op == "neg" and node.dtype == F32 and node.operand.op == "const":
            return build.const(-node.operand.attrs["value"])
        if node.op == "cast" and _is_widened(node.operand):
            node = replace(node, operands=node.operand.operands)
        computes = node.op in POINTWISE and node.dtype == node.dtype.wide
        if computes and any(x.op == "broadcast" for x in node.operands):
            # Arithmetic broadcasts by itself, so an explicit broadcast moves after it.
            operands = tuple(x.operand if x.op == "broadcast" else x for x in node.operands)
            shape = broadcast_shape([x.shape for x in operands])
            assert shape is not None
            inner = self.rewrite(replace(node, operands=operands, shape=shape))
            return super().rewrite(build.broadcast(inner, node.shape))
        return super().rewrite(node)


_REWRITER = _Canonical([*_SIGNS, *_ZEROS, *_ARITHMETIC, *_CONDITIONS])


def _operand_order(graph: Graph) -> dict[Node, tuple[Any, ...]]:
    """A sort key for each node, which depends on what it computes and not on how it was written.

    The operand with the longer chain of arithmetic comes first, which keeps fewer values live, and
    constants come last. Other ties go to the structure: nodes of one height are ranked by their
    op, their attributes and their operands' ranks. So the layers of a model are ordered alike.
    """
    height: dict[Node, int] = {}
    levels = defaultdict(list)
    for node in graph.nodes:
        height[node] = 1 + max((height[x] for x in node.operands), default=-1)
        levels[height[node]].append(node)

    position = {node: number for number, node in enumerate(graph.inputs)}
    rank: dict[Node, tuple[int, int]] = {}
    chain: dict[Node, int] = {}

    def structure(node: Node) -> tuple[Any, ...]:
        operands = [rank[x] for x in node.operands]
        if node.op in COMMUTATIVE:
            operands.sort()
        attrs = repr(sorted(node.attrs.items()))
        return position.get(node, len(position)), node.op, operands, attrs, node.type

    for level in sorted(levels):
        structures = {node: structure(node) for node in levels[level]}
        ordered = sorted(structures, key=structures.__getitem__)
        for number, (_, equal) in enumerate(itertools.groupby(ordered, structures.__getitem__)):
            rank.update(dict.fromkeys(equal, (level, number)))
        for node in ordered:
            chain[node] = max((chain[x] for x in node.operands), default=0)
            if node.operands and node.op not in VIEWS and node.op not in ("cast", "bitcast"):
                chain[node] += 1
    return {n: (n.op == "const", -chain[n], -len(n.shape), rank[n]) for n in rank}


def _with_operands_ordered(graph: Graph) -> Graph:
    order = _operand_order(graph)
    return graph.substituted(
        {
            node: replace(node, operands=node.operands[::-1])
            for node in order
            if node.op in COMMUTATIVE and order[node.operands[1]] < order[node.operands[0]]
        }
    )


def canonicalize(graph: Graph, context: Context) -> Graph:
    # Ordering first merges a * b with b * a, for the rules in which a variable repeats.
    rewritten = _with_operands_ordered(graph).rewritten(_REWRITER.rewrite)
    return _with_operands_ordered(rewritten)
