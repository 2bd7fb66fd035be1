"""The cycles of an attention's variants on Hopper. Every query is taken to see every key."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.costs.gemm import (
    BYTE_MACS_PER_CYCLE,
    DRAM_BYTES_PER_CYCLE,
    LAUNCH,
    smooth_max,
)
from fusewright.backends.cute.attention.operands import Operands
from fusewright.backends.cute.attention.schedule import ELEMENT_BYTES, Schedule, padded
from fusewright.backends.cute.gemm.schedule import WGMMA_M
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import AttentionKernel, Variant
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

# These cycles are set by hand to match times on an H100. They are of its nominal clock.
_LATENCY, _LATENCY_FOR_A_KEY = 980, 7.3
"""One warpgroup's step, from its first MMA through its softmax to the next."""
_SCORES_PER_CYCLE = 10
_AT_THE_POWER_LIMIT = 1.25
_UNORDERED = 1.15
"""How much longer two CTAs of an SM take than two warpgroups that take turns."""
_WITH_IDLE_ROWS, _FOR_IDLE_ROWS = 1.35, 5000
"""A factor and cycles for tiles in which most rows, or a whole warpgroup, have no query."""
_COMPUTING, _COMPUTING_A_KEY, _COMPUTED_PER_CYCLE = 700, 18, 26
"""A step of a producer that computes keys or values."""
_TILE = {1: 2500, 2: 4000}
"""What a tile takes besides its steps, by the CTAs on an SM. One alone is persistent."""
_FEW_TILE, _FEW_TILE_FOR_A_FEATURE = 850, 10.8
_FEW_STEP, _FEW_ELEMENTS_PER_CYCLE = 580, 15
"""With few queries: a tile besides its steps, and a step, in a CTA that has an SM to itself."""
_FOR_ANOTHER_CTA = 0.33
"""The share by which each further such CTA on an SM slows the others."""
_BESIDES_STREAMING, _BETWEEN_WAVES = 4100, 1700
"""CTAs leave DRAM idle as they start and end. The next wave overlaps part of that."""
_MANY_QUERIES = 2048
_CELL_ENDS = {
    "m": (16, 32, 64, 128, *(step << n for n in range(7) for step in (192, 256))),
    "k": (128, 256, 512, 1024, 2048, 4096, 8192),
    "batch": (1, 2, 4, 8, 12, 16, 24, 33, 48, 66, 96, 132, 198, 264, 330, 396, 528, 660, 792, 1056),
}


class AttentionModel:
    least_gain = 0.08, 1500.0

    def __init__(self, kernel: AttentionKernel, operands: Operands, target: Target) -> None:
        self.ranges, self.sm_count = kernel.ranges, target.sm_count
        self.features = sum(padded(lines.width) for lines in operands.cache)
        self.computed = sum(lines.width for lines in operands.cache if not lines.stored)
        self.key_bytes = sum(lines.bytes_read for lines in operands.cache)

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        ends = {name: _CELL_ENDS[name] for name in dynamic}
        return {name: [*(Cell(n, n) for n in x), Cell(None, 4 * x[-1])] for name, x in ends.items()}

    def order_of_sums(self, variant: Variant) -> Hashable:
        assert isinstance(variant.schedule, Schedule)
        return variant.schedule.keys, variant.schedule.few_queries

    def _step(self, schedule: Schedule, ctas: Any) -> Any:
        """The cycles of a step while so many CTAs share the SM."""
        rows, keys = schedule.tile[0] * ctas, schedule.keys
        multiplying = rows * keys * self.features * ELEMENT_BYTES / BYTE_MACS_PER_CYCLE
        limits = [
            _LATENCY + _LATENCY_FOR_A_KEY * keys,
            _AT_THE_POWER_LIMIT * multiplying,
            rows * keys / _SCORES_PER_CYCLE,
        ]
        if self.computed:
            for_a_key = _COMPUTING_A_KEY + self.computed / _COMPUTED_PER_CYCLE
            limits.append(_COMPUTING + keys * for_a_key)
        return smooth_max(*limits) * np.where(ctas > 1, _UNORDERED, 1)

    def _working(self, schedule: Schedule, tiles: Any, steps: Any) -> Any:
        """The cycles in which an SM does so many tiles."""
        ctas = np.minimum(tiles, schedule.ctas_per_sm)
        if not schedule.few_queries:
            tile = _TILE[schedule.ctas_per_sm] + steps * self._step(schedule, ctas)
            return np.ceil(tiles / ctas) * tile
        step = _FEW_STEP + schedule.keys * self.features / _FEW_ELEMENTS_PER_CYCLE
        alone = _FEW_TILE + _FEW_TILE_FOR_A_FEATURE * self.features + steps * step
        return alone * (_FOR_ANOTHER_CTA * tiles + (1 - _FOR_ANOTHER_CTA) * np.ceil(tiles / ctas))

    def cycles(self, variant: Variant, at: Extents) -> Any:
        schedule = variant.schedule
        assert isinstance(schedule, Schedule)
        tiles = at.batch * np.ceil(at.m / schedule.tile[0])
        # In decoding the full waves wait for DRAM, and a nearly empty last one leaves it idle.
        wave = np.where(at.m <= schedule.tile[0], self.sm_count * schedule.ctas_per_sm, tiles)
        last = (tiles - 1) % wave + 1
        full = self._waves(schedule, np.maximum(tiles - last, 1), at) - _BETWEEN_WAVES
        return LAUNCH + np.where(tiles > last, full, 0) + self._waves(schedule, last, at)

    def _waves(self, schedule: Schedule, tiles: Any, at: Extents) -> Any:
        """The cycles in which the GPU does so many of the call's tiles."""
        keys, each = at.k / self.ranges, tiles / self.sm_count
        # A cell of many queries is too wide to know how full its last wave is.
        each = np.where((at.m > _MANY_QUERIES) & (each > 1), each + 0.5, np.ceil(each))
        working = self._working(schedule, each, np.ceil(keys / schedule.keys))
        idle = schedule.tile[0] - at.m >= (WGMMA_M if schedule.pingpong else WGMMA_M // 2)
        working = working * np.where(idle, _WITH_IDLE_ROWS, 1)
        heads = tiles / np.ceil(at.m / schedule.tile[0])
        streaming = heads * keys * self.key_bytes / (DRAM_BYTES_PER_CYCLE * self.sm_count)
        busy = smooth_max(working, _BESIDES_STREAMING + streaming, sharpness=8)
        return busy + np.where(idle, _FOR_IDLE_ROWS, 0)
