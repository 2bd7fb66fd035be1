"""The attention kernel for a tile of 16 queries, as in decoding, which only streams its cache.

A CTA is four warps, and each takes its own quarter of every step's keys. It copies those itself,
a few steps ahead, so warps never wait for each other. At the end they put their sums in shared
memory, and the first warp combines those in a fixed order and runs the epilogue.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from fusewright.backends.cute.attention.device.copies import Lines, copy_of
from fusewright.backends.cute.attention.device.kernel import launcher
from fusewright.backends.cute.attention.device.problem import Attention
from fusewright.backends.cute.attention.device.scheduler import keys_of_tile
from fusewright.backends.cute.attention.device.softmax import OnlineSoftmax, rescale
from fusewright.backends.cute.attention.device.warp_mma import WarpLines
from fusewright.backends.cute.attention.schedule import COPIED_QUERIES, WARPS, exchange_pitch
from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import (
    WARPGROUP,
    Value,
    Variable,
    at_least_one,
    ceil_div,
    loop,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory, load_run, store_run
from fusewright.backends.cute.gemm.device.epilogue import Epilogue
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.scheduler import Tile
from fusewright.backends.cute.gemm.device.tma import TensorMap
from fusewright.backends.cute.gemm.device.wgmma import FRAGMENT
from fusewright.ir.dtypes import F32


class _Exchange:
    """Each warp's sums in shared memory. A row ends with its maximum and its sum."""

    def __init__(self, address: Value, columns: int) -> None:
        self.address, self.columns, self.lane = address, columns, cute.arch.lane_idx()

    def _place(self, warp: Value, row: int, column: Value) -> Value:
        line = warp * FRAGMENT.height + FRAGMENT.row(self.lane, row)
        return self.address + line * exchange_pitch(self.columns) + column * F32.size

    def write(
        self, warp: Value, values: WarpLines, sums: Sequence[Variable], softmax: OnlineSoftmax
    ) -> None:
        """Each lane has its own share of a row's sum."""
        for row, query in enumerate(softmax.queries):
            statistics = [query.top.get(), query.total.get()]
            last = self.columns + FRAGMENT.col(self.lane, 0), statistics
            for column, run in (*values.runs(sums, row), last):
                store_run("shared", self._place(warp, row, column), F32, run)

    def _of_each_warp(self, row: int, column: int) -> list[Sequence[Value]]:
        """What the warps have in this thread's run from that column on, by the run's column."""
        own = column + FRAGMENT.col(self.lane, 0)
        runs = (load_run("shared", self._place(w, row, own), F32, 2) for w in range(WARPS))
        return list(zip(*runs, strict=True))

    def combine(self, softmax: OnlineSoftmax) -> None:
        self.factors = [
            softmax.combine(row, *self._of_each_warp(row, self.columns)) for row in (0, 1)
        ]

    def read(self, subtile: Subtile, part: int) -> Values:
        def total(factors: Sequence[Value], terms: Sequence[Value]) -> Value:
            return ops.reduce("sum", map(operator.mul, factors, terms))

        starts = [FRAGMENT.col(0, number) for number in subtile.columns[:: FRAGMENT.run]]
        return [
            [total(factors, terms) for at in starts for terms in self._of_each_warp(row, at)]
            for row, factors in enumerate(self.factors)
        ]


class _Kernel:
    threads = WARPGROUP
    maps: Sequence[TensorMap] = ()

    def __init__(self, problem: Attention) -> None:
        self.problem, self.schedule = problem, problem.schedule
        self.down = ceil_div(problem.m.size, FRAGMENT.height)
        self.queries = [copy_of(x, COPIED_QUERIES) for x in problem.queries]
        self.cache = [copy_of(x, self.schedule.keys) for x in (*problem.keys, problem.values)]
        *self.offsets, self.pitch = itertools.accumulate((x.length for x in self.cache), initial=0)
        self.epilogue = Epilogue(problem, FRAGMENT, WARPS, 1, problem.tile_n, 1)

    def grid(self, sm_count: Value) -> Value:
        return at_least_one(Int32(self.problem.batch.size * self.down))

    def run(self) -> None:
        problem, shared = self.problem, SharedMemory(self.problem.shared_bytes)
        self.thread, self.warp = (
            cute.arch.thread_idx()[0],
            cute.arch.make_warp_uniform(cute.arch.warp_idx()),
        )
        self.query_addresses = [shared.take(x.length, shared.ALIGNMENT) for x in self.queries]
        self.stages = shared.take(self.schedule.cache_bytes(self.pitch), shared.ALIGNMENT)
        cute.arch.griddepcontrol_wait()
        self.epilogue.start(shared, self.warp)
        with when(cute.arch.block_idx()[0] < problem.batch.size * self.down):
            batch, down = udivmod(cute.arch.block_idx()[0], self.down)
            self._attend(Tile(batch, down * FRAGMENT.height, problem.m.size, 0, []))

    def _addresses(self, step: Value) -> list[Value]:
        stage = self.stages + udivmod(step, self.schedule.stages)[1] * self.pitch
        return [stage + offset for offset in self.offsets]

    def _attend(self, tile: Tile) -> None:
        problem, count, ahead = self.problem, self.schedule.keys, self.schedule.stages - 1
        point = problem.batch.point(tile.batch)
        rows = Lines(point, problem.m, tile.first_row, (0, problem.m.size))
        for copy, address in zip(self.queries, self.query_addresses, strict=True):
            copy.load(address, rows, self.thread)
        cute.arch.cp_async_commit_group()
        seen = keys_of_tile(problem, tile.batch, tile.first_row)
        first = udivmod(seen.first, count)[0]
        steps = ceil_div(seen.end, count) - first

        def request(step: Value) -> None:
            """Each call is one group of copies, even past the last step."""
            with when(step < steps):
                lines = Lines(point, problem.k, (first + step) * count, seen)
                for copy, address in zip(self.cache, self._addresses(step), strict=True):
                    copy.load(address, lines, self.thread)
            cute.arch.cp_async_commit_group()

        for step in loop(0, ahead):
            request(step)
        self.epilogue.begin_tile(tile, [0], present=[self.warp == 0])
        share = count // WARPS
        softmax = OnlineSoftmax(problem, tile.batch, self.epilogue.rows(0), share)
        *keys, values = (WarpLines(copy, self.warp * share, share) for copy in self.cache)
        cute.arch.cp_async_wait_group(ahead)
        cute.arch.sync_threads()
        queries = [*map(WarpLines.read_queries, keys, self.queries, self.query_addresses)]
        sums = [Variable(Float32(0)) for _ in range(problem.tile_n // 2)]

        for step in loop(0, steps):
            cute.arch.sync_warp()
            request(step + ahead)
            cute.arch.cp_async_wait_group(ahead)
            cute.arch.sync_warp()
            *of_keys, of_values = self._addresses(step)
            products = [*map(WarpLines.products, keys, queries, of_keys)]
            weights, factors = softmax.step(products, (first + step) * count + self.warp * share)
            with when(cute.arch.vote_any_sync((factors[0] != 1) | (factors[1] != 1))):
                rescale(sums, factors)
            values.add_sums(sums, [x.get() for x in weights], of_values)

        cute.arch.griddepcontrol_launch_dependents()
        exchange = _Exchange(self.stages, problem.tile_n)
        cute.arch.sync_threads()
        exchange.write(self.warp, values, sums, softmax)
        cute.arch.sync_threads()
        exchange.combine(softmax)
        softmax.finish()
        self.epilogue.run(exchange.read)


launch = launcher(_Kernel)
