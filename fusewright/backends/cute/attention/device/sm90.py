"""Hopper's attention kernel: a producer, and one to three consumer warpgroups with 64 queries each.

In each step a consumer starts the products with the next keys, and then the sums of the last
weights. It works on the softmax while those sums run. Consumers take the tensor cores in turn, so
the softmax of one also runs under the MMAs of the others.
"""

from __future__ import annotations

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32

from fusewright.backends.cute.attention.device import mma
from fusewright.backends.cute.attention.device.kernel import launcher
from fusewright.backends.cute.attention.device.problem import Attention
from fusewright.backends.cute.attention.device.producer import Producer, TileNote
from fusewright.backends.cute.attention.device.scheduler import Scheduler
from fusewright.backends.cute.attention.device.softmax import OnlineSoftmax, rescale
from fusewright.backends.cute.device.barriers import OrderedBarrier
from fusewright.backends.cute.device.bits import encode
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    loop,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.gemm.device.epilogue import Epilogue
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.scheduler import Tile
from fusewright.backends.cute.gemm.device.tma import TensorMap
from fusewright.backends.cute.gemm.device.wgmma import FRAGMENT, register
from fusewright.backends.cute.gemm.schedule import WGMMA_M


class _Consumer:
    def __init__(self, problem: Attention, producer: Producer, warp: Value) -> None:
        self.problem, self.producer, schedule = problem, producer, problem.schedule
        self.queries, self.keys, self.values = producer.streams
        self.first_row = udivmod(warp, WARPGROUP // WARP)[0] * WGMMA_M
        self.order = OrderedBarrier(schedule.warpgroups) if schedule.pingpong else None

    def _start_products(self, query_stage: Value, stage: Value) -> list[list[Variable]]:
        return mma.start_products(self.queries, query_stage, self.first_row, self.keys, stage)

    def _await_products(self, products: list[list[Variable]], stage: Value, pending: int) -> None:
        mma.await_groups(pending, [cell for product in products for cell in product])
        self.keys.pipeline.release(stage)

    def _start_sums(self, words: Sequence[Variable], is_edge: Value = True) -> Value:
        stage = self.values.await_full(is_edge)
        mma.start_sums(self.sums, [word.get() for word in words], self.values, stage)
        return stage

    def _rounded(self, weights: Sequence[Variable]) -> list[Value]:
        """Accumulators lie as an MMA's A does, so neighbours only need packing."""
        return encode([weight.get() for weight in weights], self.problem.values.dtype)

    def attend(self, note: TileNote, query_stage: Value, rows: Sequence[Value]) -> None:
        problem, count = self.problem, self.problem.schedule.keys
        softmax = OnlineSoftmax(problem, note.batch, rows, count)
        stage = self.keys.await_full()
        products = self._start_products(query_stage, stage)
        self._await_products(products, stage, 0)
        weights, _ = softmax.step(products, note.start(0, count))
        words = list(map(Variable, self._rounded(weights)))
        self.sums = [Variable(Float32(0)) for _ in range(problem.tile_n // 2)]

        for step in loop(1, note.steps):
            stage = self.keys.await_full(step == note.steps - 1)
            if self.order:
                self.order.wait()
            products = self._start_products(query_stage, stage)
            value_stage = self._start_sums(words, step == 1)
            if self.order:
                self.order.arrive()
            self._await_products(products, stage, 1)
            weights, factors = softmax.step(products, note.start(step, count))
            self.values.await_again()
            mma.await_groups(0, [*self.sums, *weights])
            self.values.pipeline.release(value_stage)
            for cell, word in zip(words, self._rounded(weights), strict=True):
                cell.set(word)
            rescale(self.sums, factors)

        self.queries.pipeline.release(query_stage)
        value_stage = self._start_sums(words)
        softmax.finish()
        mma.await_groups(0, self.sums)
        self.values.pipeline.release(value_stage)

    def read(self, subtile: Subtile, part: int) -> Values:
        return [[self.sums[register(row, n)].get() for n in subtile.columns] for row in range(2)]


class _Kernel:
    def __init__(self, problem: Attention) -> None:
        self.problem, self.warps = problem, problem.schedule.warpgroups * WARPGROUP // WARP
        self.scheduler, self.producer = Scheduler(problem), Producer(problem)
        self.epilogue = Epilogue(problem, FRAGMENT, self.warps, 1, problem.tile_n, self.warps)
        self.threads = self.warps * WARP + WARPGROUP
        self.maps: Sequence[TensorMap] = self.producer.maps

    def grid(self, sm_count: Value) -> Value:
        return self.scheduler.grid(sm_count)

    def run(self) -> None:
        problem, producer = self.problem, self.producer
        shared, warp = (
            SharedMemory(problem.shared_bytes),
            cute.arch.make_warp_uniform(cute.arch.warp_idx()),
        )
        producer.allocate(shared)
        with when(warp == self.warps), cute.arch.elect_one():
            for tensor_map in producer.maps:
                tensor_map.warm()
        with when(warp == 0):
            for stream in producer.streams:
                stream.pipeline.initialise(producer.warps, self.warps)
        cute.arch.sync_threads()

        with when(warp >= self.warps):
            if problem.registers:
                cute.arch.setmaxregister_decrease(problem.registers[0])
            self._begin()
            producer.run(self.scheduler, cute.arch.thread_idx()[0] - self.warps * WARP)
        with when(warp < self.warps):
            if problem.registers:
                cute.arch.setmaxregister_increase(problem.registers[1])
            self._begin()
            self.epilogue.start(shared, warp)
            self._consume(warp)

    def _begin(self) -> None:
        """All that comes before this overlaps the previous kernel."""
        for stream in self.producer.streams:
            stream.begin()
        cute.arch.griddepcontrol_wait()

    def _consume(self, warp: Value) -> None:
        consumer, epilogue = _Consumer(self.problem, self.producer, warp), self.epilogue
        for _ in self.scheduler.waves():
            stage = self.producer.queries.await_full()
            note = self.producer.note(stage)
            tile = Tile(note.batch, note.first_row, self.problem.m.size, 0, [])
            epilogue.begin_tile(tile, [warp * FRAGMENT.height])
            consumer.attend(note, stage, epilogue.rows(0))
            epilogue.run(consumer.read)


launch = launcher(_Kernel)
