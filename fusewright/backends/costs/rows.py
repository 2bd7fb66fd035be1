"""The cost model of row kernels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.costs.row_timing import Launch
from fusewright.backends.costs.row_work import RowWork
from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import MemoryOp, RowKernel, Variant
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

_TYPICAL, _LONG_ROW = 4096, 1 << 18
_ROWS = Cell(32, 32), Cell(256, 90), Cell(4096, 1200)
_MANY_ROWS, _LARGE = Cell(None, 1 << 16), 1 << 25
"""Short rows have one more cell, for so many elements, where the cost of starting CTAs shows."""
_TURNED = Cell(4, 3), Cell(32, 24), Cell(128, 80), Cell(1024, 330), Cell(None, 1 << 14)
"""The widths of a transpose's result. A tile costs as much however few of its columns exist."""
_STEPS = {
    "m": (1, 8, 64, 512, 4096, 32768),
    "n": (2, 4, 8, 16, 64, 256, 1024, 4096, 12288, 32768, 262144),
}
"""Where a symbolic axis is reduced, the ends of the cells in steps along the symbolic axes."""


class RowModel:
    def __init__(
        self, kernel: RowKernel, target: Target, symbols: Mapping[str, int] | None = None
    ) -> None:
        """`symbols` give the strides, and the lengths of loops that are not along the columns."""
        buffers = (op.buffer for op in kernel.accesses)
        used = (size for buffer in buffers for size in (*buffer.shape, *buffer.strides))
        typical = dict.fromkeys(sizes.symbols(*kernel.sizes_used(), *used), _TYPICAL)
        self.kernel, self.work = kernel, RowWork(kernel, target, symbols or typical)
        self.least_gain = (0.03, 0.0) if isinstance(kernel.extents.n, int) else (0.08, 300.0)

    def vectors(self, variant: Variant) -> set[MemoryOp]:
        """A skeleton that looks for vectors as it runs, and has no layouts, overrides this."""
        layouts = zip(self.kernel.accesses, variant.layouts, strict=True)
        return {op for op, layout in layouts if layout}

    def loose(self, variant: Variant) -> set[MemoryOp]:
        """Those of `vectors` whose neighbouring rows are not aligned, and so move one by one."""
        assert isinstance(variant.schedule, RowSchedule)
        layouts = zip(self.kernel.accesses, variant.layouts, strict=True)
        unaligned = {op for op, layout in layouts if layout and layout.alignment == op.dtype.size}
        return unaligned if variant.schedule.transposed else set()

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        """A symbolic axis of the columns may count two experts or a million tokens."""
        kernel, work = self.kernel, self.work
        if "n" not in dynamic:
            fewest = [Cell(4, 2)] if work.extents.n >= _LONG_ROW else []
            many = _LARGE // max(work.extents.n, 1)
            most = [Cell(1 << 18, 1 << 16), Cell(None, many)] if many > 1 << 19 else [_MANY_ROWS]
            return dict.fromkeys(dynamic, (*fewest, *_ROWS, *most))
        if work.across and not work.totals:
            return {name: _TURNED if name == "n" else [Cell(None, 1 << 17)] for name in dynamic}
        if not work.totals:
            typical = {"m": 8192, "n": work.extents.n if kernel.rows else 1 << 22}
            return {name: [Cell(None, typical[name])] for name in dynamic}

        def along(name: str) -> list[Cell]:
            axes = kernel.rows if name == "m" else kernel.cols
            step = work.count(axis for axis in axes if isinstance(axis.extent, int))
            longer = (1 << 21, 1 << 25) if name == "n" and work.extents.m * step < WARP else ()
            # Few sizes fill their last batch, so a cell is priced short of its end.
            *some, last = (Cell(n * step, (n - n // 3) * step) for n in (*_STEPS[name], *longer))
            return [*some, Cell(None, last.typical)]

        return {name: along(name) for name in dynamic}

    def order_of_sums(self, variant: Variant) -> Hashable:
        assert isinstance(variant.schedule, RowSchedule)
        return None if variant.schedule.peel and self.work.totals else variant

    def cycles(self, variant: Variant, at: Extents) -> Any:
        assert isinstance(variant.schedule, RowSchedule)
        vectors, loose = self.vectors(variant), self.loose(variant)
        cycles = Launch(self.work, variant.schedule, vectors, loose, at).cycles()
        # A call whose width is not such a multiple falls to a variant without vectors.
        risk = np.where(at.n < variant.n_multiple, 100, 1.02) if variant.n_multiple > 1 else 1
        return risk * cycles
