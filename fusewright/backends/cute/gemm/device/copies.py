"""Copies of one stage of an operand, or of its scales, that threads do themselves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int64

from fusewright.backends.cute.conventions import ALIGNMENT, K_BLOCK, POSITION
from fusewright.backends.cute.device.bits import decode
from fusewright.backends.cute.device.control import (
    WARPGROUP,
    Value,
    Variable,
    both,
    imax,
    imin,
    loop,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import (
    Group,
    copy_async,
    load_words,
    store_run,
    store_words,
)
from fusewright.backends.cute.gemm.device.problem import Gemm, Operand
from fusewright.backends.cute.gemm.device.prologue import Line, Place
from fusewright.backends.cute.gemm.device.tma import WIDEST_SWIZZLE, swizzled
from fusewright.ir.dtypes import F32

_SMALLEST_ASYNC_COPY = 4


@dataclass(frozen=True)
class Lines:
    """The rows of A, or the columns of B, that a tile needs."""

    batch: Value
    first: Value
    end: Value
    """The end of the operand, or None if the tile is known to be whole."""
    k_range: Sequence[Value] = ()


class Copy:
    """Moves `extent` of the rows or columns in `group` from global to shared memory."""

    def __init__(self, gemm: Gemm, operand: Operand, group: Group, extent: int) -> None:
        self.gemm, self.operand, self.group, self.extent = gemm, operand, group, extent

    def begin_tile(self, lines: Lines, thread: Value, rank: Value) -> None:
        self.lines, self.thread = lines, thread


class ThreadCopy(Copy):
    """A warpgroup copies into the layout that TMA would make. Any alignment will do.

    That layout is panels of swizzled lines, which run along the operand's dense axis.
    """

    def load(self, address: Value, k: Value, *, short: bool) -> None:
        """Unless the step may be `short`, nothing is checked against the end of K."""
        gemm, memory, unit = self.gemm, self.operand.memory, self.operand.alignment
        size, along_k = memory.dtype.size, self.operand.major == "k"
        width = WIDEST_SWIZZLE if along_k else math.gcd(WIDEST_SWIZZLE, self.extent * size)
        own = self.lines.first, self.group.size - self.lines.first, self.extent
        deep = k, gemm.k.size - k if short else None, gemm.tile_k
        (top, lines_left, lines), (left, elements_left, elements) = (
            (own, deep) if along_k else (deep, own)
        )
        across = self.group if along_k else gemm.k
        pitch = memory.pitch(across) * size if across.extents else 0
        line, byte = udivmod(self.thread * unit, width)
        origin = memory.at(gemm.batch.point(self.lines.batch)).address + (top + line) * pitch
        at_once = WARPGROUP * unit // width
        batch = math.gcd(lines, gemm.accesses_in_flight[0] * at_once)

        for panel in range(elements * size // width):
            skipped, present = panel * width + byte, unit
            if elements_left is not None:
                present = imin(imax(imin(elements_left, elements) * size - skipped, 0), unit)
            for start in loop(0, lines, batch):
                source = origin + start * pitch + (Int64(left) * size + skipped)
                target = address + (panel * lines + start) * width
                moves = []
                for skip in range(0, batch, at_once):
                    exists = True if lines_left is None else start + line < lines_left - skip
                    moves.append((target + swizzled(line + skip, byte, width), source, exists))
                    source = source + at_once * pitch
                self._move(moves, present)

    def _move(self, moves: list[tuple[Value, Value, Value]], present: Value) -> None:
        unit, dtype = self.operand.alignment, self.operand.memory.dtype
        if unit >= _SMALLEST_ASYNC_COPY:
            for target, source, exists in moves:
                copy_async(target, source, unit, select(exists, present, 0))
            return
        wanted = ((at, both(exists, present > 0)) for _, at, exists in moves)
        loaded = [load_words("global", at, dtype, 1, exists) for at, exists in wanted]
        for (target, *_), words in zip(moves, loaded, strict=True):
            store_words("shared", target, dtype, 1, words)


class RowGather(ThreadCopy):
    """Copies rows of a table. A thread keeps the addresses of its rows for the whole tile."""

    _AT_ONCE = WARPGROUP * ALIGNMENT // WIDEST_SWIZZLE

    def begin_tile(self, lines: Lines, thread: Value, rank: Value) -> None:
        assert self.operand.position is not None
        self.line, self.byte = udivmod(thread * ALIGNMENT, WIDEST_SWIZZLE)
        self.rows = []
        for skip in range(0, self.extent, self._AT_ONCE):
            row = lines.first + self.line + skip
            own = self.group.point(imin(row, self.group.size - 1))
            point = {**self.gemm.batch.point(lines.batch), **own}
            position = self.operand.position(Place(Line(point)))
            start = self.operand.memory.at({**point, POSITION: position}).address
            self.rows.append((skip, start + self.byte, row < lines.end))

    def load(self, address: Value, k: Value, *, short: bool) -> None:
        size, first = self.operand.memory.dtype.size, swizzled(self.line, self.byte, WIDEST_SWIZZLE)
        for panel in range(self.gemm.schedule.panels):
            skipped, present = panel * WIDEST_SWIZZLE, ALIGNMENT
            if short:
                left = imin(self.gemm.k.size - k, self.gemm.tile_k) * size - skipped - self.byte
                present = imin(imax(left, 0), ALIGNMENT)
            target, along = address + first + skipped * self.extent, Int64(k) * size + skipped
            moves = [
                (target + n * WIDEST_SWIZZLE, at + along, exists) for n, at, exists in self.rows
            ]
            self._move(moves, present)


class ScaleCopy(Copy):
    """Copies one fp32 for each grain of the tile, whatever the scales' strides."""

    def __init__(
        self, gemm: Gemm, operand: Operand, group: Group, extent: int, threads: int
    ) -> None:
        super().__init__(gemm, operand, group, extent)
        assert operand.scales is not None
        self.scales, self.threads = operand.scales, threads
        self.count = extent // self.scales.grain

    def begin_tile(self, lines: Lines, thread: Value, rank: Value) -> None:
        scales, self.thread, self.sources = self.scales, thread, []
        for skip in range(0, self.count, self.threads):
            own = imin(lines.first + (thread + skip) * scales.grain, self.group.size - 1)
            point = {**self.gemm.batch.point(lines.batch), **self.group.point(own)}
            block = udivmod(scales.position(point), scales.block[0])[0]
            self.sources.append(scales.memory.at({**point, POSITION: block}))

    def seek(self, k: Value) -> None:
        """The loads that follow are of successive steps from `k` on.

        They advance pointers. Computing each address anew slowed large FP8 GEMMs by a tenth.
        """
        block = {K_BLOCK: udivmod(k, self.scales.block[1])[0]}
        self.pointers = [Variable(source.at(block).address) for source in self.sources]

    def load(self, address: Value, k: Value) -> None:
        """Past the end of K the scales are zeros, since NaN times a sum of nothing is still NaN."""
        inside, dtype = k < self.gemm.k.size, self.scales.memory.dtype
        step, block = self.gemm.tile_k, self.scales.block[1]
        ends_block = step == block or udivmod(k + step, block)[1] == 0
        advance = select(ends_block, self.scales.memory.strides.get(K_BLOCK, 0) * dtype.size, 0)
        for skip, pointer in zip(range(0, self.count, self.threads), self.pointers, strict=True):
            with when(skip + self.threads <= self.count or self.thread < self.count - skip):
                target = address + (self.thread + skip) * F32.size
                if dtype == F32:
                    copy_async(target, pointer.get(), F32.size, select(inside, F32.size, 0))
                else:
                    (word,) = load_words("global", pointer.get(), dtype, 1, inside)
                    store_run("shared", target, F32, [decode(word, dtype)])
            pointer.set(pointer.get() + advance)
