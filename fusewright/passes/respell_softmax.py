"""With `reassociate`: write a softmax of scores in the one form that an attention kernel computes.

However scores `s` are shifted, exponentiated and scaled by values for each row, the result is
`exp(s - max(s))` times its own value at the row's best key, which is called its *peak* here. So its
sum and its product with values follow from the kernel's own, and the rest is work for each row.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Graph, Node
from fusewright.passes.context import Context
from fusewright.passes.fusion.attention.choices import constant
from fusewright.passes.fusion.attention.matching import attended_scores, is_scores
from fusewright.passes.nodes import is_per_row, reduces_rows, with_operands
from fusewright.passes.rounded_rows import RoundedRows, rounded_rows

_POWERS = "exp", "exp2"


class _Form(NamedTuple):
    """A value that follows from the scores."""

    peak: Node
    power: str | None = None
    """The exponential that it has been through."""
    sink: Node | None = None
    """Its one further column, if the scores were joined to one."""

    def through(self, node: Node, x: Node) -> _Form:
        """The form of `node`, whose operand `x` has this form."""

        def at(column: Node) -> Node:
            return with_operands(node, tuple(column if y is x else y for y in node.operands))

        power = node.op if node.op in _POWERS else self.power
        return _Form(at(self.peak), power, self.sink and at(self.sink))


def _without_sink(logits: Node) -> tuple[Node, Node | None]:
    if logits.op == "concat" and logits.attrs["axis"] == len(logits.shape) - 1:
        match sorted(logits.operands, key=is_per_row):
            case [scores, sink] if is_per_row(sink):
                return scores, sink
    return logits, None


class _Softmax:
    def __init__(self, logits: Node, users: Mapping[Node, Sequence[Node]]) -> None:
        self.logits, self.users, self.build = logits, users, Builder(logits.origin)
        self.scores, sink = _without_sink(logits)
        self.top = self._of_rows("max", self.scores)
        self.forms = {logits: _Form(self.top, sink=sink)}
        pending = [logits]
        while pending:
            x = pending.pop()
            for node in users[x]:
                if node not in self.forms and (form := self._form(node, x)):
                    self.forms[node] = form
                    pending.append(node)

    def _of_rows(self, kind: str, x: Node) -> Node:
        return self.build.unsqueeze(self.build.reduce(kind, x))

    def _form(self, node: Node, x: Node) -> _Form | None:
        form = self.forms[x]
        if node.op == "slice" and form.sink:
            drops_sink = folded(replace(node, operands=(self.logits,))) is self.scores
            return form._replace(sink=None) if drops_sink else None
        if node.shape != x.shape or node.dtype != F32:
            return None
        if node.op == "select":
            return self._zeroed(node, x) if form.power and x in node.operands[1:] else None
        either_side, first = (("mul",), ("div",)) if form.power else (("add",), ("sub", *_POWERS))
        fits = node.op in either_side or (node.op in first and node.operands[0] is x)
        varying = [y for y in node.operands if not is_per_row(y)]
        return form.through(node, x) if fits and varying == [x] else None

    def _zeroed(self, select: Node, x: Node) -> _Form | None:
        """The ways in which plain code gives zeros for a row that has no key."""
        form, op = self.forms[x], self.build.pointwise
        condition, *branches = select.operands
        other = 1 - branches.index(x)
        compares = condition.op == "eq" and condition.operands[0] in self.forms
        # `nan_to_num` also replaces infinite weights, whose product would overflow anyway.
        if compares and other == 0 and constant(condition.operands[1]) in (math.inf, -math.inf):
            return form
        if constant(branches[other]) != 0:
            return None
        if is_per_row(condition):
            return form.through(select, x)
        if form.sink:
            return None
        if compares and other == 1 and condition.operands == (x, x):
            return form._replace(peak=op("select", op("eq", form.peak, form.peak), form.peak, 0))
        mask, *masked = self.scores.operands
        is_same_mask = self.scores.op == "select" and mask is condition
        if is_same_mask and constant(masked[other]) == -math.inf:
            return form._replace(peak=op("select", op("eq", self.top, -math.inf), 0, form.peak))
        return None

    def replacements(self, product: Node, a: RoundedRows) -> dict[Node, Node]:
        """For the product of these weights with values, and for the rows' maxima and sums."""
        build, op, found = self.build, self.build.pointwise, {}
        scores, top, (peak, power, _) = self.scores, self.top, self.forms[a.source]
        if power == "exp2":
            scores = op("mul", scores, math.log(2))
            top = self._of_rows("max", scores)
            found[self.top] = op("div", top, math.log(2))
        shift = op("select", op("eq", top, -math.inf), 0, top)
        weights = op("exp", op("sub", scores, shift))

        for x, form in self.forms.items():
            kind, join = ("sum", "add") if form.power else ("max", "max")
            for node in self.users[x]:
                if reduces_rows(node, kind, x) and form.power in (None, power):
                    value = form.peak
                    if form.power:
                        value = op("mul", self._of_rows("sum", weights), value)
                    value = op(join, value, form.sink) if form.sink else value
                    found[node] = build.reshape(value, node.shape)

        sums = replace(product, operands=(a.of(weights), product.operands[1]))
        peak = a.rearranged(build, peak)
        # A row that the code makes zero may have NaN in its sums.
        found[product] = op("select", op("eq", peak, 0), 0, op("mul", sums, peak))
        return found


def respell_softmax(graph: Graph, context: Context) -> Graph:
    if not context.reassociate:
        return graph
    nodes, users, products = graph.nodes, defaultdict(list), {}
    for node in nodes:
        for x in node.operands:
            users[x].append(node)
        is_plain = node.op == "matmul" and len(node.operands) == 2
        if is_plain and (a := rounded_rows(node.operands[0])):
            products[a.source] = node, a

    attended, seen = attended_scores(graph), set[Node]()
    replacements: dict[Node, Node] = {}
    for node in nodes:
        starts = node.op in _POWERS or (
            node.op == "reduce" and reduces_rows(node, "max", node.operand)
        )
        if not starts or node.operand in seen or not is_scores(_without_sink(node.operand)[0]):
            continue
        softmax = _Softmax(node.operand, users)
        seen.update(softmax.forms)
        weights = [x for x, form in softmax.forms.items() if form.power and not form.sink]
        used = [products[x] for x in weights if x in products]
        if len(used) == 1 and softmax.scores not in attended:
            found = softmax.replacements(*used[0])
            # If the scores have other users they are stored anyway, and nothing is won.
            if len(attended_scores(graph.substituted(found))) > len(attended):
                replacements |= found
    return graph.substituted(replacements).rewritten(folded) if replacements else graph
