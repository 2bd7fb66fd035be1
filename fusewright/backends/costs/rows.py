"""The cycles of a row kernel's variants."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import (
    Axes,
    Reduce,
    RowKernel,
    Variant,
    extent_of,
)
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import ceil_div, estimate, symbols
from fusewright.ir.target import Target

DRAM_BYTES_PER_CYCLE = 13
"""The bandwidth of DRAM, divided by the number of SMs."""
ONE_SM_SHARE = 3
"""One SM can pull this many times its share when the others are idle."""
LATENCY = 700
CLUSTER_LATENCY = 250
"""Cycles for the CTAs of a row to exchange one reduction's partials."""
SCALAR_ACCESS = 8
"""Instructions for an element that is not part of a vector."""
SCALAR_COST = 1.5
"""The markup on the bytes of a dense access without vectors."""
_IDLE_COST = 0.3
_CLUSTER_COST = {"registers": 0.05, "shared": 0.02, "global": 0.0}
HOLD_COST = {"registers": 1.0, "shared": 1.05, "global": 1.6}
_BUSY_WORK_PER_BYTE = 3
"""With more instructions a byte than this, a kernel gains from fewer, longer threads."""
_FP4_ROUNDING = 9
"""Instructions for each column, without a conversion in hardware."""
_BEST_SHARED_TRAFFIC = 1 << 17
"""Bytes in and out of one CTA. With more, too few CTAs fit an SM to hide each other's waits."""
_LONE_ROW_WIDTH = 1 << 22


class RowModel:
    """The time that the bytes take, plus that of one row from its first load to its last store."""

    least_gain = 0.02, 0.0

    def __init__(self, kernel: RowKernel, target: Target) -> None:
        self.kernel, self.sm_count = kernel, target.sm_count
        self.width, self.passes = estimate(extent_of(kernel.cols)), len(kernel.row_reductions)
        if not kernel.rows and symbols(extent_of(kernel.cols)):
            self.width = _LONE_ROW_WIDTH
        self.reductions = len(kernel.find(Reduce))
        self.loops = dict.fromkeys(node.over for node in kernel.inner_loops)
        self.work = sum(1 / kernel.columns_sharing(node) for node in kernel.body)
        if not target.converts_fp4:
            self.work += _FP4_ROUNDING * sum(node.op == "pack_e2m1" for node in kernel.body)
        self._known: dict[Hashable, tuple[float, list[float]]] = {}

    def _bytes_per_column(self, vectors: Sequence[bool], loop: Axes, transposed: bool) -> float:
        """The bytes that vary with both the row and `loop`, marked up where they lack vectors."""
        kernel, total = self.kernel, 0.0
        for op, vectorised in zip(kernel.accesses, vectors, strict=True):
            access = op.access
            if access.among(loop) and (access.among(kernel.rows) or not kernel.rows):
                moved = op.dtype.size / (kernel.columns_sharing(op) if loop == kernel.cols else 1)
                along = access.among(kernel.rows if transposed else loop)
                dense = access.stride(along[-1:]) in (0, 1)
                total += moved * (1 if vectorised else SCALAR_COST if dense else 8)
        return total

    def instructions(self, variant: Variant) -> float:
        """The instructions for each column."""
        ops = zip(self.kernel.accesses, variant.layouts, strict=True)
        return self.work + sum(
            SCALAR_ACCESS / self.kernel.columns_sharing(op) for op, layout in ops if not layout
        )

    def combining(self, schedule: RowSchedule) -> int:
        """The cycles in which a row's threads combine their partials."""
        across_ctas = self.passes * CLUSTER_LATENCY if schedule.ctas_per_row > 1 else 0
        return self.reductions * 30 * schedule.threads_per_row.bit_length() + across_ctas

    def _per_column(self, variant: Variant, transposed: bool) -> tuple[float, list[float]]:
        """Instructions, and the bytes along the columns and then along each other loop."""
        kernel, vectors = self.kernel, tuple(map(bool, variant.layouts))
        if (vectors, transposed) not in self._known:
            moved = [
                self._bytes_per_column(vectors, x, transposed) for x in (kernel.cols, *self.loops)
            ]
            self._known[vectors, transposed] = self.instructions(variant), moved
        return self._known[vectors, transposed]

    def _markup(self, schedule: RowSchedule, steps: int, work: float, each: float) -> float:
        """The cost of each departure from a CTA's best shape, as measured on long runs of rows."""
        threads, cluster = schedule.threads_per_row, schedule.ctas_per_row
        in_hand, staged = schedule.chunk * schedule.unroll, schedule.hold == "shared"
        best_in_hand = 32 if work > _BUSY_WORK_PER_BYTE * each else 16
        markup = HOLD_COST[schedule.hold] if self.passes else 1
        markup *= 1 + 0.03 * abs(
            math.log2(in_hand * steps / 64 if staged else in_hand / best_in_hand)
        )
        crowd = max(0, math.log2(threads / (512 if staged else 256)))
        markup *= 1 + 0.08 * crowd + _CLUSTER_COST[schedule.hold] * math.log2(cluster)
        if staged:
            markup *= 1 + 0.1 * max(
                0, math.log2(self.width * each / cluster / _BEST_SHARED_TRAFFIC)
            )
        narrow = threads * schedule.chunk * each < min(128, self.width * each)
        return markup * (2 if narrow and not schedule.transposed else 1)

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        rows = Cell(32, 32), Cell(256, 90), Cell(None, 8192)
        return {name: rows if name == "m" else [Cell(None, self.width)] for name in dynamic}

    def order_of_sums(self, variant: Variant) -> Hashable:
        return variant

    def cycles(self, variant: Variant, at: Extents) -> Any:
        schedule, width = variant.schedule, self.width
        assert isinstance(schedule, RowSchedule)
        threads, cluster = schedule.threads_per_row, schedule.ctas_per_row
        in_hand = schedule.chunk * schedule.unroll
        batches = ceil_div(width, in_hand * threads * cluster)
        groups, steps = (cluster, batches) if self.passes else (batches, 1)

        work, (each, *others) = self._per_column(variant, schedule.transposed)
        idle = groups * steps * in_hand * threads / max(width, 1)
        traffic = width * each * (1 + _IDLE_COST * (idle - 1))
        waits = self.passes + 1 if schedule.hold == "global" else 1
        # An SM's schedulers are busy from 256 threads on, and a cluster brings more SMs.
        issuing = in_hand * work * max(1 / cluster, threads / 256)
        latency = steps * (LATENCY * waits + issuing) + (0 if any(variant.layouts) else LATENCY)
        for loop, moved in zip(self.loops, others, strict=True):
            length = estimate(extent_of(loop), 64)
            traffic += length * moved
            latency += LATENCY * ceil_div(length, 4 * threads)
        latency += self.combining(schedule)
        traffic *= self._markup(schedule, steps, work, each)
        traffic += groups * threads * (2 + 2 * self.reductions)
        busy = np.minimum(
            self.sm_count, ONE_SM_SHARE * groups * ceil_div(at.m, schedule.rows_per_cta)
        )
        return at.m * traffic / (busy * DRAM_BYTES_PER_CYCLE) + latency
