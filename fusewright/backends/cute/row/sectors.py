"""How much of each sector a warp of the row skeleton uses."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, Load, MemoryOp, RowKernel, extent_of

LOOP_UNROLL = 4
"""The terms that a thread takes at a time in a loop that is not along the columns."""
_SECTOR = 32
"""The fewest bytes that move between an SM and the L2."""
_LARGEST = 1 << 32
"""Larger extents and strides count as this, which keeps offsets in 64 bits."""
_FAR_COLUMNS, _FAR_ROWS = 1 << 40, 1 << 53
"""Strides that keep the gathered elements of one warp apart."""


class Sectors:
    def __init__(self, kernel: RowKernel, symbols: Mapping[str, int]) -> None:
        self.kernel, self.symbols = kernel, symbols
        self._known: dict[Hashable, float] = {}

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

    def _count(self, op: MemoryOp, schedule: RowSchedule, vectors: bool) -> float:
        kernel, lanes = self.kernel, np.arange(WARP)[:, None]
        if schedule.transposed:
            member, row = np.divmod(lanes, schedule.rows_per_cta)
        else:
            row, member = np.divmod(lanes, schedule.threads_per_row)
        loop = next((x.over for x in kernel.inner_loops if kernel.varies_along(op, x.over)), None)
        chunk, unroll = (1, LOOP_UNROLL) if loop else (schedule.chunk, schedule.unroll)
        count = chunk * unroll if isinstance(op, Load) else chunk if vectors else 1
        turn, within = np.divmod(np.arange(count), chunk)
        column = (member + turn * min(schedule.threads_per_row, WARP)) * chunk + within
        offsets = self._offsets(op, kernel.rows, row, _FAR_ROWS)
        offsets = offsets + self._offsets(op, loop or kernel.cols, column, _FAR_COLUMNS)
        wanted = np.unique(offsets) * op.dtype.size
        return len(np.unique(wanted // _SECTOR)) * _SECTOR / (len(wanted) * op.dtype.size)

    def waste(self, op: MemoryOp, schedule: RowSchedule, vectors: bool) -> float:
        """The bytes of the sectors that the first warp touches, over the bytes that it wants.

        All the loads of a batch share sectors in the L1. Each store goes to the L2 by itself.
        """
        lanes = schedule.transposed, min(schedule.threads_per_row, WARP)
        if (key := (op, lanes, schedule.chunk, schedule.unroll, vectors)) not in self._known:
            self._known[key] = self._count(op, schedule, vectors)
        return self._known[key]
