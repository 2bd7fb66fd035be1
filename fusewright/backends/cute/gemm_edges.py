"""What the GEMM skeleton can do with a kernel's operands, tiles and blocks, on any schedule."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.backends.cute.gemm_schedule import Schedule
from fusewright.backends.tiles import QUAD_COLUMNS, batch_groups
from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    Axes,
    Kernel,
    Packing,
    access_of,
    in_role,
)
from fusewright.ir.sizes import Size


def expected_alignment(packing: Packing, edge: Node, width: Size = 0) -> int | None:
    """The most bytes that can move at a time, if the edge is dense and as expected."""
    for alignment in range(ALIGNMENT, edge.dtype.size - 1, -1):
        whole = sizes.divide(width * edge.dtype.size, alignment) is not None
        fits = ALIGNMENT % alignment == 0 and whole
        if fits and replace(packing, alignment=alignment).expected(access_of(edge)):
            return alignment
    return None


def tile_columns(kernel: Kernel, edge: Node) -> tuple[Axes, Size] | None:
    """The axes and the length of an edge's rows, if it is an epilogue's tile and they are dense."""
    access, cols, width = access_of(edge), kernel.cols, kernel.width
    if span := kernel.span(edge):
        width = len(span)
    if access.among([PAIR]):
        cols, width = (*cols, PAIR), 2 * width
    elif edge.op == "store" and cols[1:] and cols[-1].extent == 2 and not access.among(cols[-1:]):
        cols, width = cols[:-1], sizes.blocks(width, 2)
    plain = edge not in kernel.mainloop_loads and len(edge.operands) == (edge.op == "store")
    whole = bool(kernel.rows and kernel.cols) and {*kernel.rows, *cols} <= set(kernel.strided(edge))
    return (cols, width) if plain and whole and access.stride(cols) == 1 else None


def tile_packing(kernel: Kernel, edge: Node) -> Packing | None:
    """For a tile that the copy engine can move."""
    if (found := tile_columns(kernel, edge)) is None:
        return None
    (cols, width), buffer = found, access_of(edge).buffer
    packing = Packing(
        (cols, kernel.rows, *batch_groups(kernel, edge)), certain=buffer.role != "argument"
    )
    if edge.op == "load":
        # Every subtile that is requested must be awaited, and a range's body would skip some.
        return packing if packing.expected(access_of(edge)) and not kernel.seams else None
    # It cannot stop at a group's end, and a caller's misaligned tensor would need a workspace.
    if kernel.offsets or not packing.certain:
        return None
    # It ends each row on a whole 16 bytes, which only a temporary has to spare.
    padded = buffer.role == "temporary" and buffer.shape[-1:] == (width,)
    return (
        packing if expected_alignment(packing, edge, 0 if padded else width) == ALIGNMENT else None
    )


def coalesced_count(kernel: Kernel, edge: Node) -> int | None:
    """For a tile that threads can move by rows: how many elements to try at a time."""
    if (found := tile_columns(kernel, edge)) is None:
        return None
    others = ((axis,) for axis in kernel.strided(edge) if axis not in found[0])
    return (
        expected_alignment(Packing((found[0], *others)), edge, found[1]) or 0
    ) // edge.dtype.size or 1


def scale_grain(kernel: Kernel, role: str, schedule: Schedule) -> int:
    """A run of a tile's rows ("a") or columns ("b") that always has one scale, in every part."""
    dots = kernel.find("dot")
    grain = schedule.row_grain if role == "a" else schedule.tile[1] // len(dots)
    for dot in dots:
        scale, own = in_role(dot, role), kernel.operands[dot.operands["ab".index(role)]]
        assert scale is not None
        if access_of(scale).among(own) or (role == "a" and kernel.offsets):
            return 1
        for position in (index.attrs["value"] for index in scale.operands):
            start = sizes.substitute(position, {axis.name: 0 for axis in own})
            step = sizes.coefficient(position, own[-1].name) if own else 1
            flat = sizes.ravel([axis.symbol for axis in own], [axis.extent for axis in own])
            across = scale.attrs["block"][0]
            if (
                not (isinstance(start, int) and isinstance(step, int))
                or position != start + step * flat
            ):
                return 1
            grain = 1 if across % step else math.gcd(grain, across // step, start // step)
    return grain if grain % QUAD_COLUMNS == 0 else 1
