"""The variants of a row kernel: each of a few tiles, with vectors and without."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.column_partials import with_cta_limit
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.transposed import Transposed, lanes_for, padded
from fusewright.backends.triton.lanes import Lanes
from fusewright.backends.vectors import contiguous_along
from fusewright.ir.kernels import Axes, Layout, MemoryOp, Reduce, RowKernel, Variant, extent_of
from fusewright.ir.target import Target

_LONGEST_HELD_ROW = 1 << 15
_THREADS, _PER_THREAD = 256, 16
_TILE = _THREADS * _PER_THREAD
_INTERPRETED_TILE, _INTERPRETED_STEPS = 1 << 18, 16
_WIDTH_MULTIPLE = 8
"""What a variant with vectors asks of a width that is only known at launch."""


def row_lanes(kernel: RowKernel) -> Lanes:
    whole = (*kernel.row_reductions, *kernel.column_reductions)
    return Lanes(kernel, (node for node in kernel.find(Reduce) if node not in whole))


def _schedules(kernel: RowKernel, plan: Lanes, *, large: bool) -> Iterator[RowSchedule]:
    """A row that is too long for one tile is streamed, or shared among programs."""
    flat, block = extent_of(plan.split(kernel.cols)[0]), plan.block_lanes(kernel.cols)
    whole, reduces = padded(flat) * block, bool(kernel.row_reductions)
    streams = reduces and whole > _LONGEST_HELD_ROW
    if streams:
        widths = [(8 if large else 2) * _TILE]
    elif reduces:
        widths = [whole]
    else:
        widths = [block * lanes_for(flat, (_TILE if large else _THREADS) // block, _TILE // block)]
    if not isinstance(flat, int) and kernel.rows:
        widths = [max(block, _TILE // 4), *(widths if streams else ())]

    least = 1
    if any(kernel.varies[node] or not kernel.rows for node in kernel.inner_loops):
        least = 128 if kernel.rows else _TILE
    for wanted in widths:
        width = max(wanted, least)
        threads = min(max(1, width // _PER_THREAD), 1024)
        most = min(_INTERPRETED_TILE // width, 256) if large else _THREADS // threads
        count = padded(extent_of(kernel.rows), max(1, most))
        yield RowSchedule(threads, count, width // threads, 1, "global" if streams else "registers")


def _variants(plan: Lanes, schedule: RowSchedule, dense: list[Axes]) -> Iterator[Variant]:
    """`dense` has, for each access, the axes along which to try vectors."""
    kernel = plan.kernel
    hopes = kernel.columns in dense and not isinstance(extent_of(kernel.columns), int)
    multiple = _WIDTH_MULTIPLE if hopes else 1

    def layout(op: MemoryOp, axes: Axes) -> Layout | None:
        hoped = multiple if axes == kernel.columns else 0
        return plan.with_vectors(op, contiguous_along(kernel, op, axes), hoped)

    layouts = tuple(map(layout, kernel.accesses, dense))
    if any(layouts):
        yield Variant(schedule, layouts, n_multiple=multiple)
    yield Variant(schedule, (None,) * len(layouts))


def row_variants(kernel: RowKernel, target: Target, *, large: bool) -> Iterator[Variant]:
    """With `large`, the tiles suit the interpreter."""
    plan = row_lanes(kernel)
    if (mapping := Transposed.of(kernel)) is None:
        for schedule in _schedules(kernel, plan, large=large):
            limited = with_cta_limit(kernel, schedule, target)
            yield from _variants(plan, limited, list(map(plan.dense_axes, kernel.accesses)))
        return
    for schedule in mapping.schedules():
        dense: list[Axes] = []
        for op in kernel.accesses:
            if mapping.crosses(op):
                dense.append(plan.dense_axes(op) if schedule.threads_per_row > 1 else ())
            else:
                dense.append((mapping.axis,) if op.access.stride((mapping.axis,)) == 1 else ())
        steps = schedule.unroll * _INTERPRETED_STEPS if large else schedule.unroll
        yield from _variants(plan, replace(schedule, unroll=steps), dense)
