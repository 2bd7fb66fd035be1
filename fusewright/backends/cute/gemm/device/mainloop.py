"""The interface of a mainloop, which gives the epilogue a tile's accumulators in registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Float32

from fusewright.backends.cute.device.barriers import Pipeline, PipelineState
from fusewright.backends.cute.device.control import Value, select
from fusewright.backends.cute.gemm.device.fragment import Fragment, Subtile, Values
from fusewright.backends.cute.gemm.device.operands import StagedOperand
from fusewright.backends.cute.gemm.device.scheduler import Tile


@dataclass(frozen=True)
class RowScale:
    """The scale of one of a thread's rows of accumulators."""

    strip: int
    row: int


@dataclass(frozen=True)
class ColumnScale:
    """The scale of a thread's column of that number, in the run that it has from `start` on."""

    start: int
    number: int


Scale: TypeAlias = RowScale | ColumnScale


def _unpaired(low: Value, high: Value) -> list[Value]:
    """Two neighbouring columns of one part, from a tile whose columns alternate parts.

    Lane q of a quad has the part's columns q and 4 + q, and needs 2q and 2q + 1.
    """
    lane = cute.arch.lane_idx()
    odd, upper = (lane & 1) != 0, (lane & 2) != 0
    source = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1
    first = cute.arch.shuffle_sync(select(odd, high, low), source)
    second = cute.arch.shuffle_sync(select(odd, low, high), source ^ 1)
    return [select(upper, second, first), select(upper, first, second)]


class Mainloop:
    """One warp's `strips` of the operand `left`, times all of the operand `right`."""

    fragment: Fragment
    pitch: int
    """The rows from one of a warp's strips to the next."""

    def __init__(self, left: StagedOperand, right: StagedOperand, strips: int) -> None:
        self.left, self.right, self.strips = left, right, strips
        self.lane = cute.arch.lane_idx()

    def strip_row(self, strip: int) -> Value:
        """This warp's first row of a strip."""
        raise NotImplementedError

    def run(
        self, pipeline: Pipeline, state: PipelineState, tile: Tile, issued: Callable[[], None]
    ) -> None:
        """`issued` is called once the tensor cores have all of this tile's work."""
        raise NotImplementedError

    def end_tile(self) -> None:
        """Called after the tile's last `read`."""

    def at(self, strip: int, row: int, column: int) -> Value:
        raise NotImplementedError

    def read(self, subtile: Subtile, part: int) -> Values:
        gemm, at = self.left.gemm, functools.partial(self.at, subtile.strip)
        rows, columns = range(self.fragment.rows_per_thread), subtile.columns
        if gemm.paired:
            starts = [2 * column + part for column in columns[::2]]
            return [[v for c in starts for v in _unpaired(at(r, c), at(r, c + 2))] for r in rows]
        start = part * gemm.tile_n // self.fragment.lanes_per_row
        return [[at(row, start + column) for column in columns] for row in rows]

    def scales_of(self, strip: int, row: int, column: int) -> list[Scale]:
        """The scales of an accumulator. Those that are known to be the same compare equal."""
        left, right, fragment = self.left, self.right, self.fragment
        scales: list[Scale] = []
        if left.grain:
            scales.append(RowScale(strip, row if left.grain < fragment.height else 0))
        if right.grain:
            period = max(right.grain, fragment.lanes_per_row * fragment.run)
            start = fragment.col(0, column) // period * period
            scales.append(ColumnScale(start, column % fragment.run if right.grain == 1 else 0))
        return scales

    def scale_reader(self, stage: Value) -> Callable[[Scale], Value]:
        """A function that loads a scale from that stage, the first time that it is asked for."""
        left, right, fragment = self.left, self.right, self.fragment

        @functools.cache
        def run_from(start: int) -> list[Value]:
            if right.grain != 1:
                return right.scale_run(stage, start, 1)
            return right.scale_run(stage, start + fragment.col(self.lane, 0), fragment.run)

        @functools.cache
        def read(scale: Scale) -> Value:
            if isinstance(scale, ColumnScale):
                return run_from(scale.start)[scale.number]
            row = self.strip_row(scale.strip) + fragment.row(self.lane, scale.row)
            return left.scale_run(stage, row, 1)[0]

        return read

    def factor(self, read: Callable[[Scale], Value], strip: int, row: int, column: int) -> Value:
        """The product of an accumulator's scales."""
        scales = [read(scale) for scale in self.scales_of(strip, row, column)]
        return functools.reduce(operator.mul, scales) if scales else Float32(1)
