"""The GEMM variants that the skeleton can run: what fits Hopper's registers and shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.cute.gemm_edges import (
    expected_alignment,
    largest_block,
    operand_packing,
    reduces_over_rows,
    scale_grain,
    tile_columns,
    tile_packing,
)
from fusewright.ir import sizes
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    GemmSchedule,
    Kernel,
    Packing,
    Variant,
    access_of,
    extent_of,
    in_role,
)
from fusewright.ir.target import Target

_COOPERATIVE_TILES = ((128, 256), (256, 128), (256, 192), (128, 192), (128, 128), (128, 64))
_PINGPONG_TILES = ((128, 192), (128, 128), (64, 256), (64, 192), (64, 128), (64, 64))
_SWAPPED_TILES = tuple(itertools.product((16, 32, 64, 128), (128, 256)))
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
"""Two at most: clusters of four cannot use all of an H100's SMs."""
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGES = 8
_BAND_ROWS = 2048
"""With these, a wave of tiles is about square."""

_EPILOGUE_WARPS, _STRIP_ROWS, _STAGE_ROW_BYTES, _NARROWEST_SWIZZLE = 8, 16, 128, 32
_BLOCK_SCRATCH = 256
_SPARE_REGISTERS = 208
"""Of 240, for accumulators and for what else lives through the mainloop."""
_THREADED_REGISTERS = 40
"""What each of those threads gives up to a loader that moves operands itself."""


def _staged_rows(kernel: Kernel, subtile: int) -> dict[int, int]:
    """For the number of each edge that is a tile, the bytes in one row of a subtile."""
    found = {}
    for number, edge in enumerate(kernel.edges):
        if cols := tile_columns(kernel, edge):
            halves = 4 if PAIR in cols[0] else 2 if cols[0] == kernel.cols else 1
            found[number] = subtile * halves // 2 * edge.dtype.size
    return found


def _scale_counts(kernel: Kernel, tile: tuple[int, int]) -> list[int]:
    """In a stage, for A and for B."""
    dot = kernel.find("dot")[0]
    return [
        extent // scale_grain(kernel, role, tile) if in_role(dot, role) else 0
        for role, extent in zip("ab", tile, strict=True)
    ]


def _ring_bytes(schedule: GemmSchedule) -> int:
    return schedule.stages * sum(schedule.tile) * _STAGE_ROW_BYTES


def _shared_bytes(kernel: Kernel, variant: Variant, rows: dict[int, int], scales: list[int]) -> int:
    schedule = variant.schedule
    assert isinstance(schedule, GemmSchedule)
    small = [_BLOCK_SCRATCH, *(schedule.stages * each for each in (8, 8, *(4 * n for n in scales)))]
    small += [_EPILOGUE_WARPS * schedule.subtile * 8 for _ in reduces_over_rows(kernel)]
    used, warps = _ring_bytes(schedule), _EPILOGUE_WARPS
    if schedule.swapped:
        warps = schedule.tile[0] // _STRIP_ROWS
    for number, row in rows.items() if schedule.buffers else ():
        bulk = variant.packings[number] is not None
        used += sizes.round_up(warps * _STRIP_ROWS * row * (schedule.buffers if bulk else 1), 1024)
        small.append(8 * _EPILOGUE_WARPS * schedule.buffers * (kernel.edges[number].op == "load"))
    return used + sum(sizes.round_up(length, ALIGNMENT) for length in small)


def shared_bytes(kernel: Kernel, variant: Variant) -> int:
    schedule = variant.schedule
    assert isinstance(schedule, GemmSchedule)
    rows, scales = _staged_rows(kernel, schedule.subtile), _scale_counts(kernel, schedule.tile)
    return _shared_bytes(kernel, variant, rows, scales)


def _registers(kernel: Kernel, schedule: GemmSchedule) -> tuple[int, int]:
    """A thread's accumulators, and what else lives through the mainloop."""
    height, width = schedule.tile[::-1] if schedule.swapped else schedule.tile
    strips = height // (64 if schedule.pingpong else 128)
    loads = [access_of(n) for n in kernel.find("load") if n not in kernel.mainloop_loads]
    by_col = sum(bool(a.among(kernel.cols)) and not a.among(kernel.rows) for a in loads)
    by_row = sum(not a.among(kernel.cols) for a in loads)
    others = strips * 2 * by_row + by_col * schedule.tile[1] // kernel.parts // 32
    others += _THREADED_REGISTERS * (bool(schedule.threaded) and not schedule.swapped)
    if kernel.promotes:
        piece = width if (strips + 1) * width <= 384 else width // 2
        scales = _scale_counts(kernel, schedule.tile)[not schedule.swapped]
        return strips * width // 2, others + piece // 2 + min(scales, piece // 4)
    # A body with many tiles or outputs needs room for a subtile of each.
    return strips * width // 2, others + 4 * min(
        len(loads) - by_col - by_row + len(kernel.stores), 8
    )


def _shapes(kernel: Kernel) -> Iterator[GemmSchedule]:
    """Schedules whose stages and buffers are still open."""
    tall = largest_block(kernel)[0] > 1
    for pingpong, tiles in ((False, _COOPERATIVE_TILES), (True, _PINGPONG_TILES)):
        for tile, cluster in itertools.product(tiles, _CLUSTERS):
            # A lone warpgroup would leave the tensor cores idle while it promotes.
            if not (pingpong and (kernel.promotes or tall)) and (tile[0] == 128 or not tall):
                band = sizes.ceil_div(_BAND_ROWS, tile[0] * cluster[0])
                yield GemmSchedule(tile, cluster, pingpong, 0, band, 0, 0)
    depth = extent_of(kernel.depth) * next(iter(kernel.operands)).dtype.size
    steps = sizes.ceil_div(depth, _STAGE_ROW_BYTES) if isinstance(depth, int) else 1
    for tile, split in itertools.product(_SWAPPED_TILES, _SPLITS):
        if not tall and split <= steps and (tile[0] >= 64 or not reduces_over_rows(kernel)):
            band = _BAND_ROWS // tile[0]
            yield GemmSchedule(tile, (1, 1), False, 0, band, 0, 0, swapped=True, split=split)


def _loaders(kernel: Kernel) -> dict[str, tuple[Packing | None, ...]]:
    """The edges' packings, for each choice of the operands that threads load."""
    usual = {
        edge: operand_packing(kernel, edge)
        if edge in kernel.operands
        else tile_packing(kernel, edge)
        for edge in kernel.edges
    }
    loose: dict[str, dict[object, Packing]] = {}
    for role, edges in kernel.sides.items():
        packings = [operand_packing(kernel, edge) for edge in edges]
        least = min(expected_alignment(*pair) or 0 for pair in zip(packings, edges, strict=True))
        # Where a pitch is only known at launch, it is hoped to be aligned.
        known = all(isinstance(access_of(edges[0]).stride(g), int) for g in packings[0].groups[:2])
        if 0 < least < ALIGNMENT and known:
            unit = least if least >= 4 else edges[0].dtype.size
            loose[role] = {
                e: replace(p, alignment=unit) for e, p in zip(edges, packings, strict=True)
            }
    choices = (roles for count in range(3) for roles in itertools.combinations(loose, count))
    return {
        "".join(roles): tuple(
            next((loose[role][edge] for role in roles if edge in loose[role]), usual[edge])
            for edge in kernel.edges
        )
        for roles in choices
    }


def _filled(kernel: Kernel, variant: Variant, target: Target) -> Variant | None:
    """Stages of the mainloop come first, and the epilogue's buffers get what is left."""
    schedule = variant.schedule
    assert isinstance(schedule, GemmSchedule)
    (height, width), subtile = schedule.tile, schedule.subtile
    rows, scales = _staged_rows(kernel, subtile), _scale_counts(kernel, schedule.tile)
    if min(rows.values(), default=_NARROWEST_SWIZZLE) < _NARROWEST_SWIZZLE:
        return None
    strips = 1 if schedule.swapped else height // (64 if schedule.pingpong else 128)
    subtiles = strips * width // (kernel.parts * subtile)
    operands = zip(kernel.edges, variant.packings, strict=True)
    unstaged = tuple(packing if edge in kernel.operands else None for edge, packing in operands)
    stage_counts = range(_MOST_STAGES, 1, -1)
    for stages, buffers in (
        *itertools.product(stage_counts, (4, 3, 2, 1)),
        *itertools.product(stage_counts, [0]),
    ):
        filled = replace(schedule, stages=stages, buffers=buffers)
        # A swapped tile's sums, in rows with 16 bytes of padding, take the place of the stages.
        holds_sums = not schedule.swapped or _ring_bytes(filled) >= height * (4 * width + 16)
        if holds_sums and subtiles % max(buffers, 1) == 0:
            found = Variant(filled, variant.packings if buffers else unstaged)
            if _shared_bytes(kernel, found, rows, scales) <= target.shared_memory:
                return found
    return None


def _variants(kernel: Kernel, target: Target, *, may_spill: bool) -> Iterator[Variant]:
    widest = largest_block(kernel)[1]
    subtiles = [subtile for subtile in (64, 32) if subtile >= widest] or [widest]
    for shape, (threaded, packings) in itertools.product(_shapes(kernel), _loaders(kernel).items()):
        shape = replace(shape, threaded=threaded)
        sums, others = _registers(kernel, shape)
        crowded = sums + others > _SPARE_REGISTERS and sums > (128 if may_spill else 64)
        if crowded or (threaded and shape.cluster != (1, 1)):
            continue
        for subtile in (n for n in subtiles if shape.tile[1] % (kernel.parts * n) == 0):
            if found := _filled(kernel, Variant(replace(shape, subtile=subtile), packings), target):
                yield found


def gemm_variants(kernel: Kernel, target: Target) -> list[Variant]:
    roomy = list(_variants(kernel, target, may_spill=False))
    return roomy or list(_variants(kernel, target, may_spill=True))
