"""Accumulators as an epilogue sees them, and the two ways in which it moves them along N."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeVar, cast

from fusewright.ir import sizes
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Node
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Dot,
    Index,
    Load,
    Scales,
    Unpair,
    Value,
    names_of,
    reachable,
    rebuild,
)
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.axes import is_pooled
from fusewright.passes.fusion.indices import bounds
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.statements import substituted

_Root = TypeVar("_Root", bound=Value)


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator(Value):
    """One element of a product. It stands in for its `dot` until the kernel's axes are settled."""

    product: Node
    index: Shape
    dot: Dot
    op: ClassVar[str] = "accumulator"

    @property
    def dtype(self) -> DType:
        return self.dot.dtype

    @property
    def column(self) -> Size:
        return self.index[-1]

    @property
    def coordinates(self) -> tuple[Size, Size, Size]:
        """Its place along the batch, along M and along N."""
        return sizes.ravel(self.index[:-2], self.product.shape[:-2]), self.index[-2], self.column

    @property
    def mentions(self) -> frozenset[str]:
        return frozenset(sizes.symbols(*self.index))

    def substituted(self, values: Mapping[str, Size]) -> Self:
        if self.mentions.isdisjoint(values):
            return self
        index = tuple(sizes.substitute(size, values) for size in self.index)
        return replace(self, index=index, dot=substituted([self.dot], values)[0])

    def key(self) -> Hashable:
        return self.product, self.index


def accumulators_in(roots: Iterable[Value]) -> list[Accumulator]:
    return [value for value in reachable(roots) if isinstance(value, Accumulator)]


def is_at_a_point(value: Value, axes: Axes) -> bool:
    """Whether `axes` fix the place that `value` reads, which they do not for a reduction's term."""
    return all(name in names_of(axes) for name in value.mentions if is_pooled(name))


def _between(first: Size, second: Size, half: Axis) -> Size:
    return first + (second - first) * half.symbol


def _joint(first: Value, second: Value, half: Axis) -> Value:
    """Of two reads that differ only in their indices: `first` where `half` is 0, else `second`."""
    if isinstance(first, Accumulator) and isinstance(second, Accumulator):
        ours, theirs = reachable([first.dot]), reachable([second.dot])
        if [value.op for value in ours] != [value.op for value in theirs]:
            raise Refusal("its user pairs columns whose weights are decoded in different ways")
        made: dict[Value, Value] = {}
        for a, b in zip(ours, theirs, strict=True):
            made[a] = _joint(a, b, half).with_operands([made[x] for x in a.operands])
        column = _between(first.column, second.column, half)
        return replace(first, index=(*first.index[:-1], column), dot=cast(Dot, made[first.dot]))
    if isinstance(first, Index) and isinstance(second, Index):
        return Index(_between(first.value, second.value, half))
    if isinstance(first, Scales) and isinstance(second, Scales) and first.mn is not None:
        first = replace(first, mn=_between(first.mn, second.mn or 0, half))
    if isinstance(first, Load) and isinstance(second, Load):
        pairs = zip(first.access.index, second.access.index, strict=True)
        index = tuple(_between(a, b, half) for a, b in pairs)
        return replace(first, access=replace(first.access, index=index))
    return first


def paired(root: _Root, half: Axis, axes: Axes) -> _Root | None:
    """`root` with each two accumulators at one distance as the halves of one, along `half`.

    So are loads at that distance, such as a bias. Only values at a point of `axes` count. Returns
    None unless every accumulator has a partner.
    """
    (root,) = rebuild([root])
    body = [value for value in reachable([root]) if is_at_a_point(value, axes)]
    reads = [value for value in body if isinstance(value, Accumulator)]
    gaps = (
        b.column - a.column
        for a, b in itertools.permutations(reads, 2)
        if a.product is b.product and a.index[:-1] == b.index[:-1]
    )
    distance = min((gap for gap in gaps if isinstance(gap, int) and gap > 0), default=None)
    if distance is None:
        return None

    halves: dict[Value, Value] = {}

    def join(first: Value, second: Value) -> None:
        if first not in halves and second not in halves:
            whole = _joint(first, second, half)
            halves.update({first: Unpair(whole, half, 0), second: Unpair(whole, half, 1)})

    by_place = {(read.product, read.index): read for read in reads}
    for read in sorted(reads, key=lambda read: sizes.constant_term(read.column)):
        if other := by_place.get((read.product, (*read.index[:-1], read.column + distance))):
            join(read, other)
    if len(halves) < len(reads):
        return None
    loads = [value for value in body if isinstance(value, Load) and not value.indirect]
    by_offset = {(load.buffer, load.access.offset): load for load in loads}
    for load in loads:
        if load.mentions and (twin := by_offset.get((load.buffer, load.access.offset + distance))):
            join(load, twin)
    return rebuild([root], lambda value: halves.get(value, value))[0]


def _stays_inside(read: Accumulator | Load, values: Mapping[str, Size], axes: Axes) -> bool:
    """Whether `read` is in bounds all over `axes`, once `values` are substituted."""
    if isinstance(read, Accumulator):
        index, shape = read.index, read.product.shape
    else:
        index, shape = read.access.index, read.buffer.shape
    for old, size in zip(index, shape, strict=True):
        first, last = bounds(new := sizes.substitute(old, values), axes)
        if new != old and not (sizes.at_most(0, first) and sizes.at_most(last + 1, size)):
            return False
    return True


def extended(root: Value, values: Mapping[str, Size], axes: Axes) -> Value:
    """`root` over more columns. It is evaluated there too, so its reads must stay in bounds."""

    def rule(value: Value) -> Value:
        if isinstance(value, Accumulator | Load) and not _stays_inside(value, values, axes):
            raise Refusal("its user joins columns whose inputs do not cover the whole head")
        return value.substituted(values)

    return rebuild([root], rule)[0]


def repeated(root: Value, run: Sequence[Axis], shift: Size, axes: Axes) -> Value:
    """`root`, which covers one `run` of a head's columns, repeated for the head's other runs.

    It only counts where `shift` is 0. Elsewhere its accumulators, and the loads that can, move
    along by `shift`, so that they are the same values as those of the other runs.
    """
    values = {run[-1].name: run[-1].symbol + shift}

    def rule(value: Value) -> Value:
        if not isinstance(value, Accumulator | Load) or not names_of(run) <= value.mentions:
            return value
        return value.substituted(values) if _stays_inside(value, values, axes) else value

    return rebuild([root], rule)[0]
