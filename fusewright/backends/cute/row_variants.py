"""The row variants that the skeleton can run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from fusewright.ir import chunks, sizes
from fusewright.ir.chunks import WARP
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    Kernel,
    Packing,
    RowSchedule,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.target import Target

_BLOCK_THREADS = 128
"""Short rows share a block until it has this many."""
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


def is_persistent(kernel: Kernel) -> bool:
    """A reduction that all rows share is worth doing once for many of them."""
    shared = (n for n in kernel.find("reduce") if not kernel.varies[n])
    return bool(kernel.rows) and any(node.attrs["over"][0] not in kernel.cols for node in shared)


def _chunk_bytes(kernel: Kernel, edge: Node, chunk: int) -> int:
    reach = chunks.digits(kernel.cols, chunk) or {}
    return edge.dtype.size * math.prod(reach[axis] for axis in access_of(edge).among(reach))


def _packing(kernel: Kernel, edge: Node, chunk: int) -> Packing | None:
    access, reach = access_of(edge), chunks.digits(kernel.cols, chunk) or {}
    length, dense = _chunk_bytes(kernel, edge, chunk), access.among(reach)
    # Axes that only count out the same dimension of the buffer can be assumed dense for free.
    in_line = sizes.symbols(*access.index[access.buffer.major :][:1])
    longer = tuple(axis for axis in kernel.cols if axis in dense or axis.name in in_line)
    dense = longer if dense and access.stride(longer) == 1 else dense
    others = ((axis,) for axis in kernel.strided(edge) if axis not in dense)
    packing = Packing((dense, *others), alignment=math.gcd(length, ALIGNMENT))
    # Where the width is only known at launch, so is whether the rows are aligned.
    hopeful = bool(sizes.symbols(extent_of(kernel.cols))) and access.stride(dense) == 1
    if packing.alignment == edge.dtype.size or not (hopeful or packing.expected(access)):
        return None
    # A chunk moves whole or not at all, so nothing may change inside it but the address.
    inside = {axis.name for axis in reach}
    positions = edge.operands[edge.op == "store" :]
    count = length // edge.dtype.size
    ends = (
        sizes.substitute(n + 1, dict.fromkeys(inside, 0))
        for n in access.limits
        if sizes.symbols(n) & inside
    )
    whole = all(sizes.divide(end, count) is not None for end in ends)
    return packing if whole and not any(kernel.varies[at] & inside for at in positions) else None


def _vector_chunk(kernel: Kernel, allowed: list[int]) -> int:
    """As wide as keeps each store one access. Only loads can share their sectors in L1."""
    most = {"load": 2 * ALIGNMENT, "store": ALIGNMENT}
    fitting = [
        chunk
        for chunk in allowed
        if chunk in (2, 4, 8, 16)
        and all(_chunk_bytes(kernel, edge, chunk) <= most[edge.op] for edge in kernel.edges)
    ]
    return max(fitting, default=allowed[0])


def held_loads(kernel: Kernel, variant: Variant) -> list[Node]:
    """What is requested as soon as the row is known, and kept from pass to pass."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    if schedule.hold == "global" or not chunks.row_reductions(kernel):
        return []
    held = []
    for edge, packing in zip(kernel.edges, variant.packings, strict=True):
        if packing and edge.op == "load" and not edge.operands:
            by_row = bool(access_of(edge).among(kernel.rows)) or not kernel.rows
            if schedule.hold == "shared":
                held += [edge] * (by_row and packing.alignment >= _SMALLEST_ASYNC_COPY)
            elif by_row or schedule.unroll <= 2:
                held.append(edge)
    return held


def shared_bytes(kernel: Kernel, variant: Variant) -> int:
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    threads = schedule.threads_per_row * schedule.rows_per_block
    partials = threads if schedule.transposed else threads // WARP * schedule.blocks_per_row
    used = len(kernel.find("reduce")) * sizes.round_up(8 * (partials + 1), ALIGNMENT)
    if schedule.hold == "shared":
        at_once = schedule.unroll * schedule.threads_per_row * schedule.blocks_per_row
        steps = sizes.ceil_div(sizes.estimate(extent_of(kernel.cols)) // schedule.chunk, at_once)
        each = sum(_chunk_bytes(kernel, e, schedule.chunk) for e in held_loads(kernel, variant))
        used += steps * schedule.unroll * threads * each
    return used


def _schedules(kernel: Kernel, chunk: int) -> Iterator[RowSchedule]:
    width, reduces = extent_of(kernel.cols), bool(chunks.row_reductions(kernel))
    count, static = sizes.estimate(width, 1 << 20) // chunk, isinstance(width, int)
    blocks = [
        block[0] for node in kernel.find("reduce") if (block := chunks.block_of(kernel, node))
    ]
    lanes = max([1, *(block // chunk for block in blocks)])
    streamed = min(8, max(1, _STREAMED // chunk))

    exact = (n for n in range(3 * WARP, 1024, WARP) if static and count % n == 0)
    for threads in sorted({*(1 << power for power in range(11)), *exact}):
        if threads < lanes or (threads >= 2 * max(count, lanes) and kernel.cols):
            continue
        rows = max(1, _BLOCK_THREADS // threads) if threads & (threads - 1) == 0 else 1
        if not reduces:
            # A bare copy of single elements has too few bytes in flight otherwise.
            most = 2 * streamed if chunk == 1 and len(kernel.body) == 2 else streamed
            unroll = min(most, sizes.ceil_div(count, threads))
            yield RowSchedule(threads, rows, chunk, unroll, "registers" if static else "global")
            continue
        clusters = _CLUSTERS if threads >= _BLOCK_THREADS and not is_persistent(kernel) else (1,)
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
            rows = max(WARP, _BLOCK_THREADS // threads)
            yield RowSchedule(threads, rows, chunk, min(count, streamed), "global", transposed=True)


def row_variants(kernel: Kernel, target: Target) -> Iterator[Variant]:
    """Those with packed edges, and general ones that move single elements."""
    allowed = chunks.chunk_sizes(kernel)
    wide = _vector_chunk(kernel, allowed)
    packed = tuple(_packing(kernel, edge, wide) for edge in kernel.edges)
    for chunk, packings in [(wide, packed)] * any(packed) + [(allowed[0], (None,) * len(packed))]:
        reach = chunks.digits(kernel.cols, chunk) or {}
        cuts_symbol = any(sizes.symbols(axis.extent) for axis in reach)
        for schedule in _schedules(kernel, chunk):
            variant = Variant(schedule, packings, cols_multiple=chunk if cuts_symbol else 1)
            holds = schedule.hold != "shared" or held_loads(kernel, variant)
            if holds and shared_bytes(kernel, variant) <= target.shared_memory:
                yield variant
