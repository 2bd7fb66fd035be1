"""The cycles of a row kernel that reduces over a leading axis of its input.

Such an axis is symbolic, and may count two experts or a million tokens. No schedule is good for
both, so the variants are chosen for ranges of its length.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from fusewright.backends.cute.row.timing import RowTiming
from fusewright.ir import sizes
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import RowKernel, Variant
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

_TYPICAL = 4096
_COUNTS = {"m": (1, 8, 64, 512, 4096), "n": (2, 4, 16, 64, 256, 1024, 4096, 32768, 262144)}
"""The ends of the cells, in steps along the symbolic axes. The last stands for all beyond."""


class LeadingAxisModel:
    least_gain = 0.3, 1500.0

    def __init__(self, kernel: RowKernel, target: Target) -> None:
        self.kernel = kernel
        shapes = (size for op in kernel.accesses for size in op.buffer.shape)
        strides = (size for op in kernel.accesses for size in op.buffer.strides)
        names = sizes.symbols(*kernel.sizes_used(), *shapes, *strides)
        self.timing = RowTiming(kernel, target, dict.fromkeys(names, _TYPICAL))

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        def along(name: str) -> list[Cell]:
            axes = self.kernel.rows if name == "m" else self.kernel.cols
            step = sizes.product(axis.extent for axis in axes if isinstance(axis.extent, int))
            *ends, largest = (count * max(1, sizes.estimate(step)) for count in _COUNTS[name])
            return [*(Cell(end, end) for end in ends), Cell(None, largest)]

        return {name: along(name) for name in dynamic}

    def order_of_sums(self, variant: Variant) -> Hashable:
        return variant

    def cycles(self, variant: Variant, at: Extents) -> Any:
        return self.timing.cycles(variant, at)
