"""The tile schedulers, which say which tiles a CTA works on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
    imax,
    imin,
    loop,
    select,
    udivmod,
    uniform,
)
from fusewright.backends.cute.gemm.device.problem import Gemm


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
    k_range: Sequence[Value] = ()
    """With a ragged K, its first and its end. The steps then count from the first."""

    @property
    def steps(self) -> Value:
        return sum(steps.count for steps in self.k_steps)

    @property
    def rows(self) -> Value:
        return self.row_end - self.first_row


def _clusters_across(gemm: Gemm) -> Value:
    return ceil_div(gemm.n.size, gemm.tile_n * gemm.schedule.cluster[1])


def fitted_rows(gemm: Gemm, sm_count: Value) -> Value:
    """On the host, the M of a tile in this launch, or None if the schedule fixes it."""
    if not gemm.schedule.swap_ab or gemm.offsets:
        return None
    across = Int64(gemm.batch.size) * Int64(_clusters_across(gemm))
    return Int32(gemm.schedule.fitted_rows(Int64(gemm.m.size), across, sm_count, imax))


class Scheduler:
    """Clusters take tiles in turn. One at the boundary may have a CTA whose tile is all outside."""

    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.schedule = gemm, gemm.schedule
        self.ctas = self.schedule.cluster_size
        self.height = gemm.tile_m * self.schedule.cluster[0]
        self.across = _clusters_across(gemm)
        self.down = ceil_div(gemm.m.size, self.height)

    def most(self) -> Value:
        """An upper bound on the clusters of tiles."""
        return self.gemm.batch.size * self.down * self.across

    def grid(self, sm_count: Value, *, persistent: bool) -> Value:
        most = at_least_one(self.most())
        resident = (
            at_least_one(self.schedule.clusters_in_a_wave(sm_count)) * self.schedule.ctas_per_sm
        )
        return (imin(resident, most) if persistent else most) * self.ctas

    def rank(self) -> Value:
        """The rank of this CTA in its cluster, which extends along one of M, N and K."""
        return udivmod(cute.arch.block_idx()[0], self.ctas)[1]

    def _cluster_and_count(self) -> tuple[Value, Value]:
        """This cluster's number, and how many there are."""
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        return udivmod(cta, self.ctas)[0], udivmod(ctas, self.ctas)[0]

    def _steps(self, k_size: Value, multiplies: Value) -> Steps:
        shares = self.schedule.split_k
        first, count = 0, (total := ceil_div(k_size, self.gemm.tile_k))
        if shares > 1:
            first, end = (udivmod((self.rank() + i) * total, shares)[0] for i in range(2))
            count = end - first
            multiplies = both(multiplies, (isinstance(total, int) and total >= shares) or count > 0)
        if (multiplies := both(multiplies, k_size > 0)) is True:
            return Steps(first, count)
        # A tensor map cannot be empty, so with K = 0 the step past the end is the second.
        return Steps(select(multiplies, first, at_least_one(total)), select(multiplies, count, 1))

    def _tile(
        self, number: Value, batch: Value, start: Value, end: Value, multiplies: Value = True
    ) -> Tile:
        """The tile of that number among those of the rows from `start` to `end`."""
        size, down = self.schedule.raster_group, ceil_div(end - start, self.height)
        raster, number = udivmod(number, size * self.across)
        n, m = udivmod(number, imin(down - raster * size, size))
        # Odd raster groups run backwards, to start on the columns of B that are still in L2.
        n = select((raster & 1) == 1, self.across - 1 - n, n)
        m, n = (
            at * ctas + self.rank() if ctas > 1 else at
            for at, ctas in zip((raster * size + m, n), self.schedule.cluster, strict=True)
        )
        first = start + m * self.gemm.tile_m
        if self.schedule.swap_ab:
            end = first + imin(end - first, self.gemm.tile_m)
        if self.gemm.k_range:
            bounds = (x.at(self.gemm.batch.point(batch)).load() for x in self.gemm.k_range)
            low, high = (uniform(imin(imax(bound, 0), self.gemm.k.size)) for bound in bounds)
            return Tile(batch, first, end, n, [self._steps(imax(high - low, 0), True)], (low, high))
        steps = [self._steps(product.k.size, multiplies) for product in self.gemm.products()]
        return Tile(batch, first, end, n, steps)

    def tiles(self) -> Iterator[Tile]:
        first, clusters = self._cluster_and_count()
        for number in loop(first, self.most(), clusters):
            batched = bool(self.gemm.batch.extents)
            batch, number = udivmod(number, self.down * self.across) if batched else (0, number)
            yield self._tile(number, batch, 0, self.gemm.m.size)


class GroupScheduler(Scheduler):
    """The offsets cut the rows into ranges: those before all groups, each group's, those after.

    Each warp counts the tiles for itself, 32 ranges at a time with one to a lane.
    """

    def most(self) -> Value:
        return imin(self.down + self.gemm.batch.size + 1, self.gemm.m.size) * self.across

    def _start_of(self, number: Value) -> Value:
        gemm, groups = self.gemm, self.gemm.batch.size
        assert gemm.offsets is not None
        offset = gemm.offsets.at(gemm.batch.point(imin(imax(number - 1, 0), groups))).load()
        inside = imin(imax(offset, 0), gemm.m.size)
        return select(number == 0, 0, select(number > groups + 1, gemm.m.size, inside))

    def tiles(self) -> Iterator[Tile]:
        first, clusters = self._cluster_and_count()
        lane, groups, upcoming = cute.arch.lane_idx(), self.gemm.batch.size, Variable(Int32(first))
        for base in loop(0, groups + 2, WARP):
            starts, ends = (self._start_of(base + lane + i) for i in range(2))
            through = own = ceil_div(imax(ends - starts, 0), self.height) * self.across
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
                nearest = imin(imax(group, 0), groups - 1)
                yield self._tile(number - before, nearest, start, end, group == nearest)
            upcoming.set(upcoming.get() - total)
