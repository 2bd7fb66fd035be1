"""The tiles of a row kernel: a few whole rows each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from fusewright.backends.reference.tile import Memory, Tile, whole
from fusewright.ir import sizes
from fusewright.ir.kernels import MemoryOp, RowKernel, RowTiling, Variant

_ROWS_AT_ONCE = 61
"""Any number would do. An odd one shows up a body that depends on neighbouring rows."""


def _tile_numbers(
    kernel: RowKernel, schedule: RowTiling, symbols: Mapping[str, int]
) -> torch.Tensor:
    """For each row, the tile of the schedule that it is in."""
    outer, last = whole(kernel.rows[:-1], symbols), whole(kernel.rows[-1:], symbols)
    step = max(1, sizes.ceil_div(len(last), getattr(schedule, "row_chunk", 1)))
    return (outer[:, None] * step + last % step).flatten() // schedule.rows_per_cta


def row_tiles(
    kernel: RowKernel,
    schedule: RowTiling,
    symbols: Mapping[str, int],
    memory: Mapping[MemoryOp, Memory],
) -> Iterator[Tile[RowKernel]]:
    """With no rows there is still one empty tile, for the stores that belong to no row."""
    loops = (loop for loop in kernel.loops if not set(loop) <= {*kernel.rows, *kernel.cols})
    # Reductions and pairs take single axes of the columns, so each has a dimension of its own.
    groups = (*loops, *((axis,) for axis in kernel.cols))
    others = [(group, whole(group, symbols)) for group in groups]
    rows = whole(kernel.rows, symbols)
    if not kernel.partial_axes:
        for some in rows.split(_ROWS_AT_ONCE):
            yield Tile(kernel, [(kernel.rows, some), *others], symbols)
        return
    # A tile has all the rows of one CTA, so that the partials come out as the schedule's do.
    (count,) = kernel.counts(Variant(schedule, ()))
    ctas = count.at(symbols)
    owners = _tile_numbers(kernel, schedule, symbols) % (ctas or 1)
    for number, cta in enumerate(torch.arange(ctas).split(1)):
        dims = [(kernel.partial_axes, cta), (kernel.rows, rows[owners == number])]
        yield Tile(kernel, [*dims, *others], {**symbols, count.symbol: ctas})
