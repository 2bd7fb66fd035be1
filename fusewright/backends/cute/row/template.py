"""The template of the row skeleton."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.backends import rows
from fusewright.backends.costs import h100
from fusewright.backends.costs.rows import RowModel
from fusewright.backends.cute.row.emitter import RowModule
from fusewright.backends.cute.row.variants import row_variants
from fusewright.ir import sizes
from fusewright.ir.backend import Estimator
from fusewright.ir.kernels import RowKernel, Variant

_WIDEST_WITH_TOTALS = 16384


class _RowEstimator:
    card = h100.CARD

    def __init__(self, kernel: RowKernel) -> None:
        self.kernel = kernel

    def seconds(self, variant: Variant, symbols: Mapping[str, int]) -> float:
        model = RowModel(self.kernel, h100.TARGET, symbols)
        return float(model.cycles(variant, model.work.extents)) / h100.HERTZ

    def floor(self, symbols: Mapping[str, int]) -> float:
        return h100.floor(self.kernel.bytes_moved(symbols))


class RowTemplate(rows.RowTemplate):
    reduces_columns = True

    def declines(self) -> str | None:
        kernel = self.kernel
        narrow = sizes.at_most(kernel.extents.n, _WIDEST_WITH_TOTALS)
        if kernel.column_reductions and not (narrow and any(row_variants(kernel, self.target))):
            return "its rows are too long for one CTA to keep a total of each column"
        return super().declines()

    def candidates(self) -> Sequence[Variant]:
        return list(row_variants(self.kernel, self.target))

    def estimator(self) -> Estimator | None:
        return _RowEstimator(self.kernel) if self.target == h100.TARGET else None

    def emit(self, variant: Variant) -> str:
        return RowModule(self.kernel, variant, self.target).text()
