"""The schedule of a row kernel. It is the same in all our backends, and device code reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RowSchedule:
    threads_per_row: int
    rows_per_cta: int
    chunk: int = 1
    """Neighbouring columns that a thread takes together."""
    unroll: int = 1
    """Chunks that a thread holds at a time."""
    hold: Literal["registers", "shared", "global"] = "registers"
    """Where the row stays between passes. "global" streams it again."""
    ctas_per_row: int = 1
    """The size of a cluster. Each of its CTAs has `threads_per_row` threads on the row."""
    transposed: bool = False
    """True if neighbouring threads take neighbouring rows, not neighbouring columns."""
    most_ctas: int | None = None
    """With column reductions, the most CTAs or clusters to launch. Each stores its own partials."""
    row_chunk: int = 1
    """Neighbouring rows that a thread takes together."""
