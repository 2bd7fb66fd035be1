"""The GEMM skeleton. A program takes one tile."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import gemms
from fusewright.backends.triton import toolchain
from fusewright.backends.triton.gemm.emitter import gemm_source
from fusewright.backends.triton.gemm.schedule import declines, gemm_variants
from fusewright.backends.triton.module import require_types
from fusewright.ir.kernels import PROLOGUES, RAGGED_K, Variant


class GemmTemplate(gemms.GemmTemplate):
    features = frozenset([PROLOGUES, RAGGED_K])

    def declines(self) -> str | None:
        return declines(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        require_types(self.kernel, self.target)
        return gemm_variants(self.kernel, self.target, large=toolchain.wants_large_tiles())

    def emit(self, variant: Variant) -> str:
        return gemm_source(self.kernel, variant)
