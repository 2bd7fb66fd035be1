"""The templates of the GEMM skeleton, one for each architecture."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import tiles
from fusewright.backends.costs import h100
from fusewright.backends.cute.gemm.cost import HopperModel
from fusewright.backends.cute.gemm.emitter import GemmModule
from fusewright.backends.cute.gemm.estimate import GemmEstimator
from fusewright.backends.cute.gemm.prologues import declines_prologues
from fusewright.backends.cute.gemm.resources import Resources
from fusewright.backends.cute.gemm.sm100_cost import Sm100Model
from fusewright.backends.cute.gemm.sm100_emitter import Sm100Module, fp8_formats
from fusewright.backends.cute.gemm.variants import (
    declines_decoding,
    declines_mainloop,
    gemm_variants,
)
from fusewright.ir.backend import CostModel, Estimator, Template
from fusewright.ir.dtypes import I8
from fusewright.ir.errors import FusewrightError
from fusewright.ir.kernels import PROLOGUES, RAGGED_K, GemmKernel, Variant


class Sm90Gemm(Template[GemmKernel]):
    module: type[GemmModule] = GemmModule
    model: type[HopperModel] = HopperModel
    features = frozenset([PROLOGUES, RAGGED_K])

    def declines(self) -> str | None:
        kernel = self.kernel
        return (
            declines_mainloop(kernel)
            or tiles.declines_fragments(kernel, tiles.WIDEST_HEAD)
            or declines_prologues(kernel)
            or (declines_decoding(Resources(kernel), self.target) if kernel.prologues else None)
        )

    def candidates(self) -> Sequence[Variant]:
        return gemm_variants(self.module.resources_of(self.kernel), self.target)

    def cost_model(self) -> CostModel:
        return self.model(self.module.resources_of(self.kernel), self.target)

    def estimator(self) -> Estimator | None:
        return GemmEstimator(self.kernel, self.cost_model()) if self.target == h100.TARGET else None

    def emit(self, variant: Variant) -> str:
        return self.module(self.kernel, variant, self.target).text()


class Sm100Gemm(Sm90Gemm):
    module, model = Sm100Module, Sm100Model
    features = frozenset([RAGGED_K])

    def declines(self) -> str | None:
        return (
            tiles.declines_sum_of_products(self.kernel)
            or tiles.declines_segmented_b(self.kernel)
            or tiles.declines_fragments(self.kernel)
        )

    def candidates(self) -> Sequence[Variant]:
        if self.target.name == "sm103" and self.kernel.operand_dtype == I8:
            raise FusewrightError(
                "sm103 has no tcgen05 MMA for int8. Convert both operands to bfloat16, which holds "
                "them exactly."
            )
        return super().candidates()

    def constants(self) -> dict[str, int]:
        return fp8_formats(self.kernel)
