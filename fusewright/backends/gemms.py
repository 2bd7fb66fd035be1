"""The base of GEMM templates that have no clusters and no cost model of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.backends.costs import splits
from fusewright.backends.costs.gemm import GemmModel
from fusewright.backends.hardware import STAGE_K_BYTES, VECTOR_BYTES
from fusewright.ir.backend import CostModel, Template
from fusewright.ir.kernels import GemmKernel
from fusewright.ir.regions import Extents

_MOST_RANGES = 8
_FEWEST_STAGES_IN_A_RANGE = 8


class GemmTemplate(Template[GemmKernel]):
    def cost_model(self) -> CostModel:
        return GemmModel(self.kernel, self.target)

    def splits(self) -> Sequence[int]:
        """The numbers of ranges of K that leave each aligned, with enough stages to pipeline."""
        length = self.kernel.k_extent * self.kernel.operand_dtype.size
        if not isinstance(length, int):
            return []
        aligned = (n for n in range(2, _MOST_RANGES + 1) if length % (n * VECTOR_BYTES) == 0)
        return [n for n in aligned if length // n >= _FEWEST_STAGES_IN_A_RANGE * STAGE_K_BYTES]

    def split_overhead(self, at: Extents) -> Any:
        return splits.of_gemm(at, self.kernel.parts, self.target)
