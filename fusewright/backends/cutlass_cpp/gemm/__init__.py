"""The GEMM skeleton for SM120. Its device code is `include/fusewright/gemm.cuh`."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import gemms
from fusewright.backends.cutlass_cpp.gemm.emitter import gemm_source
from fusewright.backends.cutlass_cpp.gemm.schedule import Schedule, declines, gemm_variants
from fusewright.ir.kernels import PROLOGUES, Variant


class GemmTemplate(gemms.GemmTemplate):
    features = frozenset([PROLOGUES])

    def declines(self) -> str | None:
        return declines(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        return gemm_variants(self.kernel)

    def emit(self, variant: Variant) -> str:
        assert isinstance(variant.schedule, Schedule)
        return gemm_source(self.kernel, variant.schedule)
