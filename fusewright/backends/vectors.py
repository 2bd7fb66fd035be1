"""How wide the vectors of an access can be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.hardware import VECTOR_BYTES
from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, Kernel, Layout, MemoryOp, RowKernel
from fusewright.ir.sizes import Size


def contiguous_along(kernel: Kernel, op: MemoryOp, dense: Axes) -> Layout:
    """The layout in which `dense` is contiguous, and each other axis has a pitch of its own."""
    return Layout((dense, *((axis,) for axis in kernel.strided(op) if axis not in dense)))


def alignments(op: MemoryOp, layout: Layout, run: Size = 0) -> Iterator[int]:
    """The bytes of each vector that `op` is expected to allow in `layout`, the widest first.

    A contiguous run of `run` elements must be a whole number of vectors.
    """
    alignment = VECTOR_BYTES
    while alignment >= op.dtype.size:
        whole = sizes.divide(run * op.dtype.size, alignment) is not None
        if whole and replace(layout, alignment=alignment).expected(op.access):
            yield alignment
        alignment //= 2


def widest_alignment(op: MemoryOp, layout: Layout, run: Size = 0) -> int:
    """The first of `alignments`, or 0 if `op` is not expected to be contiguous."""
    return next(alignments(op, layout, run), 0)


def position_varies(kernel: Kernel, op: MemoryOp, axes: Axes) -> bool:
    """Whether a gather's or a scatter's position changes along `axes`, which rules out vectors."""
    return any(kernel.varies_along(position, axes) for position in op.positions)


def is_dense(kernel: Kernel, op: MemoryOp, axes: Axes) -> bool:
    """Whether `op` is expected to move by one element for each step along `axes`."""
    return op.access.stride(axes) == 1 and not position_varies(kernel, op, axes)


def dense_across_rows(kernel: RowKernel) -> list[MemoryOp]:
    """The accesses that change along the columns, but whose neighbours are in the next row."""
    wide = (op for op in kernel.accesses if kernel.varies_along(op, kernel.cols))
    strided = (op for op in wide if not is_dense(kernel, op, kernel.cols[-1:]))
    return [op for op in strided if is_dense(kernel, op, kernel.rows[-1:])]
