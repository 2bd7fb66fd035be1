"""Hopper's GEMM kernel: a producer, and consumer warpgroups that multiply and run the epilogue.

Cooperatively, two warpgroups share each tile by rows. In ping-pong they take whole tiles in turn,
so that one's epilogue runs while the other has the tensor cores. With swap-AB, one to three share
each tile by columns.
"""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import OrderedBarrier, Pipeline, PipelineState
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.gemm.device.epilogue import FusedGemm
from fusewright.backends.cute.gemm.device.kernel import GemmKernel, launcher
from fusewright.backends.cute.gemm.device.mainloop import Mainloop
from fusewright.backends.cute.gemm.device.wgmma import FRAGMENT, Accumulating, Promoting
from fusewright.backends.cute.gemm.schedule import WGMMA_M

_WARPS_PER_GROUP = WARPGROUP // WARP
_REGISTERS = 512
"""The registers of one thread from each warpgroup, added together."""


class _Kernel(GemmKernel):
    def __init__(self, gemm: FusedGemm) -> None:
        schedule = gemm.schedule
        self.groups = schedule.warpgroups
        warps, persistent = self.groups * _WARPS_PER_GROUP, schedule.split_k == 1
        super().__init__(gemm, FRAGMENT, warps, schedule.wgmma_strips, persistent=persistent)
        self.moves_registers = self.groups > 1 and schedule.ctas_per_sm == 1
        self.threads = warps * WARP + (WARPGROUP if self.moves_registers else self.producer.threads)

    def _registers(self) -> tuple[int, int]:
        """The registers of a producer thread and of a consumer thread, for `setmaxnreg`."""
        gemm, producer, groups = self.gemm, self.producer, self.groups + 1
        busy = producer.copiers or gemm.is_ragged or self.schedule.swap_ab
        kept = 40 if busy else 24
        if producer.threaded:
            kept = 104 if self.groups == 2 else 56
        return kept, (_REGISTERS // groups // 8 * 8 * groups - kept) // self.groups // 8 * 8

    def run(self) -> None:
        gemm, producer, schedule = self.gemm, self.producer, self.schedule
        shared = SharedMemory(gemm.shared_bytes)
        pipeline = Pipeline(shared, schedule.stages, self.scheduler.ctas // schedule.split_k)
        producer.allocate(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        self.warm_up(warp)
        with when(warp == 0):
            readers = _WARPS_PER_GROUP if schedule.pingpong else self.warps
            pipeline.initialise(producer.threads // WARP, readers)
        if pipeline.ctas > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        for_producer, for_consumers = self._registers()
        with when(warp >= self.warps):
            if self.moves_registers:
                cute.arch.setmaxregister_decrease(for_producer)
            self.load(warp, pipeline, drains=pipeline.ctas > 1)
        with when(warp < self.warps):
            if self.moves_registers:
                cute.arch.setmaxregister_increase(for_consumers)
            # So far this overlaps the previous kernel. The producer waits for it in its own time.
            cute.arch.griddepcontrol_wait()
            self.epilogue.start(shared, warp)
            group = udivmod(warp, _WARPS_PER_GROUP)[0]
            if schedule.swap_ab:
                self.swap(pipeline, self.mainloop(group))
            elif schedule.pingpong:
                self.ping_pong(pipeline, group)
            else:
                self.cooperate(pipeline, self.mainloop(group))
            self.epilogue.finish()

    def mainloop(self, group: Value) -> Mainloop:
        kind = Promoting if self.gemm.promotes else Accumulating
        return kind(self.producer.products, group * (self.strips * WGMMA_M), self.strips)

    def ping_pong(self, pipeline: Pipeline, group: Value) -> None:
        """The ordered barrier also keeps a warpgroup from waiting on a stage a phase too early."""
        mainloop, state = self.mainloop(0), PipelineState(pipeline.stages)
        order, whose = OrderedBarrier(), Variable(Int32(0))
        for tile in self.scheduler.tiles():
            with when(whose.get() != group):
                state.skip(tile.steps)
            with when(whose.get() == group):
                self.finish_tile(tile, pipeline, state, mainloop, order)
            whose.set(whose.get() ^ 1)


launch = launcher(_Kernel)
