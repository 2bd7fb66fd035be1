"""Tiles of an epilogue that TMA cannot move, as their rows are unaligned or a group ends.

They pass through a warp's buffer too, so that neighbouring lanes touch neighbouring memory.
"""

from __future__ import annotations

import cutlass.cute as cute

from fusewright.backends.cute.conventions import POSITION
from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    both,
    imin,
    loop,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import (
    Memory,
    Point,
    SharedMemory,
    load_words,
    prefetch,
    store_words,
)
from fusewright.backends.cute.gemm.device.elements import Function
from fusewright.backends.cute.gemm.device.epilogue import Access, Epilogue, Input, Output
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.staging import Staging
from fusewright.backends.hardware import CACHE_LINE


class _Coalesced(Access):
    count: int
    """The elements in an access if the tensor is as aligned as expected, and otherwise it is 1."""

    def attach(self, warp: Epilogue) -> None:
        self.warp, self.staging = warp, Staging(warp, self.memory, 1)
        self.step = self.staging.step

    def allocate(self, shared: SharedMemory) -> None:
        self.staging.allocate(shared, self)

    def _as_expected(self) -> Value:
        memory, cols = self.memory, self.staging.cols.extents
        fits, dense = (memory.address & (self.count * memory.dtype.size - 1)) == 0, 1
        for axis in reversed(cols):
            fits, dense = fits & (memory.strides[axis] == dense), dense * cols[axis]
        for axis in (axis for axis in memory.strides if axis not in cols):
            fits = fits & ((memory.strides[axis] & (self.count - 1)) == 0)
        return fits

    def _row(self, subtile: Subtile, own: Value) -> tuple[Point, Value]:
        """Where that row of the strip lies in memory, and whether it exists."""
        row = self.warp.first_rows[subtile.strip] + own
        return self.warp.row_point(row), self.warp.has_row(row)

    def _walk(self, subtile: Subtile, count: int, most: int) -> None:
        """Move the subtile in accesses of `count` elements, and about `most` at a time."""
        warp, staging, cols = self.warp, self.staging, self.staging.cols
        width, height = staging.elements(warp.width), warp.fragment.height
        top, left = udivmod(warp.lane * count, width)
        first = staging.elements(warp.first_col + subtile.offset)
        lefts = [left + skip for skip in range(0, width, WARP * count)]
        columns = [self.memory.at(cols.point(imin(first + at, cols.size - count))) for at in lefts]
        present = [warp.has_col(warp.first_col) is True or first + at < cols.size for at in lefts]
        at_once = max(1, WARP * count // width)
        batch = min(height, at_once * max(1, most // len(lefts)))
        for start in loop(0, height, batch):
            moves = []
            for skip in range(0, batch, at_once):
                own = start + top + skip
                point, has_row = self._row(subtile, own)
                moves += [
                    (
                        staging.locate(subtile, own, at),
                        column.at(point).address,
                        both(has_row, inside),
                    )
                    for at, column, inside in zip(lefts, columns, present, strict=True)
                ]
            self._move(moves, count)

    def _move(self, moves: list[tuple[Value, Value, Value]], count: int) -> None:
        """Each move is a shared address, a global one, and whether its elements exist."""
        raise NotImplementedError

    def transfer(self, subtile: Subtile) -> None:
        cute.arch.sync_warp()
        fits = self.count == 1 or self._as_expected()
        with when(fits):
            self._walk(subtile, self.count, self.warp.gemm.accesses_in_flight[1])
        if self.count > 1:
            with when(fits ^ True):
                self._walk(subtile, 1, 1)
        cute.arch.sync_warp()


class TileLoad(_Coalesced, Input):
    def __init__(self, memory: Memory, count: int) -> None:
        super().__init__(memory)
        self.count = count

    def request_tile(self) -> None:
        """Prefetch the tile to L2, since its loads will be waited for."""
        warp, staging, size = self.warp, self.staging, self.memory.dtype.size
        across, row = udivmod(warp.lane, warp.fragment.height)
        first, width = staging.elements(warp.first_col), staging.elements(warp.warp_cols)
        each = CACHE_LINE // size
        for top in warp.first_rows:
            line = self.memory.at(warp.row_point(top + row))
            for at in loop(across * each, width + each, WARP // warp.fragment.height * each):
                place = line.at(staging.cols.point(imin(first + at, staging.cols.size - 1)))
                prefetch(place.address)

    def _move(self, moves: list[tuple[Value, Value, Value]], count: int) -> None:
        dtype = self.memory.dtype
        loaded = [load_words("global", source, dtype, count) for _, source, _ in moves]
        for (target, *_), words in zip(moves, loaded, strict=True):
            store_words("shared", target, dtype, count, words)

    def get(self, subtile: Subtile) -> Values:
        self.transfer(subtile)
        return self.staging.read(subtile)


class TileStore(_Coalesced, Output):
    def __init__(self, memory: Memory, value: Function, count: int) -> None:
        super().__init__(memory, value)
        self.count = count

    def _move(self, moves: list[tuple[Value, Value, Value]], count: int) -> None:
        dtype = self.memory.dtype
        loaded = [load_words("shared", source, dtype, count) for source, *_ in moves]
        for (_, target, exists), words in zip(moves, loaded, strict=True):
            store_words("global", target, dtype, count, words, exists)

    def put(self, subtile: Subtile, values: Values) -> None:
        self.staging.write(subtile, values)
        self.transfer(subtile)


class RowScatter(TileStore):
    """Each row goes to its `position` along the POSITION axis, unless that is negative."""

    def __init__(self, memory: Memory, value: Function, position: Function, count: int) -> None:
        super().__init__(memory, lambda at: (value(at), position(at)), count)

    def _row(self, subtile: Subtile, own: Value) -> tuple[Point, Value]:
        """The position comes from a lane whose fragment has the row."""
        point, has_row = super()._row(subtile, own)
        lanes = self.warp.fragment.lanes_per_row
        number, line = udivmod(own, WARP // lanes)
        position, *others = (cute.arch.shuffle_sync(x, line * lanes) for x in self.positions)
        for other, candidate in enumerate(others, start=1):
            position = select(number == other, candidate, position)
        return {**point, POSITION: position}, has_row & (position >= 0)

    def put(self, subtile: Subtile, values: Values) -> None:
        self.positions = [row[0][1] for row in values]
        super().put(subtile, [[value for value, _ in row] for row in values])
