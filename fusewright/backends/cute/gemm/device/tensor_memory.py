"""A CTA's tensor memory: a pipeline of accumulators, and the mainloops that empty it.

Each warp of the epilogue loads 16 rows of a tile, while the tensor cores fill the next accumulator.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Float32

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.barriers import Barriers, Pipeline, PipelineState
from fusewright.backends.cute.device.control import Value, Variable, loop
from fusewright.backends.cute.device.memory import SharedMemory, load_run
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.mainloop import Mainloop
from fusewright.backends.cute.gemm.device.operands import StagedOperand
from fusewright.backends.cute.gemm.device.scheduler import Tile
from fusewright.backends.cute.gemm.device.tcgen05 import (
    COLUMNS,
    FRAGMENT,
    LANES,
    TensorCores,
    register_of,
)
from fusewright.ir.dtypes import I8, I32

_FEWEST_COLUMNS = 32
_WIDEST_LOAD = 32

_Sums: TypeAlias = dict[tuple[int, int], Value]
"""Accumulators, keyed by a thread's row and its column in the tile."""


class TensorMemory:
    """The accumulators come first. Block scales follow, with columns of their own for each stage.

    An accumulator is full when its MMAs are complete, and empty when every warp has loaded it.
    """

    def __init__(
        self,
        cores: TensorCores,
        left: StagedOperand,
        right: StagedOperand,
        shared: SharedMemory,
        kind: type[Barriers],
    ) -> None:
        self.cores, self.left, self.right, gemm = cores, left, right, left.gemm
        self.strips = left.extent // LANES
        self.pipeline = Pipeline(shared, gemm.accumulators, 1, kind)
        self.slot = shared.take_small(I32.size)
        self._per_stage = sum(operand.codes.columns for operand in (left, right) if operand.codes)
        self._scales = gemm.accumulators * self.strips * right.extent
        used = self._scales + gemm.schedule.stages * self._per_stage
        assert used <= COLUMNS, "the schedule's tensor memory was miscounted"
        self.columns = max(_FEWEST_COLUMNS, 1 << (used - 1).bit_length())

    def locate(self) -> None:
        """Read the address, after synchronising with the warp that allocated the memory."""
        self.cores.fence_after_sync()
        self.address = cute.arch.make_warp_uniform(load_run("shared", self.slot, I32)[0])

    def sums(self, accumulator: Value, strip: int) -> Value:
        return self.address + (accumulator * self.strips + strip) * self.right.extent

    def scales(self, stage: Value, operand: StagedOperand) -> Value:
        assert self.left.codes is not None
        before = self.left.codes.columns if operand is self.right else 0
        return self.address + stage * self._per_stage + (self._scales + before)


class _Unloading(Mainloop):
    """The mainloop of the warp that has rows `16 * number` and on of each strip."""

    fragment, pitch = FRAGMENT, LANES

    def __init__(self, memory: TensorMemory, number: Value) -> None:
        super().__init__(memory.left, memory.right, memory.strips)
        self.memory, self.number = memory, number
        self.state = PipelineState(memory.pipeline.stages)
        self.width = math.gcd(_WIDEST_LOAD, self.right.held)
        self.pieces = list(
            itertools.product(range(self.strips), range(0, self.right.extent, self.width))
        )

    def strip_row(self, strip: int) -> Value:
        return strip * LANES + self.number * FRAGMENT.height

    def _take(self) -> Value:
        accumulator = self.memory.pipeline.await_full(self.state)
        # From an MMA to another thread's load: commit, wait on the barrier, and fence after.
        self.memory.cores.fence_after_sync()
        return accumulator

    def _free(self, accumulator: Value) -> None:
        # From a load to another thread's MMA: wait for the load, fence before, and arrive.
        self.memory.cores.await_loads()
        self.memory.cores.fence_before_sync()
        self.memory.pipeline.empty.arrive(accumulator)

    def _load(self, accumulator: Value, strip: int, first: int) -> _Sums:
        """Load a piece. Its registers need no wait, since the hardware tracks that dependency."""
        lanes = self.number * FRAGMENT.height << 16
        address = self.memory.sums(accumulator, strip) + lanes + self.right.place(first)
        words = self.memory.cores.load(address, self.width)
        words = words if self.left.dtype == I8 else [word.bitcast(Float32) for word in words]
        return {
            (row, first // FRAGMENT.lanes_per_row + column): words[register_of(row, column)]
            for row in range(FRAGMENT.rows_per_thread)
            for column in range(self.width // FRAGMENT.lanes_per_row)
        }


class Streamed(_Unloading):
    """The tensor cores keep the sums, and only the subtile in hand takes registers."""

    def run(
        self, pipeline: Pipeline, state: PipelineState, tile: Tile, issued: Callable[[], None]
    ) -> None:
        self.accumulator = self._take()

    def read(self, subtile: Subtile, part: int) -> Values:
        if part == 0:
            self.sums: _Sums = {}
        return super().read(subtile, part)

    def at(self, strip: int, row: int, column: int) -> Value:
        if (row, column) not in self.sums:
            first = column * FRAGMENT.lanes_per_row // self.width * self.width
            self.sums |= self._load(self.accumulator, strip, first)
        return self.sums[row, column]

    def end_tile(self) -> None:
        self._free(self.accumulator)


class Unloaded(_Unloading):
    """With only one accumulator, all of it moves to registers so that the next tile can start."""

    def run(
        self, pipeline: Pipeline, state: PipelineState, tile: Tile, issued: Callable[[], None]
    ) -> None:
        self.sums: list[_Sums] = [{} for _ in range(self.strips)]
        accumulator = self._take()
        for strip, first in self.pieces:
            self.sums[strip] |= self._load(accumulator, strip, first)
        self._free(accumulator)

    def at(self, strip: int, row: int, column: int) -> Value:
        return self.sums[strip][row, column]


class Promoted(_Unloading):
    """Each stage's products fill an accumulator, and are scaled and added here in fp32."""

    def run(
        self, pipeline: Pipeline, state: PipelineState, tile: Tile, issued: Callable[[], None]
    ) -> None:
        count = self.right.extent // FRAGMENT.lanes_per_row
        places = itertools.product(*map(range, (self.strips, FRAGMENT.rows_per_thread, count)))
        self.totals = {place: Variable(Float32(0)) for place in places}
        for _ in loop(0, tile.steps):
            stage = pipeline.await_full(state)
            scales = functools.partial(self.factor, self.scale_reader(stage))
            accumulator = self._take()
            for strip, first in self.pieces:
                self._add(strip, self._load(accumulator, strip, first), scales)
            self._free(accumulator)
            cute.arch.sync_warp()
            pipeline.release(stage)

    def _add(self, strip: int, terms: _Sums, scales: Callable[[int, int, int], Value]) -> None:
        for row, column in list(terms)[::2]:
            two = (row, column), (row, column + 1)
            totals = [self.totals[strip, *at] for at in two]
            products = [terms[at] for at in two], [scales(strip, *at) for at in two]
            added = ops.packed("fma.rn", *products, [total.get() for total in totals])
            for total, value in zip(totals, added, strict=True):
                total.set(value)

    def at(self, strip: int, row: int, column: int) -> Value:
        return self.totals[strip, row, column].get()
