"""Inputs and outputs of an epilogue that threads address themselves. They take any strides."""

from __future__ import annotations

from collections.abc import Sequence

import cutlass.cute as cute

from fusewright.backends.cute.conventions import PAIR, POSITION
from fusewright.backends.cute.device.bits import decode
from fusewright.backends.cute.device.control import WARP, Value, both, imax, imin
from fusewright.backends.cute.device.memory import Memory, Point, load_run
from fusewright.backends.cute.gemm.device.elements import Function
from fusewright.backends.cute.gemm.device.epilogue import Epilogue, Input, Output
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values


class Scalar(Input):
    """One value in memory for each matrix of the batch."""

    def begin_tile(self) -> None:
        self.value = self.memory.at(self.warp.gemm.batch.point(self.warp.tile.batch)).load()

    def get(self, subtile: Subtile) -> Values:
        return [[self.value] * len(subtile.columns)] * self.warp.fragment.rows_per_thread


class ColumnVector(Input):
    """One value for each row."""

    def begin_tile(self) -> None:
        warp = self.warp
        self.words = [
            [self.memory.at(warp.row_point(row)).word() for row in warp.rows(strip)]
            for strip in range(warp.strips)
        ]

    def get(self, subtile: Subtile) -> Values:
        return [
            [decode(word, self.memory.dtype)] * len(subtile.columns)
            for word in self.words[subtile.strip]
        ]


class RowVector(Input):
    """One value for each column. Each lane holds every 32nd, and shuffles pass them on."""

    def begin_tile(self) -> None:
        warp = self.warp
        vector = self.memory.at(warp.gemm.batch.point(warp.tile.batch))
        cols = (warp.first_col + warp.lane + start for start in range(0, warp.warp_cols, WARP))
        if segment := self.memory.segment:
            cols = (imin(imax(col, segment.start), segment.stop - 1) for col in cols)
        self.words = [vector.at(warp.col_point(col)).word() for col in cols]

    def get(self, subtile: Subtile) -> Values:
        fragment, lane = self.warp.fragment, self.warp.lane
        words = (
            cute.arch.shuffle_sync(
                self.words[fragment.col(0, n) // WARP], fragment.col(lane, n) & (WARP - 1)
            )
            for n in subtile.columns
        )
        return [[decode(word, self.memory.dtype) for word in words]] * fragment.rows_per_thread


class TileLoad(Input):
    def __init__(self, memory: Memory, *, run: int = 1) -> None:
        """`run` neighbouring columns are known to be one aligned vector."""
        super().__init__(memory)
        self.run = run

    def get(self, subtile: Subtile) -> Values:
        nowhere = [None] * len(subtile.columns)
        return self.gather(subtile, [nowhere] * self.warp.fragment.rows_per_thread)

    def _repeats(self, column: int) -> int:
        """The distance back to the subtile's first column known to load the same element."""
        offset, known = self.warp.fragment.col(0, column), self.warp.known_axes()
        others = (known[axis] for axis in known if axis not in self.memory.strides)
        return sum(offset // step % extent * step for step, extent in others)

    def _columns(self, subtile: Subtile) -> tuple[Point, list[Point]]:
        """A thread's columns as steps from an origin. Constant steps take far fewer registers."""
        warp, cols, fragment = self.warp, self.warp.gemm.n, self.warp.fragment
        whole = isinstance(cols.size, int) and cols.size > 0 and cols.size % warp.width == 0
        inner = list(cols.extents.values())[1:]
        # With powers of two, adding a step never carries from one axis into the next.
        if not whole or not all(isinstance(n, int) and n.bit_count() == 1 for n in inner):
            return {}, [warp.col_point(col) for col in warp.cols(subtile)]
        first = imin(warp.first_col + subtile.offset, cols.size - warp.width)
        steps = [cols.point(fragment.col(0, n)) for n in range(len(subtile.columns))]
        return cols.point(first + fragment.col(warp.lane, 0)), steps

    def gather(self, subtile: Subtile, positions: Values) -> Values:
        warp, values = self.warp, []
        origin, points = self._columns(subtile)
        run = self.run if origin else 1

        def load(element: Memory) -> list[Value]:
            if PAIR in element.strides:
                return [tuple(element.at({PAIR: part}).load() for part in range(2))]
            return load_run("global", element.address, element.dtype, run)

        firsts = [warp.fragment.col(0, n) - self._repeats(n) for n in range(len(points))]
        for row, along in zip(warp.rows(subtile.strip), positions, strict=True):
            line, loaded = self.memory.at({**warp.row_point(row), **origin}), {}
            keys = list(zip(firsts, map(id, along), strict=True))[::run]
            for key, point, position in zip(keys, points[::run], along[::run], strict=True):
                if key not in loaded:
                    loaded[key] = load(line.at({**point, POSITION: position}))
            values.append([value for key in keys for value in loaded[key]])
        return values


class TileStore(Output):
    def __init__(
        self,
        memory: Memory,
        value: Function,
        position: Function | None = None,
        *,
        every: int = 1,
        once: Sequence[str] = (),
    ) -> None:
        """Along the axes `once`, only the first element stores. Those cover `every` columns."""
        super().__init__(memory, lambda at: (at, value(at), position and position(at)))
        self.every, self.once = every, once

    def attach(self, warp: Epilogue) -> None:
        super().attach(warp)
        self.step = max(
            min(self.every, warp.fragment.run), self.every // warp.fragment.lanes_per_row
        )

    def put(self, subtile: Subtile, values: Values) -> None:
        warp = self.warp
        cols = warp.cols(subtile)[:: self.step]
        places = [(warp.gemm.n.point(col), warp.has_col(col)) for col in cols]
        for row, row_values in zip(warp.rows(subtile.strip), values, strict=True):
            line, has_row = self.memory.at(warp.row_point(row)), warp.has_row(row)
            for (point, has_col), (at, value, position) in zip(places, row_values, strict=True):
                element, inside = line.at(point), both(has_row, has_col)
                for axis in self.once:
                    inside = inside & (at[axis] == 0)
                if position is not None:
                    element, inside = element.at({POSITION: position}), inside & (position >= 0)
                for part, item in enumerate(value if isinstance(value, tuple) else [value]):
                    element.at({PAIR: part}).store(item, only_if=inside)
