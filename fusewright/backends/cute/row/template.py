"""The template of the row skeleton."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.backends import rows
from fusewright.backends.costs import h100
from fusewright.backends.cute.row.cost import LeadingAxisModel
from fusewright.backends.cute.row.emitter import RowModule
from fusewright.backends.cute.row.estimate import RowEstimator
from fusewright.backends.cute.row.variants import reduces_leading_axis, row_variants
from fusewright.backends.hardware import WARP, ceil_div
from fusewright.ir.backend import CostModel, Estimator
from fusewright.ir.kernels import Variant
from fusewright.ir.regions import Extents

_RANGES = 32, 512


class RowTemplate(rows.RowTemplate):
    def candidates(self) -> Sequence[Variant]:
        return list(row_variants(self.kernel, self.target))

    def cost_model(self) -> CostModel:
        if reduces_leading_axis(self.kernel):
            return LeadingAxisModel(self.kernel, self.target)
        return super().cost_model()

    def splits(self) -> Sequence[int]:
        """A cluster has too few CTAs for a leading axis, which may be all of a large tensor."""
        return _RANGES if reduces_leading_axis(self.kernel) else ()

    def split_overhead(self, at: Extents) -> Any:
        """Coalesced loads along a leading axis need a warp of rows in each CTA."""
        return super().split_overhead(at._replace(m=ceil_div(at.m, WARP)))

    def estimator(self) -> Estimator | None:
        return RowEstimator(self.kernel) if self.target == h100.TARGET else None

    def emit(self, variant: Variant) -> str:
        return RowModule(self.kernel, variant, self.target).text()
