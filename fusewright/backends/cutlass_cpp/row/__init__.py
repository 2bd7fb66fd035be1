"""The row skeleton for SM120. Its device code is `rows.cuh` and `transposed.cuh`."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import column_partials, rows
from fusewright.backends.costs.rows import RowModel
from fusewright.backends.cutlass_cpp.row.emitter import row_source
from fusewright.backends.cutlass_cpp.row.schedule import row_variants
from fusewright.backends.cutlass_cpp.row.transposed import transposed_source
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.transposed import Transposed
from fusewright.backends.vectors import is_dense
from fusewright.ir.backend import CostModel
from fusewright.ir.kernels import MemoryOp, Variant


class _Model(RowModel):
    def vectors(self, variant: Variant) -> set[MemoryOp]:
        kernel = self.kernel
        dense = (op for op in kernel.accesses if is_dense(kernel, op, kernel.cols[-1:]))
        return {*dense, *self.work.across}


class RowTemplate(rows.RowTemplate):
    reduces_columns = True

    def declines(self) -> str | None:
        return super().declines() or column_partials.refusal(self.kernel)

    def candidates(self) -> Sequence[Variant]:
        return list(row_variants(self.kernel, self.target))

    def cost_model(self) -> CostModel:
        return _Model(self.kernel, self.target)

    def emit(self, variant: Variant) -> str:
        assert isinstance(variant.schedule, RowSchedule)
        if mapping := Transposed.of(self.kernel):
            return transposed_source(mapping, variant.schedule)
        return row_source(self.kernel, variant.schedule)
