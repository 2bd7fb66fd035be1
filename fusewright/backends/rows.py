"""What the row skeletons of all backends share."""

from __future__ import annotations

from typing import Any, ClassVar

from fusewright.backends.costs import splits
from fusewright.backends.costs.rows import RowModel
from fusewright.backends.hardware import WARP
from fusewright.ir.backend import CostModel, Template
from fusewright.ir.kernels import Reduce, RowKernel, extent_of
from fusewright.ir.regions import Extents

_LONGEST_CHUNK = 32
_ROW_RANGES, _SHORTEST_RANGE = (16, 128), 4096


def chunk_sizes(kernel: RowKernel) -> list[int]:
    """The chunks that keep each pair in one thread, and each block in a power of two of lanes."""
    lengths = [length for node in kernel.find(Reduce) for length in kernel.block_of(node) or ()]
    return [
        chunk
        for chunk in kernel.even_chunks(_LONGEST_CHUNK)
        if all(length <= chunk or WARP % (length // chunk) == 0 for length in lengths)
    ]


def row_splits(kernel: RowKernel) -> list[int]:
    """For a skeleton without clusters, the numbers of ranges to cut a very long row into."""
    width = extent_of(kernel.cols)
    return [n for n in _ROW_RANGES if isinstance(width, int) and width >= n * _SHORTEST_RANGE]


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

    def split_overhead(self, at: Extents) -> Any:
        return splits.of_rows(at, self.target)

    def cost_model(self) -> CostModel:
        return RowModel(self.kernel, self.target)
