"""Decodes the two 4-bit codes of a byte together, in packed 16-bit arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cutlass import Float32, Int32

from fusewright.backends.cute.conventions import HALF_FORMATS
from fusewright.backends.cute.device.bits import decode, encode
from fusewright.backends.cute.device.control import Value, ptx, select
from fusewright.backends.cute.device.ops import absolute
from fusewright.backends.cute.gemm.device.prologue import Function, Place
from fusewright.ir.dtypes import DType

_IN_BOTH_HALVES = 0x10001
_SPREAD = 0x1001
"""A byte times this has one of its nibbles at the bottom of each half of the word."""


class Coded(Protocol):
    offset: int
    memo: dict[object, Value]

    def byte(self) -> Value: ...

    def of_group(self, function: Function) -> Value: ...


def _word(bits: int) -> Value:
    return Int32((bits + 2**31) % 2**32 - 2**31)


@dataclass(frozen=True, eq=False)
class Nibbles:
    """Gives `(number - zero) * scale`, rounded once to `dtype`, for the number that a code means.

    That is `(code ^ flip) + least` for an integer, and without `least` it is an E2M1.
    """

    dtype: DType
    least: int | None = None
    flip: int = 0
    zero: Function | None = None
    scale: Function | None = None
    folds: bool = False
    """Whether a scale of at most 1 also corrects an E2M1's bias, which saves a product.

    A larger one would overflow. It is then left out, and `rescaled` must follow.
    """

    def _twice(self, value: Value) -> Value:
        return encode([Float32(value)] * 2, self.dtype)[0]

    def _packed(self, op: str, a: Value, b: Value) -> Value:
        return ptx(f"{op}.rn.{self.dtype}x2 %0, %1, %2;", Int32, a, b)

    def _addends(self, at: Coded) -> Value:
        assert self.least is not None
        constant = Float32(self.least - 2 ** HALF_FORMATS[self.dtype].mantissa)
        return self._twice(constant - Float32(self.zero(at)) if self.zero else constant)

    def _scale(self, at: Place | Coded) -> Value:
        assert self.scale is not None
        return Float32(self.scale(at))

    def _scales(self, at: Coded) -> Value:
        return self._twice(self._scale(at))

    @property
    def _correction(self) -> float:
        return 2.0 ** (HALF_FORMATS[self.dtype].bias - 1)

    def is_large(self, at: Place | Coded) -> Value:
        return absolute(self._scale(at)) > 1

    def _small_scales(self, at: Coded) -> Value:
        return self._twice(select(self.is_large(at), 1.0, self._scale(at)) * self._correction)

    def _large_scales(self, at: Coded) -> Value:
        return self._twice(select(self.is_large(at), self._scale(at), 1.0))

    def rescaled(self, pair: Value, at: Coded) -> Value:
        return self._packed("mul", pair, at.of_group(self._large_scales))

    def _integers(self, at: Coded) -> Value:
        """A code becomes the low bits of the power of two whose last place is 1."""
        mantissa, bias = HALF_FORMATS[self.dtype]
        power = (bias + mantissa) << mantissa
        masks = (_word(bits * _IN_BOTH_HALVES) for bits in (15, power | self.flip))
        raised = ptx("lop3.b32 %0, %1, %2, %3, 0x6A;", Int32, at.byte() * _SPREAD, *masks)
        addends = at.of_group(self._addends) if self.zero else self._addends(at)
        return self._packed("add", raised, addends)

    def _e2m1(self, at: Coded) -> Value:
        """A code's fields move to their places, and a product corrects the exponent's bias."""
        mantissa, byte = HALF_FORMATS[self.dtype].mantissa, at.byte()
        size = byte * (_SPREAD << mantissa - 1) & (7 << mantissa - 1) * _IN_BOTH_HALVES
        sign = byte * (_SPREAD << 12) & _word(0x8000 * _IN_BOTH_HALVES)
        factor = at.of_group(self._small_scales) if self.folds else self._twice(self._correction)
        return self._packed("mul", size | sign, factor)

    def pair(self, at: Coded) -> Value:
        if (key := (self, at.offset // 2)) not in at.memo:
            pair = self._e2m1(at) if self.least is None else self._integers(at)
            if self.scale and not self.folds:
                pair = self._packed("mul", pair, at.of_group(self._scales))
            at.memo[key] = pair
        return at.memo[key]

    def __call__(self, at: Coded) -> Value:
        return decode(self.pair(at), self.dtype, at.offset % 2)

    def register(self, run: Sequence[Coded]) -> Value:
        """A run of two as they are, or a run of four in E4M3."""
        if len(run) == 2:
            return self.pair(run[0])
        narrowed = "cvt.rn.satfinite.e4m3x2.f16x2"
        code = f"{{ .reg .b16 a, b; {narrowed} a, %1; {narrowed} b, %2; mov.b32 %0, {{ a, b }}; }}"
        return ptx(code, Int32, *map(self.pair, run[::2]))
