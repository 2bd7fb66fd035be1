"""A kernel's scalar values as lines of source: what the emitters of all backends share."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, Self

from fusewright.ir import sizes
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import ELEMENTWISE
from fusewright.ir.program import Kernel, access_of
from fusewright.ir.sizes import Size

_OPERATORS = {
    "neg": "-{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "bitand": "{} & {}",
    "bitor": "{} | {}",
    "bitxor": "{} ^ {}",
    "eq": "{} == {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
}
"""Ops that mean in Python and in C++ what they mean to us."""

_FUNCTION_NAMES = {"abs": "absolute", "max": "maximum", "min": "minimum", "ne": "differ"}


def op_table(prefix: str) -> dict[str, str]:
    """A template for `select` and each elementwise op: an operator, or a call after `prefix`."""
    arities = {"select": 3, **{name: op.arity for name, op in ELEMENTWISE.items()}}
    calls = {
        name: f"{prefix}{_FUNCTION_NAMES.get(name, name)}({', '.join(['{}'] * arity)})"
        for name, arity in arities.items()
    }
    return calls | _OPERATORS


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def items(opening: str, items: Iterable[str], closing: str) -> list[str]:
    return [opening, *indent(f"{item}," for item in items), closing]


def edge_names(kernel: Kernel) -> dict[Node, str]:
    """Users' names only get in as far as they are plain, and the number keeps them apart."""
    names = {}
    for number, edge in enumerate(kernel.edges):
        stem = re.sub(r"[^A-Za-z]+", "_", access_of(edge).buffer.name).strip("_")[:24]
        names[edge] = f"{stem or 'arg'}_{number}"
    return names


def size_text(size: Size, names: Mapping[str, str] | None = None) -> str:
    """As arithmetic, which may call `ceil_div`, with some symbols spelled as `names` says."""
    spelled = {old: sizes.symbol(new) for old, new in (names or {}).items()}
    return str(sizes.substitute(size, spelled)).replace("*", " * ")


def python_literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


class Scope:
    """The lines of one generated function. A subclass says how its language spells things.

    `leaf` spells the values that come from the skeleton, such as loads and reductions, and gives
    None for the others. A narrow value is held in its type's `wide`, so widening it is free.
    """

    expressions: ClassVar[Mapping[str, str]]
    """As `op_table` makes them."""

    def __init__(
        self, leaf: Callable[[Node, Self], str | None], numbers: Iterator[int] | None = None
    ) -> None:
        self.leaf, self.numbers = leaf, numbers or itertools.count()
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}

    def constant(self, node: Node) -> str:
        """Repeated at each use, so it must need no brackets around it."""
        raise NotImplementedError

    def cast(self, node: Node, operand: str) -> str:
        raise NotImplementedError

    def bitcast(self, node: Node, operand: str) -> str:
        raise NotImplementedError

    def assignment(self, name: str, node: Node, text: str) -> str:
        return f"{name} = {text}"

    def expression(self, node: Node, operands: list[str]) -> str:
        if node.op == "cast":
            widens = node.dtype == node.operand.dtype.wide
            return operands[0] if widens else self.cast(node, operands[0])
        if node.op == "bitcast":
            return self.bitcast(node, operands[0])
        return self.expressions[node.op].format(*operands)

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self.numbers)}"

    def _name(self, node: Node, text: str) -> None:
        plain = text.isidentifier() or node.op == "const"
        self.names[node] = text if plain else self.fresh()
        if not plain:
            self.lines.append(self.assignment(self.names[node], node, text))

    def value(self: Self, root: Node) -> str:
        """A name for `root`, after whatever lines it takes to compute it."""

        def needs(node: Node) -> tuple[Node, ...]:
            if node not in self.names and (text := self.leaf(node, self)) is not None:
                self._name(node, text)
            return () if node in self.names else node.operands

        for node in postorder([root], needs):
            if node in self.names:
                continue
            if node.op == "const":
                self._name(node, self.constant(node))
            else:
                self._name(node, self.expression(node, [self.names[x] for x in node.operands]))
        return self.names[root]
