"""Hopper's GEMM kernel: a loader, and two warpgroups that multiply and run the epilogue.

Cooperatively, the warpgroups share each tile by rows. In ping-pong they take whole tiles in turn,
so that one's epilogue runs while the other has the tensor cores. Swapped, they share it by columns.
"""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import Cursor, Ring, Turns
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    split,
    when,
)
from fusewright.backends.cute.device.gemm import EPILOGUE_WARPS, GemmKernel, launcher
from fusewright.backends.cute.device.mainloop import Mainloop
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.wgmma import FRAGMENT, STRIP, Accumulating, Promoting

_GROUPS = 2
_WARPS_PER_GROUP = WARPGROUP // WARP
_MMA_WARPS = EPILOGUE_WARPS
_REGISTERS = 504
"""For a thread of each of the three warpgroups. The loader's gives up what it does not need."""


class _Kernel(GemmKernel):
    def __init__(self, gemm: Gemm) -> None:
        swapped, sharers = gemm.schedule.swapped, 1 if gemm.schedule.pingpong else _GROUPS
        super().__init__(gemm, FRAGMENT, gemm.schedule.tile[swapped] // (sharers * STRIP))
        self.threads = _MMA_WARPS * WARP + (self.loader.threads if swapped else WARPGROUP)

    def run(self) -> None:
        gemm, loader, schedule = self.gemm, self.loader, self.schedule
        shared = SharedMemory(gemm.shared_bytes)
        ring = Ring(shared, schedule.stages, self.scheduler.blocks // schedule.split)
        loader.allocate(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        self.warm_up(warp)
        with when(warp == 0):
            readers = _WARPS_PER_GROUP if schedule.pingpong else _MMA_WARPS
            ring.initialise(loader.threads // WARP, readers)
        if ring.blocks > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        # All of the above overlaps the previous kernel. No global memory is touched before this.
        cute.arch.griddepcontrol_wait()
        if not schedule.swapped:
            cute.arch.griddepcontrol_launch_dependents()

        kept = 104 if loader.threaded else 40 if loader.copiers or gemm.offsets else 24
        with when(warp >= _MMA_WARPS):
            if not schedule.swapped:
                cute.arch.setmaxregister_decrease(kept)
            self.load(warp, ring, drains=ring.blocks > 1)
            if schedule.swapped:
                # Only now, so that the next kernel's prefetch fills the gap between the two.
                cute.arch.griddepcontrol_launch_dependents()
        with when(warp < _MMA_WARPS):
            if not schedule.swapped:
                cute.arch.setmaxregister_increase((_REGISTERS - kept) // _GROUPS)
            self.epilogue.start(shared, warp)
            group = split(warp, _WARPS_PER_GROUP)[0]
            if schedule.swapped:
                self.swap(ring, self.mainloop(group))
            elif schedule.pingpong:
                self.take_turns(ring, group)
            else:
                self.cooperate(ring, self.mainloop(group))
            self.epilogue.finish()

    def mainloop(self, group: Value) -> Mainloop:
        kind = Promoting if self.gemm.promotes else Accumulating
        return kind(*self.sides, group * (self.strips * STRIP), self.strips)

    def take_turns(self, ring: Ring, group: Value) -> None:
        """Turns also keep a warpgroup from waiting on a stage that is still a lap behind."""
        mainloop, cursor = self.mainloop(0), Cursor(ring.stages)
        turns, whose = Turns(), Variable(Int32(0))
        for tile in self.scheduler.tiles():
            with when(whose.get() != group):
                cursor.skip(tile.steps)
            with when(whose.get() == group):
                self.finish_tile(tile, ring, cursor, mainloop, turns)
            whose.set(whose.get() ^ 1)


launch = launcher(_Kernel)
