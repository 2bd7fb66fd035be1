"""The row variants that the skeleton can run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.rows import chunk_sizes
from fusewright.backends.vectors import contiguous_along, position_varies
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    ALIGNMENT,
    Layout,
    Load,
    MemoryOp,
    Reduce,
    RowKernel,
    Variant,
    extent_of,
)
from fusewright.ir.target import Target

_CTA_THREADS = 128
"""Short rows share a CTA until it has this many threads."""
_CLUSTERS = (1, 2, 4, 8)
_REGISTER_FILE = 65536
_SPARE_REGISTERS = 32
_MOST_HELD = 64
"""Columns that a thread keeps in registers."""
_STREAMED = 32
"""Columns that a thread takes at a time where it keeps none."""
_MOST_ACCESSES = 16
"""Chunks that a thread keeps in registers. Each may need an address too."""
_SMALLEST_ASYNC_COPY = 4


def is_persistent(kernel: RowKernel) -> bool:
    """A reduction that all rows share is worth doing once for many of them."""
    return bool(kernel.rows) and any(not kernel.varies[node] for node in kernel.inner_loops)


def reduces_leading_axis(kernel: RowKernel) -> bool:
    """Whether a reduction runs along a symbolic axis that is not the dense one of some load."""
    outer = kernel.cols[:1]
    if not kernel.row_reductions or not sizes.symbols(extent_of(outer)):
        return False
    return any(
        load.access.stride(outer) not in (0, 1) or position_varies(kernel, load, outer)
        for load in kernel.loads
    )


def _chunk_bytes(kernel: RowKernel, op: MemoryOp, chunk: int) -> int:
    reach = kernel.chunk_shape(chunk) or {}
    return op.dtype.size * math.prod(reach[axis] for axis in op.access.among(reach))


def _layout(kernel: RowKernel, op: MemoryOp, chunk: int) -> Layout | None:
    access, reach = op.access, kernel.chunk_shape(chunk) or {}
    length, dense = _chunk_bytes(kernel, op, chunk), access.among(reach)
    # Axes that only count out the same dimension of the buffer can be assumed dense for free.
    in_line = sizes.symbols(*access.index[access.buffer.major :][:1])
    longer = tuple(axis for axis in kernel.cols if axis in dense or axis.name in in_line)
    dense = longer if dense and access.stride(longer) == 1 else dense
    layout = replace(contiguous_along(kernel, op, dense), alignment=math.gcd(length, ALIGNMENT))
    # Where the width is only known at launch, so is whether the rows are aligned.
    hopeful = bool(sizes.symbols(extent_of(kernel.cols))) and access.stride(dense) == 1
    if layout.alignment == op.dtype.size or not (hopeful or layout.expected(access)):
        return None
    # A chunk moves whole or not at all, so nothing may change inside it but the address.
    inside = {axis.name for axis in reach}
    count = length // op.dtype.size
    ends = (
        sizes.substitute(n + 1, dict.fromkeys(inside, 0))
        for n in access.mask
        if sizes.symbols(n) & inside
    )
    whole = all(sizes.divide(end, count) is not None for end in ends)
    return layout if whole and not position_varies(kernel, op, tuple(reach)) else None


def _vector_chunk(kernel: RowKernel, allowed: list[int]) -> int:
    """The widest chunk that keeps each store one access. Only loads share sectors in L1."""
    most = {"load": 2 * ALIGNMENT, "store": ALIGNMENT}
    fitting = [
        chunk
        for chunk in allowed
        if chunk in (2, 4, 8, 16)
        and all(_chunk_bytes(kernel, op, chunk) <= most[op.op] for op in kernel.accesses)
    ]
    return max(fitting, default=allowed[0])


def held_loads(kernel: RowKernel, variant: Variant) -> list[Load]:
    """The loads that are issued as soon as the row is known, and kept from pass to pass."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    if schedule.hold == "global" or not kernel.row_reductions:
        return []
    held = []
    for op, layout in zip(kernel.accesses, variant.layouts, strict=True):
        if layout and isinstance(op, Load) and not op.indirect:
            by_row = bool(op.access.among(kernel.rows)) or not kernel.rows
            if schedule.hold == "shared":
                if by_row and layout.alignment >= _SMALLEST_ASYNC_COPY:
                    held.append(op)
            elif by_row or schedule.unroll <= 2:
                held.append(op)
    return held


def shared_bytes(kernel: RowKernel, variant: Variant) -> int:
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    threads = schedule.threads_per_row * schedule.rows_per_cta
    partials = threads if schedule.transposed else threads // WARP * schedule.ctas_per_row
    used = len(kernel.find(Reduce)) * sizes.round_up(8 * (partials + 1), ALIGNMENT)
    if schedule.hold == "shared":
        at_once = schedule.unroll * schedule.threads_per_row * schedule.ctas_per_row
        steps = sizes.ceil_div(sizes.estimate(extent_of(kernel.cols)) // schedule.chunk, at_once)
        each = sum(_chunk_bytes(kernel, e, schedule.chunk) for e in held_loads(kernel, variant))
        used += steps * schedule.unroll * threads * each
    return used


def _schedules(kernel: RowKernel, chunk: int) -> Iterator[RowSchedule]:
    width, reduces = extent_of(kernel.cols), bool(kernel.row_reductions)
    count, static = sizes.estimate(width, 1 << 20) // chunk, isinstance(width, int)
    blocks = [block[0] for node in kernel.find(Reduce) if (block := kernel.block_of(node))]
    lanes = max([1, *(block // chunk for block in blocks)])
    streamed = min(8, max(1, _STREAMED // chunk))

    exact = (n for n in range(3 * WARP, 1024, WARP) if static and count % n == 0)
    for threads in sorted({*(1 << power for power in range(11)), *exact}):
        if threads < lanes or (threads >= 2 * max(count, lanes) and kernel.cols):
            continue
        rows = max(1, _CTA_THREADS // threads) if threads & (threads - 1) == 0 else 1
        if not reduces:
            # A bare copy of single elements has too few bytes in flight otherwise.
            most = 2 * streamed if chunk == 1 and len(kernel.body) == 2 else streamed
            unroll = min(most, sizes.ceil_div(count, threads))
            yield RowSchedule(threads, rows, chunk, unroll, "registers" if static else "global")
            continue
        clusters = _CLUSTERS if threads >= _CTA_THREADS and not is_persistent(kernel) else (1,)
        for cluster in itertools.takewhile(lambda n: n == 1 or n * threads <= count, clusters):  # noqa: B023
            share = sizes.ceil_div(count, threads * cluster)
            room = min(_MOST_HELD, _REGISTER_FILE // threads - _SPARE_REGISTERS)
            if static and share * chunk <= room and share <= _MOST_ACCESSES:
                yield RowSchedule(threads, rows, chunk, share, "registers", cluster)
            if static and share > streamed:
                yield RowSchedule(threads, rows, chunk, max(1, streamed // 2), "shared", cluster)
            if not static or share > streamed:
                yield RowSchedule(threads, rows, chunk, streamed, "global", cluster)
    if not blocks and chunk == 1 and kernel.rows:
        for threads in (1, 8, WARP):
            rows = max(WARP, _CTA_THREADS // threads)
            yield RowSchedule(threads, rows, chunk, min(count, streamed), "global", transposed=True)
        # A thread that has a row to itself does a whole batch's work, however short the row is.
        for unroll in (2, 4) if reduces_leading_axis(kernel) else ():
            yield RowSchedule(1, _CTA_THREADS, chunk, unroll, "global", transposed=True)


def row_variants(kernel: RowKernel, target: Target) -> Iterator[Variant]:
    """The variants that move vectors, and general ones that move single elements."""
    allowed = chunk_sizes(kernel)
    wide = _vector_chunk(kernel, allowed)
    vectors = tuple(_layout(kernel, op, wide) for op in kernel.accesses)
    general = allowed[0], (None,) * len(vectors)
    for chunk, layouts in [(wide, vectors), general] if any(vectors) else [general]:
        reach = kernel.chunk_shape(chunk) or {}
        cuts_symbol = any(sizes.symbols(axis.extent) for axis in reach)
        for schedule in _schedules(kernel, chunk):
            variant = Variant(schedule, layouts, n_multiple=chunk if cuts_symbol else 1)
            holds = schedule.hold != "shared" or held_loads(kernel, variant)
            if holds and shared_bytes(kernel, variant) <= target.shared_memory:
                yield variant
