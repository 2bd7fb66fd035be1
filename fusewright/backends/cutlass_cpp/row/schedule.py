"""The variants of a row kernel. They check strides and alignment as they run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.column_partials import with_cta_limit
from fusewright.backends.costs.sectors import SECTOR
from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.rows import chunk_sizes
from fusewright.backends.transposed import Transposed
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Reduce,
    RowKernel,
    Variant,
    extent_of,
)
from fusewright.ir.target import Target

_CTA_THREADS = 128
"""Short rows share a CTA until it has this many threads."""
_USUAL_GROUP, _LARGEST_GROUP = 256, 512
_USUAL_COLUMNS, _MOST_HELD = 16, 32
"""Columns that a thread holds at a time."""


def _chunk(kernel: RowKernel) -> int:
    """Eight columns, or four if those fill a store's 16 bytes."""
    stores = (op for op in kernel.stores if op.value not in kernel.column_reductions)
    wide = any(op.dtype.size >= 4 and kernel.columns_sharing(op) == 1 for op in stores)
    return max(chunk_sizes(kernel), key=lambda n: (math.gcd(n, 4 if wide else 8), -n))


def _loops(kernel: RowKernel) -> list[Axes]:
    """The loops that a row's own threads share. A whole CTA does those that all rows share."""
    return [node.over for node in kernel.inner_loops if kernel.varies[node] or not kernel.rows]


def _fewest_threads(kernel: RowKernel, chunk: int) -> int:
    """The threads on a short row. Loads share sectors in the L1, but each store should fill one."""
    written = (op.dtype.size for op in kernel.stores if kernel.varies_along(op, kernel.cols))
    return max(4, SECTOR // (chunk * min(written, default=SECTOR)) // 2)


def _schedule(kernel: RowKernel) -> RowSchedule:
    blocks = (kernel.block_of(node) for node in kernel.find(Reduce))
    widest = max((block[0] for block in blocks if block), default=0)
    tied, width = bool(kernel.row_reductions), extent_of(kernel.cols)
    chunk = _chunk(kernel)
    count = max(1, sizes.ceil_div(sizes.estimate(width), chunk))
    usual, most = (max(1, n // chunk) for n in (_USUAL_COLUMNS, _MOST_HELD))
    longest = max((sizes.estimate(extent_of(loop), WARP) for loop in _loops(kernel)), default=1)
    fewest = min(sizes.ceil_div(count * chunk, max(chunk, 4)), _fewest_threads(kernel, chunk))
    wanted = max(sizes.ceil_div(count, usual), fewest, widest // chunk, longest)
    threads = min(1 << (wanted - 1).bit_length(), _USUAL_GROUP)
    if _loops(kernel) and not kernel.rows:
        threads = _USUAL_GROUP
    if tied and count > threads * (usual if kernel.column_reductions else most):
        threads = _LARGEST_GROUP
    share = sizes.ceil_div(count, threads)
    held = tied and isinstance(width, int) and (share <= most or bool(kernel.column_reductions))
    # A row that takes several batches is cut evenly, so that the last is not mostly idle.
    unroll = share if held else sizes.ceil_div(share, sizes.ceil_div(share, usual))
    rows = max(1, _CTA_THREADS // threads)
    return RowSchedule(threads, rows, chunk, unroll, "registers" if held else "global")


def row_variants(kernel: RowKernel, target: Target) -> Iterator[Variant]:
    layouts = (None,) * len(kernel.accesses)
    if (mapping := Transposed.of(kernel)) is None:
        yield Variant(with_cta_limit(kernel, _schedule(kernel), target), layouts)
        return
    width = extent_of(kernel.cols)
    for schedule in mapping.schedules():
        # Where a tile is transposed, its other side takes vectors if the rows have whole ones.
        crosses = schedule.threads_per_row > 1 and any(map(mapping.crosses, kernel.accesses))
        chunk = schedule.unroll if crosses else 1
        vectors = replace(schedule, chunk=chunk, unroll=schedule.unroll // chunk)
        if sizes.divide(width, chunk) is not None:
            yield Variant(vectors, layouts)
            continue
        if sizes.symbols(width):
            yield Variant(vectors, layouts, n_multiple=chunk)
        yield Variant(schedule, layouts)
