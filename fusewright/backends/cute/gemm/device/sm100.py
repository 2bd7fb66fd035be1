"""SM100's GEMM kernel: a producer, a warp that issues MMAs, and eight warps for the epilogue.

Two pipelines join them: the stages in shared memory, and the accumulators in tensor memory. A
cluster of two CTAs along M shares each MMA, so that each CTA loads only half of B.
"""

from __future__ import annotations

from collections.abc import Callable

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Barriers, ClusterBarriers, Pipeline
from fusewright.backends.cute.device.control import WARP, WARPGROUP, Value, select, udivmod, when
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.gemm.device.epilogue import FusedGemm
from fusewright.backends.cute.gemm.device.issuer import Issuer
from fusewright.backends.cute.gemm.device.kernel import GemmKernel, launcher
from fusewright.backends.cute.gemm.device.tcgen05 import FRAGMENT, LANES, TensorCores
from fusewright.backends.cute.gemm.device.tensor_memory import (
    Promoted,
    Streamed,
    TensorMemory,
    Unloaded,
)
from fusewright.backends.hardware import round_up

_EPILOGUE_WARPS = 8
_QUARTERS = WARPGROUP // WARP
"""A warp can only read the quarter of tensor memory's lanes that has its number modulo four."""
_REGISTERS = 512
"""The registers of one thread from each warpgroup, added together."""


class Kernel(GemmKernel):
    def __init__(self, gemm: FusedGemm, cores: Callable[[int], TensorCores] = TensorCores) -> None:
        swap_ab = gemm.schedule.swap_ab
        strips = gemm.schedule.tile[1 if swap_ab else 0] // LANES
        super().__init__(gemm, FRAGMENT, _EPILOGUE_WARPS, strips, persistent=not swap_ab)
        self.cores, self.shared_mma = cores, gemm.mma_ctas > 1
        self.issuer = _EPILOGUE_WARPS + self.producer.threads // WARP
        self.threads = round_up((self.issuer + 1) * WARP, WARPGROUP)

    def _registers(self) -> list[int]:
        """The registers of a thread, for each warpgroup after the epilogue's."""
        if self.producer.threaded:
            return [112, 32]
        if self.gemm.block_scaled:
            return [88]
        return [56 if self.gemm.is_ragged or self.gemm.schedule.swap_ab else 40]

    def run(self) -> None:
        """The roles part at once, since ptxas spills values that are live across `setmaxnreg`."""
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        cores, kept = self.cores(self.gemm.mma_ctas), self._registers()
        for group, count in enumerate(kept, start=_EPILOGUE_WARPS // _QUARTERS):
            with when(udivmod(warp, _QUARTERS)[0] == group):
                cute.arch.setmaxregister_decrease(count)
                self._produce(warp, group, cores)
        with when(warp < _EPILOGUE_WARPS):
            groups = self.threads // WARPGROUP
            spare = _REGISTERS // groups // 8 * 8 * groups - sum(kept)
            cute.arch.setmaxregister_increase(spare // 2)
            self._consume(warp, cores)

    def _produce(self, warp: Value, group: int, cores: TensorCores) -> None:
        _, pipeline, memory = self._lay_out(cores)
        if loads := group == _EPILOGUE_WARPS // _QUARTERS:
            self.warm_up(warp)
        self._await_other_cta()
        self._start(memory)
        if loads:
            # Commits arrive on the stages' barriers, and the CTA must outlive them.
            self.load(warp, pipeline, drains=True)
        if group == self.issuer // _QUARTERS:
            self._multiply(warp, pipeline, memory)

    def _consume(self, warp: Value, cores: TensorCores) -> None:
        shared, pipeline, memory = self._lay_out(cores)
        # The two CTAs allocate together, so both must have started.
        self._await_other_cta()
        self._set_up(warp, pipeline, memory)
        self._start(memory)
        # So far this overlaps the previous kernel. The producer waits for it in its own time.
        cute.arch.griddepcontrol_wait()
        self._finish_tiles(warp, shared, pipeline, memory)
        self._tear_down(warp, memory)

    def _lay_out(self, cores: TensorCores) -> tuple[SharedMemory, Pipeline, TensorMemory]:
        shared = SharedMemory(self.gemm.shared_bytes)
        barriers = ClusterBarriers if self.shared_mma else Barriers
        pipeline = Pipeline(shared, self.schedule.stages, 1, barriers)
        memory = TensorMemory(cores, *self.operands, shared, barriers)
        self.producer.allocate(shared)
        return shared, pipeline, memory

    def _leads(self) -> Value:
        return self.scheduler.rank() == 0 if self.shared_mma else True

    def _await_other_cta(self) -> None:
        if self.shared_mma:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _set_up(self, warp: Value, pipeline: Pipeline, memory: TensorMemory) -> None:
        with when(warp == 0):
            memory.cores.allocate(memory.slot, memory.columns)
        with when(warp == 1):
            # The second CTA reports its stages to the first. Promoting warps read their scales.
            reports = select(self._leads(), self.gemm.mma_ctas - 1, 0)
            readers = 1 + _EPILOGUE_WARPS if self.gemm.promotes else 1
            pipeline.initialise(self.producer.threads // WARP + reports, readers)
            memory.pipeline.initialise(1, _EPILOGUE_WARPS * self.gemm.mma_ctas)

    def _start(self, memory: TensorMemory) -> None:
        """All warps meet here, each from its own role's code."""
        memory.cores.fence_before_sync()
        cute.arch.barrier(barrier_id=0, number_of_threads=self.threads)
        self._await_other_cta()
        memory.locate()

    def _multiply(self, warp: Value, pipeline: Pipeline, memory: TensorMemory) -> None:
        leads = self._leads()
        with when(warp == self.issuer):
            # With groups, the scheduler reads global memory.
            cute.arch.griddepcontrol_wait()
            with when(leads):
                Issuer(memory, pipeline).issue(self.scheduler)
            if self.shared_mma:
                with when(leads ^ True):
                    Issuer(memory, pipeline).report(self.scheduler)

    def _finish_tiles(
        self, warp: Value, shared: SharedMemory, pipeline: Pipeline, memory: TensorMemory
    ) -> None:
        """The epilogue numbers its warps by their rows: two share each quarter of the lanes."""
        half, quarter = udivmod(warp, _QUARTERS)
        number = quarter * (_EPILOGUE_WARPS // _QUARTERS) + half
        self.epilogue.start(shared, number)
        plain = Streamed if self.gemm.accumulators > 1 else Unloaded
        mainloop = (Promoted if self.gemm.promotes else plain)(memory, number)
        (self.swap if self.schedule.swap_ab else self.cooperate)(pipeline, mainloop)
        self.epilogue.finish()

    def _tear_down(self, warp: Value, memory: TensorMemory) -> None:
        """Every load has been waited for and fenced, and every MMA came before one of them."""
        if self.shared_mma:
            # Also keeps the first CTA until the second's arrivals have reached it.
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            self.epilogue.synchronise()
        with when(warp == 0):
            memory.cores.fence_after_sync()
            memory.cores.free(memory.address, memory.columns)


launch = launcher(Kernel)
