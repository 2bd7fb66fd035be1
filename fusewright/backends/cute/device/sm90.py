"""Hopper's GEMM kernel: a loader, and two warpgroups that multiply and run the epilogue.

Cooperatively, the warpgroups share each tile by rows. In ping-pong they take whole tiles in turn,
so that one's epilogue runs while the other has the tensor cores. Swapped, they share it by columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import Cursor, Ring, Turns
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    select,
    split,
    when,
)
from fusewright.backends.cute.device.epilogue import Epilogue, Subtile, Values
from fusewright.backends.cute.device.loader import Loader, Side
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.scheduler import GroupScheduler, Scheduler
from fusewright.backends.cute.device.swapped import Exchange
from fusewright.backends.cute.device.wgmma import FRAGMENT, STRIP, Accumulating, Mainloop, Promoting

_GROUPS = 2
_WARPS_PER_GROUP = WARPGROUP // WARP
_MMA_WARPS = _GROUPS * _WARPS_PER_GROUP
_REGISTERS = 504
"""For a thread of each of the three warpgroups. The loader's gives up what it does not need."""


def _unpaired(low: Value, high: Value) -> list[Value]:
    """Two neighbouring columns of one part, from a tile whose columns alternate parts.

    Lane q of a quad has the part's columns q and 4 + q, and needs 2q and 2q + 1.
    """
    lane = cute.arch.lane_idx()
    odd, upper = (lane & 1) != 0, (lane & 2) != 0
    source = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1
    first = cute.arch.shuffle_sync(select(odd, high, low), source)
    second = cute.arch.shuffle_sync(select(odd, low, high), source ^ 1)
    return [select(upper, second, first), select(upper, first, second)]


def _read(gemm: Gemm, mainloop: Mainloop, subtile: Subtile, part: int) -> Values:
    at, columns = functools.partial(mainloop.at, subtile.strip), subtile.columns
    rows = range(FRAGMENT.rows_per_thread)
    if gemm.paired:
        starts = [2 * column + part for column in columns[::2]]
        return [[v for c in starts for v in _unpaired(at(r, c), at(r, c + 2))] for r in rows]
    start = part * gemm.tile_cols // FRAGMENT.lanes_per_row
    return [[at(row, start + column) for column in columns] for row in rows]


class _Kernel:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.schedule = gemm, gemm.schedule
        self.scheduler = (GroupScheduler if gemm.offsets else Scheduler)(gemm)
        self.loader = Loader(gemm)
        swapped, sharers = self.schedule.swapped, 1 if self.schedule.pingpong else _GROUPS
        self.strips = self.schedule.tile[swapped] // (sharers * STRIP)
        self.epilogue = Epilogue(gemm, FRAGMENT, _MMA_WARPS, 1 if swapped else self.strips)
        self.boxes = [*self.loader.boxes, *self.epilogue.boxes]
        self.threads = _MMA_WARPS * WARP + (self.loader.threads if swapped else WARPGROUP)

    def run(self) -> None:
        gemm, loader, schedule = self.gemm, self.loader, self.schedule
        shared = SharedMemory(gemm.shared_bytes)
        ring = Ring(shared, schedule.stages, self.scheduler.blocks // schedule.split)
        loader.allocate(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        with when(warp == _MMA_WARPS):
            for boxes in self.boxes:
                boxes.warm()
            if schedule.swapped and not gemm.offsets:
                loader.prefetch(self.scheduler)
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
            with when(warp < _MMA_WARPS + loader.threads // WARP):
                loader.run(ring, self.scheduler, cute.arch.thread_idx()[0] - _MMA_WARPS * WARP)
            if schedule.swapped:
                # Only now, so that the next kernel's prefetch fills the gap between the two.
                cute.arch.griddepcontrol_launch_dependents()
        with when(warp < _MMA_WARPS):
            if not schedule.swapped:
                cute.arch.setmaxregister_increase((_REGISTERS - kept) // _GROUPS)
            self.epilogue.start(shared, warp)
            group = split(warp, _WARPS_PER_GROUP)[0]
            if schedule.swapped:
                self.swap(ring, group)
            elif schedule.pingpong:
                self.take_turns(ring, group)
            else:
                self.cooperate(ring, group)
            self.epilogue.finish()

    def mainloop(self, left: Side, right: Side, group: Value) -> Mainloop:
        kind = Promoting if self.gemm.promotes else Accumulating
        return kind(left, right, group * (self.strips * STRIP), self.strips)

    def cooperate(self, ring: Ring, group: Value) -> None:
        mainloop, cursor = self.mainloop(self.loader.a, self.loader.b, group), Cursor(ring.stages)
        for tile in self.scheduler.tiles():
            self.epilogue.begin_tile(tile, list(map(mainloop.strip_row, range(self.strips))))
            mainloop.run(ring, cursor, tile.steps, lambda: None)
            self.epilogue.run(functools.partial(_read, self.gemm, mainloop))

    def take_turns(self, ring: Ring, group: Value) -> None:
        """Turns also keep a warpgroup from waiting on a stage that is still a lap behind."""
        mainloop, cursor = self.mainloop(self.loader.a, self.loader.b, 0), Cursor(ring.stages)
        turns, whose = Turns(), Variable(Int32(0))
        for tile in self.scheduler.tiles():
            with when(whose.get() != group):
                cursor.skip(tile.steps)
            with when(whose.get() == group):
                self.epilogue.begin_tile(tile, list(map(mainloop.strip_row, range(self.strips))))
                turns.take()
                mainloop.run(ring, cursor, tile.steps, turns.give)
                self.epilogue.run(functools.partial(_read, self.gemm, mainloop))
            whose.set(whose.get() ^ 1)

    def swap(self, ring: Ring, group: Value) -> None:
        mainloop, cursor = self.mainloop(self.loader.b, self.loader.a, group), Cursor(ring.stages)
        epilogue = self.epilogue
        exchange = Exchange(epilogue, self.loader.address, self.scheduler.rank())
        for tile in self.scheduler.tiles():
            owned = exchange.owns(tile, epilogue.number)
            epilogue.begin_tile(tile, [epilogue.number * FRAGMENT.height], only_if=owned)
            mainloop.run(ring, cursor, tile.steps, lambda: None)
            exchange.gather(mainloop, tile)
            with when(owned):
                epilogue.run(exchange.read)
            exchange.finish()


@cute.kernel(preprocess=False)
def fused_gemm(
    describe: cutlass.Constexpr, arguments: Sequence[Value], descriptors: Sequence[Any]
) -> None:
    kernel = _Kernel(describe(*arguments))
    for boxes, descriptor in zip(kernel.boxes, descriptors, strict=True):
        boxes.descriptor = descriptor
    kernel.run()


def launch(
    describe: Callable[..., Gemm], arguments: Sequence[Value], sm_count: Value, stream: Any
) -> None:
    """`describe(*arguments)` is recorded twice: here for the host, and again for the device."""
    kernel = _Kernel(describe(*arguments))
    fused_gemm(describe, arguments, [boxes.encode() for boxes in kernel.boxes]).launch(
        grid=(kernel.scheduler.grid(Int32(sm_count)), 1, 1),
        block=(kernel.threads, 1, 1),
        cluster=(kernel.scheduler.blocks, 1, 1) if kernel.scheduler.blocks > 1 else None,
        smem=kernel.gemm.shared_bytes,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )
