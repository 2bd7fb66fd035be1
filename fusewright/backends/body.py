"""A kernel's scalar values as lines of source: what the emitters of all backends share."""

from __future__ import annotations

import itertools
import math
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, Self

from fusewright.ir import sizes
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import Const, Kernel, MemoryOp, Pointer, Pointwise, Value
from fusewright.ir.ops import ELEMENTWISE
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

_FUNCTION_NAMES = {
    "abs": "absolute",
    "max": "maximum",
    "min": "minimum",
    "ne": "differ",
    "pow": "power",
}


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


def access_names(kernel: Kernel) -> dict[MemoryOp, str]:
    """An identifier for each load and store: the letters of its buffer's name, and a number."""
    names = {}
    for number, op in enumerate(kernel.accesses):
        stem = re.sub(r"[^A-Za-z]+", "_", op.buffer.name).strip("_")[:24]
        names[op] = f"{stem or 'arg'}_{number}"
    return names


def parameters(
    kernel: Kernel, address_type: Callable[[MemoryOp], str], integer_type: str
) -> list[list[tuple[str, str]]]:
    """The name and the type of each launch argument, grouped as `Signature.grouped` does."""
    pointers = (
        Pointer(
            (name, address_type(op)),
            {axis: (f"{name}_{axis.name}", integer_type) for axis in kernel.strided(op)},
        )
        for op, name in access_names(kernel).items()
    )
    symbols = {name: (name, integer_type) for name in kernel.signature.symbols}
    return kernel.signature.grouped(pointers, symbols)


def size_text(size: Size, names: Mapping[str, str] | None = None) -> str:
    """`size` as arithmetic, which may call `ceil_div`. `names` respells some symbols."""
    spelled = {old: sizes.symbol(new) for old, new in (names or {}).items()}
    return str(sizes.substitute(size, spelled)).replace("*", " * ")


def python_literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


class Scope:
    """The lines of one generated function. A subclass says how its language spells things.

    `leaf` spells the values that come from the skeleton, such as loads and reductions, and gives
    None for the others. A narrow value is held in its type's `wide`, so widening it is free.
    Nodes are told apart by `op` alone, so that this also walks the first protocol's bodies.
    """

    expressions: ClassVar[Mapping[str, str]]
    """The template of each op, as `op_table` makes them."""

    def __init__(
        self, leaf: Callable[[Value, Self], str | None], numbers: Iterator[int] | None = None
    ) -> None:
        self.leaf, self.numbers = leaf, numbers or itertools.count()
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}

    def constant(self, node: Const) -> str:
        """A literal. It is repeated at each use, so it must need no brackets around it."""
        raise NotImplementedError

    def cast(self, node: Pointwise, operand: str) -> str:
        raise NotImplementedError

    def bitcast(self, node: Pointwise, operand: str) -> str:
        raise NotImplementedError

    def assignment(self, name: str, node: Value, text: str) -> str:
        return f"{name} = {text}"

    def expression(self, node: Value, operands: list[str]) -> str:
        if node.op == "cast":
            widens = node.dtype == node.operands[0].dtype.wide
            return operands[0] if widens else self.cast(typing.cast(Pointwise, node), operands[0])
        if node.op == "bitcast":
            return self.bitcast(typing.cast(Pointwise, node), operands[0])
        return self.expressions[node.op].format(*operands)

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self.numbers)}"

    def _name(self, node: Value, text: str) -> None:
        plain = text.isidentifier() or node.op == "const"
        self.names[node] = text if plain else self.fresh()
        if not plain:
            self.lines.append(self.assignment(self.names[node], node, text))

    def value(self: Self, root: Value) -> str:
        """A name for `root`, after whatever lines it takes to compute it."""

        def needs(node: Value) -> tuple[Value, ...]:
            if node not in self.names and (text := self.leaf(node, self)) is not None:
                self._name(node, text)
            return () if node in self.names else node.operands

        for node in postorder([root], needs):
            if node in self.names:
                continue
            if node.op == "const":
                self._name(node, self.constant(typing.cast(Const, node)))
            else:
                self._name(node, self.expression(node, [self.names[x] for x in node.operands]))
        return self.names[root]
