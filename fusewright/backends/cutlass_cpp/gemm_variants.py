"""The GEMM variants that fit SM120. Its twin gets the same ones, though Hopper has more room."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fusewright.backends import tiles
from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    PAIR,
    GemmSchedule,
    Kernel,
    Variant,
    access_of,
    extent_of,
    in_role,
)
from fusewright.ir.target import TARGETS

SHARED_MEMORY = TARGETS["sm120"].shared_memory

_LINE = 128
"""Bytes of depth in a stage."""
_USUAL_TILE, _NARROW_TILE = 128, 32
_QUAD_COLUMNS = 32
"""The four lanes of a quad have eight each."""
_BOX_COLUMNS = 64
"""Of an operand that is not K-major."""
_MMA_PAIR_COLUMNS = 16
_MOST_STAGES = 8
_BAND_ROWS = 2048
_LARGE_WEIGHTS = 1 << 20
"""Bytes from which few rows are worth a variant with narrow tiles, which spread over more SMs."""


def is_paired(kernel: Kernel) -> bool:
    """Whether one dense operand has both parts, in neighbouring columns."""
    return PAIR.name in kernel.varies[kernel.find("dot")[0]]


def is_k_major(kernel: Kernel, edge: Node) -> bool:
    return tiles.operand_packing(kernel, edge).groups[0] == kernel.depth


@dataclass(frozen=True)
class Scales:
    """What a stage holds of the operands' scales."""

    of_a: bool
    grain_of_b: int
    """Columns that share one, or 0 if B has none."""
    words: int
    """For each row or column. The MMA's own scales are bytes, four to a word."""


def _grain(kernel: Kernel, dot: Node, width: int) -> int:
    if (scale := in_role(dot, "b")) is None:
        return 0
    own = kernel.operands[dot.operands[1]]
    if "codes" in scale.attrs or access_of(scale).among(own):
        return 1
    flat = sizes.ravel([axis.symbol for axis in own], [axis.extent for axis in own])
    for position in scale.operands:
        start = position.attrs["value"] - flat
        width = math.gcd(width, scale.attrs["block"][0], start) if isinstance(start, int) else 1
    return width if width % _MMA_PAIR_COLUMNS == 0 else 1


def staged_scales(kernel: Kernel, schedule: GemmSchedule) -> Scales:
    dots = kernel.find("dot")
    of_a, width = in_role(dots[0], "a"), schedule.tile[1] // len(dots)
    words = _LINE // of_a.attrs["block"][1] // 4 if of_a and "codes" in of_a.attrs else 1
    return Scales(of_a is not None, math.gcd(*(_grain(kernel, dot, width) for dot in dots)), words)


def shared_bytes(kernel: Kernel, schedule: GemmSchedule) -> int:
    """The size of the skeleton's `Shared`, which checks it."""
    (height, width), scales = schedule.tile, staged_scales(kernel, schedule)
    lines = height * scales.of_a + (scales.grain_of_b and width // scales.grain_of_b)
    stage = (height + width) * _LINE + 4 * scales.words * max(lines, 1)
    barriers, exchange = 8 * (2 * schedule.stages + 2), 8 * 4 * 8
    return sizes.round_up(schedule.stages * stage, 8) + barriers + exchange


def _shapes(kernel: Kernel) -> Iterator[GemmSchedule]:
    """Schedules whose stages are still open."""
    dots = kernel.find("dot")
    block_rows, block_cols = tiles.largest_block(kernel)
    block_cols *= 1 + is_paired(kernel)
    usual = max(block_cols, _BOX_COLUMNS if dots[1:] else _USUAL_TILE)
    shapes = [(False, usual), (True, usual)]
    weights = dots[0].operands[1]
    large = sizes.estimate(kernel.width * extent_of(kernel.depth)) * weights.dtype.size
    if large >= _LARGE_WEIGHTS:
        least = _NARROW_TILE if is_k_major(kernel, weights) else _BOX_COLUMNS
        shapes.append((True, max(block_cols, least)))

    along_rows = any(set(n.attrs["over"]) & set(kernel.cols) for n in kernel.find("reduce"))
    for pingpong, width in dict.fromkeys(shapes):
        # Squarer shares take fewer `ldmatrix`, but what is folded along a row must be in one warp.
        across = 1 if along_rows or width < 2 * max(block_cols, _QUAD_COLUMNS) else 2
        height = _USUAL_TILE // (1 + pingpong)
        if block_rows <= height:
            tile, band = (height, width * len(dots)), _BAND_ROWS // height
            yield GemmSchedule(tile, (1, 1), pingpong, 0, band, width // across, 0, 16 * across)


def _schedules(kernel: Kernel) -> Iterator[GemmSchedule]:
    for shape in _shapes(kernel):
        deepest = (replace(shape, stages=stages) for stages in range(_MOST_STAGES, 1, -1))
        if fits := next((s for s in deepest if shared_bytes(kernel, s) <= SHARED_MEMORY), None):
            yield fits


def declines(kernel: Kernel) -> str | None:
    if objection := tiles.declines(kernel):
        return objection
    if not any(_schedules(kernel)):
        return f"a tile that holds its user's blocks needs more than {SHARED_MEMORY:,} bytes"
    return None


def gemm_variants(kernel: Kernel) -> list[Variant]:
    """The epilogue's edges take any strides, so only the operands are packed."""
    packings = tuple(
        tiles.operand_packing(kernel, edge) if edge in kernel.operands else None
        for edge in kernel.edges
    )
    return [Variant(schedule, packings) for schedule in _schedules(kernel)]
