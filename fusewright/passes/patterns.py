"""Patterns over Graph nodes, and rewrite rules written with them.

A pattern of a commutative op matches its operands in either order, so no rule has a mirror image.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.graph import Node
from fusewright.ir.ops import COMMUTATIVE

Term: TypeAlias = "Pattern | float"
"""A number stands for a constant of any type that has this value."""


class Pattern:
    def __add__(self, other: Term) -> Apply:
        return Apply("add", self, other)

    def __sub__(self, other: Term) -> Apply:
        return Apply("sub", self, other)

    def __mul__(self, other: Term) -> Apply:
        return Apply("mul", self, other)

    def __truediv__(self, other: Term) -> Apply:
        return Apply("div", self, other)

    def __rtruediv__(self, other: Term) -> Apply:
        return Apply("div", other, self)

    def __neg__(self) -> Apply:
        return Apply("neg", self)

    def __invert__(self) -> Apply:
        return Apply("invert", self)


class Variable(Pattern):
    """Any node that `accepts` is true of. Where a variable repeats, the node must be the same."""

    def __init__(self, accepts: Callable[[Node], bool] = lambda node: True) -> None:
        self.accepts = accepts


class Apply(Pattern):
    """A node of `op` whose operands match these."""

    def __init__(self, op: str, *operands: Term) -> None:
        self.op, self.operands = op, operands


Bindings: TypeAlias = Mapping[Variable, Node]


def _is_constant(node: Node, value: float) -> bool:
    if node.op != "const" or node.attrs["value"] != value:
        return False
    return math.copysign(1, node.attrs["value"]) == math.copysign(1, value)


def _matches(term: Term, node: Node, bound: Bindings) -> Iterator[Bindings]:
    """Each way to extend `bound` so that `term` matches `node`."""
    if isinstance(term, Variable):
        if bound.get(term, node) is node and term.accepts(node):
            yield {**bound, term: node}
    elif isinstance(term, Apply):
        if node.op == term.op:
            yield from _all_match(term.operands, node.operands, bound)
            if node.op in COMMUTATIVE:
                yield from _all_match(term.operands, node.operands[::-1], bound)
    elif not isinstance(term, Pattern) and _is_constant(node, term):
        yield bound


def _all_match(terms: Sequence[Term], nodes: Sequence[Node], bound: Bindings) -> Iterator[Bindings]:
    if not terms:
        yield bound
        return
    for extended in _matches(terms[0], nodes[0], bound):
        yield from _all_match(terms[1:], nodes[1:], extended)


def match(pattern: Pattern, node: Node) -> Bindings | None:
    return next(_matches(pattern, node, {}), None)


@dataclass(frozen=True)
class Rule:
    """The replacement is made of pointwise ops. A cast in it is to the matched node's type."""

    pattern: Apply
    replacement: Pattern


class Rewriter:
    """Applies the first rule that matches, and goes on until none does."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            self._rules[rule.pattern.op].append(rule)

    def rewrite(self, node: Node) -> Node:
        """The operands of `node` must have been rewritten already."""
        node = folded(node)
        for rule in self._rules.get(node.op, ()):
            if (bound := match(rule.pattern, node)) is not None:
                result = self._instantiate(rule.replacement, bound, node)
                return Builder(node.origin).broadcast(result, node.shape)
        return node

    def _instantiate(self, pattern: Pattern, bound: Bindings, matched: Node) -> Node:
        if isinstance(pattern, Variable):
            return bound[pattern]
        assert isinstance(pattern, Apply)
        build = Builder(matched.origin)
        operands = [
            self._instantiate(term, bound, matched) if isinstance(term, Pattern) else term
            for term in pattern.operands
        ]
        if pattern.op == "cast":
            assert isinstance(operands[0], Node)
            return self.rewrite(build.cast(operands[0], matched.dtype))
        return self.rewrite(build.pointwise(pattern.op, *operands))
