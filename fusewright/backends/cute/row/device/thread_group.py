"""The threads that share a row, and how they reduce their values to one."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.barriers import Barriers
from fusewright.backends.cute.device.bits import encode
from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    at_least_one,
    imin,
    loop,
    ptx,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory, in_cta, load_run, store_run
from fusewright.backends.cute.row.device.work import Work
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir.dtypes import DType

_Among: TypeAlias = tuple[Value, int]
"""A thread's number along one side of its CTA, and how many there are."""

_READ_BY_ALL = 8
"""Up to this many partials, each thread reads them all. Beyond it a warp shares the work."""


class ThreadGroup:
    """Each reduction has scratch memory of its own, and so needs only one barrier."""

    def __init__(self, work: Work, shared: SharedMemory) -> None:
        self.schedule = schedule = work.schedule
        self.shared, reductions = shared, work.reductions
        self.thread = cute.arch.thread_idx()[0]
        if schedule.transposed:
            self.member, self.row = udivmod(self.thread, schedule.rows_per_cta)
        elif schedule.rows_per_cta == 1:
            self.member, self.row = self.thread, Int32(0)
        else:
            self.row, self.member = udivmod(self.thread, schedule.threads_per_row)
        if work.transposes:
            # Neighbouring CTAs take neighbouring rows, whose loads share sectors.
            tiles = Int32(at_least_one(work.row_tiles))
            self.part, self.cta = udivmod(cute.arch.block_idx()[0], tiles)
        else:
            self.cta, self.part = udivmod(cute.arch.block_idx()[0], Int32(work.parts))
        self._members = self.member, schedule.threads_per_row
        self._rows = self.row, schedule.rows_per_cta
        self.exchanges = 0
        if schedule.ctas_per_row > 1:
            self.barriers_at = shared.take(8 * reductions)
            self.landed = Barriers(self.barriers_at)
            with when(self.thread < WARP):
                self.landed.initialise(reductions, 1)
            cute.arch.sync_threads()
            cute.arch.cluster_arrive_relaxed()

    def whole_cta(self) -> ThreadGroup:
        """All of the CTA's threads as one group, for a reduction that its rows share."""
        whole, schedule = copy.copy(self), self.schedule
        whole.schedule = RowSchedule(schedule.threads_per_row * schedule.rows_per_cta, 1)
        whole.member, whole.row = self.thread, Int32(0)
        return whole

    def _exchange(self, slot: Value, value: Value, dtype: DType, count: int) -> None:
        """Write a warp's value to `slot` in each CTA of the cluster, and await all `count` here.

        The stores complete on the receiver's barrier, so no fence has to drain global memory. And
        as each CTA only waits for what comes to it, none needs a peer that may have finished.
        """
        number, ctas = self.exchanges, self.schedule.ctas_per_row
        if number == 0:
            cute.arch.cluster_wait()
        self.exchanges += 1
        with when(self.thread < WARP), cute.arch.elect_one():
            self.landed.expect(number, count * dtype.size)
        lane = cute.arch.lane_idx()
        there, barrier = (
            in_cta(here, imin(lane, ctas - 1)) for here in (slot, self.barriers_at + 8 * number)
        )
        code = f"st.async.shared::cluster.mbarrier::complete_tx::bytes.b{8 * dtype.size}"
        ptx(
            f"{code} [%0], %1, [%2];",
            (),
            there,
            *encode([value], dtype),
            barrier,
            only_if=lane < ctas,
        )
        cute.arch.mbarrier_wait(self.landed[number], 0)

    def reduce(
        self, kind: str, dtype: DType, values: Sequence[Value], *, whole_cluster: bool
    ) -> Sequence[Value]:
        """Reduce a value of each row across the group. Every thread gets the same bits."""
        if self.schedule.transposed:
            return self._reduce_strided(kind, dtype, values, self._members, self._rows)
        return [self._reduce_row(kind, dtype, value, whole_cluster) for value in values]

    def _reduce_row(self, kind: str, dtype: DType, value: Value, whole_cluster: bool) -> Value:
        schedule, size = self.schedule, dtype.size
        threads, rows = schedule.threads_per_row, schedule.rows_per_cta
        value = ops.reduce_lanes(kind, value, 1, min(threads, WARP))
        if threads <= WARP:
            return value

        warps, ctas = threads // WARP, schedule.ctas_per_row if whole_cluster else 1
        count, (warp, lane) = warps * ctas, udivmod(self.member, WARP)
        first = self.shared.take(rows * count * size) + self.row * (count * size)
        if ctas == 1:
            store_run("shared", first + warp * size, dtype, [value], lane == 0)
            cute.arch.sync_threads()
        else:
            self._exchange(first + (self.part * warps + warp) * size, value, dtype, count)

        def partial(number: Value) -> Value:
            return load_run("shared", first + number * size, dtype)[0]

        if count <= _READ_BY_ALL:
            return ops.reduce(kind, map(partial, range(count)))
        mine = (
            select(
                lane + skip < count,
                partial(imin(lane + skip, count - 1)),
                ops.identity(kind, dtype),
            )
            for skip in range(0, count, WARP)
        )
        return ops.reduce_lanes(kind, ops.reduce(kind, mine), 1, WARP)

    def reduce_over_rows(self, kind: str, dtype: DType, values: Sequence[Value]) -> list[Value]:
        """Reduce each value across the CTA's threads that are on the same columns."""
        return self._reduce_strided(kind, dtype, values, self._rows, self._members)

    def _reduce_strided(
        self, kind: str, dtype: DType, values: Sequence[Value], over: _Among, kept: _Among
    ) -> list[Value]:
        """Through shared memory. One thread adds up each value, and then all read the result."""
        (mine, count), (lane, lanes) = over, kept
        if count == 1:
            return list(values)
        first = self.shared.take(len(values) * count * lanes * dtype.size) + lane * dtype.size

        def slot(number: Value, thread: Value) -> Value:
            return first + (number * count + thread) * (lanes * dtype.size)

        for number, value in enumerate(values):
            store_run("shared", slot(number, mine), dtype, [value])
        cute.arch.sync_threads()
        for number in loop(mine, len(values), count):
            partials = (load_run("shared", slot(number, n), dtype)[0] for n in range(count))
            store_run("shared", slot(number, 0), dtype, [ops.reduce(kind, partials)])
        cute.arch.sync_threads()
        return [load_run("shared", slot(number, 0), dtype)[0] for number in range(len(values))]
