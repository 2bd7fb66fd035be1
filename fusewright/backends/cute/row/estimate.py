"""The time of one launch of the row skeleton on an H100.

`RowModel` only ranks a kernel's variants, before any symbolic width is known, so it leaves out
what they have in common. This takes its rates to the sizes of one call. The time is that of the
slowest of three things: the sectors that warps move, the instructions that they issue, and their
waits for memory and for each other.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.backends.costs import h100, rows
from fusewright.backends.costs.gemm import smooth_max
from fusewright.backends.cute.row.variants import is_persistent
from fusewright.backends.hardware import WARP, ceil_div
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Layout,
    Load,
    MemoryOp,
    Reduce,
    RowKernel,
    Variant,
    extent_of,
    reachable,
)

_SECTOR = 32
"""The fewest bytes that move between an SM and the L2."""
_LANES_PER_CYCLE = 4 * WARP
_RESIDENT_THREADS = 1024
"""The threads on one SM, at 64 registers each."""
_SETUP, _PER_REDUCTION = 30, 12
"""Instructions in which a thread finds its row, and in which it shares one partial."""
_LOOP_UNROLL = 4
_FAR_COLUMNS, _FAR_ROWS = 1 << 36, 1 << 53
"""Strides that keep the gathered elements of one warp apart, and their offsets in 64 bits."""
_SMS = h100.TARGET.sm_count


class _Launch:
    """One variant at the sizes of one call."""

    def __init__(self, kernel: RowKernel, variant: Variant, symbols: Mapping[str, int]) -> None:
        assert isinstance(variant.schedule, RowSchedule)
        self.kernel, self.variant, self.symbols = kernel, variant, symbols
        self.schedule = schedule = variant.schedule
        self.model = rows.RowModel(kernel, h100.TARGET)
        self.in_hand = schedule.chunk * schedule.unroll
        at_once = self.in_hand * schedule.threads_per_row * schedule.ctas_per_row
        batches = ceil_div(self.length(kernel.cols), at_once)
        parts, self.steps = (schedule.ctas_per_row, batches) if self.model.passes else (batches, 1)
        self.ctas = parts * ceil_div(self.length(kernel.rows), schedule.rows_per_cta)
        self.threads = self.ctas * schedule.threads_per_row * schedule.rows_per_cta
        self.waves = max(1, self.threads / (_SMS * _RESIDENT_THREADS))
        writes_columns = any(kernel.varies_along(store, kernel.cols) for store in kernel.stores)
        self.reads = max(1, self.model.passes + writes_columns) if schedule.hold == "global" else 1
        """How often the row is read."""

    def length(self, axes: Axes) -> int:
        return max(1, sizes.evaluate(extent_of(axes), self.symbols))

    def _offsets(self, op: MemoryOp, axes: Axes, flat: NDArray[Any], far: int) -> NDArray[Any]:
        """The elements that `op` has moved on by, at those flat coordinates along `axes`.

        The positions of a gather or a scatter are taken to be `far` from each other.
        """
        offsets, inside = np.zeros_like(flat), 1
        flat = np.minimum(flat, self.length(axes) - 1)
        for axis in reversed(axes):
            stride = sizes.evaluate(sizes.coefficient(op.access.offset, axis.name), self.symbols)
            if any(self.kernel.varies_along(position, (axis,)) for position in op.positions):
                stride += inside * far
            offsets += flat // inside % self.length((axis,)) * stride
            if (inside := inside * self.length((axis,))) > flat.max():
                break
        return offsets

    def _waste(self, op: MemoryOp, vectors: Layout | None) -> float:
        """The bytes of the sectors that the first warp touches, over the bytes that it wants.

        All the loads of a batch share sectors in the L1. Each store goes to the L2 by itself.
        """
        kernel, schedule, lanes = self.kernel, self.schedule, np.arange(WARP)[:, None]
        if schedule.transposed:
            member, row = np.divmod(lanes, schedule.rows_per_cta)
        else:
            row, member = np.divmod(lanes, schedule.threads_per_row)
        loop = next((over for over in self.model.loops if kernel.varies_along(op, over)), None)
        chunk, unroll = (1, _LOOP_UNROLL) if loop else (schedule.chunk, schedule.unroll)
        count = chunk * unroll if isinstance(op, Load) else chunk if vectors else 1
        turn, within = np.divmod(np.arange(count), chunk)
        column = (member + turn * schedule.threads_per_row) * chunk + within
        offsets = self._offsets(op, kernel.rows, row, _FAR_ROWS)
        offsets = offsets + self._offsets(op, loop or kernel.cols, column, _FAR_COLUMNS)
        wanted = np.unique(offsets) * op.dtype.size
        return len(np.unique(wanted // _SECTOR)) * _SECTOR / (len(wanted) * op.dtype.size)

    def moving(self) -> float:
        traffic = 0.0
        for op, vectors in zip(self.kernel.accesses, self.variant.layouts, strict=True):
            markup = max(self._waste(op, vectors), 1 if vectors else rows.SCALAR_COST)
            if self.reads > 1 and isinstance(op, Load):
                markup *= rows.HOLD_COST["global"]
            traffic += markup * op.dtype.size * self.kernel.elements_reached(op, self.symbols)
        return traffic / (rows.DRAM_BYTES_PER_CYCLE * min(_SMS, rows.ONE_SM_SHARE * self.ctas))

    def _turns(self, loop: Reduce) -> float:
        """The terms that a thread takes in each wave. A loop that all rows share runs in one."""
        terms = ceil_div(self.length(loop.over), self.schedule.threads_per_row)
        shared = is_persistent(self.kernel) and not self.kernel.varies[loop]
        return terms / self.waves if shared else terms

    def issuing(self) -> float:
        """Threads beyond the end of a row repeat its last chunk, and so cost as much as others."""
        each = self.steps * self.in_hand * self.model.instructions(self.variant)
        for loop in self.kernel.inner_loops:
            each += self._turns(loop) * (len(reachable([loop])) + rows.SCALAR_ACCESS)
        each += _SETUP + _PER_REDUCTION * self.model.reductions
        return self.threads * each / (_LANES_PER_CYCLE * min(_SMS, self.ctas))

    def waiting(self) -> float:
        loops = sum(self._turns(loop) for loop in self.kernel.inner_loops) / _LOOP_UNROLL
        loads = self.steps * self.reads if self.schedule.hold == "global" else 1
        if any(load.indirect for load in self.kernel.loads):
            loads *= 2
        return self.waves * (rows.LATENCY * (loads + loops) + self.model.combining(self.schedule))


class RowEstimator:
    card = h100.CARD

    def __init__(self, kernel: RowKernel) -> None:
        self.kernel = kernel

    def seconds(self, variant: Variant, symbols: Mapping[str, int]) -> float:
        launch = _Launch(self.kernel, variant, symbols)
        cycles: float = smooth_max(launch.moving(), launch.issuing(), launch.waiting())
        return h100.LAUNCH_SECONDS + cycles / h100.HERTZ

    def floor(self, symbols: Mapping[str, int]) -> float:
        return h100.floor(self.kernel.bytes_moved(symbols))
