"""How the Triton and C++ row skeletons run a kernel that has column reductions."""

from __future__ import annotations

from dataclasses import replace

from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.transposed import Transposed
from fusewright.ir import sizes
from fusewright.ir.kernels import RowKernel, extent_of
from fusewright.ir.target import Target

_MOST_PARTIALS = 16384
"""In one CTA. They share its registers with the row itself."""
_THREADS_PER_SM = 1024
_MANY_IN_HAND = 16
"""With this many partials in a thread, an SM has registers for only half as many threads."""


def refusal(kernel: RowKernel) -> str | None:
    """Why the kernel's column reductions, if it has any, are better off in kernels of their own."""
    if not kernel.column_reductions:
        return None
    if Transposed.of(kernel):
        return "its loads are not dense along the columns that it reduces"
    width = extent_of(kernel.cols)
    if not isinstance(width, int) or width * max(1, kernel.totals_for_a_column) > _MOST_PARTIALS:
        return "its rows may be too wide to keep a partial for each column in registers"
    return None


def with_cta_limit(kernel: RowKernel, schedule: RowSchedule, target: Target) -> RowSchedule:
    """`schedule` with no more CTAs than run at once, since each adds a row of partials."""
    if not kernel.column_reductions:
        return schedule
    in_hand, threads = schedule.chunk * schedule.unroll, schedule.threads_per_row
    resident = _THREADS_PER_SM
    if in_hand * kernel.totals_for_a_column >= _MANY_IN_HAND:
        resident //= 2
    ctas = target.sm_count * max(1, resident // (threads * schedule.rows_per_cta))
    parts = sizes.ceil_div(sizes.estimate(extent_of(kernel.cols)), in_hand * threads)
    return replace(schedule, most_ctas=max(1, ctas // max(1, parts)))
