"""What the GEMM skeleton can do with a kernel's operands, tiles and blocks, on any schedule."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.chunks import BLOCK_SIDES
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    Axes,
    Kernel,
    Packing,
    access_of,
    extent_of,
    in_role,
)
from fusewright.ir.sizes import Size

_MOST_PARTS = 4
_WIDEST_TILE = 256
_NARROWEST_SUBTILE = 32
_QUAD_COLUMNS = 8
"""Four lanes hold these between them. They share a scale only if it covers all."""


def block_shape(kernel: Kernel, node: Node) -> tuple[int, int]:
    """The rows and columns of a `block_reduce`. A side that no tile holds is 0."""

    def side(group: Axes) -> int:
        folded = tuple(axis for axis in group if axis in node.attrs["over"])
        extent, trails = extent_of(folded), group[len(group) - len(folded) :] == folded
        return extent if trails and isinstance(extent, int) and extent in (1, *BLOCK_SIDES) else 0

    return side(kernel.rows), side(kernel.cols)


def _pair_widths(kernel: Kernel) -> list[Size]:
    """For each `unpair` along the columns, those from the start of one part to the other's end."""
    axes = {node.attrs["axis"] for node in kernel.find("unpair")} - {PAIR}
    return [extent_of(kernel.cols[kernel.cols.index(a) :]) if a in kernel.cols else 0 for a in axes]


def largest_block(kernel: Kernel) -> tuple[int, int]:
    shapes = [(1, 1), *(block_shape(kernel, node) for node in kernel.find("block_reduce"))]
    shapes += [(1, sizes.estimate(width)) for width in _pair_widths(kernel)]
    return max(rows for rows, _ in shapes), max(cols for _, cols in shapes)


def reduces_over_rows(kernel: Kernel) -> list[Node]:
    return [n for n in kernel.find("reduce") if set(n.attrs["over"]) & set(kernel.rows)]


def declines(kernel: Kernel) -> str | None:
    weights = [access_of(dot.operands[1]) for dot in kernel.find("dot")]
    if len(weights) > _MOST_PARTS:
        return f"its user combines {len(weights)} ranges of columns, and a tile holds {_MOST_PARTS}"
    if len(weights) > 1 and any(b.stride(kernel.cols) is None for b in weights):
        return (
            "its user combines columns within blocks, which the loader cannot bring into one tile"
        )
    height, width = largest_block(kernel)
    odd = any(0 in block_shape(kernel, node) for node in kernel.find("block_reduce"))
    # One thread must hold both parts of a pair.
    apart = set(_pair_widths(kernel)) - {n for n in BLOCK_SIDES if n == 2 or n > _QUAD_COLUMNS}
    if odd or apart or width * kernel.parts > _WIDEST_TILE:
        return "its user's blocks do not each lie in one tile"
    if height > 1 and (kernel.offsets or reduces_over_rows(kernel)):
        return "its user's blocks span rows, which this GEMM divides in another way"
    spans = set(filter(None, map(kernel.span, kernel.stores)))
    narrowest = max(_NARROWEST_SUBTILE, width)
    if any(seam % narrowest or any(seam in s[1:] for s in spans) for seam in kernel.seams):
        return "its users' ranges of columns overlap, or do not start where a subtile does"
    return None


def _batch(kernel: Kernel, edge: Node) -> tuple[Axes, ...]:
    return (kernel.batch,) if set(kernel.batch) & set(kernel.strided(edge)) else ()


def operand_packing(kernel: Kernel, edge: Node) -> Packing:
    """As the copy engine needs it. Parts share one MMA, and so one major order."""
    own, ((a,), weights) = kernel.operands[edge], kernel.sides.values()
    across = all(access_of(x).stride(own) == 1 for x in ([a] if edge is a else weights))
    # The tensor cores transpose only 16-bit elements, and a group's rows may start unaligned.
    across = across and edge.dtype.size == 2 and not (edge is a and kernel.offsets)
    return Packing(
        (*((own, kernel.depth) if across else (kernel.depth, own)), *_batch(kernel, edge))
    )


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
    packing = Packing((cols, kernel.rows, *_batch(kernel, edge)), certain=buffer.role != "argument")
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


def scale_grain(kernel: Kernel, role: str, tile: tuple[int, int]) -> int:
    """A run of a tile's rows ("a") or columns ("b") that always has one scale, in every part."""
    dots = kernel.find("dot")
    grain = tile[0] if role == "a" else tile[1] // len(dots)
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
    return grain if grain % _QUAD_COLUMNS == 0 else 1
