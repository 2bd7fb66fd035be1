"""Mbarriers, and the pipeline of stages between a producer and its consumers."""

from __future__ import annotations

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.control import (
    ORDER_BARRIER,
    WARP,
    WARPGROUP,
    Value,
    Variable,
    loop,
    ptx,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory, in_cta


class Barriers:
    """An array of mbarriers."""

    def __init__(self, address: Value) -> None:
        self.first = cute.make_ptr(Int64, address, cutlass.AddressSpace.smem, assumed_align=8)

    def __getitem__(self, index: Value) -> cute.Pointer:
        return self.first + index

    def initialise(self, count: int, arrivals: Value) -> None:
        """One warp calls this. Others may use the barriers after synchronising with it."""
        with cute.arch.elect_one():
            for index in range(count):
                cute.arch.mbarrier_init(self[index], arrivals)
        cute.arch.mbarrier_init_fence()

    def arrive(self, index: Value) -> None:
        """Arrive once for the whole warp."""
        cute.arch.sync_warp()
        with when(cute.arch.lane_idx() == 0):
            cute.arch.mbarrier_arrive(self[index])

    def arrive_for(self, index: Value, warps: int) -> None:
        """One thread arrives for so many warps."""
        ptx(f"mbarrier.arrive.shared.b64 _, [%0], {warps};", (), Int32(self[index].toint()))

    def wait(self, index: Value, parity: Value) -> None:
        cute.arch.mbarrier_wait(self[index], parity)

    def include_copies(self, index: Value) -> None:
        """Hold the phase open for each lane's `cp.async` so far. The warp must arrive next."""
        ptx("cp.async.mbarrier.arrive.shared.b64 [%0];", (), Int32(self[index].toint()))
        cute.arch.sync_warp()

    def expect(self, index: Value, length: Value) -> None:
        """One thread arrives for a warp that is about to request `length` bytes."""
        cute.arch.mbarrier_arrive_and_expect_tx(self[index], length)


class ClusterBarriers(Barriers):
    """Mbarriers on which another CTA arrives. They order only shared memory, to spare caches."""

    def wait(self, index: Value, parity: Value) -> None:
        test = "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;"
        code = f"{{ .reg .pred done; again: {test} @!done bra again; }}"
        ptx(code, (), Int32(self[index].toint()), Int32(parity))
        ptx("fence.acquire.sync_restrict::shared::cluster.cluster;", ())

    def arrive(self, index: Value) -> None:
        """Arrive for the whole warp, in the cluster's first CTA. This releases no memory."""
        there = in_cta(self[index].toint(), 0)
        cute.arch.sync_warp()
        code = "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];"
        ptx(code, (), there, only_if=cute.arch.lane_idx() == 0)


class PipelineState:
    """One role's position in a pipeline: a stage, and the phase parity of its barriers."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self._position = Variable(Int32(0))

    def peek(self) -> tuple[Value, Value]:
        """The stage, and the parity of its phase."""
        position = self._position.get()
        odd = position >= self.stages
        return select(odd, position - self.stages, position), select(odd, 1, 0)

    def advance(self) -> None:
        position = self._position.get() + 1
        self._position.set(select(position == 2 * self.stages, 0, position))

    def skip(self, count: Value) -> None:
        self._position.set(udivmod(self._position.get() + count, 2 * self.stages)[1])


class Pipeline:
    """A stage is full when its bytes have landed, and empty when the whole cluster has read it.

    It takes the whole cluster because a multicast load writes to that stage of every CTA.
    """

    def __init__(
        self, shared: SharedMemory, stages: int, ctas: int, kind: type[Barriers] = Barriers
    ) -> None:
        self.stages, self.ctas = stages, ctas
        self.full = kind(shared.take_small(8 * stages))
        self.empty = kind(shared.take_small(8 * stages))

    def initialise(self, loading_warps: Value, reading_warps: int) -> None:
        self.full.initialise(self.stages, loading_warps)
        self.empty.initialise(self.stages, reading_warps * self.ctas)

    def await_empty(self, state: PipelineState) -> Value:
        stage, phase = state.peek()
        # A new barrier counts as having completed an odd phase, so the first pass does not wait.
        self.empty.wait(stage, phase ^ 1)
        state.advance()
        return stage

    def await_full(self, state: PipelineState) -> Value:
        stage, phase = state.peek()
        self.full.wait(stage, phase)
        state.advance()
        return stage

    def release(self, stage: Value) -> None:
        lane = cute.arch.lane_idx()
        with when(lane < self.ctas):
            cute.arch.mbarrier_arrive(self.empty[stage], lane if self.ctas > 1 else None)

    def drain(self, state: PipelineState) -> None:
        """A CTA must outlive the arrivals that its peers still send to its barriers."""
        for _ in loop(0, self.stages):
            self.await_empty(state)


class OrderedBarrier:
    """Makes the warpgroups of ping-pong use the tensor cores one after another."""

    def __init__(self, groups: int = 2) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.groups, self.group = groups, udivmod(warp, WARPGROUP // WARP)[0]
        with when(self.group == groups - 1):
            self.arrive()

    def wait(self) -> None:
        cute.arch.barrier(barrier_id=ORDER_BARRIER + self.group, number_of_threads=2 * WARPGROUP)

    def arrive(self) -> None:
        other = ORDER_BARRIER + udivmod(self.group + 1, self.groups)[1]
        cute.arch.barrier_arrive(barrier_id=other, number_of_threads=2 * WARPGROUP)
