"""The row skeleton for SM120. Its device code is `include/fusewright/rows.cuh`."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import rows
from fusewright.backends.cutlass_cpp.row.emitter import row_source
from fusewright.backends.cutlass_cpp.row.schedule import row_variant
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir.kernels import Variant


class RowTemplate(rows.RowTemplate):
    def candidates(self) -> Sequence[Variant]:
        return [row_variant(self.kernel)]

    def splits(self) -> Sequence[int]:
        return rows.row_splits(self.kernel)

    def emit(self, variant: Variant) -> str:
        assert isinstance(variant.schedule, RowSchedule)
        return row_source(self.kernel, variant.schedule)
