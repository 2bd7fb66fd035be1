"""Barriers in shared memory, and the ring of stages between a loader and the MMAs."""

from __future__ import annotations

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.control import (
    TURN_BARRIER,
    WARP,
    WARPGROUP,
    Value,
    Variable,
    loop,
    ptx,
    select,
    split,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory, in_block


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
        """For the warp."""
        cute.arch.sync_warp()
        with when(cute.arch.lane_idx() == 0):
            cute.arch.mbarrier_arrive(self[index])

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
    """Another block arrives on these. They order only shared memory, which spares the caches."""

    def wait(self, index: Value, parity: Value) -> None:
        test = "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;"
        code = f"{{ .reg .pred done; again: {test} @!done bra again; }}"
        ptx(code, (), Int32(self[index].toint()), Int32(parity))
        ptx("fence.acquire.sync_restrict::shared::cluster.cluster;", ())

    def arrive(self, index: Value) -> None:
        """For the warp, and in the cluster's first block. It releases no memory."""
        there = in_block(self[index].toint(), 0)
        cute.arch.sync_warp()
        code = "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];"
        ptx(code, (), there, only_if=cute.arch.lane_idx() == 0)


class Cursor:
    """One role's place in the ring. It counts two laps: barriers only tell odd from even."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self._position = Variable(Int32(0))

    def peek(self) -> tuple[Value, Value]:
        """The stage, and the parity of the lap."""
        position = self._position.get()
        odd = position >= self.stages
        return select(odd, position - self.stages, position), select(odd, 1, 0)

    def advance(self) -> None:
        position = self._position.get() + 1
        self._position.set(select(position == 2 * self.stages, 0, position))

    def skip(self, count: Value) -> None:
        self._position.set(split(self._position.get() + count, 2 * self.stages)[1])


class Ring:
    """A stage is full when its bytes have landed, and empty when the whole cluster has read it.

    It takes the whole cluster because a multicast load writes to that stage of every block.
    """

    def __init__(
        self, shared: SharedMemory, stages: int, blocks: int, kind: type[Barriers] = Barriers
    ) -> None:
        self.stages, self.blocks = stages, blocks
        self.full = kind(shared.take_small(8 * stages))
        self.empty = kind(shared.take_small(8 * stages))

    def initialise(self, loading_warps: Value, reading_warps: int) -> None:
        self.full.initialise(self.stages, loading_warps)
        self.empty.initialise(self.stages, reading_warps * self.blocks)

    def await_empty(self, cursor: Cursor) -> Value:
        stage, lap = cursor.peek()
        # A new barrier counts as having completed an odd phase, so the first lap does not wait.
        self.empty.wait(stage, lap ^ 1)
        cursor.advance()
        return stage

    def await_full(self, cursor: Cursor) -> Value:
        stage, lap = cursor.peek()
        self.full.wait(stage, lap)
        cursor.advance()
        return stage

    def release(self, stage: Value) -> None:
        lane = cute.arch.lane_idx()
        with when(lane < self.blocks):
            cute.arch.mbarrier_arrive(self.empty[stage], lane if self.blocks > 1 else None)

    def drain(self, cursor: Cursor) -> None:
        """A block must outlive the arrivals that its peers still send to its barriers."""
        for _ in loop(0, self.stages):
            self.await_empty(cursor)


class Turns:
    """The first two warpgroups have the tensor cores in turn."""

    def __init__(self) -> None:
        self.group = split(cute.arch.make_warp_uniform(cute.arch.warp_idx()), WARPGROUP // WARP)[0]
        with when(self.group == 1):
            self.give()

    def take(self) -> None:
        cute.arch.barrier(barrier_id=TURN_BARRIER + self.group, number_of_threads=2 * WARPGROUP)

    def give(self) -> None:
        other = TURN_BARRIER + (self.group ^ 1)
        cute.arch.barrier_arrive(barrier_id=other, number_of_threads=2 * WARPGROUP)
