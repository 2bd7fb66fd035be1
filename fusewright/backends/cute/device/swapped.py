"""From the accumulators of a swap-AB tile, perhaps split along K, to those that an epilogue takes.

Each CTA writes its sums, transposed, into stages of its pipeline. A warp then reads the strips that
the `WarpGrid` gives it. With split-K it adds the cluster's sums in the order of their ranks, so the
result is the same on every run.

Sums lie in blocks of 8 rows by 16 columns, ordered so that each lane reads 16 adjacent bytes. A
swizzle spreads the writes over all banks.
"""

from __future__ import annotations

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.control import Value, both, ptx, select, split, when
from fusewright.backends.cute.device.epilogue import Epilogue, Subtile, Values
from fusewright.backends.cute.device.loader import Loader
from fusewright.backends.cute.device.mainloop import Mainloop
from fusewright.backends.cute.device.memory import in_block, load_run, store_run
from fusewright.backends.cute.device.scheduler import Tile
from fusewright.backends.cute.gemm_schedule import STRIP_ROWS, WarpGrid
from fusewright.ir.dtypes import F32, I8, I32
from fusewright.ir.sizes import ceil_div

_BLOCK_ROWS, _BLOCK_COLS = 8, 16
_BLOCK_BYTES = _BLOCK_ROWS * _BLOCK_COLS * F32.size


def _in_block(row: Value, slot: Value) -> Value:
    """Bytes from a block's start. Two rows fill a line of banks, whose quarters are swizzled."""
    line, odd = split(row, 2)
    return (line * 32 + ((odd * _BLOCK_COLS + slot) ^ (line * 8))) * F32.size


class Exchange:
    """For a CTA that takes one tile, and so may use all stages once its MMAs have ended."""

    def __init__(self, epilogue: Epilogue, grid: WarpGrid, loader: Loader) -> None:
        self.epilogue, self.grid, self.loader = epilogue, grid, loader
        self.gemm = gemm = epilogue.gemm
        self.dtype = I32 if gemm.a.memory.dtype == I8 and not gemm.promotes else F32
        self.shares, (self.height, self.width) = gemm.schedule.split, gemm.schedule.tile
        self.strip_bytes = STRIP_ROWS * self.width * F32.size
        self.per_stage = loader.pitch // self.strip_bytes
        """Strips."""
        self.stages = ceil_div(self.height // STRIP_ROWS, self.per_stage)

    def begin_tile(self, tile: Tile, rank: Value) -> None:
        """Neighbouring places of the grid go to different CTAs, to spread the reads of split-K."""
        grid, (team, member) = self.grid, split(self.epilogue.number, self.grid.team)
        place = team * self.shares + rank if self.shares > 1 else team
        down, across = split(place, grid.across)
        firsts = [(down + strip * grid.down) * grid.team for strip in range(grid.strips)]
        self.strips, self.col = [first + member for first in firsts], across * grid.cols
        present = [
            both(down < grid.down, tile.first_row + first * STRIP_ROWS < tile.row_end)
            for first in firsts
        ]
        self.epilogue.begin_tile(tile, [s * STRIP_ROWS for s in self.strips], self.col, present)

    def _stage(self, number: Value) -> Value:
        return number

    def _strip_address(self, strip: Value) -> Value:
        number, within = split(strip, self.per_stage)
        return (
            self.loader.address
            + self._stage(number) * self.loader.pitch
            + within * self.strip_bytes
        )

    def _block(self, half: int, col: Value) -> Value:
        """Bytes from a strip's start to the block with that column, in its upper or lower half."""
        return (split(col, _BLOCK_COLS)[0] * 2 + half) * _BLOCK_BYTES

    def _write(self, mainloop: Mainloop, tile: Tile) -> None:
        """A lane has columns c and c + 8 of a block, which adjoin unless parts alternate."""
        col, pair = split(self.epilogue.lane, 4)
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

    def _acquire(self, ring: Ring, cursor: Cursor) -> None:
        self.epilogue.synchronise()

    def gather(self, ring: Ring, cursor: Cursor, mainloop: Mainloop, tile: Tile) -> None:
        """The loader's threads take no part: a cluster's barrier does not wait for exited ones."""
        self._acquire(ring, cursor)
        self._write(mainloop, tile)
        if self.shares > 1:
            # A full release would also wait for global memory.
            ptx("fence.release.sync_restrict::shared::cta.cluster;", ())
            cute.arch.cluster_arrive_relaxed()
        self.epilogue.synchronise()
        if self.shares > 1:
            cute.arch.cluster_wait()

    def read(self, subtile: Subtile, part: int) -> Values:
        gemm, (row, quarter) = self.gemm, split(self.epilogue.lane, 4)
        first = 2 * self.col if gemm.paired else self.col + part * gemm.tile_cols
        origin = self._strip_address(self.strips[subtile.strip]) + self._block(0, first)
        origin += _in_block(row, 4 * quarter)
        origins = (
            [in_block(origin, rank) for rank in range(self.shares)] if self.shares > 1 else [origin]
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
    """For a persistent CTA. After each tile the loader passes on some stages without filling them.

    The sums borrow those, and release each once it has been read, so the loads of the next tile
    overlap this one's epilogue.
    """

    def _stage(self, number: Value) -> Value:
        stage = self.first_stage + number
        return select(stage < self.ring.stages, stage, stage - self.ring.stages)

    def _acquire(self, ring: Ring, cursor: Cursor) -> None:
        self.ring = ring
        self.first_stage, *_ = [ring.await_full(cursor) for _ in range(self.stages)]

    def _finished_stages(self, strips: int) -> int:
        """Those that a warp has no more use for, after so many of its strips."""
        if strips == self.grid.strips:
            return self.stages
        return strips * self.grid.down * self.grid.team // self.per_stage

    def end_strip(self, strip: int) -> None:
        if finished := range(self._finished_stages(strip), self._finished_stages(strip + 1)):
            # Orders this thread's accesses before TMA's next writes.
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
        for number in finished:
            self.ring.release(self._stage(number))
