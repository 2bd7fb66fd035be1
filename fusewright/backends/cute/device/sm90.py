"""Hopper's GEMM kernel: a loader, and warpgroups that multiply and run the epilogue.

Cooperatively, two warpgroups share each tile by rows. In ping-pong they take whole tiles in turn,
so that one's epilogue runs while the other has the tensor cores. With swap-AB, one to three share
each tile by columns.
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
from fusewright.backends.cute.device.gemm import GemmKernel, launcher
from fusewright.backends.cute.device.mainloop import Mainloop
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.wgmma import FRAGMENT, Accumulating, Promoting
from fusewright.backends.cute.gemm_schedule import WGMMA_M

_WARPS_PER_GROUP = WARPGROUP // WARP
_REGISTERS = 512
"""For one thread of every warpgroup together."""


class _Kernel(GemmKernel):
    def __init__(self, gemm: Gemm) -> None:
        schedule = gemm.schedule
        self.groups = schedule.warpgroups
        warps, persistent = self.groups * _WARPS_PER_GROUP, schedule.split == 1
        super().__init__(gemm, FRAGMENT, warps, schedule.wgmma_strips, persistent=persistent)
        self.moves_registers = self.groups > 1 and schedule.ctas_per_sm == 1
        self.threads = warps * WARP + (WARPGROUP if self.moves_registers else self.loader.threads)

    def _registers(self) -> tuple[int, int]:
        """The loader's warpgroup gives the others what it does not need."""
        gemm, loader, groups = self.gemm, self.loader, self.groups + 1
        busy = loader.copiers or gemm.offsets or self.schedule.swapped
        kept = 104 if loader.threaded else 40 if busy else 24
        return kept, (_REGISTERS // groups // 8 * 8 * groups - kept) // self.groups // 8 * 8

    def run(self) -> None:
        gemm, loader, schedule = self.gemm, self.loader, self.schedule
        shared = SharedMemory(gemm.shared_bytes)
        ring = Ring(shared, schedule.stages, self.scheduler.blocks // schedule.split)
        loader.allocate(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        self.warm_up(warp)
        with when(warp == 0):
            readers = _WARPS_PER_GROUP if schedule.pingpong else self.warps
            ring.initialise(loader.threads // WARP, readers)
        if ring.blocks > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        for_loader, for_others = self._registers()
        with when(warp >= self.warps):
            if self.moves_registers:
                cute.arch.setmaxregister_decrease(for_loader)
            self.load(warp, ring, drains=ring.blocks > 1)
        with when(warp < self.warps):
            if self.moves_registers:
                cute.arch.setmaxregister_increase(for_others)
            # So far this overlaps the previous kernel. The loader waits for it in its own time.
            cute.arch.griddepcontrol_wait()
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
        return kind(self.loader.products, group * (self.strips * WGMMA_M), self.strips)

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
