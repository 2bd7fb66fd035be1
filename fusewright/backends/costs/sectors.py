"""How many sectors and cache lines the accesses of one warp of a row kernel touch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import OWN_LOOP_UNROLL, RowSchedule
from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, Load, MemoryOp, RowKernel, extent_of

_SECTOR, _LINE = 32, 128
"""The fewest bytes that move between an SM and the L2, and the most that the L1 gives a cycle."""
_LARGEST = 1 << 32
"""Larger extents and strides count as this, which keeps offsets in 64 bits."""
_FAR_COLUMNS, _FAR_ROWS = 1 << 40, 1 << 53
"""Strides that keep the gathered elements of one warp apart."""


class Coalescing(NamedTuple):
    waste: float
    """The bytes of the sectors that are touched, over the bytes that are wanted."""
    lines: int
    """The cache lines that one instruction touches."""


class Sectors:
    def __init__(self, kernel: RowKernel, symbols: Mapping[str, int]) -> None:
        self.kernel, self.symbols = kernel, symbols
        self._known: dict[Hashable, Coalescing] = {}

    def _value(self, size: sizes.Size) -> int:
        return min(sizes.evaluate(size, self.symbols), _LARGEST)

    def _offsets(self, op: MemoryOp, axes: Axes, flat: NDArray[Any], far: int) -> NDArray[Any]:
        """The elements that `op` has moved on by, at those flat coordinates along `axes`.

        The positions of a gather or a scatter are taken to be `far` from each other.
        """
        offsets, inside = np.zeros_like(flat), 1
        flat = np.minimum(flat, max(1, self._value(extent_of(axes))) - 1)
        for axis in reversed(axes):
            length = max(1, self._value(axis.extent))
            stride = self._value(sizes.coefficient(op.access.offset, axis.name))
            if any(self.kernel.varies_along(position, (axis,)) for position in op.positions):
                stride += inside * far
            offsets += flat // inside % length * stride
            if (inside := inside * length) > flat.max():
                break
        return offsets

    def _count(self, op: MemoryOp, schedule: RowSchedule, vector: int, across: bool) -> Coalescing:
        kernel, lanes = self.kernel, np.arange(WARP)[:, None]
        if schedule.transposed:
            member, row = np.divmod(lanes, schedule.rows_per_cta)
        else:
            row, member = np.divmod(lanes, schedule.threads_per_row)
        loop = next((x.over for x in kernel.inner_loops if kernel.varies_along(op, x.over)), None)
        chunk, unroll = (1, OWN_LOOP_UNROLL) if loop else (schedule.chunk, schedule.unroll)
        if across and vector > 1:
            row, column = row * schedule.row_chunk + np.arange(schedule.row_chunk), member * chunk
        else:
            turn, within = np.divmod(
                np.arange(chunk * unroll if isinstance(op, Load) else vector), chunk
            )
            column = (member + turn * schedule.threads_per_row) * chunk + within
        offsets = self._offsets(op, kernel.rows, row, _FAR_ROWS)
        places = op.dtype.size * (
            offsets + self._offsets(op, loop or kernel.cols, column, _FAR_COLUMNS)
        )
        wanted = set(places.ravel().tolist())
        sectors = len({place // _SECTOR for place in wanted})
        lines = len(set((places[:, 0] // _LINE).tolist()))
        return Coalescing(sectors * _SECTOR / (len(wanted) * op.dtype.size), lines)

    def of(self, op: MemoryOp, schedule: RowSchedule, vector: int, across: bool) -> Coalescing:
        """For the first warp, if each access moves `vector` elements, `across` the rows or not.

        All the loads of a batch share sectors in the L1. Each store goes to the L2 by itself.
        """
        side_by_side = schedule.rows_per_cta if schedule.transposed else schedule.threads_per_row
        if side_by_side >= WARP:
            schedule = RowSchedule(
                *((1, WARP) if schedule.transposed else (WARP, 1)),
                schedule.chunk,
                schedule.unroll if schedule.transposed and schedule.threads_per_row == 1 else 1,
                transposed=schedule.transposed,
                row_chunk=schedule.row_chunk,
            )
        if (key := (op, schedule, vector, across)) not in self._known:
            self._known[key] = self._count(*key)
        return self._known[key]
