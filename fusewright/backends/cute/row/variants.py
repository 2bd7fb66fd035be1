"""The row variants that the skeleton can run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fusewright.backends.cute.row import layouts
from fusewright.backends.cute.row.resources import (
    held_loads,
    is_alone_on_an_sm,
    is_persistent,
    registers_with_totals,
    shared_bytes,
    transposed_loads,
)
from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.rows import chunk_sizes
from fusewright.backends.vectors import dense_across_rows
from fusewright.ir import sizes
from fusewright.ir.kernels import Reduce, RowKernel, Variant, extent_of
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
_RESIDENT_THREADS = 512, 1024
"""The threads on each SM of a kernel with column reductions."""
_THREADS_OF_A_LONE_CTA, _ROOMIEST_CTA = (256, 512), 512
_MOST_WITH_TOTALS = 170
"""Threads that need more registers than this are too few to hide their own latencies."""
_ACROSS = (1, 128), (4, 32), (8, 32), (16, 16), (32, 8), (32, 32), (128, 4)
"""The threads for each row and the rows of a CTA, where neighbouring threads differ in rows."""
_ODD_ROW_CHUNKS = 2, 4
_BLOCKS = (16, 8), (32, 4), (128, 2)
_TILES = (64, 64), (64, 128), (32, 128), (32, 256), (16, 256), (16, 512), (8, 512), (128, 32)
"""The rows and columns that a CTA transposes."""
_MOST_TRANSPOSING = 1024
"""The threads of such a CTA."""


def _lanes(kernel: RowKernel, chunk: int) -> int:
    """The threads that share the longest block."""
    blocks = (block[0] for node in kernel.find(Reduce) if (block := kernel.block_of(node)))
    return max([1, *(block // chunk for block in blocks)])


def _along_columns(kernel: RowKernel, chunk: int, *, peel: bool = False) -> Iterator[RowSchedule]:
    """Neighbouring threads take neighbouring chunks."""
    width, reduces = extent_of(kernel.cols), bool(kernel.row_reductions)
    count = (sizes.estimate(width, 1 << 20) - (chunk - 1 if peel else 0)) // chunk
    static, lanes = isinstance(width, int), chunk if peel else _lanes(kernel, chunk)
    streamed = min(8, max(1, _STREAMED // chunk))
    batches = (streamed, 2 * streamed) if chunk == 1 else (streamed,)
    loads = sum(kernel.varies_along(load, kernel.cols) for load in kernel.loads)

    exact = (n for n in range(3 * WARP, 1024, WARP) if static and count % n == 0)
    for threads in sorted({*(1 << power for power in range(11)), *exact}):
        if threads < lanes or (threads >= 2 * max(count, lanes) and kernel.cols):
            continue
        rows = max(1, _CTA_THREADS // threads) if threads & (threads - 1) == 0 else 1
        plain = RowSchedule(
            threads, rows, chunk, hold="registers" if static else "global", peel=peel
        )
        room = _REGISTER_FILE // threads - _SPARE_REGISTERS
        if not reduces:
            needed = sizes.ceil_div(count, threads)
            for unroll in sorted({min(most, needed) for most in (streamed // 2 or 1, *batches)}):
                if unroll <= streamed or unroll * loads <= room:
                    yield replace(plain, unroll=unroll)
            continue
        clusters = _CLUSTERS if threads >= _CTA_THREADS and not is_persistent(kernel) else (1,)
        for cluster in (n for n in clusters if n == 1 or n * threads <= count):
            share, shared = (
                sizes.ceil_div(count, threads * cluster),
                replace(plain, ctas_per_row=cluster),
            )
            if static and share * chunk <= min(_MOST_HELD, room) and share <= _MOST_ACCESSES:
                yield replace(shared, unroll=share)
            if static and share > streamed:
                yield replace(shared, unroll=max(1, streamed // 2), hold="shared")
            for unroll in (n for n in batches if not static or share > n):
                yield replace(shared, unroll=unroll, hold="global")


def _with_several_rows(
    kernel: RowKernel, schedules: Iterable[RowSchedule]
) -> Iterator[RowSchedule]:
    """A thread with few columns may take several rows, to have more loads in flight."""
    last = sizes.estimate(extent_of(kernel.rows[-1:]))
    for schedule in schedules:
        yield schedule
        columns = schedule.chunk * schedule.unroll
        whole = sizes.at_most(extent_of(kernel.cols), columns * schedule.threads_per_row)
        most = min(_MOST_ACCESSES // schedule.unroll, _STREAMED // columns, last // 8, 8)
        if whole and most > 1 and schedule.threads_per_row <= WARP and not kernel.inner_loops:
            yield replace(schedule, row_chunk=most)


def _across_rows(kernel: RowKernel, row_chunk: int) -> Iterator[RowSchedule]:
    """Neighbouring threads take neighbouring rows, and go along them a column at a time."""
    count = sizes.estimate(extent_of(kernel.cols), 1 << 20)
    if row_chunk == 1:
        for threads, most in (1, 4), (1, 8), (8, 8), (WARP, 8):
            rows = max(WARP, _CTA_THREADS // threads)
            yield RowSchedule(threads, rows, 1, min(count, most), "global", transposed=True)
        return
    for (threads, rows), most in itertools.product(_ACROSS, (2, 4, 8)):
        # A batch costs as much however few of its columns exist.
        if (threads == 1 or most > 2) and threads * most < 2 * max(count, 2):
            unroll = min(most, count)
            yield RowSchedule(
                threads, rows, 1, unroll, "global", transposed=True, row_chunk=row_chunk
            )


def _across_single_rows(kernel: RowKernel, row_chunk: int) -> Iterator[RowSchedule]:
    """Likewise without vectors. The largest CTAs then have no registers for a long batch."""
    for schedule in _across_rows(kernel, row_chunk):
        threads = schedule.threads_per_row * schedule.rows_per_cta
        if schedule.unroll * row_chunk < _REGISTER_FILE // threads - _SPARE_REGISTERS:
            yield schedule


def _in_blocks(chunk: int, row_chunk: int) -> Iterator[RowSchedule]:
    """A thread takes a block of rows and columns, and so transposes it in its registers."""
    for threads, rows in _BLOCKS:
        yield RowSchedule(threads, rows, chunk, 1, "global", transposed=True, row_chunk=row_chunk)


def _transposing(kernel: RowKernel, chunk: int) -> Iterator[RowSchedule]:
    for (rows, columns), each in itertools.product(_TILES, (8, 16, 32)):
        threads = columns // each
        if each % chunk == 0 and _lanes(kernel, chunk) <= threads <= _MOST_TRANSPOSING // rows:
            yield RowSchedule(threads, rows, chunk, each // chunk, "shared")


def _multiple(kernel: RowKernel, chunk: int) -> int:
    """What a chunk asks of a width that is only known at launch."""
    cuts_symbol = any(sizes.symbols(axis.extent) for axis in kernel.chunk_shape(chunk) or ())
    return chunk if cuts_symbol else 1


def _candidates(kernel: RowKernel) -> Iterator[Variant]:
    allowed, accesses = chunk_sizes(kernel), kernel.accesses
    wide, none = layouts.widest_chunk(kernel, allowed), (None,) * len(accesses)
    vectors = tuple(layouts.along_columns(kernel, op, wide) for op in accesses)
    turned = transposed_loads(kernel)
    with_vectors = [(wide, vectors)] if any(vectors) else []
    for chunk, each in [*with_vectors, (allowed[0], none)]:
        multiple = _multiple(kernel, chunk)
        for schedule in _with_several_rows(kernel, _along_columns(kernel, chunk)):
            yield Variant(schedule, each, n_multiple=multiple)
        if turned:
            across = layouts.across_rows(kernel, turned)[1] if any(each) else none
            both = tuple(a or b for a, b in zip(across, each, strict=True))
            yield from (Variant(x, both, n_multiple=multiple) for x in _transposing(kernel, chunk))

    if peeled := layouts.peeled(kernel):
        chunk, each = peeled
        aligned = chunk <= wide and all(b for a, b in zip(each, vectors, strict=True) if a)
        if not (aligned and isinstance(extent_of(kernel.cols), int)):
            yield from (Variant(x, each) for x in _along_columns(kernel, chunk, peel=True))

    if kernel.rows and allowed[0] == 1 and not any(map(kernel.block_of, kernel.find(Reduce))):
        if dense_across_rows(kernel) and not kernel.inner_loops:
            count, each = layouts.across_rows(kernel, accesses)
            if not turned:
                yield from (Variant(x, each) for x in _across_rows(kernel, count) if any(each))
                yield from (Variant(x, none) for x in _across_single_rows(kernel, 4))
                for rows in _ODD_ROW_CHUNKS if count == 1 else ():
                    loose = layouts.across_odd_rows(kernel, rows)
                    odd = _across_single_rows(kernel, rows) if any(loose) else ()
                    yield from (Variant(x, loose) for x in odd)
            crossing = (op for op, layout in zip(accesses, vectors, strict=True) if layout)
            if any(each) and any(kernel.strided(op) == kernel.axes for op in crossing):
                both = tuple(a or b for a, b in zip(vectors, each, strict=True))
                multiple = _multiple(kernel, wide)
                yield from (Variant(x, both, n_multiple=multiple) for x in _in_blocks(wide, count))
        yield from (Variant(x, none) for x in _across_rows(kernel, 1))


def _alone_on_an_sm(kernel: RowKernel, target: Target, variant: Variant) -> Iterator[Variant]:
    """A CTA that takes several rows at a time still stores only one row of partials."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    each = schedule.threads_per_row
    registers = registers_with_totals(kernel, schedule)
    room = _REGISTER_FILE / registers if registers <= _MOST_WITH_TOTALS else 0
    counts = {max(1, threads // each) for threads in _THREADS_OF_A_LONE_CTA}
    fitting = [rows for rows in sorted(counts) if sizes.round_up(rows * each, 4 * WARP) <= room]
    # The longest rows spill a little, which still costs less than reading them twice.
    may_spill = each == _ROOMIEST_CTA or (each > _ROOMIEST_CTA and variant.general)
    for rows in fitting or ([1] if may_spill else []):
        lone = replace(schedule, rows_per_cta=rows, most_ctas=target.sm_count)
        yield replace(variant, schedule=lone)


def _with_partials(kernel: RowKernel, target: Target, variant: Variant) -> Iterator[Variant]:
    """A column reduction needs a register for each column, and a limit on the CTAs."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    if schedule.transposed or (schedule.hold != "registers" and kernel.totals_for_a_column):
        return
    if is_alone_on_an_sm(kernel):
        yield from _alone_on_an_sm(kernel, target, variant)
        return
    threads = schedule.threads_per_row * schedule.rows_per_cta
    for each in sorted({max(1, resident // threads) for resident in _RESIDENT_THREADS}):
        yield replace(variant, schedule=replace(schedule, most_ctas=each * target.sm_count))


def row_variants(kernel: RowKernel, target: Target) -> Iterator[Variant]:
    """The variants that move vectors, and general ones that move single elements."""
    variants = _candidates(kernel)
    if kernel.column_reductions:
        variants = (x for variant in variants for x in _with_partials(kernel, target, variant))
    for variant in variants:
        schedule = variant.schedule
        assert isinstance(schedule, RowSchedule)
        holds = schedule.hold != "shared" or held_loads(kernel, variant)
        if holds and shared_bytes(kernel, variant) <= target.shared_memory:
            yield variant
