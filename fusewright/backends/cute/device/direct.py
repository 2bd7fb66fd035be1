"""Inputs and outputs of an epilogue that threads address themselves. They take any strides."""

from __future__ import annotations

import cutlass.cute as cute

from fusewright.backends.cute.device.bits import decode
from fusewright.backends.cute.device.control import WARP, Value
from fusewright.backends.cute.device.epilogue import Input, Output, Subtile, Values
from fusewright.backends.cute.device.memory import Memory
from fusewright.ir.program import PAIR


class Uniform(Input):
    """A number that was passed by value."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def get(self, subtile: Subtile) -> Values:
        return [[self.value] * len(subtile.columns)] * self.warp.fragment.rows_per_thread


class Coordinate(Input):
    """The position along one axis."""

    def __init__(self, axis: str) -> None:
        self.axis = axis

    def get(self, subtile: Subtile) -> Values:
        warp = self.warp
        if self.axis in warp.gemm.cols.extents:
            return [
                [warp.col_point(col)[self.axis] for col in warp.cols(subtile)]
            ] * warp.fragment.rows_per_thread
        return [
            [warp.row_point(row)[self.axis]] * len(subtile.columns)
            for row in warp.rows(subtile.strip)
        ]


class Scalar(Uniform):
    """One value in memory for each matrix of the batch."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def begin_tile(self) -> None:
        self.value = self.memory.at(self.warp.gemm.batch.point(self.warp.tile.batch)).load()


class ColumnVector(Input):
    """One value for each row."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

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
    """One value for each column. Lanes hold every 32nd, and pass them round when they are due."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def begin_tile(self) -> None:
        warp = self.warp
        vector = self.memory.at(warp.gemm.batch.point(warp.tile.batch))
        cols = (warp.first_col + warp.lane + start for start in range(0, warp.gemm.tile_cols, WARP))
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
    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def get(self, subtile: Subtile) -> Values:
        def load(element: Memory) -> Value:
            if PAIR.name in element.strides:
                return tuple(element.at({PAIR.name: part}).load() for part in range(2))
            return element.load()

        warp = self.warp
        points = [warp.col_point(col) for col in warp.cols(subtile)]
        rows = (self.memory.at(warp.row_point(row)) for row in warp.rows(subtile.strip))
        return [[load(row.at(point)) for point in points] for row in rows]


class TileStore(Output):
    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def put(self, subtile: Subtile, values: Values) -> None:
        warp = self.warp
        cols = [(warp.gemm.cols.point(col), warp.has_col(col)) for col in warp.cols(subtile)]
        for row, row_values in zip(warp.rows(subtile.strip), values, strict=True):
            line, has_row = self.memory.at(warp.row_point(row)), warp.has_row(row)
            for (point, has_col), value in zip(cols, row_values, strict=True):
                element, inside = line.at(point), has_row & has_col
                for part, item in enumerate(value if isinstance(value, tuple) else [value]):
                    element.at({PAIR.name: part}).store(item, only_if=inside)
