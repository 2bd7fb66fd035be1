"""How long a launch of the row skeleton takes, at known sizes.

`RowModel` ranks a kernel's variants without knowing a symbolic width, and leaves out what they have
in common. This takes its rates to any sizes. The time is that of the slowest of three things: the
sectors that warps move, the instructions that they issue, and their waits for memory and for each
other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fusewright.backends.costs import rows
from fusewright.backends.costs.gemm import smooth_max
from fusewright.backends.cute.row.sectors import LOOP_UNROLL, Sectors
from fusewright.backends.hardware import WARP, ceil_div
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axis,
    Load,
    MemoryOp,
    Reduce,
    RowKernel,
    Variant,
    extent_of,
    reachable,
)
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

_LANES_PER_CYCLE = 4 * WARP
_RESIDENT_THREADS = 1024
"""The threads on one SM, at 64 registers each."""
_SETUP, _PER_REDUCTION = 30, 12
"""Instructions in which a thread finds its row, and in which it shares one partial."""


class RowTiming:
    """`symbols` give the strides, and the lengths of loops that are not along the columns."""

    def __init__(self, kernel: RowKernel, target: Target, symbols: Mapping[str, int]) -> None:
        self.kernel, self.sm_count, self.symbols = kernel, target.sm_count, symbols
        self.model, self.sectors = rows.RowModel(kernel, target), Sectors(kernel, symbols)
        self.extents = Extents(self._count(kernel.rows), self._count(kernel.cols), 1, 1)

    def _count(self, axes: Iterable[Axis]) -> int:
        """An empty axis counts as one, so that sizes can be scaled from it."""
        return math.prod(max(1, sizes.evaluate(axis.extent, self.symbols)) for axis in axes)

    def bytes_of(self, op: MemoryOp, at: Extents) -> Any:
        """Those at `symbols`, scaled along each symbolic axis that `op` follows."""
        kernel, own = self.kernel, self.extents
        along = (axis for axis in kernel.axes if axis.name in kernel.varies[op])
        moved = float(op.dtype.size * self._count(along))
        for axes, scale in ((kernel.rows, at.m / own.m), (kernel.cols, at.n / own.n)):
            if kernel.varies_along(op, tuple(a for a in axes if sizes.symbols(a.extent))):
                moved = moved * scale
        return moved

    def cycles(self, variant: Variant, at: Extents) -> Any:
        launch = _Launch(self, variant, at)
        return smooth_max(launch.moving(), launch.issuing(), launch.waiting())


class _Launch:
    """One variant at extents that are numbers or NumPy arrays."""

    def __init__(self, timing: RowTiming, variant: Variant, at: Extents) -> None:
        assert isinstance(variant.schedule, RowSchedule)
        self.timing, self.variant, self.at = timing, variant, at
        self.kernel, self.model = kernel, model = timing.kernel, timing.model
        self.schedule = schedule = variant.schedule
        self.in_hand = schedule.chunk * schedule.unroll
        at_once = self.in_hand * schedule.threads_per_row * schedule.ctas_per_row
        batches: Any = np.ceil(at.n / at_once)
        self.steps: Any = batches if model.passes else 1
        parts = schedule.ctas_per_row if model.passes else batches
        self.ctas = parts * np.ceil(at.m / schedule.rows_per_cta)
        self.threads = self.ctas * schedule.threads_per_row * schedule.rows_per_cta
        self.waves = np.maximum(1, self.threads / (timing.sm_count * _RESIDENT_THREADS))
        writes_columns = any(kernel.varies_along(store, kernel.cols) for store in kernel.stores)
        self.reads = max(1, model.passes + writes_columns) if schedule.hold == "global" else 1
        """How often the row is read."""

    def moving(self) -> Any:
        timing, traffic = self.timing, 0.0
        for op, vectors in zip(self.kernel.accesses, self.variant.layouts, strict=True):
            waste = timing.sectors.waste(op, self.schedule, bool(vectors))
            markup = max(waste, 1 if vectors else rows.SCALAR_COST)
            if self.reads > 1 and isinstance(op, Load):
                markup *= rows.HOLD_COST["global"]
            traffic = traffic + markup * timing.bytes_of(op, self.at)
        pulling = np.minimum(timing.sm_count, rows.ONE_SM_SHARE * self.ctas)
        return traffic / (rows.DRAM_BYTES_PER_CYCLE * pulling)

    def _turns(self, loop: Reduce) -> Any:
        """The terms that a thread takes in each wave. A loop that all rows share runs in one."""
        length = sizes.evaluate(extent_of(loop.over), self.timing.symbols)
        terms = ceil_div(length, self.schedule.threads_per_row)
        return terms / self.waves if self.kernel.rows and not self.kernel.varies[loop] else terms

    def issuing(self) -> Any:
        """Threads beyond the end of a row repeat its last chunk, and so cost as much as others."""
        each = self.steps * self.in_hand * self.model.instructions(self.variant)
        for loop in self.kernel.inner_loops:
            each = each + self._turns(loop) * (len(reachable([loop])) + rows.SCALAR_ACCESS)
        each = each + _SETUP + _PER_REDUCTION * self.model.reductions
        busy = np.minimum(self.timing.sm_count, self.ctas)
        return self.threads * each / (_LANES_PER_CYCLE * busy)

    def waiting(self) -> Any:
        loops = sum(self._turns(loop) for loop in self.kernel.inner_loops) / LOOP_UNROLL
        loads = self.steps * self.reads if self.schedule.hold == "global" else 1
        if any(load.indirect for load in self.kernel.loads):
            loads = 2 * loads
        return self.waves * (rows.LATENCY * (loads + loops) + self.model.combining(self.schedule))
