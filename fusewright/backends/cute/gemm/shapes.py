"""The tiles, clusters and splits that a CuTe GEMM may have, before anything is fitted to them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.backends.cute.gemm.schedule import WGMMA_M, Schedule
from fusewright.backends.hardware import STAGE_K_BYTES
from fusewright.backends.tiles import largest_block, operand_layout, promotes, reductions_over_m
from fusewright.ir.dtypes import I8
from fusewright.ir.kernels import (
    GemmKernel,
)
from fusewright.ir.sizes import ceil_div

_COOPERATIVE_TILES = (
    (256, 128),
    (256, 192),
    *((128, n) for n in (256, 224, 192, 160, 128, 96, 64)),
)
_PINGPONG_TILES = ((128, 192), (128, 128), (64, 256), (64, 192), (64, 128), (64, 96), (64, 64))
_PROMOTING_PINGPONG_TILES = tuple((64, n) for n in (160, 128, 96, 64, 32))
"""A lone warpgroup leaves the tensor cores idle while it promotes, so only small tiles pay."""
_SWAP_AB_TILES = (
    *((m, 32) for m in (32, 64)),
    *((m, 64) for m in (16, 32, 64, 128)),
    *((m, 128) for m in (16, 32, 64, 128, 160, 192, 256)),
    *((m, 192) for m in (64, 128, 160, 192)),
    *((m, 256) for m in (16, 32, 64, 96, 128, 160)),
)
_DECODING_TILES = (
    *itertools.product((16, 32, 64), (64, 128, 192, 256)),
    *((m, n) for m in (96, 128) for n in (64, 128, 256)),
    *((m, 128) for m in (192, 256)),
)
_MOST_DECODING_ROWS = {1: 256, 2: 256, 4: 64}
"""By the panels of a stage."""
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
_WIDE_CLUSTERS = ((4, 1), (1, 4))
"""These cannot use all of an H100's SMs, so they only pay where the L2 is the limit."""
_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_WIDTH_BUDGET = 1200
"""Each width of MMA is a copy of the mainloop, whose time to build grows with its columns."""
_RASTER_ROWS = 2048
"""The rows of a raster group. With this many, a wave of tiles is about square."""


def _with_cluster(schedule: Schedule, cluster: tuple[int, int]) -> Schedule:
    raster_group = ceil_div(_RASTER_ROWS, schedule.tile[0] * cluster[0])
    return replace(schedule, cluster=cluster, raster_group=raster_group)


def open_schedule(
    tile: tuple[int, int], cluster: tuple[int, int], *, pingpong: bool = False
) -> Schedule:
    """A schedule whose stages, subtile and buffers are still to be chosen."""
    return _with_cluster(Schedule(tile, cluster, pingpong, 0, 0, 0, 0), cluster)


def _row_step(kernel: GemmKernel, most_rows: int) -> int:
    """Each step is a copy of the mainloop, so those that are long or many take coarser ones."""
    # Where M is the dense axis, a tile that starts within a cache line loads at half the speed.
    m_major = any(operand_layout(kernel, a.load).groups[0] != k for a, _, k in kernel.products)
    if m_major or reductions_over_m(kernel):
        return 64
    if kernel.offsets and most_rows > 128:
        return 32
    long_mainloop = promotes(kernel) or len(kernel.products) > 1
    coarse = most_rows > (32 if long_mainloop else 64 if kernel.offsets else 192)
    # An int8 MMA's N is a multiple of 16.
    return 16 if coarse or kernel.operand_dtype == I8 else 8


def _fewest_rows(kernel: GemmKernel, tile: tuple[int, int], step: int) -> int:
    """A group may have any number of rows. Otherwise a smaller tile serves below half of this."""
    if kernel.offsets or tile[0] <= 64:
        return step
    widths = range(tile[0], tile[0] // 2, -step)
    costs = itertools.accumulate(width * (2 if tile[1] > 192 else 1) for width in widths)
    return min(width for width, cost in zip(widths, costs, strict=True) if cost <= _WIDTH_BUDGET)


def swap_ab_shapes(
    kernel: GemmKernel, tiles: Sequence[tuple[int, int]], panels: int = 1
) -> Iterator[Schedule]:
    if largest_block(kernel)[0] > 1:
        return
    k_bytes = kernel.k_extent * kernel.operand_dtype.size
    for tile, split_k in itertools.product(tiles, _SPLITS):
        step = _row_step(kernel, tile[0])
        too_short = isinstance(k_bytes, int) and split_k > ceil_div(k_bytes, STAGE_K_BYTES * panels)
        if tile[0] % step == 0 and not too_short:
            shape = replace(
                open_schedule(tile, (1, 1)), swap_ab=True, split_k=split_k, panels=panels
            )
            yield replace(shape, row_step=step, fewest_rows=_fewest_rows(kernel, tile, step))


def decoding_shapes(kernel: GemmKernel, panel_choices: Sequence[int]) -> Iterator[Schedule]:
    """Only an MMA's rows can come from registers, so decoded weights need swap-AB.

    Each width of MMA is a copy of the decoder too, so a tile has only one or two.
    """
    for panels in panel_choices:
        most = _MOST_DECODING_ROWS[panels]
        for shape in swap_ab_shapes(kernel, [x for x in _DECODING_TILES if x[0] <= most], panels):
            m, n = shape.tile
            step = max(shape.row_step, 32) if m > 64 else shape.row_step
            shape = replace(shape, row_step=step, fewest_rows=m - step if m > 96 else m)
            yield shape
            if m <= 64 and n <= 128:
                yield replace(shape, ctas_per_sm=2)
            if m >= 64 and shape.split_k == 1:
                yield _with_cluster(shape, (1, 2))


def hopper_shapes(kernel: GemmKernel) -> Iterator[Schedule]:
    tall = largest_block(kernel)[0] > 1
    for tile, cluster in itertools.product(_COOPERATIVE_TILES, _CLUSTERS):
        if tile[0] == 128 or not tall:
            yield open_schedule(tile, cluster)
    for n, cluster in itertools.product((64, 96, 128), _WIDE_CLUSTERS):
        yield open_schedule((128, n), cluster)
    if not tall:
        tiles = _PROMOTING_PINGPONG_TILES if promotes(kernel) else _PINGPONG_TILES
        for tile, cluster in itertools.product(tiles, _CLUSTERS):
            yield open_schedule(tile, cluster, pingpong=True)
    for shape in swap_ab_shapes(kernel, _SWAP_AB_TILES):
        m, n = shape.tile
        if promotes(kernel) and n < WGMMA_M:
            continue  # The MMA's idle rows would read scales that do not exist.
        yield shape
        if m <= 64 and n <= 128:
            yield replace(shape, ctas_per_sm=2)
        if m >= 64 and shape.split_k == 1:
            wide = _WIDE_CLUSTERS if 64 < m <= 192 and n <= 128 else ()
            yield from (_with_cluster(shape, cluster) for cluster in (*_CLUSTERS[:2], *wide))
