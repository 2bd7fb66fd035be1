"""Which tiles of queries a CTA works on, and which keys those see."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.attention.device.problem import Attention
from fusewright.backends.cute.attention.schedule import ELEMENT_BYTES
from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    at_least_one,
    ceil_div,
    imax,
    imin,
    loop,
    ptx,
    select,
    udivmod,
)
from fusewright.backends.cute.gemm.device.prologue import Function, Line, Place

_SECTION_BYTES = 24 << 20
"""The most keys and values of one section, which is half of the L2."""


class KeyRange(NamedTuple):
    first: Value
    end: Value


def query_line(problem: Attention, batch: Value, row: Value) -> Line:
    """Rows past M stand for the last."""
    own = problem.m.point(imin(row, problem.m.size - 1))
    return Line({**problem.batch.point(batch), **own})


def keys_of_query(problem: Attention, query: Place) -> KeyRange:
    def within_k(bound: Function) -> Value:
        return Int32(imin(imax(Int64(bound(query)), Int64(0)), Int64(problem.k.size)))

    return KeyRange(within_k(problem.first) if problem.first else 0, within_k(problem.end))


def keys_of_tile(problem: Attention, batch: Value, first_row: Value) -> KeyRange:
    """The least range that holds the keys of all its queries. A whole warp calls this."""
    first, end = Int32(problem.k.size if problem.first else 0), Int32(0)
    height = problem.schedule.tile[0]
    for skip in range(0, height, WARP):
        row = first_row + skip + udivmod(cute.arch.lane_idx(), min(height, WARP))[1]
        own = keys_of_query(problem, Place(query_line(problem, batch, row)))
        has_keys = own.first < own.end
        first = select(has_keys, imin(first, own.first), first)
        end = select(has_keys, imax(end, own.end), end)
    end = ptx("redux.sync.max.s32 %0, %1, -1;", Int32, end, pure=False)
    if not problem.first:
        return KeyRange(0, end)
    return KeyRange(imin(ptx("redux.sync.min.s32 %0, %1, -1;", Int32, first, pure=False), end), end)


class Scheduler:
    """A static order of tiles that evens out the CTAs' work, though later queries see more keys.

    The batch is cut into sections whose keys fit the L2. Within one, tiles are sorted by their
    queries. Sections rise and fall in turn, and the last one falls, so it ends on short tiles.
    Every second wave runs through the CTAs backwards.
    """

    def __init__(self, problem: Attention) -> None:
        self.problem, self.height = problem, problem.schedule.tile[0]
        self.down = ceil_div(problem.m.size, self.height)
        self.total = Int32(problem.batch.size * self.down)

    def grid(self, sm_count: Value) -> Value:
        persistent = self.problem.schedule.is_persistent
        return at_least_one(imin(self.total, sm_count) if persistent else self.total)

    def _number(self, wave: Value) -> Value:
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        return wave * ctas + select((wave & 1) == 0, cta, ctas - 1 - cta)

    def waves(self) -> Iterator[Value]:
        """The body of a `for` over this runs once for each of this CTA's tiles."""
        whole = udivmod(self.total, cute.arch.grid_dim()[0])[0]
        return loop(0, whole + select(self._number(whole) < self.total, 1, 0))

    def tile(self, wave: Value) -> tuple[Value, Value]:
        """Its matrix of the batch, and its first row."""
        problem = self.problem
        features = sum(operand.features.size for operand in (*problem.keys, problem.values))
        keys, batch = _SECTION_BYTES // (features * ELEMENT_BYTES), at_least_one(problem.batch.size)
        fitting = at_least_one(udivmod(keys, at_least_one(problem.k.size))[0])
        each = ceil_div(batch, ceil_div(batch, fitting))
        section, within = udivmod(self._number(wave), each * self.down)
        rank, matrix = udivmod(within, imin(batch - section * each, each))
        falls = ((ceil_div(batch, each) - section) & 1) == 1
        return section * each + matrix, select(falls, self.down - 1 - rank, rank) * self.height
