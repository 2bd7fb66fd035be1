"""Cutting a row kernel's reductions into ranges, for a second kernel to finish."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.kernels.access import Access, Axes, Axis, Buffer, extent_of, position
from fusewright.ir.kernels.values import (
    Const,
    Index,
    Load,
    Pointwise,
    Reduce,
    Store,
    Value,
    rebuild,
)
from fusewright.ir.ops import REDUCTIONS, identity
from fusewright.ir.sizes import Size, at_most, blocks

EACH_STEP = 0
"""In place of a number of ranges: one for each step along the outer axes of the columns."""

_VECTOR = 8
"""A contiguous range is a multiple of this many columns, so that the next one is aligned too."""


class Cut(NamedTuple):
    ranges: Axes
    rows: Axes
    left: Mapping[Axis, Axes]
    """What one range has of each axis that is cut."""
    terms: Sequence[Value]
    rest: Sequence[Reduce] = ()
    """For each total, its part beyond the last range."""

    def within_range(self, axes: Axes) -> Axes:
        return tuple(part for axis in axes for part in self.left.get(axis, (axis,)))


def _at(terms: Sequence[Value], axis: Axis, coordinate: Size) -> tuple[Value, ...]:
    return rebuild(terms, lambda value: value.substituted({axis.name: coordinate}))


def _stopped_at_end(totals: Sequence[Reduce], axis: Axis) -> tuple[Value, ...]:
    """The terms of `totals`, which load nothing and add nothing beyond the end of `axis`."""
    bound = axis.extent - 1 - axis.symbol

    def masked(value: Value) -> Value:
        if isinstance(value, Load) and value.access.among([axis]):
            return replace(value, access=replace(value.access, mask=(*value.access.mask, bound)))
        return value

    inside = Pointwise("le", (Const(0, I64), Index(bound)), BOOL)
    terms = rebuild([total.term for total in totals], masked)
    nothings = (Const(identity(total.kind, total.dtype), total.dtype) for total in totals)
    pairs = zip(terms, nothings, strict=True)
    return tuple(Pointwise("select", (inside, x, nothing), x.dtype) for x, nothing in pairs)


class Row(NamedTuple):
    """A row kernel's axes, and its reductions along the row."""

    rows: Axes
    cols: Axes
    leading: Axes
    totals: Sequence[Reduce]

    def cut(self, count: int) -> Cut:
        if count == EACH_STEP:
            return self._in_steps()
        dense = len(self.cols) == 1 and not self.leading
        return self._contiguous(count) if dense else self._interleaved(count)

    def _interleaved(self, count: int) -> Cut:
        """The ranges take turns, so that neighbouring rows read neighbouring memory."""
        reduced = (axis for axis in self.leading if all(axis in x.over for x in self.totals))
        long = [axis for axis in reduced if not at_most(axis.extent, 2 * count)]
        axis, split = long[-1] if long else self.cols[0], Axis("split", count)
        inner = Axis(axis.name, blocks(axis.extent, count))
        whole = inner.extent * count == axis.extent
        terms = [x.term for x in self.totals] if whole else _stopped_at_end(self.totals, axis)
        terms = _at(terms, axis, inner.symbol * count + split.symbol)
        return Cut((split,), (split, *self.rows), {axis: (inner,)}, terms)

    def _contiguous(self, count: int) -> Cut:
        """The ranges need no mask, because the finish takes the few columns that they leave."""
        (axis,), split, terms = self.cols, Axis("split", count), [x.term for x in self.totals]
        inner = Axis(axis.name, _VECTOR * (blocks(axis.extent + 1, _VECTOR * count) - 1))
        tail = Axis("tail", axis.extent - inner.extent * count)
        last = zip(self.totals, _at(terms, axis, inner.extent * count + tail.symbol), strict=True)
        rest = [Reduce(total.kind, (tail,), term) for total, term in last if tail.extent != 0]
        in_range = _at(terms, axis, inner.symbol + inner.extent * split.symbol)
        return Cut((split,), (*self.rows, split), {axis: (inner,)}, in_range, rest)

    def _in_steps(self) -> Cut:
        """The dense axis stays the last of the rows, or of the columns."""
        across = self.leading == self.cols
        outer = self.cols[:-1] if across or not self.rows else self.cols[:1]
        rows = (*outer, *self.rows) if across else (*self.rows, *outer)
        return Cut(outer, rows, dict.fromkeys(outer, ()), [x.term for x in self.totals])

    def through_partials(self, cut: Cut) -> tuple[list[Store], dict[Value, Value]]:
        """The stores of each range's partials, and what stands for each total in the finish."""
        stores: list[Store] = []
        finished: dict[Value, Value] = {}
        for number, (total, term) in enumerate(zip(self.totals, cut.terms, strict=True)):
            shape = extent_of(self.rows), extent_of(cut.ranges)
            buffer = Buffer(f"partials.{number}", total.dtype, shape, "temporary")
            place = Access(buffer, (position(self.rows), position(cut.ranges)))
            stores.append(Store(place, Reduce(total.kind, cut.within_range(total.over), term)))
            finished[total] = Reduce(total.kind, cut.ranges, Load(place))
            if cut.rest:
                both = finished[total], cut.rest[number]
                finished[total] = Pointwise(REDUCTIONS[total.kind], both, total.dtype)
        return stores, finished
