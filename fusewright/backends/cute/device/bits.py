"""Values to the bits that memory holds, and back. A word is 32 bits, or 64 for int64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from fusewright.backends.cute.device.control import Value, ptx, select
from fusewright.ir.dtypes import BF16, BOOL, E4M3, E5M2, F16, F32, I64, U8, DType


def register(dtype: DType) -> Any:
    return {BOOL: Boolean, I64: Int64, F32: Float32}.get(dtype.wide, Int32)


def word_type(dtype: DType) -> Any:
    return Int64 if dtype.size == 8 else Int32


def per_word(dtype: DType) -> int:
    return max(1, 4 // dtype.size)


_HALVES = ".reg .b16 h0, h1; mov.b32 { h0, h1 }, %1;"


def _from_half(word: Value, half: int = 0) -> Value:
    return ptx(f"{{ {_HALVES} cvt.f32.f16 %0, h{half}; }}", Float32, word)


def _two_e4m3_as_halves(word: Value, half: int) -> Value:
    return ptx(f"{{ {_HALVES} cvt.rn.f16x2.e4m3x2 %0, h{half}; }}", Int32, word)


def fp8_as_halves(word: Value, dtype: DType, order: Sequence[int]) -> list[Value]:
    """Two words of float16 from the four FP8 elements of one, taken in that order."""
    if dtype == E5M2:
        pairs = order[:2], order[2:]
        return [ptx(f"prmt.b32 %0, %1, 0, 0x{b}4{a}4;", Int32, word) for a, b in pairs]
    if list(order) != sorted(order):
        word = ptx(f"prmt.b32 %0, %1, 0, 0x{''.join(map(str, reversed(order)))};", Int32, word)
    return [_two_e4m3_as_halves(word, half) for half in range(2)]


def decode(word: Value, dtype: DType, position: int = 0) -> Value:
    """The element at `position` of `word`."""
    if dtype.size >= 4:
        return word.bitcast(Float32) if dtype == F32 else word
    if dtype == BF16:
        return (word & -0x10000 if position else word << 16).bitcast(Float32)
    if dtype == F16:
        return _from_half(word, position)
    if dtype == E4M3:  # One conversion serves two neighbours.
        return _from_half(_two_e4m3_as_halves(word, position // 2), position % 2)
    width = 8 * dtype.size
    low = word >> width * position if position else word
    if dtype == E5M2:  # It is the upper byte of a float16.
        return _from_half(low << 8)
    if dtype in (BOOL, U8) or dtype.kind == "bits":
        return (low & 0xFF) != 0 if dtype == BOOL else low & 0xFF
    return (low << 32 - width) >> 32 - width


def _join(low: Value, high: Value, size: int) -> Value:
    """The lowest `size` bytes of each value, side by side. Any bytes above those are junk."""
    return ptx(f"prmt.b32 %0, %1, %2, {'0x40' if size == 1 else '0x5410'};", Int32, low, high)


def _encode_two(low: Value, high: Value, dtype: DType) -> Value:
    if dtype in (BF16, F16):
        return ptx(f"cvt.rn.{dtype}x2.f32 %0, %2, %1;", Int32, low, high)
    if dtype == E4M3:
        code = "{ .reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, %2, %1; cvt.u32.u16 %0, t; }"
        return ptx(code, Int32, low, high)
    if dtype == E5M2:
        return ptx("prmt.b32 %0, %1, 0, 0x4431;", Int32, _encode_two(low, high, F16))
    if dtype == BOOL:
        return select(low, 1, 0) | select(high, 0x100, 0)
    return _join(low, high, dtype.size)


def encode(values: Sequence[Value], dtype: DType) -> list[Value]:
    """Pack neighbouring elements into words. BF16, FP16 and E4M3 are rounded on the way."""
    if dtype.size >= 4:
        return [value.bitcast(Int32) if dtype == F32 else value for value in values]
    padded = [*values, values[-1]] if len(values) % 2 else values
    twos = [_encode_two(a, b, dtype) for a, b in zip(padded[::2], padded[1::2], strict=True)]
    if dtype.size == 2:
        return twos
    return [
        _join(twos[i], twos[i + 1], 2) if twos[i + 1 :] else twos[i] for i in range(0, len(twos), 2)
    ]
