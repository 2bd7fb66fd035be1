"""SM100's GEMM kernel: a loader, a warp that issues MMAs, and eight warps for the epilogue.

Two rings join them: the stages in shared memory, and the accumulators in tensor memory. A cluster
of two blocks along the rows shares each MMA, so that each block loads only half of B.
"""

from __future__ import annotations

from collections.abc import Callable

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Barriers, ClusterBarriers, Ring
from fusewright.backends.cute.device.control import WARP, WARPGROUP, Value, select, split, when
from fusewright.backends.cute.device.gemm import EPILOGUE_WARPS, GemmKernel, launcher
from fusewright.backends.cute.device.issuer import Issuer
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.tcgen05 import FRAGMENT, LANES, TensorCores
from fusewright.backends.cute.device.tensor_memory import Accumulated, Promoted, TensorMemory
from fusewright.ir.sizes import round_up

_QUARTERS = WARPGROUP // WARP
"""A warp can only read the quarter of tensor memory's lanes that has its number modulo four."""
_REGISTERS = 512
"""For one thread of every warpgroup together."""


class Kernel(GemmKernel):
    def __init__(self, gemm: Gemm, cores: Callable[[int], TensorCores] = TensorCores) -> None:
        super().__init__(gemm, FRAGMENT, gemm.schedule.tile[gemm.schedule.swapped] // LANES)
        self.cores, self.shared_mma = cores, gemm.mma_blocks > 1
        self.issuer = EPILOGUE_WARPS + self.loader.threads // WARP
        self.threads = round_up((self.issuer + 1) * WARP, WARPGROUP)

    def _registers(self) -> list[int]:
        """For each warpgroup after the epilogue's."""
        if self.loader.threaded:
            return [104, 40]
        return [88 if self.gemm.block_scaled else 56 if self.gemm.offsets else 40]

    def run(self) -> None:
        gemm, schedule = self.gemm, self.schedule
        shared = SharedMemory(gemm.shared_bytes)
        barriers = ClusterBarriers if self.shared_mma else Barriers
        ring = Ring(shared, schedule.stages, 1, barriers)
        memory = TensorMemory(self.cores(gemm.mma_blocks), *self.sides, shared, barriers)
        self.loader.allocate(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        leads = self.scheduler.rank() == 0 if self.shared_mma else True

        self.warm_up(warp)
        self._set_up(warp, ring, memory, leads)
        # All of the above overlaps the previous kernel. No global memory is touched before this.
        cute.arch.griddepcontrol_wait()
        if not schedule.swapped:
            cute.arch.griddepcontrol_launch_dependents()

        kept = self._registers()
        for group, count in enumerate(kept, start=EPILOGUE_WARPS // _QUARTERS):
            with when(split(warp, _QUARTERS)[0] == group):
                cute.arch.setmaxregister_decrease(count)
                if group == EPILOGUE_WARPS // _QUARTERS:
                    # Commits arrive on the stages' barriers, and the block must outlive them.
                    self.load(warp, ring, drains=True)
                if group == self.issuer // _QUARTERS:
                    self._multiply(warp, ring, memory, leads)
                if schedule.swapped:
                    # Only now, so that the next kernel's prefetch fills the gap between the two.
                    cute.arch.griddepcontrol_launch_dependents()
        with when(warp < EPILOGUE_WARPS):
            groups = self.threads // WARPGROUP
            spare = _REGISTERS // groups // 8 * 8 * groups - sum(kept)
            cute.arch.setmaxregister_increase(spare // 2)
            self._finish_tiles(warp, shared, ring, memory)
            self._tear_down(warp, memory)

    def _set_up(self, warp: Value, ring: Ring, memory: TensorMemory, leads: Value) -> None:
        if self.shared_mma:
            # The two blocks allocate together, so both must have started.
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        with when(warp == 0):
            memory.cores.allocate(memory.slot, memory.columns)
        with when(warp == 1):
            # The second block reports its stages to the first. Promoting warps read their scales.
            reports = select(leads, self.gemm.mma_blocks - 1, 0)
            readers = 1 + EPILOGUE_WARPS * self.gemm.promotes
            ring.initialise(self.loader.threads // WARP + reports, readers)
            memory.ring.initialise(1, EPILOGUE_WARPS * self.gemm.mma_blocks)
        memory.cores.fence_before_sync()
        cute.arch.sync_threads()
        if self.shared_mma:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        memory.locate()

    def _multiply(self, warp: Value, ring: Ring, memory: TensorMemory, leads: Value) -> None:
        with when(warp == self.issuer):
            with when(leads):
                Issuer(memory, ring).issue(self.scheduler)
            if self.shared_mma:
                with when(leads ^ True):
                    Issuer(memory, ring).report(self.scheduler)

    def _finish_tiles(
        self, warp: Value, shared: SharedMemory, ring: Ring, memory: TensorMemory
    ) -> None:
        """The epilogue numbers its warps by their rows: two share each quarter of the lanes."""
        half, quarter = split(warp, _QUARTERS)
        number = quarter * (EPILOGUE_WARPS // _QUARTERS) + half
        self.epilogue.start(shared, number)
        mainloop = (Promoted if self.gemm.promotes else Accumulated)(memory, number)
        (self.swap if self.schedule.swapped else self.cooperate)(ring, mainloop)
        self.epilogue.finish()

    def _tear_down(self, warp: Value, memory: TensorMemory) -> None:
        """Every load has been waited for and fenced, and every MMA came before one of them."""
        if self.shared_mma:
            # Also keeps the first block until the second's arrivals have reached it.
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            self.epilogue.synchronise()
        with when(warp == 0):
            memory.cores.fence_after_sync()
            memory.cores.free(memory.address, memory.columns)


launch = launcher(Kernel)
