"""Copies of one stage of an operand, from global to shared memory by TMA.

TMA takes several times as long to fill a line with zeros as to load it. So lines past the operand's
end are not requested at all, and whatever the stage held stays there. The epilogue never uses the
sums that those lines give.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.conventions import ALIGNMENT
from fusewright.backends.cute.device.control import (
    Value,
    at_least_one,
    ceil_div,
    imax,
    imin,
    select,
    udivmod,
    uniform,
    when,
)
from fusewright.backends.cute.device.memory import Group
from fusewright.backends.cute.gemm.device.copies import Copy, Lines
from fusewright.backends.cute.gemm.device.problem import Gemm, Operand
from fusewright.backends.cute.gemm.device.tma import SWIZZLE_LINES, WIDEST_SWIZZLE, TensorMap

_GROUPED_BOX = 32
"""The rows of a box in a grouped GEMM, where each tile has its own number of rows."""


@dataclass(frozen=True)
class _Box:
    """A box that this CTA requests in every step of a tile."""

    offset: Value
    """The offset into the stage, in bytes."""
    line: Value
    k: Value
    wanted: Value
    map_address: Value = None


class TmaCopy(Copy):
    """Each of `sharers` CTAs requests a share of the boxes, and all receive all of them."""

    maps: list[TensorMap]
    length: Value
    """The bytes that land in each step of the current tile."""
    boxes: list[_Box]

    def __init__(
        self, gemm: Gemm, operand: Operand, group: Group, extent: int, sharers: int
    ) -> None:
        super().__init__(gemm, operand, group, extent)
        self.sharers = sharers

    def _position(self, box: _Box, k: Value) -> tuple[Value, ...]:
        position = (k + box.k, box.line) if self.operand.major == "k" else (box.line, k + box.k)
        return *position, self.lines.batch

    def _requests(self, k: Value) -> Iterator[tuple[_Box, tuple[Value, ...]]]:
        for box in self.boxes:
            with when(box.wanted):
                yield box, self._position(box, k)

    def load(self, address: Value, k: Value, barrier: cute.Pointer) -> None:
        """One thread calls this."""
        for box, position in self._requests(k):
            self.maps[0].load(
                address + box.offset, position, barrier, self.sharers, box.map_address
            )

    def prefetch(self, k: Value) -> None:
        for box, position in self._requests(k):
            self.maps[0].prefetch(position, box.map_address)


class KMajorCopy(TmaCopy):
    """Boxes are runs of a panel's lines. A second tensor map's box ends with the operand."""

    def __init__(
        self, gemm: Gemm, operand: Operand, group: Group, extent: int, sharers: int, pitch: Value
    ) -> None:
        """Tiles start `pitch` lines apart, or with None wherever their groups do."""
        super().__init__(gemm, operand, group, extent, sharers)
        line_bytes = gemm.tile_k * operand.memory.dtype.size
        self.width = min(line_bytes, WIDEST_SWIZZLE)
        self.panels = line_bytes // self.width
        if pitch is None:
            self.height = extent // sharers
            if gemm.schedule.swap_ab:
                self.height = math.gcd(self.height, _GROUPED_BOX)
            self.count, self.short = extent // self.height, 0
        else:
            self.height = ceil_div(pitch, sharers * SWIZZLE_LINES) * SWIZZLE_LINES
            last_tile = udivmod(at_least_one(group.size) - 1, pitch)[1] + 1
            self.count, self.short = sharers, udivmod(last_tile, self.height)[1]
        heights = [self.height]
        if not isinstance(self.short, int) or self.short:
            heights.append(at_least_one(self.short))
        self.maps = [
            TensorMap(operand.memory, gemm.k, group, [gemm.batch], self.width, height)
            for height in heights
        ]

    def _box(self, number: Value) -> tuple[_Box, Value]:
        """The tile's box of that number, and the lines that it brings."""
        skipped, lines = number * self.height, self.lines
        line, wanted, height, address = lines.first + skipped, True, self.height, None
        if lines.end is not None:
            wanted = line < lines.end
        if self.maps[1:]:
            is_short = uniform(self.group.size - line - self.short) == 0
            height = select(is_short, self.short, height)
            address = select(is_short, self.maps[1].address, self.maps[0].address)
        return _Box(skipped * self.width, line, 0, wanted, address), select(wanted, height, 0)

    def begin_tile(self, lines: Lines, thread: Value, rank: Value) -> None:
        super().begin_tile(lines, thread, rank)
        self.length = sum(self._box(n)[1] for n in range(self.count)) * (self.width * self.panels)
        share = rank if self.sharers > 1 else 0
        boxes = [self._box(n + share)[0] for n in range(0, self.count, self.sharers)]
        length, k = self.extent * self.width, self.gemm.tile_k // self.panels
        self.boxes = [
            replace(box, offset=box.offset + panel * length, k=panel * k) if panel else box
            for panel in range(self.panels)
            for box in boxes
        ]


class MnMajorCopy(TmaCopy):
    """Boxes are panels one swizzle wide, whose lines run along M or N. Sharers divide their K."""

    def __init__(
        self, gemm: Gemm, operand: Operand, group: Group, extent: int, sharers: int
    ) -> None:
        super().__init__(gemm, operand, group, extent, sharers)
        self.width = math.gcd(WIDEST_SWIZZLE, extent * operand.memory.dtype.size)
        self.share = gemm.tile_k // sharers
        self.maps = [TensorMap(operand.memory, group, gemm.k, [gemm.batch], self.width, self.share)]

    def begin_tile(self, lines: Lines, thread: Value, rank: Value) -> None:
        super().begin_tile(lines, thread, rank)
        each, k_size = self.width // self.operand.memory.dtype.size, self.gemm.tile_k
        panels = most = self.extent // each
        if lines.end is not None:
            panels = imin(ceil_div(imax(lines.end - lines.first, 0), each), most)
        self.length = panels * (k_size * self.width)
        k = rank * self.share if self.sharers > 1 else 0
        self.boxes = [
            _Box((panel * k_size + k) * self.width, lines.first + panel * each, k, panels > panel)
            for panel in range(most)
        ]


class RaggedKCopy(MnMajorCopy):
    """Its tensor map has K twice: an axis within a step, and one for where the step starts.

    A last step that is short gets a negative position on the first, so TMA fills it up with zeros
    and never reads the next group.
    """

    def __init__(
        self, gemm: Gemm, operand: Operand, group: Group, extent: int, sharers: int
    ) -> None:
        super().__init__(gemm, operand, group, extent, sharers)
        memory = operand.memory
        pitch = memory.pitch(gemm.k) if gemm.k.extents else ALIGNMENT
        twice, step = (
            replace(memory, strides={**memory.strides, "step": pitch}),
            Group(step=gemm.tile_k),
        )
        self.maps = [TensorMap(twice, group, step, [gemm.k], self.width, self.share)]

    def _position(self, box: _Box, k: Value) -> tuple[Value, ...]:
        first, end = self.lines.k_range
        return box.line, box.k + imin(end - first - k - self.gemm.tile_k, 0), first + k


class SegmentedCopy(TmaCopy):
    """A part of B where each segment of N has its own weights. Tiles divide every segment."""

    def __init__(
        self, operand: Operand, n: Group, feed_of: Callable[[Operand, Group], TmaCopy]
    ) -> None:
        self.starts, copies = [], []
        for memory in (operand.memory, *operand.later_segments):
            assert memory.segment is not None
            self.starts.append(memory.segment.start)
            weights = replace(operand, memory=memory.at(n.point(memory.segment.start)))
            copies.append(feed_of(weights, Group(**n.extents).ending_at(len(memory.segment))))
        self.first = first = copies[0]
        super().__init__(first.gemm, operand, n, first.extent, first.sharers)
        self.maps = [copy.maps[0] for copy in copies]

    def begin_tile(self, lines: Lines, thread: Value, rank: Value) -> None:
        """All segments have the same boxes, and differ only in the tensor map."""
        super().begin_tile(lines, thread, rank)
        start, distance, base = 0, 0, self.maps[0].address
        for later, tensor_map in zip(self.starts[1:], self.maps[1:], strict=True):
            start = select(lines.first >= later, later, start)
            distance = select(lines.first >= later, Int32(tensor_map.address - base), distance)
        self.first.begin_tile(Lines(lines.batch, lines.first - start, None), thread, rank)
        address = base + Int64(uniform(distance))
        self.length = self.first.length
        self.boxes = [replace(box, map_address=address) for box in self.first.boxes]
