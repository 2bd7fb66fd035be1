"""Hopper's mainloops: one warpgroup's share of a tile, in strips of 64 rows of accumulators."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    ceil_div,
    loop,
    split,
    when,
)
from fusewright.backends.cute.device.epilogue import Fragment
from fusewright.backends.cute.device.loader import Side
from fusewright.backends.cute.device.mainloop import STEP_BYTES, Mainloop
from fusewright.backends.cute.device.tma import element_type
from fusewright.ir.dtypes import FP8, I8

STRIP = 64
FRAGMENT = Fragment(lanes_per_row=4, rows_per_thread=2, run=2)

_MOST_ACCUMULATORS = 192
"""A thread's registers for the totals and for the piece in flight."""


def _instruction(left: Side, right: Side, width: int) -> Any:
    modes = {"k": OperandMajorMode.K, "mn": OperandMajorMode.MN}
    shape = STRIP, width, STEP_BYTES // left.dtype.size
    rest = shape, warpgroup.OperandSource.SMEM, modes[left.major], modes[right.major]
    a, b = element_type(left.dtype), element_type(right.dtype)
    if left.dtype == I8:
        return warpgroup.MmaI8Op(a, b, Int32, *rest)
    if left.dtype in FP8:
        return warpgroup.MmaF8Op(a, b, Float32, *rest)
    return warpgroup.MmaF16BF16Op(a, Float32, *rest)


def _index(strip: int, row: int, column: int) -> tuple[int, int, int]:
    """Of one of a thread's rows and columns among its registers."""
    run, within = divmod(column, FRAGMENT.run)
    return 4 * run + 2 * row + within, strip, 0


class _Product:
    """Registers that the tensor cores fill, from `rows` of one side and `width` of the other."""

    def __init__(self, left: Side, right: Side, rows: int, width: int) -> None:
        self.left, self.right, self.rows, self.width = left, right, rows, width
        self.op = _instruction(left, right, width)
        shape = cute.make_tiled_mma(self.op).partition_shape_C((rows, width))
        self.registers = cute.make_rmem_tensor(shape, Int32 if left.dtype == I8 else Float32)

    def operands(self, first_row: Value, first_col: int) -> tuple[Any, Any]:
        mma = cute.make_tiled_mma(self.op)
        a = mma.get_slice(0).partition_A(self.left.staged(first_row, self.rows))
        b = mma.get_slice(0).partition_B(self.right.staged(first_col, self.width))
        return mma.make_fragment_A(a), mma.make_fragment_B(b)

    def multiply(self, operands: tuple[Any, Any], stage: Value, *, first: bool) -> None:
        """Start the MMAs of one stage. The very first overwrites, which saves zeroing."""
        mma, (a, b) = cute.make_tiled_mma(self.op), operands
        gemm = self.left.gemm
        if gemm.schedule.threaded:
            # What threads wrote has only now landed, and the tensor cores read by another path.
            cute.arch.fence_proxy("async.shared", space="cta")
        warpgroup.fence()
        depth = (first and gemm.remainder) or gemm.tile_depth
        for k in range(ceil_div(depth * self.left.dtype.size, STEP_BYTES)):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not first)
            at = (None, None, k, stage)
            cute.gemm(mma, self.registers, a[at], b[at], self.registers)
        warpgroup.commit_group()


class _Warpgroup(Mainloop):
    """Its strips start at `first_row`."""

    fragment, pitch = FRAGMENT, STRIP

    def __init__(self, left: Side, right: Side, first_row: Value, strips: int) -> None:
        super().__init__(left, right, strips)
        self.first_row = first_row
        self.warp = split(cute.arch.make_warp_uniform(cute.arch.warp_idx()), WARPGROUP // WARP)[1]

    def strip_row(self, strip: int) -> Value:
        return self.first_row + strip * STRIP + self.warp * FRAGMENT.height


class Accumulating(_Warpgroup):
    """The tensor cores keep the sums, and one stage's MMAs are always in flight."""

    def __init__(self, left: Side, right: Side, first_row: Value, strips: int) -> None:
        super().__init__(left, right, first_row, strips)
        self.product = _Product(left, right, strips * STRIP, right.extent)
        self.operands = self.product.operands(first_row, 0)

    def run(self, ring: Ring, cursor: Cursor, steps: Value, issued: Callable[[], None]) -> None:
        in_flight = Variable(ring.await_full(cursor))
        self.product.multiply(self.operands, in_flight.get(), first=True)
        for _ in loop(1, steps):
            stage = ring.await_full(cursor)
            self.product.multiply(self.operands, stage, first=False)
            warpgroup.wait_group(1)
            ring.release(in_flight.get())
            in_flight.set(stage)
        issued()
        warpgroup.wait_group(0)
        ring.release(in_flight.get())

    def at(self, strip: int, row: int, column: int) -> Value:
        return self.product.registers[_index(strip, row, column)]


class Promoting(_Warpgroup):
    """Each stage's products are scaled and added in fp32, a piece of the tile at a time.

    While one warpgroup does that, the other has the tensor cores.
    """

    def __init__(self, left: Side, right: Side, first_row: Value, strips: int) -> None:
        super().__init__(left, right, first_row, strips)
        whole = (strips + 1) * right.extent // 2 <= _MOST_ACCUMULATORS
        self.piece = _Product(left, right, STRIP, right.extent // (1 if whole else 2))
        self.pieces = {
            (strip, first): self.piece.operands(first_row + strip * STRIP, first)
            for strip in range(strips)
            for first in range(0, right.extent, self.piece.width)
        }
        self.totals = cute.make_rmem_tensor((right.extent // 2, strips, 1), Float32)

    def run(self, ring: Ring, cursor: Cursor, steps: Value, issued: Callable[[], None]) -> None:
        self.totals.fill(0.0)
        count = self.piece.width // FRAGMENT.lanes_per_row
        places = list(itertools.product(range(count), range(FRAGMENT.rows_per_thread)))
        upcoming = Variable(ring.await_full(cursor))
        for step in loop(0, steps):
            stage = upcoming.get()
            scales = self.scales(stage)
            for number, ((strip, first), operands) in enumerate(self.pieces.items(), start=1):
                self.piece.multiply(operands, stage, first=True)
                start = first // FRAGMENT.lanes_per_row
                wanted = [scales(strip, row, start + column) for column, row in places]
                if number == len(self.pieces):
                    # Between here and the next MMA, only the additions are not hidden.
                    with when(step + 1 < steps):
                        upcoming.set(ring.await_full(cursor))
                warpgroup.wait_group(0)
                if number == len(self.pieces):
                    cute.arch.sync_warp()
                    ring.release(stage)
                for (column, row), factor in zip(places, wanted, strict=True):
                    term = Float32(self.piece.registers[_index(0, row, column)])
                    at = _index(strip, row, start + column)
                    self.totals[at] = ops.fma(term, factor, self.totals[at])
        issued()

    def at(self, strip: int, row: int, column: int) -> Value:
        return self.totals[_index(strip, row, column)]
