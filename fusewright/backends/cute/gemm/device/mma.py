"""The WGMMAs of one step of one product, whose rows come from shared memory or from registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import cutlass.cute as cute
from cutlass.cute.nvgpu import warpgroup

from fusewright.backends.cute.device.control import (
    Value,
    Variable,
    ceil_div,
    listed,
    loop,
    update,
)
from fusewright.backends.cute.gemm.device.decoder import Decoder
from fusewright.backends.cute.gemm.device.descriptors import STEP_BYTES, descriptor, operand_layout
from fusewright.backends.cute.gemm.device.operands import StagedOperand
from fusewright.backends.cute.gemm.device.scheduler import Steps, Tile
from fusewright.backends.cute.gemm.device.tma import WIDEST_SWIZZLE
from fusewright.backends.cute.gemm.schedule import WGMMA_M
from fusewright.ir.dtypes import I8

_IN_A_PANEL = WIDEST_SWIZZLE // STEP_BYTES


def wgmma_group(lines: Sequence[str]) -> str:
    """One block of PTX, since the time to compile grows with the registers that each names."""
    opening = "{ wgmma.fence.sync.aligned; .reg .b32 low; .reg .b64 a, b;"
    return "\n".join([opening, *lines, "wgmma.commit_group.sync.aligned; }"])


class _Matrix:
    """An operand in shared memory, from one of its lines on."""

    def __init__(self, operand: StagedOperand, first_line: Value) -> None:
        self.operand = operand
        layout, self.step = operand_layout(operand.major, operand.dtype.size, operand.held)
        self.low, self.high = descriptor(operand.address + first_line * WIDEST_SWIZZLE, *layout)

    def in_stage(self, stage: Value) -> Value:
        return self.low + stage * (self.operand.pitch >> 4)

    def describe(self, name: str, low: int, line: int, k: int) -> str:
        """PTX that sets a descriptor for the MMA of that number. Operand `low` is `in_stage`."""
        panel, k = divmod(k, _IN_A_PANEL)
        offset = ((panel * self.operand.extent + line) * WIDEST_SWIZZLE + k * self.step) >> 4
        return f"add.s32 low, %{low}, {offset}; mov.b64 {name}, {{ low, {self.high} }};"


class Mma:
    """Takes both operands from shared memory, for the strips from `first_row` on."""

    def __init__(self, left: StagedOperand, right: StagedOperand, first_row: Value) -> None:
        self.gemm, self.left, self.right = left.gemm, left, right
        self.matrices = [] if left.prologue else [_Matrix(left, first_row)]
        self.matrices.append(_Matrix(right, 0))

    def begin_tile(self, tile: Tile, steps: Steps) -> None:
        """Called before the tile's first step."""

    def steps(self, first: int, end: Value) -> Iterator[Value]:
        """The body of a `for` over this is one step."""
        return loop(first, end)

    def _instruction(self, first_sum: int, count: int, rows: str, *, adds: bool) -> str:
        left, right = self.left, self.right
        name = (
            f"wgmma.mma_async.sync.aligned.m{WGMMA_M}n{2 * count}k{STEP_BYTES // left.dtype.size}"
        )
        operands = [listed(first_sum, count), rows, "b", str(int(adds))]
        if left.dtype == I8:
            return f"{name}.s32.s8.s8 {', '.join(operands)};"
        operands += ["1", "1"]
        if left.dtype.size == 2:
            operands += (str(int(matrix.operand.major == "mn")) for matrix in self.matrices)
        return f"{name}.f32.{left.dtype}.{right.dtype} {', '.join(operands)};"

    def _commit(
        self, sums: Sequence[Variable], stage: Value, lines: Sequence[str], *operands: Value
    ) -> None:
        lows = (matrix.in_stage(stage) for matrix in self.matrices)
        update(sums, wgmma_group(lines), *lows, *operands)

    def _along_k(self, *, first: bool) -> range:
        k_size = (first and self.gemm.remainder) or self.gemm.tile_k
        return range(ceil_div(k_size * self.left.dtype.size, STEP_BYTES))

    def _fence(self) -> None:
        """What threads wrote has only now landed, and the tensor cores read by the async proxy."""
        if self.gemm.schedule.threaded:
            cute.arch.fence_proxy("async.shared", space="cta")

    def start(
        self,
        sums: Sequence[Variable],
        stage: Value,
        strips: Sequence[int],
        col: int,
        *,
        first: bool,
    ) -> None:
        """Start one stage's MMAs, for those strips and as many columns from `col` as `sums` hold.

        The `first` overwrites the sums.
        """
        (left, right), count, lines = self.matrices, len(sums) // len(strips), []
        for k, (number, strip) in itertools.product(self._along_k(first=first), enumerate(strips)):
            lines.append(left.describe("a", len(sums), strip * WGMMA_M, k))
            lines.append(right.describe("b", len(sums) + 1, col, k))
            lines.append(self._instruction(number * count, count, "a", adds=k > 0 or not first))
        self._fence()
        self._commit(sums, stage, lines)

    def add(
        self,
        sums: Sequence[Variable],
        stage: Value,
        strips: Sequence[int],
        release: Callable[[], None],
    ) -> None:
        """Start one stage's MMAs, and `release` the stage before as soon as its own are done."""
        self.start(sums, stage, strips, 0, first=False)
        warpgroup.wait_group(1)
        release()


class DecodingMma(Mma):
    """Takes its rows from a decoder. Each batch is decoded while the one before it multiplies."""

    def __init__(self, left: StagedOperand, right: StagedOperand, decoder: Decoder) -> None:
        super().__init__(left, right, 0)
        self.decoder = decoder

    def begin_tile(self, tile: Tile, steps: Steps) -> None:
        self.decoder.begin_tile(tile, steps)

    def steps(self, first: int, end: Value) -> Iterator[Value]:
        """The step that may be short is peeled, so that the others have no bounds along K."""
        if self.gemm.whole_steps:
            runs = [(loop(first, end), False)]
        elif self.gemm.short_first:
            runs = [(iter([first]), True), (loop(first + 1, end), False)]
        else:
            runs = [(loop(first, end - 1), False), (iter([end - 1]), True)]
        for steps, short in runs:
            for step in steps:
                self.decoder.begin_step(short=short)
                yield step

    def add(
        self,
        sums: Sequence[Variable],
        stage: Value,
        strips: Sequence[int],
        release: Callable[[], None],
    ) -> None:
        for number, batch in enumerate(self._batches()):
            self._start_batch(batch, sums, stage, strips, 0, first=False)
            warpgroup.wait_group(1)
            if number == 0:
                release()

    def start(
        self,
        sums: Sequence[Variable],
        stage: Value,
        strips: Sequence[int],
        col: int,
        *,
        first: bool,
    ) -> None:
        for number, batch in enumerate(self._batches()):
            if number:
                warpgroup.wait_group(1)
            self._start_batch(batch, sums, stage, strips, col, first=first)

    def _batches(self) -> list[range]:
        """A whole step has two or more, so no registers are rewritten under their own MMAs."""
        along_k = range(ceil_div(self.decoder.depth * self.left.dtype.size, STEP_BYTES))
        each = self.gemm.schedule.decoded_at_once
        return [along_k[at : at + each] for at in along_k[::each]]

    def _start_batch(
        self,
        batch: range,
        sums: Sequence[Variable],
        stage: Value,
        strips: Sequence[int],
        col: int,
        *,
        first: bool,
    ) -> None:
        if batch[0] == 0:
            self._fence()
        (right,), count = self.matrices, len(sums) // len(strips)
        mmas, lines = list(itertools.product(batch, strips)), []
        for number, (k, strip) in enumerate(mmas):
            rows, own = listed(len(sums) + 1 + 4 * number, 4), strips.index(strip) * count
            lines.append(right.describe("b", len(sums), col, k))
            lines.append(self._instruction(own, count, rows, adds=k > 0 or not first))
        self._commit(sums, stage, lines, *self.decoder.registers(stage, mmas))
