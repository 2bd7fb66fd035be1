"""The cycles of a GEMM's variants on SM100: Hopper's model, with rates from the data sheets."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fusewright.backends.cute.gemm.cost import OCTAVES, HopperModel
from fusewright.backends.cute.gemm.schedule import Schedule
from fusewright.backends.cute.gemm.sm100_resources import TENSOR_LANES
from fusewright.backends.cute.gemm.timing import Geometry, Rates
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import (
    Variant,
)
from fusewright.ir.regions import Extents

_CYCLES_PER_COLUMN = 2
"""The cycles for a stage of 128 rows of any type, at 8,192 products of bytes in a cycle."""
_PROMOTION = 200
"""Cycles that each stage waits for its accumulator."""
_SCALE_WORDS_PER_CYCLE = 3
"""The rate of threads that load block scales line by line."""


class Sm100Model(HopperModel):
    least_gain = 0.05, 700.0
    rates = replace(Rates(), dram_byte=Rates().dram_byte / 2)

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        """Rates that were never measured do not justify finer ranges than octaves."""
        return {**super().cells(dynamic), **dict.fromkeys(dynamic[:1], OCTAVES)}

    def order_of_sums(self, variant: Variant) -> Hashable:
        """No run has shown that these tensor cores add alike for any tile."""
        return variant

    def _scale_words(self, schedule: Schedule) -> int:
        """The words of scales in a stage that do not come in whole swizzled chunks."""
        apart = {
            "a": self.grouped or schedule.swap_ab,
            "b": self.parts > 1 and schedule.cluster[0] > 1,
        }
        words = 0
        for scales in (scales for scales in self.kernel.products[0].scales if scales.codes):
            lines = schedule.tile[0 if scales.side == "a" else 1]
            each = lines if scales.side == "a" else lines // self.parts
            if apart[scales.side] or each % TENSOR_LANES or not scales.swizzled:
                words += lines * 32 // scales.block[1]
        return words

    def geometry(self, variant: Variant, at: Extents) -> Geometry:
        """One thread issues each MMA for the whole tile, and a pair of CTAs each load half of B."""
        schedule, hopper = variant.schedule, super().geometry(variant, at)
        assert isinstance(schedule, Schedule)
        mma = _CYCLES_PER_COLUMN * schedule.tile[0] * schedule.tile[1] / TENSOR_LANES
        return replace(
            hopper,
            piece=max(
                mma + (_PROMOTION if self.resources.promotes else 0),
                sum(schedule.tile) / schedule.cluster[0],
            ),
            pieces=1,
            warpgroups=1,
            promotes=False,
            by_threads=max(hopper.by_threads, self._scale_words(schedule) / _SCALE_WORDS_PER_CYCLE),
            lines=hopper.l2_lines,
            paired_lines=0,
            shares_b=False,
            overlaps=not (schedule.swap_ab or self.resources.promotes),
        )
