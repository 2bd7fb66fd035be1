"""Where one warp of the epilogue is in the output: its tile, its strips and its columns."""

from __future__ import annotations

import cutlass.cute as cute

from fusewright.backends.cute.device.control import (
    EPILOGUE_BARRIER,
    WARP,
    Value,
    imin,
)
from fusewright.backends.cute.device.memory import Point
from fusewright.backends.cute.gemm.device.fragment import Fragment, Subtile
from fusewright.backends.cute.gemm.device.problem import Result
from fusewright.backends.cute.gemm.device.scheduler import Tile


class Warp:
    """`Epilogue` sets these fields, the last three for each tile."""

    gemm: Result
    fragment: Fragment
    warps: int
    width: int
    """The columns of a subtile."""
    number: Value
    lane: Value
    scratch: Value
    """The address of shared memory for reductions across warps."""
    tile: Tile
    first_rows: list[Value]
    """The first row of each of the warp's strips."""
    first_col: Value

    def synchronise(self) -> None:
        cute.arch.barrier(barrier_id=EPILOGUE_BARRIER, number_of_threads=self.warps * WARP)

    def row(self, strip: int, number: int) -> Value:
        return self.first_rows[strip] + self.fragment.row(self.lane, number)

    def rows(self, strip: int) -> list[Value]:
        return [self.row(strip, number) for number in range(self.fragment.rows_per_thread)]

    def cols(self, subtile: Subtile) -> list[Value]:
        return [self.first_col + self.fragment.col(self.lane, number) for number in subtile.columns]

    def has_row(self, row: Value) -> Value:
        return row < self.tile.row_end

    def has_col(self, col: Value) -> Value:
        """Whether a column exists, which is a Python True if the tiles divide N."""
        return self.gemm.tiles_divide_n or col < self.gemm.n.size

    def row_point(self, row: Value) -> Point:
        """The coordinates of a row. Rows past M stand for the last, so loads need no predicate."""
        rows = self.gemm.m
        return {**self.gemm.batch.point(self.tile.batch), **rows.point(imin(row, rows.size - 1))}

    def col_point(self, col: Value) -> Point:
        cols = self.gemm.n
        return cols.point(col if self.has_col(col) is True else imin(col, cols.size - 1))

    def known_axes(self) -> dict[str, tuple[int, int]]:
        """The step and extent of column axes along which all lanes agree, in every subtile."""
        fragment, known, step = self.fragment, {}, 1
        for axis, extent in reversed(self.gemm.n.extents.items()):
            if not isinstance(extent, int) or self.width % (step * extent):
                break
            if step * extent <= fragment.run or step >= fragment.run * fragment.lanes_per_row:
                known[axis] = step, extent
            step *= extent
        return known
