"""What the row skeletons of all backends share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from fusewright.backends.costs import splits
from fusewright.backends.costs.rows import RowModel
from fusewright.backends.hardware import WARP
from fusewright.ir import sizes
from fusewright.ir.backend import CostModel, Template
from fusewright.ir.kernels import EACH_STEP, Reduce, RowKernel
from fusewright.ir.regions import Extents

_LONGEST_CHUNK = 32
_ROW_RANGES, _SHORTEST_RANGE = (16, 128, 1024), 4096
_LEADING_RANGES, _SHORTEST_LEADING_RANGE = (8, 32, 128, 512, 4096), 4
_LONGEST_OF_SEVERAL = 256
_FEWEST_PARTIALS, _MOST_PARTIALS = 1 << 12, 1 << 17


def chunk_sizes(kernel: RowKernel) -> list[int]:
    """The chunks that keep each pair in one thread, and each block in a power of two of lanes."""
    lengths = [length for node in kernel.find(Reduce) for length in kernel.block_of(node) or ()]
    return [
        chunk
        for chunk in kernel.even_chunks(_LONGEST_CHUNK)
        if all(length <= chunk or WARP % (length // chunk) == 0 for length in lengths)
    ]


class RowTemplate(Template[RowKernel]):
    """The legality and the cost of a row kernel with a `RowSchedule`."""

    reduces_columns: ClassVar[bool] = False
    """True if the skeleton can run a kernel's `column_reductions`."""

    def declines(self) -> str | None:
        if self.kernel.column_reductions and not self.reduces_columns:
            return "this backend's row skeleton cannot reduce over its rows"
        if not chunk_sizes(self.kernel):
            return "its blocks do not line up with the lanes of a warp"
        return None

    def splits(self) -> Sequence[int]:
        """Enough ranges to fill the GPU, given the rows that the kernel is sure to have."""
        kernel, width = self.kernel, self.kernel.extents.n
        if len(sizes.symbols(*(axis.extent for axis in kernel.leading_axes))) > 2:
            # None of so many axes is likely to be long enough to cut.
            return [EACH_STEP]
        if kernel.cols and kernel.leading_axes == kernel.cols:
            rows = math.prod(axis.extent for axis in kernel.rows if isinstance(axis.extent, int))
            filling = (n for n in _LEADING_RANGES if _FEWEST_PARTIALS <= n * rows <= _MOST_PARTIALS)
            found = [n for n in filling if not sizes.at_most(width, n * _SHORTEST_LEADING_RANGE)]
            # So many ranges are more than any one of several axes is likely to be long.
            too_many = kernel.cols[1:] and min(found, default=0) > _LONGEST_OF_SEVERAL
            return [*found, EACH_STEP] if too_many else found
        if isinstance(width, int):
            return [n for n in _ROW_RANGES if width >= n * _SHORTEST_RANGE]
        return [*_ROW_RANGES[1:], EACH_STEP] if not kernel.rows or kernel.leading_axes else []

    def split_overhead(self, at: Extents) -> Any:
        return 0 if self.kernel.leading_axes else splits.of_dense_rows(at, self.target)

    def cost_model(self) -> CostModel:
        return RowModel(self.kernel, self.target)
