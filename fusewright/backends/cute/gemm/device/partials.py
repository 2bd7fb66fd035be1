"""Reductions across tiles. Each tile stores a partial, and those are always added in one order."""

from __future__ import annotations

from collections.abc import Sequence

import cutlass.cute as cute

from fusewright.backends.cute.conventions import M_TILE, N_TILE
from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import (
    GROUP_BARRIER,
    WARP,
    WARPGROUP,
    Value,
    Variable,
    imin,
    loop,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import Group, Memory, SharedMemory, load_run, store_run
from fusewright.backends.cute.gemm.device.elements import Function
from fusewright.backends.cute.gemm.device.epilogue import Input, Output
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values

_WARPS = WARPGROUP // WARP
_IN_FLIGHT = 4
"""How many of a row's partials a lane loads ahead, and only waits for after the mainloop."""


class _Partial(Output):
    reduces = True

    def __init__(self, memory: Memory, kind: str, term: Function) -> None:
        super().__init__(memory, term)
        self.kind, self.dtype = kind, memory.dtype

    def masked(self, value: Value, inside: Value) -> Value:
        return (
            value if inside is True else select(inside, value, ops.identity(self.kind, self.dtype))
        )

    def destination(self, subtile: Subtile) -> tuple[Memory, Value]:
        """This tile's partials, and whether the tile has any elements at all."""
        warp = self.warp
        down = udivmod(warp.first_rows[subtile.strip], warp.gemm.schedule.reduced_rows)[0]
        point = {**warp.gemm.batch.point(warp.tile.batch), M_TILE: down, N_TILE: warp.tile.n}
        inside = warp.has_row(down * warp.gemm.schedule.reduced_rows) & warp.has_col(warp.first_col)
        return self.memory.at(point), inside

    def along_rows(self, subtile: Subtile, values: Values) -> list[Value]:
        """For each of a thread's rows, its own columns of the strip so far, reduced."""
        inside = [self.warp.has_col(col) for col in self.warp.cols(subtile)]
        reduced = [ops.reduce(self.kind, map(self.masked, row, inside)) for row in values]
        if subtile.offset:
            reduced = [
                ops.combine(self.kind, *pair) for pair in zip(self.so_far, reduced, strict=True)
            ]
        if not subtile.ends_strip:
            self.warp.compute_now(self.dtype, reduced)
        self.so_far: list[Value] = reduced
        return reduced

    def down_columns(self, subtile: Subtile, values: Values) -> list[Value]:
        inside = [self.warp.has_row(row) for row in self.warp.rows(subtile.strip)]
        return [
            ops.reduce(self.kind, map(self.masked, col, inside))
            for col in zip(*values, strict=True)
        ]


class RowPartials(_Partial):
    """One partial for each row. A row's columns all lie in a few lanes of one warp."""

    def put(self, subtile: Subtile, values: Values) -> None:
        warp, reduced = self.warp, self.along_rows(subtile, values)
        if subtile.ends_strip:
            partials, inside = self.destination(subtile)
            leads = udivmod(warp.lane, warp.fragment.lanes_per_row)[1] == 0
            for row, value in zip(warp.rows(subtile.strip), reduced, strict=True):
                total = ops.reduce_lanes(self.kind, value, 1, warp.fragment.lanes_per_row)
                place = partials.at(warp.gemm.m.point(row))
                place.store(total, only_if=inside & leads & warp.has_row(row))


class _AcrossWarps(_Partial):
    """The four warps of a warpgroup hold neighbouring strips, and meet in shared memory."""

    together = _WARPS

    def allocate(self, shared: SharedMemory) -> None:
        self.pitch = self.warp.width * self.dtype.size
        self.group, self.member = udivmod(self.warp.number, _WARPS)
        self.scratch = shared.take_small(self.warp.warps * self.pitch) + self.group * (
            _WARPS * self.pitch
        )
        self.thread = self.member * WARP + self.warp.lane

    def exchange(self, slots: Sequence[tuple[Value, Value]], only_if: Value = None) -> None:
        cute.arch.barrier(barrier_id=GROUP_BARRIER + self.group, number_of_threads=WARPGROUP)
        for slot, value in slots:
            address = self.scratch + self.member * self.pitch + slot * self.dtype.size
            store_run("shared", address, self.dtype, [value], only_if)
        cute.arch.barrier(barrier_id=GROUP_BARRIER + self.group, number_of_threads=WARPGROUP)

    def gathered(self) -> Value:
        """The warps' values in the slot that has this thread's number."""
        first = self.scratch + self.thread * self.dtype.size
        parts = (
            load_run("shared", first + warp * self.pitch, self.dtype)[0] for warp in range(_WARPS)
        )
        return ops.reduce(self.kind, parts)


class ColumnPartials(_AcrossWarps):
    def put(self, subtile: Subtile, values: Values) -> None:
        warp, held = self.warp, self.down_columns(subtile, values)
        # At each step two lanes swap halves, so each column costs one shuffle and not three.
        first, mask = 0, warp.fragment.lanes_per_row
        while mask < WARP:
            upper, half = (warp.lane & mask) != 0, len(held) // 2
            held = [
                ops.combine(
                    self.kind,
                    select(upper, b, a),
                    cute.arch.shuffle_sync_bfly(select(upper, a, b), mask),
                )
                for a, b in zip(held[:half], held[half:], strict=True)
            ]
            first, mask = first + select(upper, half, 0), 2 * mask
        self.exchange(
            [(warp.fragment.col(warp.lane, first + i), value) for i, value in enumerate(held)]
        )

        partials, inside = self.destination(subtile)
        col = warp.first_col + subtile.offset + self.thread
        with when(inside & (self.thread < warp.width) & warp.has_col(col)):
            partials.at(warp.gemm.n.point(col)).store(self.gathered())


class ScalarPartials(_AcrossWarps):
    def put(self, subtile: Subtile, values: Values) -> None:
        reduced = self.along_rows(subtile, values)
        if subtile.ends_strip:
            (own,) = self.down_columns(subtile, [[value] for value in reduced])
            self.exchange([(0, ops.reduce_lanes(self.kind, own, 1, WARP))], self.warp.lane == 0)
            partial, inside = self.destination(subtile)
            with when(inside & (self.thread == 0)):
                partial.store(self.gathered())


class RowTotals(Input):
    """The totals of an earlier GEMM's `RowPartials`. A row's lanes share the loading."""

    def __init__(self, memory: Memory, over: Group, kind: str) -> None:
        super().__init__(memory)
        self.over, self.kind = over.narrowed(), kind

    def _numbers(self, first: Value) -> list[Value]:
        lanes = self.warp.fragment.lanes_per_row
        return [first + udivmod(self.warp.lane, lanes)[1] + i * lanes for i in range(_IN_FLIGHT)]

    def _request(self, first: Value) -> Values:
        warp, over = self.warp, self.over
        rows = (row for strip in range(warp.strips) for row in warp.rows(strip))
        points = [over.point(imin(number, over.size - 1)) for number in self._numbers(first)]
        lines = (self.memory.at(warp.row_point(row)) for row in rows)
        return [[line.at(point).load() for point in points] for line in lines]

    def _reduce(self, batch: list[Value], first: Value) -> Value:
        nothing = ops.identity(self.kind, self.memory.dtype)
        terms = zip(self._numbers(first), batch, strict=True)
        return ops.reduce(self.kind, (select(n < self.over.size, x, nothing) for n, x in terms))

    def begin_tile(self) -> None:
        self.batches = self._request(0)
        # Any more partials are waited for now, and join the first.
        firsts = [Variable(batch[0]) for batch in self.batches]
        at_once = _IN_FLIGHT * self.warp.fragment.lanes_per_row
        for first in loop(at_once, self.over.size, at_once):
            for total, batch in zip(firsts, self._request(first), strict=True):
                total.set(ops.combine(self.kind, total.get(), self._reduce(batch, first)))
        for batch, total in zip(self.batches, firsts, strict=True):
            batch[0] = total.get()
        # Waiting on the ordered barrier hides the loads as well, and then they take no registers.
        if self.warp.gemm.schedule.pingpong:
            self._finish()

    def settle(self) -> None:
        if not self.warp.gemm.schedule.pingpong:
            self._finish()

    def _finish(self) -> None:
        lanes = self.warp.fragment.lanes_per_row
        self.totals = [
            ops.reduce_lanes(self.kind, self._reduce(b, 0), 1, lanes) for b in self.batches
        ]

    def get(self, subtile: Subtile) -> Values:
        count = self.warp.fragment.rows_per_thread
        totals = self.totals[subtile.strip * count :][:count]
        return [[total] * len(subtile.columns) for total in totals]
