"""The attention skeleton. A program takes a tile of queries, and walks the keys that they see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.backends.costs.gemm import LAUNCH
from fusewright.backends.triton import toolchain
from fusewright.backends.triton.attention.emitter import attention_source
from fusewright.backends.triton.attention.schedule import AttentionModel, declines, variants
from fusewright.backends.triton.module import require_types
from fusewright.ir.backend import CostModel, Template
from fusewright.ir.kernels import AttentionKernel, Variant
from fusewright.ir.regions import Extents


class AttentionTemplate(Template[AttentionKernel]):
    def declines(self) -> str | None:
        return declines(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        require_types(self.kernel, self.target)
        return variants(self.kernel, self.target, few=toolchain.wants_large_tiles())

    def cost_model(self) -> CostModel:
        return AttentionModel(self.kernel, self.target)

    def splits(self) -> Sequence[int]:
        return 4, 16

    def split_overhead(self, at: Extents) -> Any:
        return LAUNCH

    def emit(self, variant: Variant) -> str:
        return attention_source(self.kernel, variant)
