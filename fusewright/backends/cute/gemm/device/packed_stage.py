"""Reads packed weights from a stage, where TMA has put them as they are stored."""

from __future__ import annotations

import functools
import math

from cutlass import Int32

from fusewright.backends.cute.device.control import Value, ptx, udivmod
from fusewright.backends.cute.device.memory import load_words
from fusewright.backends.cute.gemm.device.operands import StagedOperand
from fusewright.backends.cute.gemm.device.tma import SWIZZLE_LINES, WIDEST_SWIZZLE, swizzled
from fusewright.backends.hardware import VECTOR_BYTES
from fusewright.ir.dtypes import I32, U8, DType

_ONE_BYTE = 0x4440
"""Plus a byte's number, this makes `prmt` extend that byte of its first operand with zeros."""


class PackedStage:
    """For the thread whose first element is at `line` and `k`. Reads are given relative to that."""

    def __init__(self, operand: StagedOperand, stage: Value, line: Value, k: Value) -> None:
        self.operand, self.line, self.k = operand, line, k
        self.start, self.item = operand.part_address(stage, 0), operand.parts[0].memory.dtype
        self.width = operand.line_bytes
        if operand.major == "mn":
            self.width = math.gcd(WIDEST_SWIZZLE, operand.each * self.item.size)
        self.in_vectors = operand.major == "k" and operand.dtype.size == 2
        """Whether each lane of a quad has its own byte of every word of 4-bit codes."""
        self.read, self.vector = functools.cache(self._read), functools.cache(self._vector)

    def _address(self, own_byte: Value, lines: int, byte: int) -> Value:
        """What the swizzle leaves alone is added last, and becomes the instruction's offset."""
        own_line, start, size = self.line, self.start, self.item.size
        if self.operand.major == "mn":
            (own_line, own_byte), (line, within) = udivmod(own_byte, size), divmod(byte, size)
            lines, (chunks, byte) = line, divmod(lines * size + within, VECTOR_BYTES)
            panel, own_byte = udivmod(
                self.line * size + own_byte + chunks * VECTOR_BYTES, self.width
            )
            start += panel * (self.operand.line_bytes // size * self.width)
        else:
            own_byte, byte = own_byte + (byte - byte % VECTOR_BYTES), byte % VECTOR_BYTES
        line = lines % SWIZZLE_LINES
        fixed = (lines - line) * self.width + byte
        return start + swizzled(own_line + line, own_byte, self.width) + fixed

    def _read(self, lines: int, k: int, each: int, dtype: DType, count: int) -> Value:
        """A word with `count` of `dtype`, of which one holds `each` elements."""
        own_byte, byte = udivmod(self.k, each)[0] * dtype.size, k // each * dtype.size
        return load_words("shared", self._address(own_byte, lines, byte), dtype, count)[0]

    def _vector(self, lines: int, number: int) -> list[Value]:
        return load_words("shared", self._address(0, lines, number * VECTOR_BYTES), I32, 4)

    def fetch_codes(self, lines: int, k: int) -> None:
        """Start the load that `two_codes` will need."""
        if self.in_vectors:
            self.vector(lines, k // (2 * VECTOR_BYTES))

    def two_codes(self, lines: int, k: int) -> Value:
        """The byte that holds a 4-bit element and its neighbour."""
        if not self.in_vectors:
            return self.read(lines, k - k % 2, 2, U8, 1)
        number, byte = divmod(k // 2, VECTOR_BYTES)
        word, own = self.vector(lines, number)[byte // I32.size], udivmod(self.k, 2)[0]
        return ptx("prmt.b32 %0, %1, 0, %2;", Int32, word, own + _ONE_BYTE)
