"""Gradients that a library function states for itself, where its arithmetic would give poor ones.

Only a trace for training records them. It wraps the value in a *mark*: a reshape that changes
nothing, and carries the rule as an attribute. Marks are dropped once the trace is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.frontend import build
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.mutation import Place
from fusewright.ir.graph import Node

_RULE = "gradient"


class Edge(NamedTuple):
    """The way from a value's cotangent to its share of the cotangent of `source`.

    That share may still have the axes along which `source` was broadcast.
    """

    source: Node
    backward: Callable[[Node], Node]


class Rule(NamedTuple):
    edges: Sequence[Edge]
    refusal: str | None = None
    """If set, a backward pass that reaches the value is an error, and this is why."""


def is_training() -> bool:
    active = ACTIVE.get()
    return active is not None and active.is_training


def _marked(value: Node, rule: Rule) -> Node:
    return build.node("reshape", [value], value.dtype, value.shape, **{_RULE: rule})


def with_edges(value: Node, *edges: Edge) -> Node:
    return _marked(value, Rule(edges)) if is_training() else value


def with_gradient_of(value: Node, surrogate: Callable[[], Node]) -> Node:
    """`value`, which is differentiated as if it were the surrogate."""
    return with_edges(value, Edge(surrogate(), lambda g: g)) if is_training() else value


def refused(value: Node, reason: str, *sources: Node) -> Node:
    """`value`, through which a backward pass is an error if any of `sources` needs a gradient."""
    edges = tuple(Edge(source, lambda g: g) for source in sources)
    return _marked(value, Rule(edges, reason)) if is_training() else value


def detached(place: Place) -> Place:
    """A view of `place` that stops gradients."""
    return place.through(_marked(place.node, Rule(()))) if is_training() else place


def as_recorded(place: Place) -> Place:
    """`place`, which is detached if it is made under the function's own `torch.no_grad()`."""
    active = ACTIVE.get()
    return detached(place) if active and not active.records_gradients else place


def rule_of(node: Node) -> Rule | None:
    return node.attrs.get(_RULE)
