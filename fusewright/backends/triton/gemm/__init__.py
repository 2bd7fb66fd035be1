"""The GEMM skeleton. A program takes one tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.backends import tiles
from fusewright.backends.costs import splits
from fusewright.backends.costs.gemm import GemmModel
from fusewright.backends.triton import toolchain
from fusewright.backends.triton.gemm.emitter import gemm_source
from fusewright.backends.triton.gemm.schedule import gemm_variants
from fusewright.backends.triton.module import require_types
from fusewright.ir.backend import CostModel, Template
from fusewright.ir.kernels import GemmKernel, Variant
from fusewright.ir.regions import Extents


class GemmTemplate(Template[GemmKernel]):
    def declines(self) -> str | None:
        return tiles.declines_segmented_b(self.kernel) or tiles.declines_epilogue(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        require_types(self.kernel, self.target)
        return gemm_variants(self.kernel, self.target, large=toolchain.wants_large_tiles())

    def splits(self) -> Sequence[int]:
        return tiles.k_splits(self.kernel)

    def split_overhead(self, at: Extents) -> Any:
        return splits.of_gemm(at, self.kernel.parts, self.target)

    def cost_model(self) -> CostModel:
        return GemmModel(self.kernel, self.target)

    def emit(self, variant: Variant) -> str:
        return gemm_source(self.kernel, variant)
