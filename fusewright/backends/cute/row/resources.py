"""What a variant of a row kernel keeps on chip."""

from __future__ import annotations

from fusewright.backends.cute.row.layouts import chunk_bytes
from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule, transposing_pitch
from fusewright.backends.vectors import dense_across_rows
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
    names_of,
)
from fusewright.ir.target import Target

_SMALLEST_ASYNC_COPY = 4
_OTHER_REGISTERS = 24
_ROOMY_THREADS = 1024
"""So many threads on an SM have 64 registers each."""
_SMALL_CTA = 256
"""Larger CTAs lose more by being fewer on an SM than they gain from the registers."""


def is_persistent(kernel: RowKernel) -> bool:
    """A reduction that all rows share is worth doing once for many of them."""
    shared = any(not kernel.varies[node] for node in kernel.inner_loops)
    return bool(kernel.rows) and (shared or bool(kernel.column_reductions))


def is_alone_on_an_sm(kernel: RowKernel) -> bool:
    """Each CTA of a norm's backward pass adds a whole row of partials to the workspace."""
    return bool(kernel.row_reductions) and kernel.totals_for_a_column > 0


def resident_ctas(kernel: RowKernel, schedule: RowSchedule, target: Target) -> int | None:
    """Left to itself, ptxas saves registers by waiting for a few loads before it issues the next.

    That slows a streamed reduction, and a thread that holds many single elements.
    """
    if schedule.most_ctas:
        return schedule.most_ctas // target.sm_count
    threads = schedule.threads_per_row * schedule.rows_per_cta
    streams = schedule.hold == "global" and bool(kernel.row_reductions)
    singles = schedule.hold == "registers" and schedule.chunk == 1 < schedule.unroll
    if streams or (singles and threads <= _SMALL_CTA):
        return max(1, _ROOMY_THREADS // threads)
    return None


def vector_bytes(op: MemoryOp, layout: Layout, schedule: RowSchedule) -> int:
    return min(ALIGNMENT, schedule.chunk * op.dtype.size) if schedule.peel else layout.alignment


def transposed_loads(kernel: RowKernel) -> list[Load]:
    """The loads that a kernel without reductions along the row can turn in shared memory."""
    if kernel.row_reductions or kernel.inner_loops or kernel.column_reductions:
        return []
    loads = (op for op in dense_across_rows(kernel) if isinstance(op, Load))
    return [load for load in loads if not load.indirect]


def held_loads(kernel: RowKernel, variant: Variant) -> list[Load]:
    """The loads that are issued as soon as the row is known, and kept from pass to pass."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    if not kernel.row_reductions:
        return transposed_loads(kernel) if schedule.hold == "shared" else []
    if schedule.hold == "global":
        return []
    held = []
    for op, layout in zip(kernel.accesses, variant.layouts, strict=True):
        if layout and isinstance(op, Load) and not op.indirect:
            by_row = bool(op.access.among(kernel.rows)) or not kernel.rows
            if schedule.hold == "shared":
                if by_row and vector_bytes(op, layout, schedule) >= _SMALLEST_ASYNC_COPY:
                    held.append(op)
            elif by_row or schedule.unroll <= 2:
                held.append(op)
    return held


def prefetched_loads(kernel: RowKernel) -> list[Load]:
    """A CTA that is alone on its SM would otherwise leave DRAM idle while it computes."""
    if not is_alone_on_an_sm(kernel):
        return []
    own = names_of(kernel.rows + kernel.cols)
    direct = (x for x in kernel.loads if not x.indirect and kernel.varies[x] <= own)
    return [load for load in direct if load.access.among(kernel.rows)]


def registers_with_totals(kernel: RowKernel, schedule: RowSchedule) -> float:
    """For each column a thread holds its loads, its totals, and a value between two passes."""
    loaded = sum(x.dtype.size for x in kernel.loads if kernel.varies_along(x, kernel.cols))
    words = loaded / 4 + kernel.totals_for_a_column + 1
    return _OTHER_REGISTERS + schedule.chunk * schedule.unroll * words


def _staged_bytes(kernel: RowKernel, schedule: RowSchedule, held: list[Load]) -> int:
    at_once = schedule.chunk * schedule.unroll * schedule.threads_per_row
    if not kernel.row_reductions:
        tiles = (at_once * transposing_pitch(schedule, load.dtype.size) for load in held)
        return sum(sizes.round_up(tile, ALIGNMENT) for tile in tiles)
    width = sizes.estimate(extent_of(kernel.cols))
    chunks = sizes.ceil_div(width, at_once * schedule.ctas_per_row) * at_once // schedule.chunk
    if schedule.peel:
        each = sum(schedule.chunk * load.dtype.size for load in held)
    else:
        each = sum(chunk_bytes(kernel, load, schedule.chunk) for load in held)
    return chunks * schedule.rows_per_cta * each


def shared_bytes(kernel: RowKernel, variant: Variant) -> int:
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    threads = schedule.threads_per_row * schedule.rows_per_cta

    def partials(node: Reduce) -> int:
        if node in kernel.column_reductions:
            columns = schedule.chunk * schedule.unroll if kernel.varies[node] else 1
            return threads * columns if schedule.rows_per_cta > 1 else 0
        if schedule.transposed and schedule.threads_per_row > 1:
            return threads * schedule.row_chunk
        return threads // WARP * schedule.ctas_per_row

    scratch = (node.dtype.size * partials(node) for node in kernel.find(Reduce))
    # Each reduction may also need a barrier.
    used = sum(sizes.round_up(length, ALIGNMENT) + ALIGNMENT for length in scratch)
    if schedule.hold == "shared":
        used += _staged_bytes(kernel, schedule, held_loads(kernel, variant))
    return used
