"""The GEMM variants that the skeleton can run: what fits Hopper's registers and shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    GemmSchedule,
    Kernel,
    Packing,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.target import Target

_COOPERATIVE_TILES = ((128, 256), (256, 128), (256, 192), (128, 192), (128, 128), (128, 64))
_PINGPONG_TILES = ((128, 192), (128, 128), (64, 256), (64, 192), (64, 128), (64, 64))
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
"""Two at most: clusters of four cannot use all of an H100's SMs."""
_SUBTILES = (64, 32)
_MOST_PARTS = 4
_MOST_STAGES = 8
_BAND_ROWS = 2048
"""With these, a wave of tiles is about square."""

_EPILOGUE_WARPS, _STRIP_ROWS, _STAGE_ROW_BYTES, _SWIZZLE_PERIOD = 8, 16, 128, 1024
_SPARE_REGISTERS = 208
"""Of 240, for accumulators and for what else lives through the mainloop."""


def declines(kernel: Kernel) -> str | None:
    weights = [access_of(dot.operands[1]) for dot in kernel.find("dot")]
    if len(weights) > _MOST_PARTS:
        return f"its user combines {len(weights)} ranges of columns, and a tile holds {_MOST_PARTS}"
    if len(weights) > 1 and any(b.stride(kernel.cols) is None for b in weights):
        return (
            "its user combines columns within blocks, which the loader cannot bring into one tile"
        )
    return None


def _packing(kernel: Kernel, edge: Node) -> Packing | None:
    access, strided = access_of(edge), kernel.strided(edge)
    batch = (kernel.batch,) if set(kernel.batch) & set(strided) else ()
    if edge in kernel.operands:
        # Parts share one MMA, and so one major order.
        own, others = kernel.operands[edge], list(kernel.operands)
        alike = [edge] if edge is others[0] else others[1:]
        across = all(access_of(operand).stride(own) == 1 for operand in alike)
        return Packing((own, kernel.depth, *batch) if across else (kernel.depth, own, *batch))
    cols = (*kernel.cols, *access.among([PAIR]))
    tile = bool(kernel.rows and kernel.cols) and {*kernel.rows, *cols} <= set(strided)
    if edge.op == "store":
        # The copy engine ends each row on a whole 16 bytes, which only a temporary has to spare.
        width, buffer = extent_of(cols), access.buffer
        padded = buffer.role == "temporary" and buffer.shape[-1:] == (width,)
        tile = tile and (padded or sizes.divide(width * edge.dtype.size, ALIGNMENT) is not None)
    packing = Packing((cols, kernel.rows, *batch))
    return packing if tile and packing.expected(access) else None


def shared_bytes(kernel: Kernel, variant: Variant) -> int:
    schedule = variant.schedule
    assert isinstance(schedule, GemmSchedule)
    used = _SWIZZLE_PERIOD + schedule.stages * sum(schedule.tile) * _STAGE_ROW_BYTES
    for edge, packing in zip(kernel.edges, variant.packings, strict=True):
        row = _EPILOGUE_WARPS * schedule.subtile * edge.dtype.size
        if packing and edge not in kernel.operands:
            used += row * _STRIP_ROWS * schedule.buffers * (2 if PAIR in packing.groups[0] else 1)
            used += _SWIZZLE_PERIOD if edge.op == "load" else 0
        elif edge.op == "store" and set(edge.operand.attrs.get("over", ())) & set(kernel.rows):
            used += row
    return used


def _registers(kernel: Kernel, tile: tuple[int, int], strips: int) -> int:
    loads = [access_of(node) for node in kernel.find("load") if node not in kernel.operands]
    by_col = sum(bool(a.among(kernel.cols)) and not a.among(kernel.rows) for a in loads)
    by_row = sum(not a.among(kernel.cols) for a in loads)
    # A body with many tiles or outputs needs room for a subtile of each.
    tiles = len(loads) - by_col - by_row + len(kernel.stores)
    return (
        strips * (tile[1] // 2 + 2 * by_row)
        + by_col * tile[1] // kernel.parts // 32
        + 4 * min(tiles, 8)
    )


def gemm_variants(kernel: Kernel, target: Target) -> Iterator[Variant]:
    packings = tuple(_packing(kernel, edge) for edge in kernel.edges)
    shapes = [(tile, False) for tile in _COOPERATIVE_TILES] + [
        (tile, True) for tile in _PINGPONG_TILES
    ]
    for (tile, pingpong), cluster, subtile in itertools.product(shapes, _CLUSTERS, _SUBTILES):
        strips = tile[0] // (64 if pingpong else 128)
        crowded = _registers(kernel, tile, strips) > _SPARE_REGISTERS
        if tile[1] % (kernel.parts * subtile) or (crowded and tile[1] * strips > 128):
            continue
        subtiles = strips * tile[1] // (kernel.parts * subtile)
        band = sizes.ceil_div(_BAND_ROWS, tile[0] * cluster[0])
        schedule = GemmSchedule(tile, cluster, pingpong, 0, band, subtile, 0)
        # Stages of the mainloop come first, and the epilogue's buffers get what is left.
        depths = itertools.product(range(_MOST_STAGES, 1, -1), (4, 3, 2, 1))
        for stages, buffers in depths:
            variant = Variant(replace(schedule, stages=stages, buffers=buffers), packings)
            if subtiles % buffers == 0 and shared_bytes(kernel, variant) <= target.shared_memory:
                yield variant
                break
