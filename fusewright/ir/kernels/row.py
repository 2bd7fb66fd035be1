"""The row kernel: independent rows, each with elementwise work and reductions along it.

Each value varies along a leading run of the axes of the columns. A quantisation block, a head or
a pair is therefore a trailing run of them, which a reduction may remove.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.kernels.access import Access, Axes, Axis, Buffer, extent_of, names_of, position
from fusewright.ir.kernels.kernel import Kernel
from fusewright.ir.kernels.values import (
    BlockReduce,
    Const,
    Index,
    Load,
    Pair,
    Pointwise,
    Reduce,
    Store,
    Unpair,
    Value,
    buffers_of,
    reachable,
    rebuild,
)
from fusewright.ir.ops import identity
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import Size, blocks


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


@dataclass(frozen=True, eq=False)
class RowKernel(Kernel):
    rows: Axes
    cols: Axes
    skeleton: ClassVar[str] = "row"

    @property
    def domain(self) -> dict[str, Axes]:
        return {"rows": self.rows, "cols": self.cols}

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
        return super().once_per_launch(store) or (bool(self.rows) and not self.varies[store])

    def columns_sharing(self, value: Value) -> int:
        return columns_sharing(self.cols, self.varies[value])

    @property
    def row_reductions(self) -> list[Reduce]:
        """The reductions that tie all of a row's columns together."""
        return [node for node in self.find(Reduce) if node.over[:1] == self.cols[:1]]

    @property
    def inner_loops(self) -> list[Reduce]:
        """The reductions over axes of their own, which are not among the columns."""
        return [node for node in self.find(Reduce) if node.over[0] not in self.cols]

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
        """A row may reduce partials once. In elementwise work, each element becomes a row."""
        kernel, every = self, (*self.rows, *self.cols)
        whole = all(self.strided(op) == every for op in (*totals, *self.stores))
        if whole and not self.find(Reduce):
            kernel = replace(self, rows=every, cols=())
        if any(kernel.strided(load) != kernel.rows or load.access.mask for load in totals):
            return None
        if not kernel.rows and len(kernel.cols) > 1:
            return None
        new: dict[Value, Value] = dict(totals.items())
        return replace(kernel, stores=rebuild(kernel.stores, lambda value: new.get(value, value)))

    def split(self, ranges: int) -> tuple[Kernel, Kernel] | None:
        """Cut the row, if no reduction along it needs another and nothing is written in place."""
        totals = self.row_reductions
        if not totals or set(totals) & set(reachable(total.term for total in totals)):
            return None
        if buffers_of(self.loads) & buffers_of(self.stores):
            return None
        outer = self.cols[0]
        split, inner = Axis("split", ranges), Axis(outer.name, blocks(outer.extent, ranges))
        if not isinstance(outer.extent, int):
            # The ranges are interleaved, so that neighbouring rows read neighbouring memory.
            rows, at = (split, *self.rows), inner.symbol * ranges + split.symbol
            terms = _stopped_at_end(totals, outer)
        elif outer.extent % ranges == 0:
            rows, at = (*self.rows, split), inner.symbol + inner.extent * split.symbol
            terms = tuple(total.term for total in totals)
        else:
            return None
        terms = rebuild(terms, lambda value: value.substituted({outer.name: at}))
        stores: list[Store] = []
        finished: dict[Value, Value] = {}
        for total, term in zip(totals, terms, strict=True):
            if self.varies[total] != names_of(self.rows):
                return None
            shape = extent_of(self.rows), ranges
            buffer = Buffer(f"partials.{len(stores)}", total.dtype, shape, "temporary")
            place = Access(buffer, (position(self.rows), split.symbol))
            stores.append(Store(place, Reduce(total.kind, (inner, *total.over[1:]), term)))
            finished[total] = Reduce(total.kind, (split,), Load(place))
        finish = RowKernel(rebuild(self.stores, lambda v: finished.get(v, v)), self.rows, self.cols)
        if not any(finish.varies_along(store, self.cols) for store in finish.stores):
            finish = replace(finish, cols=())
        return RowKernel(tuple(stores), rows, (inner, *self.cols[1:])), finish

    def violations(self) -> Iterator[str]:
        if self.find(BlockReduce):
            yield "a row kernel reduces its blocks with `reduce`"
        for node in self.find(Reduce):
            start = self.cols.index(node.over[0]) if node.over[0] in self.cols else None
            if start is not None and self.cols[start : start + len(node.over)] != node.over:
                yield "a reduction must cover adjacent axes"
            if not self.varies[node] <= names_of((*self.rows, *self.cols[: start or 0])):
                yield "a reduction must give one value for each row or block"
