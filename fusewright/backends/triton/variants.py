"""The tiles that Triton gets for a kernel, and the edges that it may move in vectors."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.chunks import row_reductions
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    Axes,
    GemmSchedule,
    Kernel,
    Packing,
    RowSchedule,
    Variant,
    access_of,
    extent_of,
    position,
)
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

STEP_BYTES = 128
"""Of depth in one step of a GEMM. So a step of 8-bit elements has one scale."""

_GEMM_TILES = ((128, 256), (128, 128), (64, 64), (32, 64))
_MOST_PARTS, _WIDEST_TILE, _LARGEST_BLOCK = 4, 256, 128
_LONGEST_HELD_ROW = 1 << 15
_ROW_THREADS, _PER_THREAD = 256, 16
_LARGE_ROW_TILE, _LARGE_GEMM_TILE = 1 << 18, (256, 256)
_WIDTH_MULTIPLE = 8
"""What a packed variant asks of a width that is only known at launch."""


def padded(extent: Size, most: int = 1 << 30) -> int:
    """The lanes that cover `extent`, since each side of a Triton tensor is a power of two."""
    return min(most, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else most


def split_blocks(kernel: Kernel, group: Axes) -> tuple[Axes, Axes]:
    """The axes that a tile takes as one flat range, then those of blocks and pairs."""
    blocks = kernel.find("block_reduce") if kernel.skeleton == "gemm" else kernel.find("reduce")
    apart = {PAIR, *(node.attrs["axis"] for node in kernel.find("unpair"))}
    apart.update(*(n.attrs["over"] for n in blocks if n not in row_reductions(kernel)))
    first = next((number for number, axis in enumerate(group) if axis in apart), len(group))
    return group[:first], group[first:]


def block_lanes(kernel: Kernel, group: Axes) -> int:
    return math.prod(padded(axis.extent) for axis in split_blocks(kernel, group)[1])


def end_limits(kernel: Kernel, names: Container[str]) -> list[Size]:
    """Where a GEMM's last blocks overshoot, for something that varies along `names`."""
    limits = []
    for group, end in zip((kernel.rows, kernel.cols), kernel.ends or (), strict=False):
        index = [axis.symbol * (axis.name in names) for axis in group]
        if end != extent_of(group) and any(index):
            limits.append(end - 1 - sizes.ravel(index, [axis.extent for axis in group]))
    return limits


def moving(kernel: Kernel, edge: Node) -> set[str]:
    """The axes along which an edge changes, with those that a fill walks on its own."""
    return {*kernel.varies[edge], *(axis.name for axis in edge.attrs.get("over", ()))}


def limits_of(kernel: Kernel, edge: Node) -> list[Size]:
    """An element is touched if it is inside for any of the points that share it."""
    names, limits = moving(kernel, edge), []
    for limit in access_of(edge).limits:
        others = (axis for axis in kernel.axes if axis.name not in names)
        rising = {a: sizes.at_most(1, sizes.coefficient(limit, a.name)) for a in others}
        best = {axis.name: (axis.extent - 1) * rises for axis, rises in rising.items()}
        limits.append(sizes.substitute(limit, best))
    ends = [] if edge in kernel.mainloop_loads else end_limits(kernel, names)
    return list(dict.fromkeys([*limits, *ends]))


def declines(kernel: Kernel) -> str | None:
    weights = [access_of(edge) for edge in kernel.sides["b"]]
    if len(weights) > _MOST_PARTS:
        return f"its user combines more than {_MOST_PARTS} ranges of columns"
    if len(weights) > 1 and any(b.stride(kernel.cols) is None for b in weights):
        return "its user combines columns within blocks, so that the weights would be copied"
    down, across = (block_lanes(kernel, group) for group in (kernel.rows, kernel.cols))
    exact = [extent_of(split_blocks(kernel, group)[1]) for group in (kernel.rows, kernel.cols)]
    fits = max(down, across) <= _LARGEST_BLOCK and across * kernel.parts <= _WIDEST_TILE
    if not fits or exact != [down, across]:
        return "its user's blocks are too large for a tile, or not a power of two"
    if down > 1 and kernel.offsets:
        return "its user's blocks span rows, which may be of different groups"
    return None


def _dense_axes(kernel: Kernel, edge: Node) -> Axes:
    """The trailing columns along which an edge's lanes are its buffer's adjacent elements."""
    access, (flat, blocks) = access_of(edge), split_blocks(kernel, kernel.cols)
    columns = (*flat, *access.among(dict.fromkeys((*blocks, PAIR))))
    dense: Axes = ()
    for axis in reversed(columns):
        if access.stride((axis, *dense)) != 1:
            break
        dense = (axis, *dense)
        if axis in blocks and padded(axis.extent) != axis.extent:
            break
    return dense


def _stops_between_vectors(limit: Size, dense: Axes, count: int) -> bool:
    """Whether `limit` has one sign in each aligned run of `count` elements."""
    while dense[1:] and sizes.divide(extent_of(dense[1:]), count) is not None:
        dense = dense[1:]
    names = {axis.name for axis in dense}
    step = -sizes.coefficient(limit, dense[-1].name)
    end = limit + int(sizes.at_most(1, step)) + step * position(dense)
    whole = step == 0 or sizes.divide(end, step * count) is not None
    return whole and not sizes.symbols(end) & names


def _vector_packing(kernel: Kernel, edge: Node) -> Packing | None:
    """The widest vectors in which an edge is expected to be aligned, and each is masked whole."""
    access, dense, size = access_of(edge), _dense_axes(kernel, edge), edge.dtype.size
    positions, names = edge.operands[edge.op == "store" :], {axis.name for axis in dense}
    if not dense or any(kernel.varies[at] & names for at in positions):
        return None
    others: list[Axes] = [(axis,) for axis in kernel.strided(edge) if axis not in dense]
    if kernel.skeleton == "gemm" and edge.op == "load":
        # It is copied if it turns out otherwise, which takes whole groups of axes.
        others = [kernel.rows, *filter(None, [access.among(kernel.batch)])]
        tile = kernel.rows and access.among(kernel.rows) == kernel.rows
        if not tile or dense[: len(kernel.cols)] != kernel.cols:
            return None
    checked = dense == kernel.cols and _checks_width(kernel)
    for count in (16, 8, 4, 2):
        packing = Packing((dense, *others), alignment=count * size)
        whole = sizes.divide(extent_of(dense), count) is not None and packing.expected(access)
        if (
            count * size <= ALIGNMENT
            and (whole or (checked and count <= _WIDTH_MULTIPLE))
            and all(_stops_between_vectors(n, dense, count) for n in limits_of(kernel, edge))
        ):
            return packing
    return None


def _checks_width(kernel: Kernel) -> bool:
    return kernel.skeleton == "row" and not isinstance(extent_of(kernel.cols), int)


def row_variants(kernel: Kernel, large: bool) -> list[Variant]:
    """One tile, with vectors and without. A row too long for it is streamed, or shared out."""
    flat, tile = extent_of(split_blocks(kernel, kernel.cols)[0]), _ROW_THREADS * _PER_THREAD
    block = block_lanes(kernel, kernel.cols)
    width, reduces = padded(flat) * block, bool(row_reductions(kernel))
    streams = reduces and width > _LONGEST_HELD_ROW
    if not isinstance(flat, int) and kernel.rows:
        width = max(block, tile // 4)
    elif streams or not reduces:
        width = min(width, (8 if large else 2) * tile if streams else tile)
    if any(node.attrs["over"][0] not in kernel.cols for node in kernel.find("reduce")):
        width = max(width, 128 if kernel.rows else tile)

    threads = min(max(1, width // _PER_THREAD), 1024)
    most = min(_LARGE_ROW_TILE // width, 256) if large else _ROW_THREADS // threads
    rows = padded(extent_of(kernel.rows), max(1, most))
    schedule = RowSchedule(threads, rows, width // threads, 1, "global" if streams else "registers")
    packings = tuple(_vector_packing(kernel, edge) for edge in kernel.edges)
    packed = Variant(schedule, packings, cols_multiple=_WIDTH_MULTIPLE ** _checks_width(kernel))
    return [*[packed] * any(packings), Variant(schedule, (None,) * len(packings))]


def _gemm_packing(kernel: Kernel, edge: Node) -> Packing | None:
    if edge in kernel.operands:
        own, is_a = kernel.operands[edge], edge in kernel.sides["a"]
        length = kernel.height if is_a else kernel.width * (1 + (PAIR in own))
        # Only 16-bit elements are cheap to transpose, and a group starts at any row.
        across = edge.dtype.size == 2 and access_of(edge).stride(own) == 1
        across &= sizes.divide(length, ALIGNMENT // 2) is not None and not (is_a and kernel.offsets)
        batch = tuple(axis for axis in kernel.batch if axis in kernel.strided(edge))
        groups = (own, kernel.depth) if across else (kernel.depth, own)
        return Packing((*groups, batch) if batch else groups)
    partial = edge.op == "store" and edge.operands[0].op == "reduce"
    if partial or edge in kernel.mainloop_loads or edge.operands[edge.op == "store" :]:
        return None
    packing, ours = _vector_packing(kernel, edge), access_of(edge).buffer.role != "argument"
    if packing and ours:
        return replace(packing, certain=True)
    # A GEMM has no general variant, so a store to a caller's tensor must take any strides.
    return packing if edge.op == "load" and not access_of(edge).limits else None


def gemm_variants(kernel: Kernel, target: Target, large: bool) -> list[Variant]:
    packings = tuple(_gemm_packing(kernel, edge) for edge in kernel.edges)
    down, across = (block_lanes(kernel, group) for group in (kernel.rows, kernel.cols))
    # The widest tile leaves registers for one more tile of values, if that moves in vectors.
    tiles = [
        packing
        for edge, packing in zip(kernel.edges, packings, strict=True)
        if access_of(edge).among(kernel.rows) and access_of(edge).among(kernel.cols)
    ]
    roomy = len(tiles) <= 1 and all(tiles) and not kernel.promotes
    roomy &= target.shared_memory >= 3 * STEP_BYTES * sum(_GEMM_TILES[0])
    schedules = []
    for rows, cols in [_LARGE_GEMM_TILE] if large else _GEMM_TILES[not roomy :]:
        rows = max(rows, down)
        cols = kernel.parts * max(cols // padded(kernel.parts), across, 16)
        stages = min(target.shared_memory // (STEP_BYTES * (rows + cols)), 4 if rows > 32 else 6)
        schedules.append(GemmSchedule((rows, cols), (1, 1), False, stages, 8, cols, 1, rows))
    return [Variant(schedule, packings) for schedule in dict.fromkeys(schedules)]
