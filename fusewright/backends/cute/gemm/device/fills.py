"""Stores that belong to no tile, such as the padding of a layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int64

from fusewright.backends.cute.conventions import POSITION
from fusewright.backends.cute.device.control import Value, loop
from fusewright.backends.cute.device.memory import Group, Memory, Point


class _Spot:
    """The point that a fill's functions are given."""

    offset = 0

    def __init__(self, point: Point) -> None:
        self.point = point
        self.memo: dict[object, Any] = {}

    def __getitem__(self, axis: str) -> Value:
        return self.point[axis]

    def load(self, source: Any) -> Value:
        return source.memory.load()


@dataclass(frozen=True)
class Fill:
    """A small job that belongs to no tile, shared by all threads of the launch."""

    over: Group
    memory: Memory
    value: Callable[[Any], Value]
    position: Callable[[Any], Value] = lambda at: Int64(0)

    def run(self, thread: Value, threads: int) -> None:
        first = Int64(threads) * cute.arch.block_idx()[0] + thread
        for flat in loop(first, Int64(self.over.size), Int64(threads) * cute.arch.grid_dim()[0]):
            at = _Spot(self.over.point(flat))
            position = self.position(at)
            place = self.memory.at({**at.point, POSITION: position})
            place.store(self.value(at), only_if=position >= 0)
