"""Runs B's prologue in the consumers, whose registers then feed the MMA's rows.

A thread has two lines of each strip, and a run of neighbours along K in each register. The four
lanes of a quad are on the same lines, and each has every fourth run.

The packed weights come through the pipeline as they are stored. Scales and the like are too small
for TMA. They are loaded a step early, each by one lane of the quad, which passes on what it makes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from fusewright.backends.cute.device.bits import decode, encode
from fusewright.backends.cute.device.control import (
    Value,
    Variable,
    imax,
    imin,
    ptx,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import Point
from fusewright.backends.cute.gemm.device.descriptors import STEP_BYTES
from fusewright.backends.cute.gemm.device.nibbles import Nibbles
from fusewright.backends.cute.gemm.device.operands import StagedOperand
from fusewright.backends.cute.gemm.device.packed_stage import PackedStage
from fusewright.backends.cute.gemm.device.prologue import Function, Place, Source
from fusewright.backends.cute.gemm.device.scheduler import Steps, Tile
from fusewright.backends.cute.gemm.schedule import WGMMA_M
from fusewright.backends.hardware import ceil_div
from fusewright.ir.dtypes import I32, DType

_QUAD = 4
_LINES_APART = 8
"""From a thread's first line of a strip to its second."""


@dataclass(eq=False, kw_only=True)
class _Element(Place):
    """What the body is called with."""

    decoder: Decoder
    staged: PackedStage
    lines: int
    """Its distance from the thread's first line."""

    def item(self, dtype: DType) -> Value:
        """The item of the operand's memory that holds it, with its bits read as `dtype`."""
        decoder, each = self.decoder, self.decoder.prologue.per_item
        count = max(decoder.run // each, 1) if decoder.operand.major == "k" else 1
        first, position = divmod(self.offset // each, count)
        word = self.staged.read(self.lines, first * count * each, each, dtype, count)
        return decode(word, dtype, position)

    def byte(self) -> Value:
        """The byte that holds it, where each holds two."""
        return self.staged.two_codes(self.lines, self.offset)

    def of_group(self, function: Function) -> Value:
        number = self.offset // self.decoder.prologue.group
        if (key := (function, "group", number)) not in self.memo:
            self.memo[key] = self.decoder.from_quad(function, self.lines, number)
        return self.memo[key]


class Decoder:
    """For the thread's lines of `strips`, from the warp's `first_line` on."""

    def __init__(self, operand: StagedOperand, first_line: Value, strips: int) -> None:
        assert operand.prologue is not None
        self.operand, self.gemm, self.prologue = operand, operand.gemm, operand.prologue
        self.run = I32.size // operand.dtype.size
        own_line, self.member = udivmod(cute.arch.lane_idx(), _QUAD)
        self.first_line = first_line + own_line
        self.distances = [s * WGMMA_M + d for s in range(strips) for d in (0, _LINES_APART)]
        self.groups = self.gemm.tile_k // self.prologue.group
        """The groups of a line in one step."""
        self.depth = self.gemm.tile_k
        """The elements along K that this step's MMAs must cover."""

    def _along_k(self, k: Value) -> tuple[Point, Value]:
        return self.gemm.k.point(k), self.gemm.whole_steps or k < self.gemm.k.size

    def _own_groups(self, step: Value) -> dict[tuple[int, int], Place]:
        """By line and by turn, the groups of that step for which this lane does the work."""
        lines = {x: self.operand.line(self.tile, self.first_line + x) for x in self.distances}
        places: dict[tuple[int, int], Place] = {}
        for turn in range(ceil_div(self.groups, _QUAD)):
            number = udivmod(self.member, min(self.groups, _QUAD))[1] + turn * _QUAD
            k = self._along_k(step * self.gemm.tile_k + number * self.prologue.group)
            places |= {(distance, turn): Place(line, *k) for distance, line in lines.items()}
        return places

    def _load_groups(self, step: Value) -> dict[tuple[tuple[int, int], Source], Value]:
        places, sources = self._own_groups(step), self.prologue.group_sources
        return {(key, source): at.word(source) for key, at in places.items() for source in sources}

    def begin_tile(self, tile: Tile, steps: Steps) -> None:
        self.tile, self.first_step, self.end = tile, steps.first, steps.first + steps.count
        self.upcoming = Variable(Int32(self.end - 1 if self.gemm.short_first else steps.first))
        loaded = self._load_groups(self.upcoming.get())
        self.loaded = {key: Variable(word) for key, word in loaded.items()}

    def begin_step(self, *, short: bool) -> None:
        """Only a step that may be `short` is checked against the end of K."""
        gemm, step = self.gemm, self.upcoming.get()
        self.short, self.depth = short, gemm.tile_k
        if short and isinstance(gemm.k.size, int) and gemm.schedule.split_k == 1:
            self.depth = gemm.k.size % gemm.tile_k or gemm.tile_k
        self.upcoming.set(select(step + 1 < self.end, step + 1, self.first_step))
        self.k, self.places = step * self.gemm.tile_k, self._own_groups(step)
        for (key, source), word in self._load_groups(self.upcoming.get()).items():
            self.places[key].memo[source, 0] = [self.loaded[key, source].get()]
            self.loaded[key, source].set(word)
        self.memos: dict[int, dict[object, Value]] = {each: {} for each in self.distances}
        self.staged: PackedStage | None = None

    def from_quad(self, function: Function, distance: int, group: int) -> Value:
        turn, member = divmod(group, _QUAD)
        place = self.places[distance, turn]
        if function not in place.memo:
            place.memo[function] = function(place)
        if self.groups == 1:
            return place.memo[function]
        value, lane = place.memo[function], cute.arch.lane_idx() - self.member + member
        if isinstance(value, Boolean):
            return cute.arch.shuffle_sync(Int32(select(value, 1, 0)), lane) != 0
        return cute.arch.shuffle_sync(value, lane)

    def _element(self, distance: int, offset: int, memo: dict[object, Value]) -> _Element:
        assert self.staged is not None
        line = self.places[distance, 0].line
        k = self._along_k(self.k + self.member * self.run + offset)
        return _Element(line, *k, offset, memo, decoder=self, staged=self.staged, lines=distance)

    def _register(self, distance: int, offset: int) -> Value:
        value, memo = self.prologue.value, self.memos[distance]
        run = [self._element(distance, at, memo) for at in range(offset, offset + self.run)]
        if isinstance(value, Nibbles):
            return value.register(run)
        return encode(list(map(value, run)), self.operand.dtype)[0]

    def _with_large_scales(
        self, nibbles: Nibbles, registers: list[Value], places: Sequence[tuple[int, int]]
    ) -> list[Value]:
        """Only a warp that has such a scale in this step spends anything on them."""
        cells = list(map(Variable, registers))
        large = functools.reduce(operator.or_, map(nibbles.is_large, self.places.values()))
        # What the branch computes does not exist after it.
        memos = {group: dict(group.memo) for group in self.places.values()}
        with when(cute.arch.vote_any_sync(large)):
            for cell, place in zip(cells, places, strict=True):
                cell.set(nibbles.rescaled(cell.get(), self._element(*place, {})))
        for group, memo in memos.items():
            group.memo = memo
        return [cell.get() for cell in cells]

    def _cut_at_the_end(self, registers: list[Value], offsets: Sequence[int]) -> list[Value]:
        """Past the end of K the other operand is zero, but this one might be NaN."""
        cells, left = list(map(Variable, registers)), self.gemm.k.size - self.k
        with when(left < max(offsets) + _QUAD * self.run):
            for cell, offset in zip(cells, offsets, strict=True):
                kept = imin(imax(left - self.member * self.run - offset, 0), self.run)
                dropped = ptx("shl.b32 %0, -1, %1;", Int32, kept * (8 * self.operand.dtype.size))
                cell.set(cell.get() & (dropped ^ -1))
        return [cell.get() for cell in cells]

    def registers(self, stage: Value, mmas: Sequence[tuple[int, int]]) -> list[Value]:
        """The four registers of each MMA, which is given by its number along K and its strip.

        The loads for the next batch of MMAs start now, so that these MMAs hide their latency.
        """
        if self.staged is None:
            self.staged = PackedStage(self.operand, stage, self.first_line, self.member * self.run)
        each, half = STEP_BYTES // self.operand.dtype.size, _QUAD * self.run
        places = [
            (strip * WGMMA_M + distance, number * each + offset)
            for number, strip in mmas
            for offset in (0, half)
            for distance in (0, _LINES_APART)
        ]
        registers = [self._register(*place) for place in places]
        ahead = each * self.gemm.schedule.decoded_at_once
        for distance, offset in places if isinstance(self.prologue.value, Nibbles) else ():
            if offset + ahead < self.depth:
                self.staged.fetch_codes(distance, offset + ahead)
        if isinstance(value := self.prologue.value, Nibbles) and value.folds:
            registers = self._with_large_scales(value, registers, places)
        if not self.short:
            return registers
        return self._cut_at_the_end(registers, [offset for _, offset in places])
