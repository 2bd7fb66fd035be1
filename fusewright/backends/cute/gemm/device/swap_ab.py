"""From the accumulators of a swap-AB tile, perhaps split along K, to those that an epilogue takes.

Each CTA writes its sums, transposed, into stages of its pipeline. A warp then reads the strips that
the `WarpGrid` gives it. With split-K it adds the cluster's sums in the order of their ranks, so the
result is the same on every run.

Sums lie in bands of 16 rows, and those in blocks of 8 rows by 16 columns. A block is ordered so
that a lane's sums are adjacent, and a swizzle spreads the writes over all banks.
"""

from __future__ import annotations

from collections.abc import Callable

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Pipeline, PipelineState
from fusewright.backends.cute.device.control import Value, both, ptx, select, udivmod, when
from fusewright.backends.cute.device.memory import in_cta, load_run, store_run
from fusewright.backends.cute.gemm.device.epilogue import Epilogue
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.mainloop import Mainloop
from fusewright.backends.cute.gemm.device.producer import Producer
from fusewright.backends.cute.gemm.device.scheduler import Tile
from fusewright.backends.cute.gemm.schedule import STRIP_ROWS, WarpGrid
from fusewright.backends.hardware import ceil_div
from fusewright.ir.dtypes import F32, I8, I32

_BLOCK_ROWS, _BLOCK_COLS = 8, 16
_BLOCK_BYTES = _BLOCK_ROWS * _BLOCK_COLS * F32.size


def _in_block(row: Value, slot: Value) -> Value:
    """Bytes from a block's start. Two rows fill a line of banks, whose quarters are swizzled."""
    line, odd = udivmod(row, 2)
    return (line * 32 + ((odd * _BLOCK_COLS + slot) ^ (line * 8))) * F32.size


class Exchange:
    """The exchange of a CTA that takes one tile, and so may use all stages after its MMAs."""

    def __init__(self, epilogue: Epilogue, grid: WarpGrid, producer: Producer) -> None:
        self.epilogue, self.grid, self.producer = epilogue, grid, producer
        self.gemm = gemm = producer.gemm
        self.dtype = I32 if gemm.a.memory.dtype == I8 and not gemm.promotes else F32
        self.shares, (self.height, self.width) = gemm.schedule.split_k, gemm.schedule.tile
        self.strip_rows, self.thin = gemm.schedule.strip_rows, gemm.schedule.is_thin
        self.band_bytes = STRIP_ROWS * self.width * F32.size
        self.per_stage = producer.pitch // self.band_bytes
        """The bands of sums that one stage holds."""
        self.stages = ceil_div(self.height // STRIP_ROWS, self.per_stage)

    def begin_tile(self, tile: Tile, rank: Value) -> None:
        """Neighbouring places of the grid go to different CTAs, to spread the reads of split-K."""
        grid, (unit, member) = self.grid, udivmod(self.epilogue.number, self.grid.together)
        place = unit * self.shares + rank if self.shares > 1 else unit
        down, across = udivmod(place, grid.across)
        firsts = [(down + strip * grid.down) * grid.together for strip in range(grid.strips)]
        self.strips, self.col = [first + member for first in firsts], across * grid.cols
        present = [
            both(down < grid.down, tile.first_row + first * self.strip_rows < tile.row_end)
            for first in firsts
        ]
        rows = [strip * self.strip_rows for strip in self.strips]
        self.epilogue.begin_tile(tile, rows, self.col, present)

    def _stage(self, number: Value) -> Value:
        return number

    def _band_address(self, band: Value) -> Value:
        number, within = udivmod(band, self.per_stage)
        return (
            self.producer.address
            + self._stage(number) * self.producer.pitch
            + within * self.band_bytes
        )

    def _block(self, half: Value, col: Value) -> Value:
        """Bytes from a band's start to the block with that column, in its upper or lower half."""
        return (udivmod(col, _BLOCK_COLS)[0] * 2 + half) * _BLOCK_BYTES

    def _write(self, mainloop: Mainloop, tile: Tile) -> None:
        """A lane has columns c and c + 8 of a block, which adjoin if one lane will read both."""
        (col, pair), in_order = udivmod(self.epilogue.lane, 4), self.gemm.paired or self.thin
        slots = [col, col + 8] if in_order else [2 * col]
        places = [[_in_block(2 * pair + odd, slot) for slot in slots] for odd in range(2)]
        cols = [mainloop.strip_row(strip) for strip in range(mainloop.strips)]
        starts = [self._block(0, col) for col in cols]
        for band in range(self.height // STRIP_ROWS):
            # An MMA has at least 64 rows, so a narrower tile leaves some warps with nothing.
            wanted = both(
                self.width % 64 == 0 or cols[0] < self.width, band * STRIP_ROWS < tile.rows
            )
            with when(wanted):
                address = self._band_address(band)
                for own, start in enumerate(starts):
                    for column in range(4 * band, 4 * band + 4):
                        half, odd = divmod(column % 4, 2)
                        sums = [mainloop.at(own, row, column) for row in range(2)]
                        runs = [[value] for value in sums] if in_order else [sums]
                        for place, run in zip(places[odd], runs, strict=True):
                            target = address + start + place + half * _BLOCK_BYTES
                            store_run("shared", target, self.dtype, run)

    def _acquire(self, pipeline: Pipeline, state: PipelineState) -> None:
        self.epilogue.synchronise()

    def gather(
        self, pipeline: Pipeline, state: PipelineState, mainloop: Mainloop, tile: Tile
    ) -> None:
        """The producer takes no part: a cluster's barrier does not wait for exited threads."""
        self._acquire(pipeline, state)
        self._write(mainloop, tile)
        if self.shares > 1:
            # A full release would also wait for global memory.
            ptx("fence.release.sync_restrict::shared::cta.cluster;", ())
            cute.arch.cluster_arrive_relaxed()
        self.epilogue.synchronise()
        if self.shares > 1:
            cute.arch.cluster_wait()

    def _totals_from(self, origin: Value, count: int) -> Callable[[int], list[Value]]:
        """Gives `count` adjacent sums at a distance from `origin`, added over the cluster."""
        space, origins = "shared", [origin]
        if self.shares > 1:
            space, origins = "shared::cluster", [in_cta(origin, n) for n in range(self.shares)]

        def totals(offset: int) -> list[Value]:
            first, *others = (load_run(space, x + offset, self.dtype, count) for x in origins)
            return [sum((other[i] for other in others), first[i]) for i in range(count)]

        return totals

    def read(self, subtile: Subtile, part: int) -> Values:
        gemm, fragment, lane = self.gemm, self.epilogue.fragment, self.epilogue.lane
        scale, strip = 2 if gemm.paired else 1, self.strips[subtile.strip]
        first = 2 * self.col if gemm.paired else self.col + part * gemm.tile_n
        if self.thin:
            band, row = udivmod(strip * self.strip_rows + fragment.row(lane, 0), STRIP_ROWS)
            (half, row), col = udivmod(row, _BLOCK_ROWS), scale * fragment.col(lane, 0)
            within = self._block(half, first + col) + _in_block(row, udivmod(col, _BLOCK_COLS)[1])
            count, order = 2 * scale, [0, 1]
        else:
            band, (row, quarter) = strip, udivmod(lane, 4)
            within = self._block(0, first) + _in_block(row, 4 * quarter)
            count, order = 4, [0, 2, 1, 3]
        order = [part, part + 2] if gemm.paired else order
        totals = self._totals_from(self._band_address(band) + within, count)

        start, stop = scale * subtile.offset, scale * (subtile.offset + self.epilogue.width)
        cols = range(start, stop, count * fragment.lanes_per_row)
        rows = (
            [totals(self._block(half, col)) for col in cols]
            for half in range(fragment.rows_per_thread)
        )
        return [[run[i] for run in runs for i in order] for runs in rows]

    def end_strip(self, strip: int) -> None:
        """A CTA's sums must outlive its peers' reading of them."""
        if self.shares > 1 and strip == self.grid.strips - 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()


class PipelinedExchange(Exchange):
    """The exchange of a persistent CTA, whose producer passes on some stages unfilled after a tile.

    The sums borrow those, and release each once it has been read, so the loads of the next tile
    overlap this one's epilogue.
    """

    def _stage(self, number: Value) -> Value:
        stage = self.first_stage + number
        return select(stage < self.pipeline.stages, stage, stage - self.pipeline.stages)

    def _acquire(self, pipeline: Pipeline, state: PipelineState) -> None:
        self.pipeline = pipeline
        self.first_stage, *_ = [pipeline.await_full(state) for _ in range(self.stages)]

    def _finished_stages(self, strips: int) -> int:
        """The stages that a warp has no more use for, after so many of its strips."""
        if strips == self.grid.strips:
            return self.stages
        rows = strips * self.grid.down * self.grid.together * self.strip_rows
        return rows // (self.per_stage * STRIP_ROWS)

    def end_strip(self, strip: int) -> None:
        if finished := range(self._finished_stages(strip), self._finished_stages(strip + 1)):
            self.epilogue.hand_to_tma()
        for number in finished:
            self.pipeline.release(self._stage(number))
