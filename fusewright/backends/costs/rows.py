"""The cycles of a row kernel's variants."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.ir.backend import Cell
from fusewright.ir.chunks import level, row_reductions
from fusewright.ir.program import (
    Axes,
    Kernel,
    RowSchedule,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import ceil_div, estimate, symbols
from fusewright.ir.target import Target

DRAM_BYTES_PER_CYCLE = 13
"""For each SM."""
_ONE_SM_SHARE = 3
"""How many times that an SM can pull when the others are idle."""
_LATENCY = 700
_CLUSTER_LATENCY = 250
"""For the blocks of a row to exchange one reduction's partials."""
_IDLE_COST = 0.3
_CLUSTER_COST = {"registers": 0.05, "shared": 0.02, "global": 0.0}
_HOLD_COST = {"registers": 1.0, "shared": 1.05, "global": 1.6}
_BUSY_WORK_PER_BYTE = 3
"""Above this a kernel is short of instruction slots, and gains from fewer, longer threads."""
_FP4_ROUNDING = 9
"""Instructions for each column, without a conversion in hardware."""
_BEST_SHARED_TRAFFIC = 1 << 17
"""Bytes in and out of one block. With more, too few blocks fit an SM to hide each other's waits."""
_LONE_ROW_WIDTH = 1 << 22


class RowModel:
    """The time that the bytes take, plus that of one row from its first load to its last store."""

    least_gain = 0.02, 0.0

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.sm_count = kernel, target.sm_count
        self.width, self.passes = estimate(extent_of(kernel.cols)), len(row_reductions(kernel))
        if not kernel.rows and symbols(extent_of(kernel.cols)):
            self.width = _LONE_ROW_WIDTH
        reductions = kernel.find("reduce")
        self.reductions = len(reductions)
        self.loops = {
            n.attrs["over"]: None for n in reductions if n.attrs["over"][0] not in kernel.cols
        }
        self.work = sum(1 / level(kernel, node) for node in kernel.body)
        self.work += _FP4_ROUNDING * len(kernel.find("pack_e2m1")) * (not target.converts_fp4)
        self._known: dict[Hashable, tuple[float, list[float]]] = {}

    def _bytes_per_column(self, packed: Sequence[bool], loop: Axes, transposed: bool) -> float:
        """Of what varies with both the row and `loop`, marked up where it is taken piecemeal."""
        kernel, total = self.kernel, 0.0
        for edge, in_bulk in zip(kernel.edges, packed, strict=True):
            access = access_of(edge)
            if access.among(loop) and (access.among(kernel.rows) or not kernel.rows):
                moved = edge.dtype.size / (level(kernel, edge) if loop == kernel.cols else 1)
                along = access.among(kernel.rows if transposed else loop)
                total += moved * (
                    1 if in_bulk else 1.5 if access.stride(along[-1:]) in (0, 1) else 8
                )
        return total

    def _per_column(self, variant: Variant, transposed: bool) -> tuple[float, list[float]]:
        """Instructions, and the bytes along the columns and then along each other loop."""
        kernel, packed = self.kernel, tuple(map(bool, variant.packings))
        if (packed, transposed) not in self._known:
            edges = zip(kernel.edges, packed, strict=True)
            work = self.work + sum(
                8 / level(kernel, edge) for edge, in_bulk in edges if not in_bulk
            )
            moved = [
                self._bytes_per_column(packed, x, transposed) for x in (kernel.cols, *self.loops)
            ]
            self._known[packed, transposed] = work, moved
        return self._known[packed, transposed]

    def _markup(self, schedule: RowSchedule, steps: int, work: float, each: float) -> float:
        """Measured on long runs of rows: what each departure from a block's best shape costs."""
        threads, cluster = schedule.threads_per_row, schedule.blocks_per_row
        in_hand, staged = schedule.chunk * schedule.unroll, schedule.hold == "shared"
        best_in_hand = 32 if work > _BUSY_WORK_PER_BYTE * each else 16
        markup = _HOLD_COST[schedule.hold] if self.passes else 1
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
        threads, cluster = schedule.threads_per_row, schedule.blocks_per_row
        in_hand = schedule.chunk * schedule.unroll
        batches = ceil_div(width, in_hand * threads * cluster)
        teams, steps = (cluster, batches) if self.passes else (batches, 1)

        work, (each, *others) = self._per_column(variant, schedule.transposed)
        idle = teams * steps * in_hand * threads / max(width, 1)
        traffic = width * each * (1 + _IDLE_COST * (idle - 1))
        waits = self.passes + 1 if schedule.hold == "global" else 1
        # An SM's schedulers are busy from 256 threads on, and a cluster brings more SMs.
        issuing = in_hand * work * max(1 / cluster, threads / 256)
        latency = steps * (_LATENCY * waits + issuing) + _LATENCY * (not any(variant.packings))
        for loop, moved in zip(self.loops, others, strict=True):
            length = estimate(extent_of(loop), 64)
            traffic += length * moved
            latency += _LATENCY * ceil_div(length, 4 * threads)
        latency += self.reductions * 30 * threads.bit_length()
        latency += self.passes * _CLUSTER_LATENCY * (cluster > 1)
        traffic *= self._markup(schedule, steps, work, each)
        traffic += teams * threads * (2 + 2 * self.reductions)
        busy = np.minimum(
            self.sm_count, _ONE_SM_SHARE * teams * ceil_div(at.m, schedule.rows_per_block)
        )
        return at.m * traffic / (busy * DRAM_BYTES_PER_CYCLE) + latency
