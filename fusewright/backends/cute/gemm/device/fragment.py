"""How accumulators lie in a warp's registers, and the subtiles that an epilogue takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    udivmod,
)
from fusewright.backends.cute.gemm.schedule import THIN_LANES

Values: TypeAlias = list[list[Value]]
"""A thread's share of a subtile, by its rows and then its columns."""


@dataclass(frozen=True)
class Fragment:
    """How a strip is spread over the lanes of a warp."""

    lanes_per_row: int
    rows_per_thread: int
    run: int
    """Neighbouring columns that one thread holds."""

    @property
    def height(self) -> int:
        return WARP // self.lanes_per_row * self.rows_per_thread

    def row(self, lane: Value, number: int) -> Value:
        """Where in the strip a thread's row of that number is."""
        return udivmod(lane, self.lanes_per_row)[0] + number * (WARP // self.lanes_per_row)

    def col(self, lane: Value, number: Value) -> Value:
        runs, within = udivmod(number, self.run)
        start = udivmod(lane, self.lanes_per_row)[1] * self.run
        return start + (runs * self.lanes_per_row * self.run + within)


THIN_FRAGMENT = Fragment(lanes_per_row=THIN_LANES, rows_per_thread=1, run=2)


@dataclass(frozen=True)
class Subtile:
    number: int
    strip: int
    offset: int
    """The subtile's first column among the warp's."""
    columns: range
    """The numbers of a thread's columns."""
    ends_strip: bool
