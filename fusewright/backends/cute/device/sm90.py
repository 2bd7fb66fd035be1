"""Hopper's GEMM kernel: one warp loads, and two warpgroups multiply and run the epilogue.

Cooperatively, the warpgroups share each tile by rows. In ping-pong they take whole tiles in turn,
so that one's epilogue runs while the other has the tensor cores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    loop,
    select,
    split,
    when,
)
from fusewright.backends.cute.device.epilogue import Epilogue, Fragment, Subtile, Values
from fusewright.backends.cute.device.loader import TmaLoader
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.device.partials import FIRST_BARRIER
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.scheduler import Scheduler
from fusewright.backends.cute.device.tma import element_type

_MMA_M, _MMA_K = 64, 16
_FRAGMENT = Fragment(lanes_per_row=4, rows_per_thread=2, run=2)
_GROUPS = 2
_WARPS_PER_GROUP = WARPGROUP // WARP
_MMA_WARPS = _GROUPS * _WARPS_PER_GROUP
_TURN_BARRIER = FIRST_BARRIER + _GROUPS

# The 384 threads start with 168 registers each. The loader's warpgroup gives up most of its own.
_LOADER_REGISTERS, _MMA_REGISTERS = 24, 240


class _Accumulators:
    """One warpgroup's rows of a tile, as strips of 64."""

    def __init__(self, gemm: Gemm, loader: TmaLoader, first_row: Value, strips: int) -> None:
        self.gemm, width = gemm, gemm.schedule.tile[1]
        modes = {"k": OperandMajorMode.K, "mn": OperandMajorMode.MN}
        self.op = warpgroup.MmaF16BF16Op(
            element_type(gemm.a.memory.dtype),
            Float32,
            (_MMA_M, width, _MMA_K),
            warpgroup.OperandSource.SMEM,
            modes[gemm.a.major],
            modes[gemm.b[0].major],
        )
        mma = cute.make_tiled_mma(self.op)
        a, b = loader.staged(first_row, strips * _MMA_M)
        self.a = mma.make_fragment_A(mma.get_slice(0).partition_A(a))
        self.b = mma.make_fragment_B(mma.get_slice(0).partition_B(b))
        self.registers = cute.make_rmem_tensor(
            mma.partition_shape_C((strips * _MMA_M, width)), Float32
        )

    def multiply(self, stage: Value, *, first: bool) -> None:
        """Start the MMAs of one stage. The very first overwrites, which saves zeroing."""
        mma = cute.make_tiled_mma(self.op)
        warpgroup.fence()
        for k in range(cute.size(self.a, mode=[2])):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not first)
            at = (None, None, k, stage)
            cute.gemm(mma, self.registers, self.a[at], self.b[at], self.registers)
        warpgroup.commit_group()

    def _at(self, strip: int, row: int, column: int) -> Value:
        run, within = divmod(column, 2)
        return self.registers[4 * run + 2 * row + within, strip, 0]

    def _unpaired(self, strip: int, row: int, column: int, part: int) -> list[Value]:
        """Two neighbouring columns of one part, from a tile whose columns alternate parts.

        Lane q of a quad has the part's columns q and 4 + q, and needs 2q and 2q + 1.
        """
        low, high = (self._at(strip, row, 2 * (column + i) + part) for i in range(2))
        lane = cute.arch.lane_idx()
        odd, upper = (lane & 1) != 0, (lane & 2) != 0
        source = (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1
        first = cute.arch.shuffle_sync(select(odd, high, low), source)
        second = cute.arch.shuffle_sync(select(odd, low, high), source ^ 1)
        return [select(upper, second, first), select(upper, first, second)]

    def read(self, subtile: Subtile, part: int) -> Values:
        strip, columns, rows = subtile.strip, subtile.columns, range(_FRAGMENT.rows_per_thread)
        if self.gemm.paired:
            return [
                [v for c in columns[::2] for v in self._unpaired(strip, r, c, part)] for r in rows
            ]
        start = part * self.gemm.tile_cols // _FRAGMENT.lanes_per_row
        return [[self._at(strip, row, start + column) for column in columns] for row in rows]


class _Kernel:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.pingpong = gemm, gemm.schedule.pingpong
        self.group_rows = gemm.schedule.tile[0] // (1 if self.pingpong else _GROUPS)
        self.scheduler = Scheduler(gemm)
        self.loader = TmaLoader(gemm)
        self.epilogue = Epilogue(gemm, _FRAGMENT, _MMA_WARPS, self.group_rows // _MMA_M)
        self.boxes = [*self.loader.boxes, *self.epilogue.boxes]

    def run(self) -> None:
        shared, blocks = SharedMemory(self.gemm.shared_bytes), self.scheduler.blocks
        ring = Ring(shared, self.gemm.schedule.stages, blocks)
        self.loader.allocate(shared)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

        with when(warp == _MMA_WARPS):
            for boxes in self.boxes:
                boxes.warm()
        with when(warp == 0):
            ring.initialise(_WARPS_PER_GROUP if self.pingpong else _MMA_WARPS)
        if blocks > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        # All of the above overlaps the previous kernel. No global memory is touched before this.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        with when(warp >= _MMA_WARPS):
            cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
            with when(warp == _MMA_WARPS):
                self.loader.run(ring, self.scheduler)
        with when(warp < _MMA_WARPS):
            cute.arch.setmaxregister_increase(_MMA_REGISTERS)
            self.epilogue.start(shared, warp)
            self.consume(ring, *split(warp, _WARPS_PER_GROUP))
            self.epilogue.finish()

    def consume(self, ring: Ring, group: Value, warp: Value) -> None:
        pingpong, steps, strips = self.pingpong, self.loader.steps, self.epilogue.strips
        first_row = 0 if pingpong else group * self.group_rows
        offsets = [first_row + strip * _MMA_M + warp * _FRAGMENT.height for strip in range(strips)]
        accumulators = _Accumulators(self.gemm, self.loader, first_row, strips)
        cursor = Cursor(ring.stages)

        # Turns also keep a warpgroup from waiting on a stage that is still a lap behind.
        def pass_turn() -> None:
            cute.arch.barrier_arrive(
                barrier_id=_TURN_BARRIER + (group ^ 1), number_of_threads=_GROUPS * WARPGROUP
            )

        if pingpong:
            with when(group == 1):
                cursor.skip(steps)
                pass_turn()

        for tile in self.scheduler.tiles(group, _GROUPS) if pingpong else self.scheduler.tiles():
            self.epilogue.begin_tile(tile, offsets)
            if pingpong:
                cute.arch.barrier(
                    barrier_id=_TURN_BARRIER + group, number_of_threads=_GROUPS * WARPGROUP
                )
            in_flight = Variable(ring.await_full(cursor))
            accumulators.multiply(in_flight.get(), first=True)
            for _ in loop(1, steps):
                stage = ring.await_full(cursor)
                accumulators.multiply(stage, first=False)
                warpgroup.wait_group(1)
                ring.release(in_flight.get())
                in_flight.set(stage)
            if pingpong:
                pass_turn()
                cursor.skip(steps)
            warpgroup.wait_group(0)
            ring.release(in_flight.get())
            self.epilogue.run(accumulators.read)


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
        block=((_GROUPS + 1) * WARPGROUP, 1, 1),
        cluster=(kernel.scheduler.blocks, 1, 1) if kernel.scheduler.blocks > 1 else None,
        smem=kernel.gemm.shared_bytes,
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )
