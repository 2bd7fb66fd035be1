"""The tiles of a row kernel: a few whole rows each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusewright.backends.reference.tile import Memory, Tile, whole
from fusewright.ir.kernels import MemoryOp, RowKernel, Schedule

_ROWS_AT_ONCE = 61
"""Any number would do. An odd one shows up a body that depends on neighbouring rows."""


def row_tiles(
    kernel: RowKernel,
    schedule: Schedule,
    symbols: Mapping[str, int],
    memory: Mapping[MemoryOp, Memory],
) -> Iterator[Tile[RowKernel]]:
    """With no rows there is still one empty tile, for the stores that belong to no row."""
    loops = (loop for loop in kernel.loops if not set(loop) <= {*kernel.rows, *kernel.cols})
    # Reductions and pairs take single axes of the columns, so each has a dimension of its own.
    groups = (*loops, *((axis,) for axis in kernel.cols))
    others = [(group, whole(group, symbols)) for group in groups]
    for rows in whole(kernel.rows, symbols).split(_ROWS_AT_ONCE):
        yield Tile(kernel, [(kernel.rows, rows), *others], symbols)
