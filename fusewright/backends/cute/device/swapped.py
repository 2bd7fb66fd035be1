"""From the accumulators of a swapped tile, perhaps split along K, to those that an epilogue takes.

Each block writes its sums, transposed, over its spent ring of stages. The block that owns a strip
of rows adds the cluster's in the order of their ranks, so the result is the same on every run.
"""

from __future__ import annotations

import itertools

import cutlass.cute as cute

from fusewright.backends.cute.device.control import WARP, Value, loop, ptx, split, when
from fusewright.backends.cute.device.epilogue import Epilogue, Subtile, Values
from fusewright.backends.cute.device.mainloop import Mainloop
from fusewright.backends.cute.device.memory import in_block, load_run, store_run
from fusewright.backends.cute.device.scheduler import Tile
from fusewright.ir.dtypes import F32, I8, I32

_VECTOR = 4
"""Sums in the widest access. As padding, it also spreads a warp's writes over all banks."""


class Exchange:
    def __init__(self, epilogue: Epilogue, address: Value, rank: Value) -> None:
        self.epilogue, self.address, self.rank = epilogue, address, rank
        self.gemm = gemm = epilogue.gemm
        self.fragment = epilogue.fragment
        self.dtype = I32 if gemm.a.memory.dtype == I8 and not gemm.promotes else F32
        self.shares, (self.height, self.width) = gemm.schedule.split, gemm.schedule.tile
        self.together = max(output.together for output in gemm.outputs)

    def _at(self, row: Value, col: Value) -> Value:
        return self.address + (row * (self.width + _VECTOR) + col) * self.dtype.size

    def owns(self, tile: Tile, strip: Value) -> Value:
        """Whether this block runs the epilogue of that strip of rows."""
        team = split(strip, self.together)[0]
        top = team * (self.together * self.fragment.height)
        exists = (top < self.height) & (tile.first_row + top < tile.row_end)
        return exists & (split(team, self.shares)[1] == self.rank)

    def _write(self, mainloop: Mainloop, tile: Tile) -> None:
        fragment = self.fragment
        lane, each = self.epilogue.lane, fragment.height // fragment.lanes_per_row
        origin = self._at(fragment.col(lane, 0), mainloop.strip_row(0) + fragment.row(lane, 0))
        for first in range(0, self.height // fragment.lanes_per_row, each):
            with when(tile.first_row + fragment.col(0, first) < tile.row_end):
                for strip, row, column in itertools.product(
                    range(mainloop.strips),
                    range(fragment.rows_per_thread),
                    range(first, first + each),
                ):
                    down, across = (
                        fragment.col(0, column),
                        mainloop.pitch * strip + fragment.row(0, row),
                    )
                    offset = (down * (self.width + _VECTOR) + across) * self.dtype.size
                    store_run(
                        "shared", origin + offset, self.dtype, [mainloop.at(strip, row, column)]
                    )

    def _add_up(self, tile: Tile) -> None:
        threads = self.epilogue.warps * WARP
        thread = self.epilogue.number * WARP + self.epilogue.lane
        for strip in loop(0, self.height // self.fragment.height):
            with when(self.owns(tile, strip)):
                places, runs = [], []
                for skip in range(0, self.fragment.height * self.width, threads * _VECTOR):
                    row, col = split(thread * _VECTOR + skip, self.width)
                    places.append(self._at(strip * self.fragment.height + row, col))
                    runs.append([self._from_block(rank, places[-1]) for rank in range(self.shares)])
                for place, parts in zip(places, runs, strict=True):
                    sums = [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
                    store_run("shared", place, self.dtype, sums)

    def _from_block(self, rank: int, address: Value) -> list[Value]:
        return load_run("shared::cluster", in_block(address, rank), self.dtype, _VECTOR)

    def gather(self, mainloop: Mainloop, tile: Tile) -> None:
        """The loader's threads take no part: a cluster's barrier does not wait for exited ones."""
        self.epilogue.synchronise()
        self._write(mainloop, tile)
        if self.shares > 1:
            # A full release would also wait for global memory.
            ptx("fence.release.sync_restrict::shared::cta.cluster;", ())
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
            self._add_up(tile)
            cute.arch.cluster_arrive_relaxed()
        self.epilogue.synchronise()

    def read(self, subtile: Subtile, part: int) -> Values:
        gemm, lane, fragment = self.gemm, self.epilogue.lane, self.fragment

        def run(row: Value, col: Value) -> list[Value]:
            if gemm.paired:
                return load_run("shared", self._at(row, 2 * col), self.dtype, 4)[part::2]
            return load_run("shared", self._at(row, part * gemm.tile_cols + col), self.dtype, 2)

        top = self.epilogue.number * fragment.height
        cols = [fragment.col(lane, number) for number in subtile.columns[:: fragment.run]]
        rows = (top + fragment.row(lane, number) for number in range(fragment.rows_per_thread))
        return [[value for col in cols for value in run(row, col)] for row in rows]

    def finish(self) -> None:
        """A block's sums must outlive its peers' reading of them."""
        if self.shares > 1:
            cute.arch.cluster_wait()
