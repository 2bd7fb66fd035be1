"""The cycles of a GEMM's variants on SM100: Hopper's model, with rates from the data sheets."""

from __future__ import annotations

from fusewright.ir.program import GemmSchedule, Kernel
from fusewright.ir.target import Target
from fusewright.passes.cost.gemm import GemmModel

_CYCLES_PER_COLUMN = 2
"""For a stage of 128 rows, whatever the type: 8,192 products of bytes in a cycle."""
_LANES = 128
_PROMOTION = 200
"""Cycles that each stage waits for its accumulator."""
_SCALE_WORDS_PER_CYCLE = 3
"""Of threads that bring block scales line by line."""


class Sm100Model(GemmModel):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.bandwidth *= 2
        scales = (x.attrs for x in kernel.find("dot")[0].operands)
        self.coded = {scale["role"]: scale for scale in scales if "codes" in scale}
        self.promotes = kernel.has_plain_scales

    def _overlaps(self, schedule: GemmSchedule) -> bool:
        return not (schedule.swapped or self.promotes)

    def _lines(self, schedule: GemmSchedule) -> int:
        return schedule.tile[0] + schedule.tile[1] // schedule.cluster[0]

    def _scale_words(self, schedule: GemmSchedule) -> int:
        """Those of a stage that do not come in whole chunks of the swizzled layout."""
        apart = {"a": self.grouped, "b": self.parts > 1 and schedule.cluster[0] > 1}
        words = 0
        for role, scale in self.coded.items():
            lines = schedule.tile[role == "b"]
            each = lines // self.parts if role == "b" else lines
            if apart[role] or each % _LANES or "swizzled" not in scale:
                words += lines * 32 // scale["block"][1]
        return words

    def _multiplying(self, schedule: GemmSchedule) -> float:
        """Shared memory gives the tensor cores one line in a cycle."""
        cycles = _CYCLES_PER_COLUMN * schedule.tile[0] * schedule.tile[1] / _LANES
        scales = self._scale_words(schedule) / _SCALE_WORDS_PER_CYCLE
        return max(cycles + _PROMOTION * self.promotes, self._lines(schedule), scales)
