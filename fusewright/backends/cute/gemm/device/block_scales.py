"""The one-byte scales of a block-scaled MMA, on their way to shared memory.

A stage holds them as `tcgen05.cp` takes them: in chunks of the swizzled layout, each with a word of
four scales for 128 lines. Those of one word of K lie together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cutlass import Int32

from fusewright.backends.cute.conventions import ALIGNMENT, K_BLOCK, POSITION
from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    ceil_div,
    imax,
    imin,
    loop,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import (
    Group,
    Memory,
    SharedMemory,
    copy_async,
    load_words,
    store_words,
)
from fusewright.backends.cute.gemm.device.problem import Gemm, Operand, Scales
from fusewright.backends.cute.gemm.device.tma import WIDEST_SWIZZLE
from fusewright.ir.dtypes import I32, U8

PER_WORD, CHUNK_LINES = 4, 128
CHUNK_BYTES = PER_WORD * CHUNK_LINES
CHUNK_COLUMNS = CHUNK_LINES // WARP
"""The columns of tensor memory that a chunk takes."""


def _in_chunk(line: Value) -> Value:
    return (line & 31) * 16 + (line >> 5 & 3) * PER_WORD


@dataclass(frozen=True)
class _Run:
    """What one thread moves for each word of K: a line's word, or 16 bytes of a chunk."""

    source: Value
    target: Value
    wanted: Value


class Scaled(Protocol):
    """What the scales need to know of their operand in shared memory."""

    gemm: Gemm
    parts: Sequence[Operand]
    extent: int
    each: int
    held: int

    def place(self, line: Value) -> Value: ...


class BlockScales:
    """Copies scales of any strides. How many bytes move at a time is decided for each tile."""

    def __init__(self, operand: Scaled, group: Group, threads: int) -> None:
        self.operand, self.gemm, self.group, self.threads = operand, operand.gemm, group, threads
        self.parts = [part.scales for part in operand.parts if part.scales]
        assert self.parts[0].codes is not None
        self.types, self.block = self.parts[0].codes, self.parts[0].block[1]
        self.words = WIDEST_SWIZZLE // (self.block * PER_WORD)
        self.chunks = ceil_div(operand.extent, CHUNK_LINES)
        self.columns = self.words * self.chunks * CHUNK_COLUMNS
        self.length = self.words * self.chunks * CHUNK_BYTES
        together = len(self.parts) == 1 or operand.held == operand.each
        self.whole = together and all(p.swizzled and p.grain == CHUNK_LINES for p in self.parts)
        """Whether the tile's chunks are chunks in global memory too."""

    def allocate(self, shared: SharedMemory) -> None:
        self.address = shared.take(self.gemm.schedule.stages * self.length, CHUNK_BYTES)

    def at(self, stage: Value) -> Value:
        return self.address + stage * self.length

    def begin_tile(self, batch: Value, first: Value, thread: Value) -> None:
        self.batch, self.first, self.thread = batch, first, thread
        self.lines = [
            [self._line(part, thread + skip) for skip in range(0, self.operand.each, self.threads)]
            for part in range(len(self.parts))
        ]
        self.aligned = [
            self._dense(scales, lines, PER_WORD)
            for scales, lines in zip(self.parts, self.lines, strict=True)
        ]
        if self.whole:
            self.shares = [
                [self._share(part, line) for line in range(0, self.operand.each, CHUNK_LINES)]
                for part in range(len(self.parts))
            ]

    def _locate(self, scales: Scales, line: Value) -> tuple[Memory, Value]:
        """The scales that a line is among, and its position. Lines past the end get the last's."""
        own = imin(self.first + line, self.group.size - 1)
        point = {**self.gemm.batch.point(self.batch), **self.group.point(own)}
        position = scales.position(point)
        return scales.memory.at(
            {**point, POSITION: udivmod(position, scales.block[0])[0]}
        ), position

    def _line(self, part: int, line: Value) -> _Run:
        scales, place = self.parts[part], self.operand.place(part * self.operand.each + line)
        memory, position = self._locate(scales, line)
        if scales.swizzled:
            memory = memory.at({K_BLOCK: _in_chunk(position)})
        wanted = self.operand.each % self.threads == 0 or line < self.operand.each
        return _Run(memory.address, (place >> 7) * CHUNK_BYTES + _in_chunk(place), wanted)

    def _share(self, part: int, line: int) -> _Run:
        """Each warp takes other words of the chunk that starts at `line`."""
        warp, lane = udivmod(self.thread, WARP)
        source = self._locate(self.parts[part], line)[0].address + warp * CHUNK_BYTES
        target = (
            warp * self.chunks + (part * self.operand.each + line) // CHUNK_LINES
        ) * CHUNK_BYTES
        return _Run(source + lane * ALIGNMENT, target + lane * ALIGNMENT, warp < self.words)

    def _dense(self, scales: Scales, runs: list[_Run], unit: int) -> Value:
        fits = scales.memory.strides.get(K_BLOCK, 1) == 1
        for run in runs:
            fits = ((run.source & (unit - 1)) == 0) & fits
        return fits

    def load(self, stage: Value, k: Value, *, short: bool) -> None:
        """Past the end of K the scales are zeros, since NaN times nothing is still NaN."""
        address, first = self.at(stage), udivmod(k, self.block * PER_WORD)[0]
        for part, scales in enumerate(self.parts):
            by_line: Value = True
            if self.whole and not short:
                # Alignment to 16 bytes is the same for all threads, which must agree here.
                fits = self._dense(scales, self.shares[part], ALIGNMENT)
                with when(fits):
                    self._copy_chunks(self.shares[part], address, first)
                by_line = fits ^ True
            with when(by_line):
                for word in loop(0, self.words):
                    target = address + word * (self.chunks * CHUNK_BYTES)
                    self._copy_word(part, target, first + word)

    def _copy_chunks(self, runs: list[_Run], address: Value, first: Value) -> None:
        for run in runs:
            with when(run.wanted):
                for word in range(0, self.words, self.threads // WARP):
                    target = address + run.target + word * self.chunks * CHUNK_BYTES
                    copy_async(target, run.source + (first + word) * CHUNK_BYTES, ALIGNMENT)

    def _copy_word(self, part: int, address: Value, word: Value) -> None:
        scales = self.parts[part]
        left = ceil_div(self.gemm.k.size, self.block) - word * PER_WORD
        present = imin(imax(left, 0), PER_WORD)
        start = select(left > 0, word, 0) * (CHUNK_BYTES if scales.swizzled else PER_WORD)
        stride = scales.memory.strides.get(K_BLOCK, 1)
        for run in self.lines[part]:
            with when(run.wanted):
                target, source = address + run.target, run.source + start * stride
                with when(self.aligned[part]):
                    copy_async(target, source, PER_WORD, present)
                with when(self.aligned[part] ^ True):
                    bits = Int32(0)
                    for byte in range(PER_WORD):
                        at = source + byte * stride
                        bits |= load_words("global", at, U8, 1, present > byte)[0] << 8 * byte
                    store_words("shared", target, I32, 1, [bits])
