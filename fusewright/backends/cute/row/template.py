"""The template of the row skeleton."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import rows
from fusewright.backends.costs import h100
from fusewright.backends.cute.row.cost import LeadingAxisModel
from fusewright.backends.cute.row.emitter import RowModule
from fusewright.backends.cute.row.estimate import RowEstimator
from fusewright.backends.cute.row.variants import reduces_leading_axis, row_variants
from fusewright.ir.backend import CostModel, Estimator
from fusewright.ir.kernels import Variant


class RowTemplate(rows.RowTemplate):
    def candidates(self) -> Sequence[Variant]:
        return list(row_variants(self.kernel, self.target))

    def cost_model(self) -> CostModel:
        if reduces_leading_axis(self.kernel):
            return LeadingAxisModel(self.kernel, self.target)
        return super().cost_model()

    def estimator(self) -> Estimator | None:
        return RowEstimator(self.kernel) if self.target == h100.TARGET else None

    def emit(self, variant: Variant) -> str:
        return RowModule(self.kernel, variant, self.target).text()
