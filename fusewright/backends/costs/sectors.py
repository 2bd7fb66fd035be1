"""How many sectors and cache lines the accesses of one warp of a row kernel touch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import OWN_LOOP_UNROLL, RowSchedule
from fusewright.backends.vectors import position_varies
from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, Load, MemoryOp, RowKernel

SECTOR, LINE = 32, 128
"""The fewest bytes that move between an SM and the L2, and the most that the L1 gives a cycle."""
_LARGEST = 1 << 32
"""Larger extents and strides count as this, which keeps offsets in 64 bits."""
_FAR_COLUMNS, _FAR_ROWS = 1 << 40, 1 << 53
"""Strides that keep the gathered elements of one warp apart."""
_MOST_COLUMNS = 1 << 11
"""No warp reaches further along the columns in one batch."""

_Walk: TypeAlias = tuple[tuple[int, int], ...]
"""The length and the stride of each axis of a group, from the innermost on."""


class Coalescing(NamedTuple):
    waste: float
    """The bytes of the sectors that are touched, over the bytes that are wanted."""
    lines: int
    """The cache lines that one instruction touches."""


class _Warp(NamedTuple):
    side_by_side: int
    """The lanes along the columns, or along the rows if it is transposed."""
    transposed: bool
    chunk: int
    rows: int
    columns: int
    """What one thread takes of the rows and of the columns."""


def _offsets(walk: _Walk, flat: NDArray[Any]) -> NDArray[Any]:
    """The elements that an access has moved on by, at those flat coordinates."""
    offsets: NDArray[Any] = np.zeros_like(flat)
    flat = np.minimum(flat, math.prod(length for length, _ in walk) - 1)
    for length, stride in walk:
        flat, at = np.divmod(flat, length)
        offsets += at * stride
    return offsets


@functools.lru_cache(1 << 14)
def _coalescing(size: int, rows: _Walk, columns: _Walk, warp: _Warp) -> Coalescing:
    row, member = np.divmod(np.arange(WARP)[:, None], warp.side_by_side)
    threads = warp.side_by_side
    if warp.transposed:
        row, member, threads = member, row, WARP // threads
    turn, within = np.divmod(np.arange(warp.columns), warp.chunk)
    row, column = row * warp.rows + np.arange(warp.rows), (member + turn * threads) * warp.chunk
    places = size * (_offsets(rows, row) + _offsets(columns, column + within))
    wanted = set(places.ravel().tolist())
    sectors = len({place // SECTOR for place in wanted})
    lines = len(set((places[:, 0] // LINE).tolist()))
    return Coalescing(sectors * SECTOR / (len(wanted) * size), lines)


class Sectors:
    """Those of one load or store."""

    def __init__(self, kernel: RowKernel, op: MemoryOp, symbols: Mapping[str, int]) -> None:
        def walk(axes: Axes, far: int, reach: int) -> _Walk:
            """The positions of a gather or a scatter are taken to be `far` from each other."""
            found, inside = [], 1
            for axis in reversed(axes):
                step = sizes.coefficient(op.access.offset, axis.name)
                stride = min(sizes.evaluate(step, symbols), _LARGEST)
                length = min(max(1, sizes.evaluate(axis.extent, symbols)), reach)
                found.append((length, stride + inside * far * position_varies(kernel, op, (axis,))))
                if (inside := inside * length) >= reach:
                    break
            return tuple(found)

        loops = (x.over for x in kernel.inner_loops if kernel.varies_along(op, x.over))
        self.op, self.loop = op, next(loops, None)
        self.rows = walk(kernel.rows, _FAR_ROWS, 8 * WARP)
        self.columns = walk(self.loop or kernel.cols, _FAR_COLUMNS, _MOST_COLUMNS)

    def of(self, schedule: RowSchedule, vector: int, across: bool) -> Coalescing:
        """For the first warp, if each access moves `vector` elements, `across` the rows or not.

        All the loads of a batch share sectors in the L1. Each store goes to the L2 by itself.
        """
        lanes = schedule.rows_per_cta if schedule.transposed else schedule.threads_per_row
        chunk, unroll = (1, OWN_LOOP_UNROLL) if self.loop else (schedule.chunk, schedule.unroll)
        if lanes >= WARP and not (schedule.transposed and schedule.threads_per_row == 1):
            unroll = 1
        rows, columns = 1, chunk * unroll if isinstance(self.op, Load) else vector
        if across and vector > 1:
            rows, columns = schedule.row_chunk, 1
        warp = _Warp(min(lanes, WARP), schedule.transposed, chunk, rows, columns)
        return _coalescing(self.op.dtype.size, self.rows, self.columns, warp)
