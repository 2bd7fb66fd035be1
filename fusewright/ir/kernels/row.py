"""The row kernel: independent rows, each with elementwise work and reductions along it.

Each value varies along a leading run of the axes of the columns. A quantisation block, a head or
a pair is therefore a trailing run of them, which a reduction may remove.

A column reduction is the one thing that rows share. It runs over all rows and can only be stored,
so each CTA adds up the terms of its own rows and stores a partial.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self, cast

from fusewright.ir import sizes
from fusewright.ir.kernels.access import Axes, Axis, extent_of, names_of
from fusewright.ir.kernels.kernel import Count, Kernel, Schedule, Variant
from fusewright.ir.kernels.row_split import EACH_STEP, Row
from fusewright.ir.kernels.values import (
    BlockReduce,
    Load,
    Pair,
    Reduce,
    Store,
    Unpair,
    Value,
    buffers_of,
    reachable,
    rebuild,
)
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import Size, symbol


def columns_after(columns: Axes, axis: Axis) -> int:
    """The columns in one step along `axis`. That is static for a reduced or a paired axis."""
    count = extent_of(columns[columns.index(axis) + 1 :])
    assert isinstance(count, int)
    return count


def columns_sharing(columns: Axes, varies: frozenset[str]) -> int:
    """How many neighbouring columns share a value that varies along those axes."""
    count = 1
    for axis in reversed(columns):
        if axis.name in varies or not isinstance(axis.extent, int):
            break
        count *= axis.extent
    return count


class RowTiling(Schedule, Protocol):
    """What other layers know of the schedule of a row kernel with column reductions.

    Of P CTAs, number p takes the tiles p, p + P and so on, and adds their terms in that order.
    If the schedule has a `row_chunk`, the last axis of the rows is cut into that many runs. The
    tiles cover only the first, and the rows at the same place in the others go to the same CTA.
    """

    @property
    def rows_per_cta(self) -> int:
        """The rows of one tile."""

    @property
    def most_ctas(self) -> int | None:
        """P is the number of tiles, up to this limit. A cluster counts as one CTA."""


@dataclass(frozen=True, eq=False)
class RowKernel(Kernel):
    rows: Axes
    cols: Axes
    cta: Axis | None = None
    """Set once each column reduction only covers a CTA's rows, and is stored as a partial."""
    skeleton: ClassVar[str] = "row"

    @property
    def domain(self) -> dict[str, Axes]:
        return {"rows": self.rows, "cols": self.cols, "ctas": self.partial_axes}

    @property
    def problem(self) -> tuple[Hashable, ...]:
        return self.rows, self.cols

    @property
    def columns(self) -> Axes:
        return self.cols

    @property
    def extents(self) -> Extents:
        return Extents(extent_of(self.rows), extent_of(self.cols), 1, 1)

    @property
    def points(self) -> Size:
        return extent_of(self.rows)

    def once_per_launch(self, store: Store) -> bool:
        uniform = not self.varies[store] and store.value not in self.column_reductions
        return super().once_per_launch(store) or (bool(self.rows) and uniform)

    def columns_sharing(self, value: Value) -> int:
        return columns_sharing(self.cols, self.varies[value])

    @property
    def row_reductions(self) -> list[Reduce]:
        """The reductions that tie all of a row's columns together."""
        return [node for node in self.find(Reduce) if node.over[:1] == self.cols[:1]]

    @property
    def leading_axes(self) -> Axes:
        """If the row is reduced, the axes of the columns that are not some load's dense one."""

        def strides(load: Load, axis: Axes) -> bool:
            gathers = any(self.varies_along(position, axis) for position in load.positions)
            return gathers or load.access.stride(axis) not in (0, 1)

        reduced = self.cols if self.row_reductions else ()
        return tuple(axis for axis in reduced if any(strides(x, (axis,)) for x in self.loads))

    @property
    def column_reductions(self) -> list[Reduce]:
        """The reductions over all rows. Each has a result for every column, or just one."""
        return [node for node in self.find(Reduce) if node.over[0] in self.rows]

    @property
    def totals_for_a_column(self) -> int:
        """How many of the column reductions have a result for every column."""
        return sum(bool(self.varies[node]) for node in self.column_reductions)

    @property
    def inner_loops(self) -> list[Reduce]:
        """The reductions over axes of their own, which are neither rows nor columns."""
        walked = (*self.rows, *self.cols)
        return [node for node in self.find(Reduce) if node.over[0] not in walked]

    @property
    def partial_axes(self) -> Axes:
        return (self.cta,) if self.cta else ()

    def with_partial_axes(self, tag: str) -> Self:
        if not self.column_reductions:
            return self
        return replace(self, cta=Axis("cta", symbol(f"cta_count{tag}")))

    def partials_of(self, reduction: Reduce) -> Axes:
        return self.partial_axes if reduction.over == self.rows else ()

    def counts(self, variant: Variant) -> list[Count]:
        if self.cta is None:
            return []
        tiling = cast(RowTiling, variant.schedule)
        return [Count(str(self.cta.extent), self.points, tiling.rows_per_cta, tiling.most_ctas)]

    def block_of(self, node: Reduce) -> tuple[int, int] | None:
        """For a reduction within blocks: the columns of a block, and the columns of one term."""
        first, last = node.over[0], node.over[-1]
        if first not in self.cols[1:]:
            return None
        before = self.cols[self.cols.index(first) - 1]
        return columns_after(self.cols, before), columns_after(self.cols, last)

    def chunk_shape(self, chunk: int) -> dict[Axis, int] | None:
        """How far `chunk` neighbouring columns reach along each axis, if they cut all evenly.

        A chunk may cut a symbolic axis only if that is the first, whose extent the launch checks.
        """
        found: dict[Axis, int] = {}
        for axis in reversed(self.cols):
            if chunk == 1:
                break
            if isinstance(axis.extent, int):
                count = math.gcd(axis.extent, chunk)
                if count not in (axis.extent, chunk):
                    return None
            elif axis is self.cols[0]:
                count = chunk
            else:
                return None
            found[axis], chunk = count, chunk // count
        return dict(reversed(found.items())) if chunk == 1 else None

    def even_chunks(self, most: int) -> list[int]:
        """The chunks of up to `most` columns that cut the axes evenly and split no pair."""
        paired = [node.axis for node in self.body if isinstance(node, Pair | Unpair)]
        least = max((2 * columns_after(self.cols, axis) for axis in paired), default=1)
        return [chunk for chunk in range(least, most + 1) if self.chunk_shape(chunk) is not None]

    def with_totals(self, totals: Mapping[Load, Reduce], *, few: bool) -> Self | None:
        """A row may reduce partials once. Elementwise work gets a row for each total.

        Each CTA may also reduce the few partials of a single total, which all rows share.
        """
        kernel, every = self, (*self.rows, *self.cols)
        count = max(len(self.rows), *(len(self.strided(load)) for load in totals))
        by_element = (op for op in self.stores if self.varies[op] != names_of(every[:count]))
        if all(self.strided(op) == every for op in by_element) and not self.find(Reduce):
            kernel = replace(self, rows=every[:count], cols=every[count:])
        allowed = (kernel.rows, ()) if few else (kernel.rows,)
        if any(kernel.strided(load) not in allowed or load.access.mask for load in totals):
            return None
        if not kernel.rows and len(kernel.cols) > 1:
            return None
        new: dict[Value, Value] = dict(totals.items())
        return replace(kernel, stores=rebuild(kernel.stores, lambda value: new.get(value, value)))

    def remappings(self) -> Iterator[Kernel]:
        """Leading axes of the columns may join the rows, if nothing is shared along them.

        That gains nothing where the inner axes are powers of two, which any vector cuts evenly.
        """
        inner = extent_of(self.cols[1:])
        if isinstance(inner, int) and inner.bit_count() == 1:
            return
        if self.row_reductions or self.column_reductions or self.inner_loops:
            return
        tied = {axis for node in self.find(Reduce) for axis in node.over}
        tied.update(node.axis for node in self.body if isinstance(node, Pair | Unpair))
        masked = sizes.symbols(*(bound for op in self.accesses for bound in op.access.mask))
        stores = [store for store in self.stores if not self.once_per_launch(store)]
        for count, axis in enumerate(self.cols[:-1], 1):
            shared = not all(self.varies_along(store, (axis,)) for store in stores)
            if shared or axis in tied or axis.name in masked:
                return
            yield replace(self, rows=(*self.rows, *self.cols[:count]), cols=self.cols[count:])

    def split(self, ranges: int) -> tuple[Kernel, Kernel] | None:
        """This needs that no reduction along the row needs another, and no write is in place."""
        totals = self.row_reductions
        if not totals or self.column_reductions or buffers_of(self.loads) & buffers_of(self.stores):
            return None
        if set(totals) & set(reachable(total.term for total in totals)):
            return None
        if any(self.varies[total] != names_of(self.rows) for total in totals):
            return None
        row = Row(self.rows, self.cols, self.leading_axes, totals)
        cut = row.cut(ranges)
        if not (cut.ranges and all(cut.within_range(total.over) for total in totals)):
            return None

        stores, finished = row.through_partials(cut)
        partials = RowKernel(rebuild(stores), cut.rows, cut.within_range(self.cols))
        rest = rebuild(self.stores, lambda value: finished.get(value, value))
        if not any(self.varies_along(store, self.cols) for store in self.stores):
            # Nothing else needs the columns, so the partials take their place and move as vectors.
            return partials, RowKernel(rest, self.rows, cut.ranges)
        return (partials, RowKernel(rest, self.rows, self.cols)) if ranges != EACH_STEP else None

    def violations(self) -> Iterator[str]:
        if self.find(BlockReduce):
            yield "a row kernel reduces its blocks with `reduce`"
        yield from self._column_violations()
        for node in (node for node in self.find(Reduce) if node.over[0] not in self.rows):
            start = self.cols.index(node.over[0]) if node.over[0] in self.cols else None
            if start is not None and self.cols[start : start + len(node.over)] != node.over:
                yield "a reduction must cover adjacent axes"
            if not self.varies[node] <= names_of((*self.rows, *self.cols[: start or 0])):
                yield "a reduction must give one value for each row or block"

    def _column_violations(self) -> Iterator[str]:
        for node in self.column_reductions:
            if node.over != self.rows or self.varies[node] not in (set(), names_of(self.cols)):
                yield "a column reduction must cover all rows, and keep all columns or none"
            for user in (value for value in self.body if node in value.operands):
                if not isinstance(user, Store) or user.indirect or user.access.mask:
                    yield "a column reduction can only be stored, and must be stored whole"
                elif self.varies_along(user, self.cols) and not self.varies[node]:
                    yield "a column reduction with one total cannot store it for each column"
