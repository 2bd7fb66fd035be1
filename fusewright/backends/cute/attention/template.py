"""The template of the attention skeleton."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fusewright.backends import tiles
from fusewright.backends.costs import h100, splits
from fusewright.backends.cute.attention.cost import AttentionModel
from fusewright.backends.cute.attention.emitter import AttentionModule
from fusewright.backends.cute.attention.variants import FewQueries, Resources
from fusewright.backends.cute.gemm.estimate import GemmEstimator
from fusewright.ir.backend import CostModel, Estimator, Template
from fusewright.ir.kernels import AttentionKernel, Variant
from fusewright.ir.regions import Extents


class Sm90Attention(Template[AttentionKernel]):
    @cached_property
    def _resources(self) -> Resources:
        return Resources(self.kernel)

    def declines(self) -> str | None:
        kernel = self.kernel
        if why := tiles.declines_heads(kernel) or tiles.declines_fragments(
            kernel, tiles.WIDEST_HEAD
        ):
            return why
        if not any(self._resources.schedules(self.target)):
            return "the queries and keys of all its products do not fit in shared memory together"
        return None

    def candidates(self) -> Sequence[Variant]:
        return [
            *self._resources.variants(self.target),
            *FewQueries(self.kernel).variants(self.target),
        ]

    def cost_model(self) -> CostModel:
        return AttentionModel(self.kernel, self._resources.operands, self.target)

    def estimator(self) -> Estimator | None:
        return GemmEstimator(self.kernel, self.cost_model()) if self.target == h100.TARGET else None

    def splits(self) -> Sequence[int]:
        return 2, 4, 8, 16, 32, 64

    def split_overhead(self, at: Extents) -> Any:
        return splits.of_attention(at, self.target)

    def emit(self, variant: Variant) -> str:
        return AttentionModule(self.kernel, variant, self.target).text()
