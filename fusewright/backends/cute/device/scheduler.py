"""Which tiles a persistent block works on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute

from fusewright.backends.cute.device.control import Value, ceil_div, least, loop, select, split
from fusewright.backends.cute.device.problem import Gemm


@dataclass(frozen=True)
class Tile:
    batch: Value
    m: Value
    n: Value


class Scheduler:
    """Clusters take tiles in turn. One at the edge may have a block whose tile is all outside."""

    def __init__(self, gemm: Gemm) -> None:
        self.cluster, self.band = gemm.schedule.cluster, gemm.schedule.band
        self.blocks = math.prod(self.cluster)
        self.down = ceil_div(gemm.rows.size, gemm.schedule.tile[0] * self.cluster[0])
        self.across = ceil_div(gemm.cols.size, gemm.tile_cols * self.cluster[1])
        self.batched = bool(gemm.batch.extents)
        self.count = gemm.batch.size * self.down * self.across

    def grid(self, sm_count: Value) -> Value:
        return least(split(sm_count, self.blocks)[0], self.count) * self.blocks

    def rank(self) -> Value:
        """Of this block in its cluster, which extends along one mode at most."""
        return split(cute.arch.block_idx()[0], self.blocks)[1]

    def _tile(self, number: Value) -> Tile:
        batch, number = split(number, self.down * self.across) if self.batched else (0, number)
        band, number = split(number, self.band * self.across)
        n, m = split(number, least(self.down - band * self.band, self.band))
        # Odd bands run backwards, and so start on the columns of B that are still in L2.
        n = select((band & 1) == 1, self.across - 1 - n, n)
        m, n = (
            at * size + self.rank() if size > 1 else at
            for at, size in zip((band * self.band + m, n), self.cluster, strict=True)
        )
        return Tile(batch, m, n)

    def tiles(self, turn: Value = 0, turns: int = 1) -> Iterator[Tile]:
        """Loop over this block's tiles, or over one in every `turns` of them."""
        cluster = split(cute.arch.block_idx()[0], self.blocks)[0]
        clusters = split(cute.arch.grid_dim()[0], self.blocks)[0]
        for number in loop(cluster + turn * clusters, self.count, turns * clusters):
            yield self._tile(number)
