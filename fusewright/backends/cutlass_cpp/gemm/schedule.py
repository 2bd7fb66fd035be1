"""The GEMM variants that fit SM120. Its twin gets the same ones, though Hopper has more room."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from fusewright.backends import prologues, tiles
from fusewright.backends.hardware import STAGE_K_BYTES
from fusewright.ir import sizes
from fusewright.ir.kernels import GemmKernel, Operand, Reduce, Side, Variant
from fusewright.ir.target import TARGETS

SHARED_MEMORY = TARGETS["sm120"].shared_memory

_USUAL_TILE, _NARROW_TILE = 128, 32
_QUAD_COLUMNS = 32
"""The four lanes of a quad have eight columns each."""
_BOX_COLUMNS = 64
"""The width of a TMA box of an MN-major operand."""
_MMA_PAIR_COLUMNS = 16
_MOST_STAGES = 8
_RASTER_ROWS = 2048
_LARGE_WEIGHTS = 1 << 20
"""Weights of this many bytes get a variant with narrow tiles, to give more SMs work."""


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int]
    """M and N of the accumulators. The parts of a gated GEMM share N."""
    pingpong: bool
    stages: int
    raster_group: int
    """Tiles along M that are walked together, so that a wave shares operands in L2."""
    warp_n: int
    """The columns of each part that one warp holds."""
    reduced_rows: int
    """The rows that one warp holds, and so one partial covers."""
    buffers: ClassVar[int] = 0
    """The epilogue stages nothing in shared memory."""


def is_paired(kernel: GemmKernel) -> bool:
    """Whether one dense operand has both parts, in neighbouring columns."""
    return kernel.is_paired(kernel.dots[0])


def is_k_major(kernel: GemmKernel, side: Side) -> bool:
    operand = kernel.operands(side)[0]
    if not operand.is_bare:
        return prologues.runs_along_k(kernel, operand)
    return tiles.is_k_major(kernel, operand.load, tiles.operand_layout(kernel, operand.load))


@dataclass(frozen=True)
class StagedScales:
    """What a pipeline stage holds of the operands' scales."""

    of_a: bool
    grain_of_b: int
    """The columns that share a scale, or 0 if B has none."""
    words: int
    """Words for each row or column. The MMA's own scales are bytes, four to a word."""


def _grain(kernel: GemmKernel, b: Operand, width: int) -> int:
    if b.scales is None:
        return 0
    grain = 1 if b.scales.codes else tiles.scale_grain(kernel, b, width)
    return grain if grain % _MMA_PAIR_COLUMNS == 0 else 1


def staged_scales(kernel: GemmKernel, schedule: Schedule) -> StagedScales:
    of_a, width = kernel.products[0].a.scales, schedule.tile[1] // len(kernel.dots)
    words = STAGE_K_BYTES // of_a.block[1] // 4 if of_a and of_a.codes else 1
    grain = math.gcd(*(_grain(kernel, b, width) for b in kernel.operands("b")))
    return StagedScales(of_a is not None, grain, words)


def shared_bytes(kernel: GemmKernel, schedule: Schedule) -> int:
    """The size of the skeleton's `Shared`, which checks it."""
    (height, width), scales = schedule.tile, staged_scales(kernel, schedule)
    lines = height if scales.of_a else 0
    if scales.grain_of_b:
        lines += width // scales.grain_of_b
    stage = (height + width) * STAGE_K_BYTES + 4 * scales.words * max(lines, 1)
    barriers, exchange = 8 * (2 * schedule.stages + 2), 8 * 4 * 8
    return sizes.round_up(schedule.stages * stage, 8) + barriers + exchange


def _shapes(kernel: GemmKernel) -> Iterator[Schedule]:
    """Schedules whose stages are still open."""
    dots, weights = kernel.dots, kernel.products[0].b
    block_m, block_n = tiles.largest_block(kernel)
    if is_paired(kernel):
        block_n *= 2
    usual = max(block_n, _BOX_COLUMNS if dots[1:] else _USUAL_TILE)
    shapes = [(False, usual), (True, usual)]
    if sizes.estimate(kernel.n_extent * kernel.k_extent) * weights.dtype.size >= _LARGE_WEIGHTS:
        least = _NARROW_TILE if is_k_major(kernel, "b") else _BOX_COLUMNS
        shapes.append((True, max(block_n, least)))

    reduces_over_n = any(kernel.reduces_over(node)[1] for node in kernel.find(Reduce))
    for pingpong, n in dict.fromkeys(shapes):
        # Squarer warp tiles take fewer `ldmatrix`, but a reduction over N must be in one warp.
        warps_n = 1 if reduces_over_n or n < 2 * max(block_n, _QUAD_COLUMNS) else 2
        m = _USUAL_TILE // 2 if pingpong else _USUAL_TILE
        if block_m <= m:
            tile = m, n * len(dots)
            yield Schedule(tile, pingpong, 0, _RASTER_ROWS // m, n // warps_n, 16 * warps_n)


def _schedules(kernel: GemmKernel) -> Iterator[Schedule]:
    for shape in _shapes(kernel):
        deepest = (replace(shape, stages=stages) for stages in range(_MOST_STAGES, 1, -1))
        if fits := next((s for s in deepest if shared_bytes(kernel, s) <= SHARED_MEMORY), None):
            yield fits


def declines(kernel: GemmKernel) -> str | None:
    mainloop = tiles.declines_sum_of_products(kernel) or tiles.declines_segmented_b(kernel)
    if objection := mainloop or tiles.declines_fragments(kernel):
        return objection
    if len({b.is_bare for b in kernel.operands("b")}) > 1:
        return "only some parts of its tile have weights that a prologue computes"
    if not any(_schedules(kernel)):
        return f"a tile that holds its user's blocks needs more than {SHARED_MEMORY:,} bytes"
    return None


def gemm_variants(kernel: GemmKernel) -> list[Variant]:
    """Threads take any strides, so only the operands that TMA loads have layouts."""
    layouts = tuple(
        tiles.operand_layout(kernel, op) if kernel.is_bare_operand(op) else None
        for op in kernel.accesses
    )
    return [Variant(schedule, layouts) for schedule in _schedules(kernel)]
