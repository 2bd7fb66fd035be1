"""Hopper's mainloops: one warpgroup's share of a tile, in strips of 64 rows of accumulators."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.barriers import Pipeline, PipelineState
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    first_true,
    udivmod,
    update,
    when,
)
from fusewright.backends.cute.gemm.device.decoder import Decoder
from fusewright.backends.cute.gemm.device.fragment import Fragment
from fusewright.backends.cute.gemm.device.mainloop import Mainloop
from fusewright.backends.cute.gemm.device.mma import DecodingMma, Mma
from fusewright.backends.cute.gemm.device.operands import Product, StagedOperand
from fusewright.backends.cute.gemm.device.scheduler import Tile
from fusewright.backends.cute.gemm.schedule import WGMMA_M
from fusewright.ir.dtypes import I8

FRAGMENT = Fragment(lanes_per_row=4, rows_per_thread=2, run=2)
_FEW_SCALES = 8
"""A thread has registers to load this many scales of a step at once."""


def register(row: int, column: int) -> int:
    """Which of an MMA's registers has one of a thread's rows and columns."""
    run, within = divmod(column, FRAGMENT.run)
    return 4 * run + 2 * row + within


def _places(strip: int, col: int, width: int) -> list[tuple[int, int, int]]:
    """The strip, row and column of each accumulator that a thread has in `width` from `col` on."""
    columns = range(col // FRAGMENT.lanes_per_row, (col + width) // FRAGMENT.lanes_per_row)
    return [(strip, row, column) for column in columns for row in range(FRAGMENT.rows_per_thread)]


class _Warpgroup(Mainloop):
    """A consumer warpgroup, whose strips start at `first_row`."""

    fragment, pitch = FRAGMENT, WGMMA_M

    def __init__(self, products: Sequence[Product], first_row: Value, strips: int) -> None:
        super().__init__(*products[0].operands, strips)
        self.gemm, self.first_row = self.left.gemm, first_row
        self.warp = udivmod(cute.arch.make_warp_uniform(cute.arch.warp_idx()), WARPGROUP // WARP)[1]
        self.zero = Int32(0) if self.left.dtype == I8 else Float32(0)
        self.mmas = [self._mma(*product.operands) for product in products]

    def _mma(self, left: StagedOperand, right: StagedOperand) -> Mma:
        if left.prologue:
            return DecodingMma(left, right, Decoder(left, self.strip_row(0), self.strips))
        return Mma(left, right, self.first_row)

    def strip_row(self, strip: int) -> Value:
        return self.first_row + strip * WGMMA_M + self.warp * FRAGMENT.height

    def widths(self, tile: Tile) -> Iterator[int]:
        """The body of a `for` over this is recorded for each N that the tile's MMAs may have."""
        if not self.gemm.schedule.swap_ab:
            yield self.right.extent
            return
        widths = self.gemm.schedule.mma_widths
        for number in first_true([tile.rows <= width for width in widths[:-1]]):
            yield widths[number]

    def at(self, strip: int, row: int, column: int) -> Value:
        return self.sums[strip][register(row, column)].get()

    def begin_tile(self, tile: Tile, zero: Value) -> None:
        for mma, steps in zip(self.mmas, tile.k_steps, strict=True):
            mma.begin_tile(tile, steps)
        count = self.right.extent // 2
        self.sums = [[Variable(zero) for _ in range(count)] for _ in range(self.strips)]


class Accumulating(_Warpgroup):
    """The tensor cores keep the sums, and one stage's MMAs are always in flight."""

    def _sums(self, width: int) -> list[Variable]:
        return [cell for strip in self.sums for cell in strip[: width // 2]]

    def _scale(self, width: int) -> None:
        """Scale in place, since ptxas serialises all MMAs if registers move between loops."""
        sums = self._sums(width)
        lines = (f"mul.f32 %{number}, %{number}, %{len(sums)};" for number in range(len(sums)))
        code = "\n".join(["wgmma.wait_group.sync.aligned 0;", *lines])
        update(sums, code, Float32(self.gemm.factor).bitcast(Int32))

    def run(
        self, pipeline: Pipeline, state: PipelineState, tile: Tile, issued: Callable[[], None]
    ) -> None:
        """With one width, the first step overwrites the sums. With many, zeroing is less code."""
        self.begin_tile(tile, self.zero)
        peeled, in_flight = not self.gemm.schedule.swap_ab, Variable(Int32(0))
        strips = range(self.strips)

        def release_if(follows_a_step: Value) -> None:
            with when(follows_a_step):
                pipeline.release(in_flight.get())

        if peeled:
            in_flight.set(pipeline.await_full(state))
            sums = self._sums(self.right.extent)
            self.mmas[0].start(sums, in_flight.get(), strips, 0, first=True)
        for width in self.widths(tile):
            for number, (mma, steps) in enumerate(zip(self.mmas, tile.k_steps, strict=True)):
                for step in mma.steps(1 if peeled and number == 0 else 0, steps.count):
                    stage = pipeline.await_full(state)
                    release = functools.partial(release_if, peeled or number > 0 or step > 0)
                    mma.add(self._sums(width), stage, strips, release)
                    in_flight.set(stage)
                if number == 0 and self.gemm.factor is not None:
                    self._scale(width)
            issued()
            warpgroup.wait_group(0)
        pipeline.release(in_flight.get())


class Promoting(_Warpgroup):
    """Each stage's products are scaled and added in fp32, a piece of the tile at a time.

    While one warpgroup does that, the other has the tensor cores.
    """

    def run(
        self, pipeline: Pipeline, state: PipelineState, tile: Tile, issued: Callable[[], None]
    ) -> None:
        self.begin_tile(tile, Float32(0))
        for width in self.widths(tile):
            self._steps(pipeline, state, tile.steps, width)
        issued()

    def _steps(self, pipeline: Pipeline, state: PipelineState, steps: Value, width: int) -> None:
        """Scales are loaded before the MMAs start. Loaded after, they cost up to a quarter more."""
        each = width // self.gemm.schedule.pieces
        pieces = {
            (strip, col): _places(strip, col, each)
            for strip, col in itertools.product(range(self.strips), range(0, width, each))
        }
        scales = {
            piece: dict.fromkeys(scale for place in places for scale in self.scales_of(*place))
            for piece, places in pieces.items()
        }
        of_the_step = dict.fromkeys(itertools.chain(*scales.values()))
        terms = [Variable(self.zero) for _ in range(each // 2)]
        upcoming = Variable(pipeline.await_full(state))
        for step in self.mmas[0].steps(0, steps):
            stage = upcoming.get()
            read = self.scale_reader(stage)
            for number, (piece, places) in enumerate(pieces.items(), 1):
                for scale in of_the_step if len(of_the_step) <= _FEW_SCALES else scales[piece]:
                    read(scale)
                self.mmas[0].start(terms, stage, [piece[0]], piece[1], first=True)
                factors = [self.factor(read, *place) for place in places]
                if number == len(pieces):
                    # Between here and the next MMA, only the additions are not hidden.
                    with when(step + 1 < steps):
                        upcoming.set(pipeline.await_full(state))
                warpgroup.wait_group(0)
                if number == len(pieces):
                    cute.arch.sync_warp()
                    pipeline.release(stage)
                for (strip, row, column), factor in zip(places, factors, strict=True):
                    total = self.sums[strip][register(row, column)]
                    term = Float32(terms[register(row, column) % len(terms)].get())
                    total.set(ops.fma(term, factor, total.get()))
