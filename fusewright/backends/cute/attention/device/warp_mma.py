"""One warp's two products by `mma.sync`, from keys and values that lie as their cache stores them.

`ldmatrix` gives each thread one word of every 16 bytes of a line. With 8-bit elements that is four
features, where the MMA expects two. Any order of features will do, so the queries are read in the
same order, and the sums are put back in theirs at the end.

FP8 widens to float16 in a quarter of the instructions that bfloat16 takes, so its MMAs are in
float16. Queries and weights of bfloat16 are scaled into that range by powers of two.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from fusewright.backends.cute.attention.device.copies import Copy
from fusewright.backends.cute.attention.device.softmax import rescale
from fusewright.backends.cute.attention.schedule import padded
from fusewright.backends.cute.conventions import ALIGNMENT
from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.bits import decode, encode, fp8_as_halves, per_word
from fusewright.backends.cute.device.control import (
    Value,
    Variable,
    imax,
    listed,
    ptx,
    udivmod,
    update,
)
from fusewright.backends.cute.device.memory import load_words, unpack
from fusewright.backends.cute.gemm.device.wgmma import FRAGMENT
from fusewright.ir.dtypes import BF16, E4M3, E5M2, F16, DType

_KEYS = 16
"""The keys that one `ldmatrix` reads, and that one MMA of weights by values takes."""
_OF_AN_MMA = 4
"""A thread's accumulators in one MMA, and its words of A."""
_TOP_EXPONENT = 14
"""Of a scaled row's largest element. Others that are up to 2**31 times smaller stay exact."""
_BIAS, _MANTISSA_BITS = 127, 23


def _multiply(
    sums: Sequence[Variable], a: Sequence[Value], b: Sequence[Value], dtype: DType
) -> None:
    operands = listed(0, 4), listed(4, 4), listed(8, 2), listed(0, 4)
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32"
    update(sums, f"{name} {', '.join(operands)};", *a, *b)


def _in_fours(cells: Sequence[Value]) -> list[Sequence[Value]]:
    return [cells[at : at + _OF_AN_MMA] for at in range(0, len(cells), _OF_AN_MMA)]


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _BIAS) << _MANTISSA_BITS).bitcast(Float32)


def _scaled_to_halves(words: Sequence[Value]) -> tuple[list[Value], Value]:
    """A thread's part of a row of bfloat16 in float16, and the factor that undoes its scaling."""
    values = unpack(words, BF16, 2 * len(words))
    largest = ops.reduce("max", map(ops.absolute, values))
    largest = ops.reduce_lanes("max", largest, 1, FRAGMENT.lanes_per_row)
    biased = largest.bitcast(Int32) >> _MANTISSA_BITS & 0xFF
    excess = imax(biased - _TOP_EXPONENT, Int32(1)) - _BIAS
    return encode([x * _power_of_two(-excess) for x in values], F16), _power_of_two(excess)


class WarpLines:
    """The keys or the values that this warp has copied into each stage."""

    def __init__(self, copy: Copy, first_line: Value, count: int) -> None:
        self.copy, self.first_line, self.count = copy, first_line, count
        self.lane, self.each = cute.arch.lane_idx(), per_word(copy.dtype)
        self.chunks = range(0, padded(copy.features), ALIGNMENT // copy.dtype.size)
        """The first feature of every 16 bytes."""
        self.dtype = F16 if copy.dtype in (E4M3, E5M2) else copy.operand.dtype
        """The type that the MMAs take."""
        self.is_scaled = self.dtype != copy.operand.dtype

    def _blocks(self, address: Value, first: int, kind: str = "") -> Iterator[Sequence[Value]]:
        """For each chunk, a word of the first 8 of 16 lines, and one of the others."""
        chunk, line = udivmod(self.lane, _KEYS)
        for feature in self.chunks[::2]:
            own = self.first_line + first + line, chunk * self.chunks.step
            code = f"ldmatrix.sync.aligned.m8n8.x4{kind}.shared.b16 {listed(0, 4)}, [%4];"
            words = ptx(code, (Int32,) * 4, address + self.copy.offset(*own, feature), pure=False)
            yield from (words[:2], words[2:])

    def _pairs(self, word: Value, order: Sequence[int]) -> list[Value]:
        """The elements of a word in the type that the MMAs take. Bytes come in that order."""
        stored = self.copy.dtype
        if stored == self.dtype:
            return [word]
        if stored in (E4M3, E5M2):
            return fp8_as_halves(word, stored, order)
        return encode([Float32(decode(word, stored, at)) for at in order], self.dtype)

    def first_feature(self, chunk: int) -> Value:
        """Of the neighbouring features that this thread has in a chunk of keys or of sums."""
        return chunk + udivmod(self.lane, FRAGMENT.lanes_per_row)[1] * self.each

    def read_queries(self, queries: Copy, address: Value) -> list[Sequence[Value]]:
        """The A of each MMA with these keys."""

        def of_row(number: int) -> Iterator[Value]:
            for chunk in self.chunks:
                offset = queries.offset(
                    FRAGMENT.row(self.lane, number), self.first_feature(0), chunk
                )
                yield from load_words("shared", address + offset, queries.dtype, self.each)

        rows = [list(of_row(number)) for number in range(2)]
        if self.is_scaled:
            rows, self.factors = map(list, zip(*map(_scaled_to_halves, rows), strict=True))
        return _in_fours([*itertools.chain(*zip(*rows, strict=True))])

    def products(self, queries: Sequence[Sequence[Value]], address: Value) -> list[Variable]:
        """A thread's accumulators for the keys of the stage at `address`."""
        products = [Variable(Float32(0)) for _ in range(self.count // 2)]
        tiles = iter(_in_fours(products))
        for first in range(0, self.count, _KEYS):
            for words in zip(*self._blocks(address, first), strict=True):
                tile = next(tiles)
                pairs = [pair for word in words for pair in self._pairs(word, range(self.each))]
                for number, a in enumerate(queries):
                    _multiply(tile, a, pairs[2 * number : 2 * number + 2], self.dtype)
        if self.is_scaled:
            rescale(products, self.factors)
        return products

    def add_sums(self, sums: Sequence[Variable], weights: Sequence[Value], address: Value) -> None:
        """A transposed word has two keys. With 8 bits it has two features of each, for two MMAs."""
        scaled = [x * 2.0**_TOP_EXPONENT for x in weights] if self.is_scaled else weights
        halves, apart = _in_fours(encode(scaled, self.dtype)), self.each // 2
        order = [at for odd in range(apart) for at in (odd, odd + apart)]
        for first, a in zip(range(0, self.count, _KEYS), halves, strict=True):
            blocks = itertools.product(self._blocks(address, first, ".trans"), range(apart))
            for tile, (words, odd) in zip(_in_fours(sums), blocks, strict=True):
                _multiply(tile, a, [self._pairs(word, order)[odd] for word in words], self.dtype)

    def runs(self, sums: Sequence[Variable], row: int) -> Iterator[tuple[Value, list[Value]]]:
        """Each run of neighbouring features that a thread has in a row, with its start."""
        tiles = iter(_in_fours(sums))
        for chunk in self.chunks:
            own = [*itertools.islice(tiles, self.each // 2)]
            run = [tile[2 * row + column].get() for column in range(2) for tile in own]
            unscaled = [x * 2.0**-_TOP_EXPONENT for x in run] if self.is_scaled else run
            yield self.first_feature(chunk), unscaled
