"""The ways in which a row kernel's accesses can be vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fusewright.backends.vectors import contiguous_along, is_dense, position_varies
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    ALIGNMENT,
    Access,
    Axes,
    Layout,
    MemoryOp,
    RowKernel,
    extent_of,
    names_of,
)
from fusewright.ir.sizes import Size

Layouts = tuple[Layout | None, ...]

_WIDEST = {"load": 2 * ALIGNMENT, "store": ALIGNMENT}
"""The bytes that one thread moves together. Only loads share sectors in L1."""
_SHORTEST_PEELED = 64


def chunk_bytes(kernel: RowKernel, op: MemoryOp, chunk: int) -> int:
    reach = kernel.chunk_shape(chunk) or {}
    return op.dtype.size * math.prod(reach[axis] for axis in op.access.among(reach))


def widest_chunk(kernel: RowKernel, allowed: list[int]) -> int:
    """The widest chunk that keeps each store one access."""
    ops = [op for op in kernel.accesses if not op.access.among(kernel.partial_axes)]
    fitting = [
        chunk
        for chunk in allowed
        if chunk in (2, 4, 8, 16)
        and all(chunk_bytes(kernel, op, chunk) <= _WIDEST[op.op] for op in ops)
    ]
    return max(fitting, default=allowed[0])


def _before_padding(access: Access) -> Size | None:
    """The mask at the end of a temporary's rows. A vector may run past it, into the padding."""
    buffer = access.buffer
    is_padded = buffer.role == "temporary" and buffer.major == -1 and len(buffer.shape) > 1
    if is_padded and isinstance(width := buffer.shape[-1], int) and width > 1:
        return width - 1 - access.index[-1]
    return None


def along_columns(kernel: RowKernel, op: MemoryOp, chunk: int) -> Layout | None:
    access, reach = op.access, kernel.chunk_shape(chunk) or {}
    length, dense = chunk_bytes(kernel, op, chunk), access.among(reach)
    # Axes that only count out the same dimension of the buffer can be assumed dense for free.
    in_line = sizes.symbols(*access.index[access.buffer.major :][:1])
    longer = tuple(axis for axis in kernel.cols if axis in dense or axis.name in in_line)
    dense = longer if dense and access.stride(longer) == 1 else dense
    layout = replace(contiguous_along(kernel, op, dense), alignment=math.gcd(length, ALIGNMENT))
    # Where the width is only known at launch, so is whether the rows are aligned.
    hopeful = bool(sizes.symbols(extent_of(kernel.cols))) and access.stride(dense) == 1
    if layout.alignment == op.dtype.size or not (hopeful or layout.expected(access)):
        return None
    # A chunk moves whole or not at all, so nothing may change inside it but the address.
    inside = {axis.name for axis in reach}
    count = length // op.dtype.size
    bounds = set(access.mask) - {_before_padding(access) if length <= ALIGNMENT else None}
    ends = (
        sizes.substitute(n + 1, dict.fromkeys(inside, 0))
        for n in bounds
        if sizes.symbols(n) & inside
    )
    whole = all(sizes.divide(end, count) is not None for end in ends)
    return layout if whole and not position_varies(kernel, op, tuple(reach)) else None


def _run_length(ops: list[MemoryOp]) -> int:
    return min(16, *(_WIDEST[op.op] // op.dtype.size for op in ops))


def across_rows(kernel: RowKernel, ops: Sequence[MemoryOp]) -> tuple[int, Layouts]:
    """How many neighbouring rows make a vector, and a layout for those of `ops` that allow it."""
    (axis,) = dense = kernel.rows[-1:]
    ops = [op for op in ops if _is_plain_run(kernel, op, dense)]
    wide = [op for op in ops if kernel.varies_along(op, kernel.cols)]
    if not wide or not isinstance(axis.extent, int):
        return 1, (None,) * len(kernel.accesses)
    count = math.gcd(axis.extent, 8, _run_length(wide))

    def layout(op: MemoryOp) -> Layout | None:
        alignment = min(ALIGNMENT, count * op.dtype.size)
        found = replace(contiguous_along(kernel, op, dense), alignment=alignment)
        return (
            found if op in ops and alignment > op.dtype.size and found.expected(op.access) else None
        )

    return count, tuple(map(layout, kernel.accesses))


def across_odd_rows(kernel: RowKernel, count: int) -> Layouts:
    """The layouts in which a thread moves `count` neighbouring rows one by one, at any alignment.

    A warp's first load then asks the L2 for whole lines, and the L1 serves its other loads.
    """
    (axis,) = dense = kernel.rows[-1:]

    def layout(op: MemoryOp) -> Layout | None:
        plain = _is_plain_run(kernel, op, dense) and sizes.at_most(count, axis.extent)
        loose = replace(contiguous_along(kernel, op, dense), alignment=op.dtype.size)
        return loose if plain else None

    return tuple(map(layout, kernel.accesses))


def _is_plain_run(kernel: RowKernel, op: MemoryOp, axes: Axes) -> bool:
    """Whether nothing changes along `axes` but the address, by one element at a time."""
    masked = sizes.symbols(*op.access.mask) & names_of(axes)
    return is_dense(kernel, op, axes) and not masked


def peeled(kernel: RowKernel) -> tuple[int, Layouts] | None:
    """The chunk and the layouts of vectors that start at each row's first aligned column.

    One access may have any alignment. Several agree on that column if they are all contiguous.
    """
    rows, cols = kernel.rows, kernel.cols
    if len(cols) != 1 or sizes.at_most(cols[0].extent, _SHORTEST_PEELED):
        return None
    if kernel.totals_for_a_column:
        return None
    dense = (op for op in kernel.accesses if _is_plain_run(kernel, op, cols))
    ops = [op for op in dense if not op.indirect and (not rows or kernel.varies_along(op, rows))]
    if not ops or (chunk := _run_length(ops)) == 1:
        return None
    whole = Layout(((*rows, *cols),))
    layouts = {op: whole for op in ops if whole.expected(op.access)}
    if len(layouts) < 2:
        layouts = {
            ops[-1]: replace(contiguous_along(kernel, ops[-1], cols), alignment=ops[-1].dtype.size)
        }
    return chunk, tuple(map(layouts.get, kernel.accesses))
