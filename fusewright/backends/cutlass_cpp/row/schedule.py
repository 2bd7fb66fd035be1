"""The one variant of a row kernel. It checks strides and alignment as it runs, so it is general."""

from __future__ import annotations

import math

from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.rows import chunk_sizes
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Reduce,
    RowKernel,
    Variant,
    extent_of,
)

_CTA_THREADS = 128
"""Short rows share a CTA until it has this many threads."""
_USUAL_GROUP, _LARGEST_GROUP = 256, 512
_USUAL_COLUMNS, _MOST_HELD = 16, 32
"""Columns that a thread holds at a time."""
_MOST_CHUNKS = 8
_TRANSPOSED_GROUP = 8


def _chunk(kernel: RowKernel) -> int:
    """Eight columns, or four if those fill a store's 16 bytes."""
    wide = any(op.dtype.size >= 4 and kernel.columns_sharing(op) == 1 for op in kernel.stores)
    return max(chunk_sizes(kernel), key=lambda n: (math.gcd(n, 4 if wide else 8), -n))


def _loops(kernel: RowKernel) -> list[Axes]:
    return [node.over for node in kernel.inner_loops]


def _runs_down_the_rows(kernel: RowKernel) -> bool:
    """Whether all that a thread group goes through is dense along the rows."""
    strides = [
        op.access.stride(kernel.rows[-1:])
        for op in kernel.accesses
        if op.access.among(kernel.rows)
        and any(map(op.access.among, (kernel.cols, *_loops(kernel))))
    ]
    return set(strides) == {1}


def _schedule(kernel: RowKernel) -> RowSchedule:
    blocks = (kernel.block_of(node) for node in kernel.find(Reduce))
    widest = max((block[0] for block in blocks if block), default=0)
    tied, width = bool(kernel.row_reductions), extent_of(kernel.cols)
    if not widest and _runs_down_the_rows(kernel):
        chunk = chunk_sizes(kernel)[0]
        unroll = min(4, sizes.ceil_div(sizes.estimate(width), chunk * _TRANSPOSED_GROUP)) or 1
        return RowSchedule(_TRANSPOSED_GROUP, WARP, chunk, unroll, "global", transposed=True)

    chunk = _chunk(kernel)
    count = max(1, sizes.ceil_div(sizes.estimate(width), chunk))
    usual, most = (min(max(1, n // chunk), _MOST_CHUNKS) for n in (_USUAL_COLUMNS, _MOST_HELD))
    longest = max((sizes.estimate(extent_of(loop), WARP) for loop in _loops(kernel)), default=1)
    wanted = max(sizes.ceil_div(count, usual), min(count, 4), widest // chunk, longest)
    threads = min(1 << (wanted - 1).bit_length(), _USUAL_GROUP)
    if _loops(kernel) and not kernel.rows:
        threads = _USUAL_GROUP
    if tied and count > threads * most:
        threads = _LARGEST_GROUP
    share = sizes.ceil_div(count, threads)
    held = tied and isinstance(width, int) and share <= most
    unroll = share if held else min(share, usual)
    rows = max(1, _CTA_THREADS // threads)
    return RowSchedule(threads, rows, chunk, unroll, "registers" if held else "global")


def row_variant(kernel: RowKernel) -> Variant:
    return Variant(_schedule(kernel), (None,) * len(kernel.accesses))
