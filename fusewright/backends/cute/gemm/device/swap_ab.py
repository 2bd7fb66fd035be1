"""From the accumulators of a swap-AB tile, perhaps split along K, to those that an epilogue takes.

Each CTA writes its sums, transposed, into stages of its pipeline. A warp then reads the strips that
the `WarpGrid` gives it. With split-K it adds the cluster's sums in the order of their ranks, so the
result is the same on every run.

Sums lie in blocks of 8 rows by 16 columns, ordered so that each lane reads 16 adjacent bytes. A
swizzle spreads the writes over all banks.
"""

from __future__ import annotations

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
        self.strip_bytes = STRIP_ROWS * self.width * F32.size
        self.per_stage = producer.pitch // self.strip_bytes
        """The strips of sums that one stage holds."""
        self.stages = ceil_div(self.height // STRIP_ROWS, self.per_stage)

    def begin_tile(self, tile: Tile, rank: Value) -> None:
        """Neighbouring places of the grid go to different CTAs, to spread the reads of split-K."""
        grid, (unit, member) = self.grid, udivmod(self.epilogue.number, self.grid.together)
        place = unit * self.shares + rank if self.shares > 1 else unit
        down, across = udivmod(place, grid.across)
        firsts = [(down + strip * grid.down) * grid.together for strip in range(grid.strips)]
        self.strips, self.col = [first + member for first in firsts], across * grid.cols
        present = [
            both(down < grid.down, tile.first_row + first * STRIP_ROWS < tile.row_end)
            for first in firsts
        ]
        self.epilogue.begin_tile(tile, [s * STRIP_ROWS for s in self.strips], self.col, present)

    def _stage(self, number: Value) -> Value:
        return number

    def _strip_address(self, strip: Value) -> Value:
        number, within = udivmod(strip, self.per_stage)
        return (
            self.producer.address
            + self._stage(number) * self.producer.pitch
            + within * self.strip_bytes
        )

    def _block(self, half: int, col: Value) -> Value:
        """Bytes from a strip's start to the block with that column, in its upper or lower half."""
        return (udivmod(col, _BLOCK_COLS)[0] * 2 + half) * _BLOCK_BYTES

    def _write(self, mainloop: Mainloop, tile: Tile) -> None:
        """A lane has columns c and c + 8 of a block, which adjoin unless parts alternate."""
        col, pair = udivmod(self.epilogue.lane, 4)
        slots = [col, col + 8] if self.gemm.paired else [2 * col]
        places = [[_in_block(2 * pair + odd, slot) for slot in slots] for odd in range(2)]
        cols = [mainloop.strip_row(strip) for strip in range(mainloop.strips)]
        starts = [self._block(0, col) for col in cols]
        for strip in range(self.height // STRIP_ROWS):
            # An MMA has at least 64 rows, so a narrower tile leaves some warps with nothing.
            wanted = both(
                self.width % 64 == 0 or cols[0] < self.width, strip * STRIP_ROWS < tile.rows
            )
            with when(wanted):
                address = self._strip_address(strip)
                for own, start in enumerate(starts):
                    for column in range(4 * strip, 4 * strip + 4):
                        half, odd = divmod(column % 4, 2)
                        sums = [mainloop.at(own, row, column) for row in range(2)]
                        runs = [[value] for value in sums] if self.gemm.paired else [sums]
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

    def read(self, subtile: Subtile, part: int) -> Values:
        gemm, (row, quarter) = self.gemm, udivmod(self.epilogue.lane, 4)
        first = 2 * self.col if gemm.paired else self.col + part * gemm.tile_n
        origin = self._strip_address(self.strips[subtile.strip]) + self._block(0, first)
        origin += _in_block(row, 4 * quarter)
        origins = (
            [in_cta(origin, rank) for rank in range(self.shares)] if self.shares > 1 else [origin]
        )

        def run(half: int, col: int) -> list[Value]:
            space, offset = (
                "shared::cluster" if self.shares > 1 else "shared",
                self._block(half, col),
            )
            shares = [load_run(space, start + offset, self.dtype, 4) for start in origins]
            order = (part, part + 2) if gemm.paired else (0, 2, 1, 3)
            return [sum((share[i] for share in shares[1:]), shares[0][i]) for i in order]

        scale = 2 if gemm.paired else 1
        cols = range(
            scale * subtile.offset, scale * (subtile.offset + self.epilogue.width), _BLOCK_COLS
        )
        return [[value for col in cols for value in run(half, col)] for half in range(2)]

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
        return strips * self.grid.down * self.grid.together // self.per_stage

    def end_strip(self, strip: int) -> None:
        if finished := range(self._finished_stages(strip), self._finished_stages(strip + 1)):
            # Orders this thread's accesses before TMA's next writes.
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
        for number in finished:
            self.pipeline.release(self._stage(number))
