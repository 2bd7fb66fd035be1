"""Which tiles a CTA works on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    Variable,
    at_least_one,
    both,
    ceil_div,
    greatest,
    least,
    loop,
    select,
    split,
)
from fusewright.backends.cute.device.problem import Gemm


@dataclass(frozen=True)
class Steps:
    """Pipeline stages along K. With nothing to multiply there is one past the end, for zeros."""

    first: Value
    count: Value


@dataclass(frozen=True)
class Tile:
    batch: Value
    first_row: Value
    row_end: Value
    """Rows from here on are not this tile's, though its accumulators may reach past it."""
    n: Value
    k_steps: list[Steps]
    """The steps of each product."""

    @property
    def steps(self) -> Value:
        return sum(steps.count for steps in self.k_steps)

    @property
    def rows(self) -> Value:
        return self.row_end - self.first_row


def _clusters_across(gemm: Gemm) -> Value:
    return ceil_div(gemm.cols.size, gemm.tile_cols * gemm.schedule.cluster[1])


def fitted_rows(gemm: Gemm, sm_count: Value) -> Value:
    """On the host: the rows of a tile in this launch, unless they are fixed."""
    if not gemm.schedule.swapped or gemm.offsets:
        return None
    across = Int64(gemm.batch.size) * Int64(_clusters_across(gemm))
    return Int32(gemm.schedule.fitted_rows(Int64(gemm.rows.size), across, sm_count, greatest))


class Scheduler:
    """Clusters take tiles in turn. One at the edge may have a CTA whose tile is all outside."""

    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.schedule = gemm, gemm.schedule
        self.blocks = self.schedule.cluster_size
        self.height = gemm.tile_rows * self.schedule.cluster[0]
        self.across = _clusters_across(gemm)
        self.down = ceil_div(gemm.rows.size, self.height)

    def most(self) -> Value:
        """Clusters of tiles."""
        return self.gemm.batch.size * self.down * self.across

    def grid(self, sm_count: Value, *, persistent: bool) -> Value:
        most = at_least_one(self.most())
        resident = (
            at_least_one(self.schedule.clusters_in_a_wave(sm_count)) * self.schedule.ctas_per_sm
        )
        return (least(resident, most) if persistent else most) * self.blocks

    def rank(self) -> Value:
        """Of this block in its cluster, which extends along one of rows, columns and depth."""
        return split(cute.arch.block_idx()[0], self.blocks)[1]

    def _turns(self) -> tuple[Value, Value]:
        """This cluster's number, and how many there are."""
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        return split(block, self.blocks)[0], split(blocks, self.blocks)[0]

    def _steps(self, depth: Value, multiplies: Value) -> Steps:
        shares = self.schedule.split
        first, count = 0, (total := ceil_div(depth, self.gemm.tile_depth))
        if shares > 1:
            first, end = (split((self.rank() + i) * total, shares)[0] for i in range(2))
            count = end - first
            multiplies = both(multiplies, (isinstance(total, int) and total >= shares) or count > 0)
        if (multiplies := both(multiplies, depth > 0)) is True:
            return Steps(first, count)
        # A descriptor cannot be empty, so with no depth the step past the end is the second.
        return Steps(select(multiplies, first, at_least_one(total)), select(multiplies, count, 1))

    def _tile(
        self, number: Value, batch: Value, start: Value, end: Value, multiplies: Value = True
    ) -> Tile:
        """The tile of that number among those of the rows from `start` to `end`."""
        size, down = self.schedule.band, ceil_div(end - start, self.height)
        band, number = split(number, size * self.across)
        n, m = split(number, least(down - band * size, size))
        # Odd bands run backwards, and so start on the columns of B that are still in L2.
        n = select((band & 1) == 1, self.across - 1 - n, n)
        m, n = (
            at * blocks + self.rank() if blocks > 1 else at
            for at, blocks in zip((band * size + m, n), self.schedule.cluster, strict=True)
        )
        first = start + m * self.gemm.tile_rows
        if self.schedule.swapped:
            end = first + least(end - first, self.gemm.tile_rows)
        steps = [self._steps(product.depth.size, multiplies) for product in self.gemm.products()]
        return Tile(batch, first, end, n, steps)

    def tiles(self) -> Iterator[Tile]:
        first, clusters = self._turns()
        for number in loop(first, self.most(), clusters):
            batched = bool(self.gemm.batch.extents)
            batch, number = split(number, self.down * self.across) if batched else (0, number)
            yield self._tile(number, batch, 0, self.gemm.rows.size)


class GroupScheduler(Scheduler):
    """The offsets cut the rows into segments: those before all groups, each group's, those after.

    Each warp counts the tiles for itself, 32 segments at a time with one to a lane.
    """

    def most(self) -> Value:
        return least(self.down + self.gemm.batch.size + 1, self.gemm.rows.size) * self.across

    def _start_of(self, segment: Value) -> Value:
        gemm, groups = self.gemm, self.gemm.batch.size
        assert gemm.offsets is not None
        offset = gemm.offsets.at(gemm.batch.point(least(greatest(segment - 1, 0), groups))).load()
        inside = least(greatest(offset, 0), gemm.rows.size)
        return select(segment == 0, 0, select(segment > groups + 1, gemm.rows.size, inside))

    def tiles(self) -> Iterator[Tile]:
        first, clusters = self._turns()
        lane, groups, upcoming = cute.arch.lane_idx(), self.gemm.batch.size, Variable(Int32(first))
        for base in loop(0, groups + 2, WARP):
            starts, ends = (self._start_of(base + lane + i) for i in range(2))
            through = own = ceil_div(greatest(ends - starts, 0), self.height) * self.across
            for distance in (1, 2, 4, 8, 16):
                below = cute.arch.shuffle_sync(through, lane - distance)
                through = through + select(lane >= distance, below, 0)
            total = cute.arch.shuffle_sync(through, WARP - 1)
            for number in loop(upcoming.get(), total, clusters):
                upcoming.set(number + clusters)
                holder = cute.arch.popc(cute.arch.vote_ballot_sync(through <= number))
                start, end, before = (
                    cute.arch.shuffle_sync(x, holder) for x in (starts, ends, through - own)
                )
                group = base + holder - 1
                nearest = least(greatest(group, 0), groups - 1)
                yield self._tile(number - before, nearest, start, end, group == nearest)
            upcoming.set(upcoming.get() - total)
