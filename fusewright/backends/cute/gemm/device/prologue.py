"""What a prologue's generated body computes with: a place in an operand, and the loads there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cutlass import Int64

from fusewright.backends.cute.conventions import POSITION
from fusewright.backends.cute.device.bits import decode
from fusewright.backends.cute.device.control import Value, select
from fusewright.backends.cute.device.memory import Memory, Point, load_words

Function: TypeAlias = Callable[[Any], Value]
"""A function of a `Place`."""


@dataclass(frozen=True, eq=False)
class Source:
    """A load that threads do straight from global memory."""

    memories: Sequence[Memory]
    """A view for each part of the tile."""
    every: int
    """The neighbours along K that read the same element."""
    position: Function | None = None


@dataclass(frozen=True)
class Prologue:
    """Computes the elements of B. A group is a run along K that shares its scale and the like."""

    value: Function
    per_item: int
    """The elements that each item of the operand's memory holds, or 0 if TMA does not load it."""
    group: int
    """The elements of a group."""
    group_sources: Sequence[Source]


@dataclass(eq=False)
class Line:
    """A row of A or a column of B, in one part of the tile."""

    point: Point
    part: Value = 0
    _views: dict[Source, Memory] = field(default_factory=dict)

    def of_part(self, values: Sequence[Value]) -> Value:
        chosen = values[0]
        for part, value in enumerate(values[1:], start=1):
            chosen = select(self.part == part, value, chosen)
        return chosen

    def view(self, source: Source) -> Memory:
        if source not in self._views:
            first, parts = source.memories[0], source.memories
            strides = {a: self.of_part([x.strides[a] for x in parts]) for a in first.strides}
            whole = Memory(self.of_part([x.address for x in parts]), first.dtype, strides)
            self._views[source] = whole.at(self.point)
        return self._views[source]


@dataclass(eq=False)
class Place:
    """A point on a line. Unless it is `inside` K, its loads give zeros."""

    line: Line
    k: Point = field(default_factory=dict)
    inside: Value = True
    offset: int = 0
    """Its distance from the start of the step, in the first lane."""
    memo: dict[object, Any] = field(default_factory=dict)

    def __getitem__(self, axis: str) -> Value:
        return Int64(self.k[axis] if axis in self.k else self.line.point[axis])

    def of_part(self, *values: Value) -> Value:
        return self.line.of_part(values)

    def of_group(self, function: Function) -> Value:
        return function(self)

    def word(self, source: Source) -> Value:
        return self.words(source, 1)[0]

    def words(self, source: Source, count: int) -> list[Value]:
        """So many elements from here on. The hint brings the rest of their cache line to the L2."""
        if (key := (source, self.offset // source.every)) not in self.memo:
            position = source.position and source.position(self)
            view = self.line.view(source).at({**self.k, POSITION: position})
            address = view.address
            self.memo[key] = load_words("global.L2::128B", address, view.dtype, count, self.inside)
        return list(self.memo[key])

    def load(self, source: Source) -> Value:
        return decode(self.word(source), source.memories[0].dtype)


def for_each_group(function: Function) -> Function:
    """Marks a value that a group shares, so that one lane can compute it for the others."""

    @functools.wraps(function)
    def shared(at: Place) -> Value:
        return at.of_group(function)

    return shared
