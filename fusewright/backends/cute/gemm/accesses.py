"""How the GEMM skeleton can move a kernel's tiles and scales, on any schedule."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.backends import tiles
from fusewright.backends.cute.gemm.schedule import Schedule
from fusewright.backends.vectors import contiguous_along, position_varies, widest_alignment
from fusewright.ir import sizes
from fusewright.ir.kernels import ALIGNMENT, Axes, GemmKernel, Layout, Load, MemoryOp, Side, Store
from fusewright.ir.sizes import Size


def tile_columns(kernel: GemmKernel, op: MemoryOp) -> tuple[Axes, Size] | None:
    """The axes and the length of an access's rows, if it is an epilogue's tile with dense rows."""
    access, cols = op.access, kernel.n
    width = len(access.columns) if access.columns else kernel.n_extent
    if access.among(kernel.pair_axes):
        cols, width = (*cols, *kernel.pair_axes), 2 * width
    elif (
        isinstance(op, Store) and cols[1:] and cols[-1].extent == 2 and not access.among(cols[-1:])
    ):
        cols, width = cols[:-1], sizes.blocks(width, 2)
    by_row = isinstance(op, Store) and not position_varies(kernel, op, kernel.n)
    if op in kernel.mainloop_loads or (op.indirect and not by_row):
        return None
    varies = {*kernel.strided(op), *(a for a in kernel.m if position_varies(kernel, op, (a,)))}
    whole = bool(kernel.m and kernel.n) and {*kernel.m, *cols} <= varies
    return (cols, width) if whole and access.stride(cols) == 1 else None


def tile_bytes(kernel: GemmKernel) -> dict[int, float]:
    """For the number of each access that is a tile, its bytes for each column."""
    found = {}
    for number, op in enumerate(kernel.accesses):
        if cols := tile_columns(kernel, op):
            each = 2 if kernel.pair in cols[0] else 1 if cols[0] == kernel.n else 0.5
            found[number] = each * op.dtype.size
    return found


def tile_layout(kernel: GemmKernel, op: MemoryOp) -> Layout | None:
    """The layout of an epilogue's tile, if TMA can move it."""
    if op.indirect or (found := tile_columns(kernel, op)) is None:
        return None
    (cols, width), buffer = found, op.buffer
    groups = (cols, kernel.m, *tiles.batch_groups(kernel, op))
    layout = Layout(groups, certain=buffer.role != "argument")
    if isinstance(op, Load):
        # Every subtile that is requested must be awaited, and a segment's body would skip some.
        return layout if layout.expected(op.access) and not kernel.boundaries else None
    # TMA cannot stop at a group's end, and a caller's misaligned tensor would need a workspace.
    if kernel.offsets or not layout.certain:
        return None
    # TMA ends each row on a whole 16 bytes, which only a temporary has to spare.
    padded = buffer.role == "temporary" and buffer.shape[-1:] == (width,)
    return layout if widest_alignment(op, layout, 0 if padded else width) == ALIGNMENT else None


def pairs_layout(kernel: GemmKernel, op: MemoryOp) -> Layout | None:
    """For a load that rows or columns share, as of RoPE's tables: two columns are one vector."""
    access, inner = op.access, kernel.n[-1:]
    is_table = isinstance(op, Load) and not op.indirect and op not in kernel.mainloop_loads
    if not is_table or tile_columns(kernel, op) or access.columns or access.among(kernel.pair_axes):
        return None
    layout = replace(
        contiguous_along(kernel, op, inner),
        alignment=2 * op.dtype.size,
        certain=op.buffer.role != "argument",
    )
    varies = access.among(kernel.m) and access.among(inner)
    return layout if varies and layout.expected(access) else None


def coalesced_count(kernel: GemmKernel, op: MemoryOp) -> int | None:
    """For a tile that threads can move by rows, the elements to try in each access."""
    if (found := tile_columns(kernel, op)) is None:
        return None
    cols, width = found
    return widest_alignment(op, contiguous_along(kernel, op, cols), width) // op.dtype.size or 1


def scale_grain(kernel: GemmKernel, side: Side, schedule: Schedule) -> int:
    """A run of a tile's M ("a") or N ("b") that always has one scale, in every part."""
    if side == "a" and kernel.offsets:
        return 1
    run = schedule.row_grain if side == "a" else schedule.tile[1] // len(kernel.dots)
    grain = math.gcd(*(tiles.scale_grain(kernel, x, run) for x in kernel.operands(side)))
    # The four lanes of a quad share a scale only if it covers all of their columns.
    return grain if grain % tiles.QUAD_COLUMNS == 0 else 1
