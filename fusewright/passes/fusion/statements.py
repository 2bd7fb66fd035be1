"""Statements: the scalar code for a box of one stored value, before it has a place in a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self, TypeVar

from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, I64, DType
from fusewright.ir.graph import Node
from fusewright.ir.kernels import (
    Axes,
    Buffer,
    Const,
    Index,
    Pointwise,
    Reduction,
    Store,
    Unpair,
    Value,
    position,
    rebuild,
)
from fusewright.ir.sizes import Size
from fusewright.passes.fusion.indices import Renaming

_Root = TypeVar("_Root", bound=Value)


class Output(NamedTuple):
    """A value to compute, and the buffer or the view of an argument that receives it."""

    value: Node
    place: Buffer | Node


@dataclass(frozen=True, eq=False)
class Statement:
    """Runs `store` at every point of `axes`."""

    output: Output | None
    store: Store
    axes: Axes

    @property
    def across(self) -> Axes:
        """Those of its own axes that it reduces over, as a column reduction does."""
        return tuple(axis for axis in self.store.value.binds if axis in self.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Marked(Value):
    """`value`, with a fact that fusion needs. No such mark is left in a finished kernel."""

    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    def with_operands(self, operands: Sequence[Value]) -> Self:
        return replace(self, value=operands[0])


@dataclass(frozen=True, eq=False, repr=False)
class Masked(Marked):
    """`value` where no bound is negative, and `otherwise` in the padding beyond."""

    bounds: tuple[Size, ...]
    otherwise: bool | int | float
    op: ClassVar[str] = "masked"

    def substituted(self, values: Mapping[str, Size]) -> Self:
        return replace(self, bounds=tuple(sizes.substitute(b, values) for b in self.bounds))

    @property
    def mentions(self) -> frozenset[str]:
        return frozenset(sizes.symbols(*self.bounds))

    def as_selects(self) -> Value:
        result = self.value
        for bound in self.bounds:
            inside = Pointwise("le", (Const(0, I64), Index(bound)), BOOL)
            operands = inside, result, Const(self.otherwise, self.dtype)
            result = Pointwise("select", operands, self.dtype)
        return result


def substituted(roots: Sequence[_Root], values: Mapping[str, Size]) -> tuple[_Root, ...]:
    """A body with other expressions for some of its axes."""
    return rebuild(roots, lambda value: value.substituted(values))


def renamed(roots: Sequence[_Root], renaming: Renaming) -> tuple[_Root, ...]:
    """A body over new axes, which also replace the old ones in its reductions and pairs."""
    values = {name: position(axes) for name, axes in renaming.items()}

    def rule(value: Value) -> Value:
        bound = tuple(new for old in value.binds for new in renaming.get(old.name, (old,)))
        if isinstance(value, Unpair):
            return replace(value, axis=bound[0])
        if isinstance(value, Reduction):
            return replace(value, over=bound)
        return value.substituted(values)

    return rebuild(roots, rule)
