"""What a row kernel's body computes with: columns, in chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cutlass import Int64

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import Value, both, udivmod
from fusewright.backends.cute.device.memory import Point
from fusewright.ir.dtypes import DType

Function: TypeAlias = Callable[["Column"], Value]


@dataclass
class Chunk:
    """Neighbouring columns in each of a thread's rows. It remembers their loads and values."""

    points: Sequence[Point]
    """For each row, the coordinates of the chunk's first column."""
    reach: Mapping[str, int] = field(default_factory=dict)
    """How far the chunk extends along each axis of the columns, outermost first."""
    number: Value = 0
    exists: Value = True
    """A chunk past the row's end repeats the last one. It must not be counted or stored."""
    turn: Value = None
    """The chunks of its CTA's share that were dealt out before this round. None if it is peeled."""
    memo: dict[object, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return math.prod(self.reach.values())

    def columns(self, row: int, every: int = 1) -> list[Column]:
        return [Column(self, row, offset) for offset in range(0, len(self), every)]

    def leads(self, every: int) -> Value:
        """Whether it exists, and is the first of the chunks that share each `every` columns."""
        first = every <= len(self) or udivmod(self.number, every // len(self))[1] == 0
        return both(self.exists, first)


class Column:
    def __init__(self, chunk: Chunk, row: int = 0, offset: int = 0) -> None:
        self.chunk, self.row, self.offset, self.memo = chunk, row, offset, chunk.memo
        self.steps: dict[str, int] = {}
        for axis, count in reversed(list(chunk.reach.items())):
            offset, self.steps[axis] = divmod(offset, count)

    def __getitem__(self, axis: str) -> Value:
        at = self.chunk.points[self.row][axis]
        return (at if isinstance(at, int) else Int64(at)) + self.steps.get(axis, 0)

    def part(self, part: int, step: int) -> Column:
        """The column that is `part` of this one's pair, whose parts are `step` columns apart."""
        return Column(self.chunk, self.row, self.offset + (part - self.offset // step % 2) * step)

    def reduce_block(
        self, size: int, kind: str, dtype: DType, term: Function, every: int = 1
    ) -> Value:
        """Reduce this column's block of `size`: within the thread, and then across lanes."""
        length, start = len(self.chunk), self.offset // size * size
        offsets = range(start, min(start + size, length), every)
        value = ops.reduce(kind, (term(Column(self.chunk, self.row, at)) for at in offsets))
        return ops.reduce_lanes(kind, value, max(1, every // length), size // length)


def pair(even: Function, odd: Function) -> Function:
    return lambda at: (odd if at.offset % 2 else even)(at)
