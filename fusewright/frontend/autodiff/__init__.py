"""Reverse-mode differentiation of a trace.

It runs as the trace ends, while the sizes are still open. So a rule is ordinary code of the DSL,
and may sort or scatter-add, which needs bounds on sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from fusewright.frontend import build
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.autodiff import matmul, movement, pointwise
from fusewright.frontend.custom_gradients import Edge, Rule, rule_of
from fusewright.frontend.solver import Solver
from fusewright.ir.dtypes import BF16, F16
from fusewright.ir.errors import attributed_to
from fusewright.ir.graph import Graph, Node, postorder
from fusewright.ir.interface import Slot
from fusewright.ir.joint import Joint, unused_name
from fusewright.ir.sizes import Shape

_RULES = {**pointwise.RULES, **movement.RULES, "matmul": matmul.backward}
"""For each op, a function of the solver, a node, the number of an operand and the cotangent."""


def _rule(solver: Solver, node: Node) -> Rule:
    """Integers have no gradient. Their edges only pass a refusal on."""
    if own := rule_of(node):
        return own
    backward = _RULES.get(node.op, pointwise.unchanged)
    edges = [
        Edge(operand, functools.partial(backward, solver, node, number))
        for number, operand in enumerate(node.operands)
    ]
    known = node.op in _RULES or not any(_is_float(node) and _is_float(x) for x in node.operands)
    return Rule(edges, None if known else f"`{node.op}` has no gradient")


def _is_float(node: Node) -> bool:
    return node.dtype.kind == "float"


def _summed_to(solver: Solver, share: Node, shape: Shape) -> Node:
    """`share`, added up along the axes that `shape` was broadcast along."""
    lead = len(share.shape) - len(shape)
    axes = [
        axis
        for axis, size in enumerate(share.shape)
        if axis < lead or solver.resolve(size) != solver.resolve(shape[axis - lead])
    ]
    return build.reshape(solver, build.reduce("sum", share, axes), shape) if axes else share


def _total(solver: Solver, node: Node, shares: Sequence[Node]) -> Node:
    """The shares are added in fp32, and rounded once where the value was rounded."""
    total = functools.reduce(functools.partial(compute, solver, "add"), shares)
    rounds = node.op == "input" or (node.op == "cast" and node.dtype in (F16, BF16))
    return build.cast(total, node.dtype) if rounds else total


def differentiate(
    solver: Solver, forward: Graph, outputs: Mapping[Slot, Node], wanted: Collection[str]
) -> Joint:
    """`outputs` has the final value of each. `wanted` names the arguments that need gradients."""
    rules = functools.cache(functools.partial(_rule, solver))
    order = postorder(outputs.values(), lambda node: [edge.source for edge in rules(node).edges])
    inputs = {node.attrs["name"]: node for node in forward.inputs}
    active = {inputs[name] for name in wanted}
    refused: dict[Node, str] = {}
    for node in order:
        edges, refusal = rules(node)
        is_reached = any(source in active for source, _ in edges)
        if is_reached and _is_float(node):
            active.add(node)
        inherited = (refused[source] for source, _ in edges if source in refused)
        if reason := next(inherited, refusal if is_reached else None):
            refused[node] = reason

    shares: dict[Node, list[Node]] = {}
    cotangents = {}
    for output, node in outputs.items():
        if node not in refused and _is_float(node) and (node in active or output.key in wanted):
            name = unused_name(f"grad_{output.key}", inputs)
            cotangents[output] = build.node("input", (), node.dtype, node.shape, name=name)
            shares.setdefault(node, []).append(cotangents[output])

    totals: dict[Node, Node] = {}
    for node in (node for node in reversed(order) if node in shares):
        with attributed_to(node.origin):
            totals[node] = _total(solver, node, shares[node])
            for source, backward in rules(node).edges:
                if source in active:
                    share = _summed_to(solver, backward(totals[node]), source.shape)
                    shares.setdefault(source, []).append(share)
    gradients = {name: totals[x] for name, x in inputs.items() if name in wanted and x in totals}
    refusals = {output: refused[node] for output, node in outputs.items() if node in refused}
    return Joint(forward, cotangents, gradients, refusals)
