"""The GEMM skeleton for SM120. Its device code is `include/fusewright/gemm.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.backends import tiles
from fusewright.backends.costs import splits
from fusewright.backends.costs.gemm import GemmModel
from fusewright.backends.cutlass_cpp.gemm.emitter import gemm_source
from fusewright.backends.cutlass_cpp.gemm.schedule import Schedule, declines, gemm_variants
from fusewright.ir.backend import CostModel, Template
from fusewright.ir.kernels import GemmKernel, Variant
from fusewright.ir.regions import Extents


class GemmTemplate(Template[GemmKernel]):
    def declines(self) -> str | None:
        return declines(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        return gemm_variants(self.kernel)

    def splits(self) -> Sequence[int]:
        return tiles.k_splits(self.kernel)

    def split_overhead(self, at: Extents) -> Any:
        return splits.of_gemm(at, self.kernel.parts, self.target)

    def cost_model(self) -> CostModel:
        return GemmModel(self.kernel, self.target)

    def emit(self, variant: Variant) -> str:
        assert isinstance(variant.schedule, Schedule)
        return gemm_source(self.kernel, variant.schedule)
