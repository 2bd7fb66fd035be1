"""The schedule of a row kernel. It is the same in all our backends, and device code reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

OWN_LOOP_UNROLL = 4
"""The terms that a thread takes at a time in a loop that is not along the columns."""


@dataclass(frozen=True)
class RowSchedule:
    threads_per_row: int
    rows_per_cta: int
    chunk: int = 1
    """Neighbouring columns that a thread takes together."""
    unroll: int = 1
    """Chunks that a thread holds at a time."""
    hold: Literal["registers", "shared", "global"] = "registers"
    """Where the row stays between passes. "global" streams it again.

    A kernel without reductions uses "shared" to transpose the loads that are dense across rows.
    """
    ctas_per_row: int = 1
    """The size of a cluster. Each of its CTAs has `threads_per_row` threads on the row."""
    transposed: bool = False
    """True if neighbouring threads take neighbouring rows, not neighbouring columns."""
    most_ctas: int | None = None
    """With column reductions, the most CTAs or clusters to launch. Each stores its own partials."""
    row_chunk: int = 1
    """Rows that a thread takes together, so a CTA has `rows_per_cta` times as many."""
    peel: bool = False
    """True if a row's chunks start at its first aligned column, and its ends go one by one."""


def transposing_pitch(schedule: RowSchedule, size: int) -> int:
    """The bytes of one column of a tile in shared memory. A word of padding spreads the banks."""
    return schedule.rows_per_cta * size + max(size, 4)
