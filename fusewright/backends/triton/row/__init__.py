"""The row skeleton. A program takes a few rows: whole if a reduction ties them, or else in part."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import column_partials, rows
from fusewright.backends.triton import toolchain
from fusewright.backends.triton.module import require_types
from fusewright.backends.triton.row.emitter import row_source
from fusewright.backends.triton.row.schedule import row_variants
from fusewright.ir.kernels import Variant


class RowTemplate(rows.RowTemplate):
    reduces_columns = True

    def declines(self) -> str | None:
        return super().declines() or column_partials.refusal(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        require_types(self.kernel, self.target)
        return list(row_variants(self.kernel, self.target, large=toolchain.wants_large_tiles()))

    def emit(self, variant: Variant) -> str:
        return row_source(self.kernel, variant)
