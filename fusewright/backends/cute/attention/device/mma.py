"""A warpgroup's two WGMMAs: queries times keys, and weights from its registers times values."""

from __future__ import annotations

from collections.abc import Sequence

from cutlass import Float32

from fusewright.backends.cute.attention.device.copies import Copy
from fusewright.backends.cute.attention.device.producer import Stream
from fusewright.backends.cute.attention.schedule import ELEMENT_BYTES, padded
from fusewright.backends.cute.device.control import Value, Variable, listed, ptx, update
from fusewright.backends.cute.gemm.device.descriptors import STEP_BYTES, descriptor
from fusewright.backends.cute.gemm.device.mma import wgmma_group
from fusewright.backends.cute.gemm.device.tma import SWIZZLE_LINES
from fusewright.backends.cute.gemm.schedule import WGMMA_M

_DEPTH = STEP_BYTES // ELEMENT_BYTES
_WORDS_OF_A = 4


def _instruction(copy: Copy, n: int) -> str:
    dtype = copy.operand.dtype
    return f"wgmma.mma_async.sync.aligned.m{WGMMA_M}n{n}k{_DEPTH}.f32.{dtype}.{dtype}"


class _Matrix:
    """One operand of a stream in a stage, from one of its lines on."""

    def __init__(self, stream: Stream, number: int, stage: Value, line: Value = 0) -> None:
        self.copy = copy = stream.copies[number]
        self.panel = copy.count * copy.width
        start = stream.address + (stream.offsets[number] + line * copy.width)
        low, self.high = descriptor(start, copy.width, self.panel, SWIZZLE_LINES * copy.width)
        self.low = low + stage * (stream.pitch >> 4)

    def describe(self, name: str, low: int, line: int, feature: int) -> str:
        """PTX that sets a descriptor. The operand of number `low` is this matrix's `low`."""
        panel, byte = divmod(feature * ELEMENT_BYTES, self.copy.width)
        offset = (panel * self.panel + line * self.copy.width + byte) >> 4
        return f"add.s32 low, %{low}, {offset}; mov.b64 {name}, {{ low, {self.high} }};"


def start_products(
    queries: Stream, query_stage: Value, first_row: Value, keys: Stream, key_stage: Value
) -> list[list[Variable]]:
    """Start one group of MMAs. It gives a thread's accumulators for each product."""
    count, lines = keys.copies[0].count // 2, []
    results, lows = count * len(keys.copies), list[Value]()
    for number, copy in enumerate(keys.copies):
        a, b = _Matrix(queries, number, query_stage, first_row), _Matrix(keys, number, key_stage)
        for feature in range(0, copy.features, _DEPTH):
            operands = f"{listed(number * count, count)}, a, b, {int(feature > 0)}, 1, 1, 0, 0"
            lines += [
                a.describe("a", results + len(lows), 0, feature),
                b.describe("b", results + len(lows) + 1, 0, feature),
                f"{_instruction(copy, copy.count)} {operands};",
            ]
        lows += a.low, b.low
    values = ptx(wgmma_group(lines), (Float32,) * results, *lows, pure=False)
    return [list(map(Variable, values[at : at + count])) for at in range(0, results, count)]


def start_sums(
    sums: Sequence[Variable], weights: Sequence[Value], values: Stream, stage: Value
) -> None:
    """Start one group of MMAs, which add to `sums`. Each word of `weights` holds two."""
    b, lines = _Matrix(values, 0, stage), []
    for number, key in enumerate(range(0, b.copy.count, _DEPTH)):
        a = listed(len(sums) + 1 + _WORDS_OF_A * number, _WORDS_OF_A)
        name = _instruction(b.copy, padded(b.copy.features))
        lines += [
            b.describe("b", len(sums), key, 0),
            f"{name} {listed(0, len(sums))}, {a}, b, 1, 1, 1, 1;",
        ]
    update(sums, wgmma_group(lines), b.low, *weights)


def await_groups(pending: int, registers: Sequence[Variable]) -> None:
    """Wait until only so many groups run. No work on `registers` moves across the wait."""
    update(registers, f"wgmma.wait_group.sync.aligned {pending};")
