"""The transposed mapping of the Triton and C++ row skeletons: neighbouring threads on the rows.

It serves a kernel whose memory is dense along an axis of its rows, as in a reduction over a leading
axis or a transpose. A CTA takes a tile of that axis by the columns. Where the axis is too short to
fill the CTA, several groups of threads each take a tile at their own point of the other row axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.backends.hardware import VECTOR_BYTES, WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.vectors import is_dense
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Axis,
    MemoryOp,
    Pair,
    Reduce,
    RowKernel,
    Unpair,
    extent_of,
    reachable,
)
from fusewright.ir.sizes import Size

_SHORT_THREADS, _LONG_THREADS = 128, 256
_LONGEST_VECTOR = 8
_STEPS = 4
"""The columns that a thread loads at a time, with a vector of rows for each."""
_SCALARS = 16
"""The elements that a thread loads at a time where there are no vectors."""
_SHORT_AXIS = 16
_MOST_IDLE = 1.25


def padded(extent: Size, most: int = 1 << 30) -> int:
    """The least power of two that covers `extent`, up to `most`."""
    return min(most, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else most


def lanes_for(extent: Size, least: int, most: int) -> int:
    """The most lanes, as a power of two, that cover `extent` in parts and leave few idle."""
    lanes = padded(extent, most)
    while isinstance(extent, int) and lanes > least:
        if sizes.round_up(extent, lanes) <= _MOST_IDLE * extent:
            break
        lanes //= 2
    return lanes


def _streams(kernel: RowKernel) -> tuple[list[MemoryOp], Size]:
    """The accesses that move most of the bytes, and how many of their elements a row has."""
    by_row = [op for op in kernel.accesses if kernel.varies_along(op, kernel.rows)]
    for axes in (kernel.cols, *(node.over for node in kernel.inner_loops)):
        if found := [op for op in by_row if kernel.varies_along(op, axes)]:
            rank = max(len(kernel.varies[op]) for op in found)
            return [op for op in found if len(kernel.varies[op]) == rank], extent_of(axes)
    return [], 1


@dataclass(frozen=True)
class Transposed:
    kernel: RowKernel
    axis: Axis
    """The axis of the rows that neighbouring threads lie along."""

    @staticmethod
    def of(kernel: RowKernel) -> Transposed | None:
        """The mapping, if the kernel needs it. Blocks and pairs need threads along the columns."""
        if any(isinstance(node, Pair | Unpair) for node in kernel.body):
            return None
        if any(map(kernel.block_of, kernel.find(Reduce))):
            return None
        if any(not kernel.varies[node] for node in kernel.inner_loops):
            return None
        for op in _streams(kernel)[0]:
            for axis in () if is_dense(kernel, op, kernel.cols[-1:]) else kernel.rows:
                if is_dense(kernel, op, (axis,)):
                    return Transposed(kernel, axis)
        return None

    @property
    def outer(self) -> Axes:
        return tuple(axis for axis in self.kernel.rows if axis != self.axis)

    def crosses(self, op: MemoryOp) -> bool:
        """Whether `op` is dense along the columns, so its tile is transposed in shared memory."""
        kernel = self.kernel
        needs_total = any(isinstance(node, Reduce) for node in reachable(op.positions))
        moves = kernel.varies_along(op, (self.axis,))
        return moves and is_dense(kernel, op, kernel.cols[-1:]) and not needs_total

    def vector(self, most: int) -> int:
        """The neighbouring rows that a thread can take together, up to `most`."""
        return math.gcd(most, *(factor for _, factor in sizes.terms(self.axis.extent)))

    def lanes(self, schedule: RowSchedule) -> int:
        """The threads along the axis. The rest of `rows_per_cta` go to the other row axes."""
        if not self.outer:
            return schedule.rows_per_cta
        threads = sizes.blocks(self.axis.extent, schedule.row_chunk)
        return lanes_for(threads, WARP // 2, schedule.rows_per_cta)

    def schedules(self) -> Iterator[RowSchedule]:
        """For few columns, each thread has its rows to itself. For many, threads share them."""
        streams, length = _streams(self.kernel)
        crossed = filter(self.crosses, self.kernel.accesses)
        widest = max(op.dtype.size for op in (*streams, *crossed))
        vector = min(VECTOR_BYTES // widest, _LONGEST_VECTOR)
        whole = self.vector(vector) == vector
        most_rows = padded(sizes.blocks(self.axis.extent, WARP // 4), vector)

        def schedule(threads: int, side_by_side: int, rows: int, steps: int) -> RowSchedule:
            steps = padded(length, steps)
            needed = sizes.blocks(self.axis.extent, rows) * extent_of(self.outer)
            layers = threads // padded(needed, side_by_side)
            layers = padded(sizes.blocks(length, steps), layers) if side_by_side < threads else 1
            return RowSchedule(
                layers, threads // layers, 1, steps, "global", transposed=True, row_chunk=rows
            )

        is_short = isinstance(length, int) and length <= _SHORT_AXIS
        if is_short or (sizes.symbols(length) and sizes.estimate(self.kernel.points) > WARP):
            rows = vector if whole else min(most_rows, _SCALARS // _STEPS)
            yield schedule(_SHORT_THREADS, _SHORT_THREADS, rows, _STEPS)
        if not is_short and whole:
            yield schedule(_LONG_THREADS, WARP // 2, vector, _STEPS)
        elif not is_short:
            rows = min(most_rows, 2)
            yield schedule(_LONG_THREADS, WARP, rows, _SCALARS // rows)
