"""What an emitted module tells the row skeleton, and the counts that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.backends.cute.device.control import (
    Value,
    at_least_one,
    ceil_div,
    imax,
    imin,
    udivmod,
)
from fusewright.backends.cute.device.memory import Group
from fusewright.backends.cute.row.device.streams import Stream
from fusewright.backends.row_schedule import RowSchedule


@dataclass
class Work:
    schedule: RowSchedule
    shared_bytes: int
    rows: Group
    cols: Group
    reach: Mapping[str, int]
    """How far a chunk extends along each axis of the columns."""
    reductions: int
    """The number of reductions along the row. With none, unrelated CTAs share a long row."""
    body: Callable[..., Any]
    held: Sequence[Stream] = ()
    """The loads that are issued as soon as the row is known."""
    prefetched: Sequence[Stream] = ()
    """The loads that a CTA brings to the L2 for its next tile, while it works on this one."""
    persistent: bool = False
    adjacent_rows: bool = False
    """True if a thread's rows are neighbours. Otherwise they are spread over the last axis."""
    aligned_to: Stream | None = None
    """In a peeled schedule, the stream whose vectors the chunks line up with."""

    def __post_init__(self) -> None:
        schedule = self.schedule
        rows = dict(self.rows.extents)
        for axis in list(rows)[-1:]:
            rows[axis] = ceil_div(rows[axis], schedule.row_chunk)
        self.row_starts = Group(**rows)
        self.row_tiles = ceil_div(self.row_starts.size, schedule.rows_per_cta)
        self.threads = schedule.threads_per_row * schedule.rows_per_cta

        starts = {axis: self._chunks_along(axis) for axis in self.cols.extents}
        self.starts = Group(**{a: n for a, n in starts.items() if not isinstance(n, int) or n > 1})
        self.chunks = self.starts.size
        self.at_once = schedule.unroll * schedule.threads_per_row
        if self.reductions:
            self.parts = schedule.ctas_per_row
            self.share = ceil_div(self.chunks, self.at_once * self.parts) * self.at_once
        else:
            self.parts, self.share = at_least_one(ceil_div(self.chunks, self.at_once)), self.at_once

    def _chunks_along(self, axis: str) -> Value:
        """A peeled row has as many chunks as fit wherever the first one starts."""
        extent, reach = self.cols.extents[axis], self.reach.get(axis, 1)
        return udivmod(imax(extent - (reach - 1), 0) if self.schedule.peel else extent, reach)[0]

    @property
    def partials(self) -> Value:
        """With column reductions, the CTAs along the rows, as `RowKernel.counts` has them."""
        tiles = ceil_div(self.rows.size, self.schedule.rows_per_cta)
        return imin(tiles, self.schedule.most_ctas)

    @property
    def transposes(self) -> bool:
        """Whether the held loads are dense across the rows, and turn in shared memory."""
        return self.schedule.hold == "shared" and not self.reductions
