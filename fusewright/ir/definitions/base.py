"""What the definition of an op holds, and the table of all definitions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node


class Op:
    """One op of the Graph. Its docstring says what it computes."""

    keeps_type: ClassVar[bool] = False
    """True if every operand must have the type of the result."""

    def check(self, node: Node, *operands: Any, **attrs: Any) -> None:
        """The type rule, which raises `InvalidIR`. Its parameters name operands and attributes."""
        raise NotImplementedError

    def fold(self, node: Node) -> Node | None:
        """A simpler node with the same bits, if there is one."""
        return None

    def first_version(self, node: Node) -> int:
        """The oldest version of the Graph text that can hold the node."""
        return 1


class View(Op):
    """An op that only changes which element of its one operand an index means."""

    keeps_type = True

    def of_broadcast(self, node: Node, x: Node) -> Node:
        """The index rule: this view of `x`, which broadcasts against the operand and has its rank.

        Axes along which `x` does not vary keep the size 1. So a view of a pointwise op is that op
        on these views of its operands.
        """
        raise NotImplementedError


class Composite(Op):
    """An op that is defined over other ops. It has a name because hardware can do it whole."""

    def inline(self, node: Node) -> Node:
        raise NotImplementedError


DEFINITIONS: dict[str, Op] = {}

_Definition = TypeVar("_Definition", bound=type[Op])


def defines(*names: str) -> Callable[[_Definition], _Definition]:
    def register(definition: _Definition) -> _Definition:
        DEFINITIONS.update(dict.fromkeys(names, definition()))
        return definition

    return register


def is_tuple_of(kind: Any, value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, kind) for item in value)


def constant_like(node: Node, value: float) -> Node:
    """`value`, with the type and the shape of `node`."""
    build = Builder(node.origin)
    return build.broadcast(build.const(value, node.dtype), node.shape)
