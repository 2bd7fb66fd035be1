"""A and B in the pipeline's stages: where they lie, and the copies that bring them there."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import cutlass.cute as cute

from fusewright.backends.cute.conventions import ALIGNMENT
from fusewright.backends.cute.device.control import Value, imin, udivmod, uniform
from fusewright.backends.cute.device.memory import Group, SharedMemory, load_run, prefetch
from fusewright.backends.cute.gemm.device.block_scales import BlockScales
from fusewright.backends.cute.gemm.device.copies import (
    Copy,
    Lines,
    RowGather,
    ScaleCopy,
    ThreadCopy,
)
from fusewright.backends.cute.gemm.device.problem import Gemm, Operand
from fusewright.backends.cute.gemm.device.prologue import Line
from fusewright.backends.cute.gemm.device.scheduler import Steps, Tile
from fusewright.backends.cute.gemm.device.tma_copies import (
    KMajorCopy,
    MnMajorCopy,
    RaggedKCopy,
    SegmentedCopy,
    TmaCopy,
)
from fusewright.ir.dtypes import F32


class StagedOperand:
    """A or B, in all stages. The parts of B lie together, each straight from its own weights.

    Where two CTAs share each MMA, each holds its half of every part of B, and all of its scales.
    """

    def __init__(
        self, gemm: Gemm, parts: Sequence[Operand], group: Group, mode: int, threads: int
    ) -> None:
        self.gemm, self.group, self.mode = gemm, group, mode
        self.extent = gemm.schedule.tile[mode]
        self.major, self.prologue = parts[0].major, parts[0].prologue
        self.dtype = (gemm.a if self.prologue else parts[0]).memory.dtype
        """The type that the MMA takes."""
        self.per_item = self.prologue.per_item if self.prologue else 1
        self.parts, holders = parts, gemm.mma_ctas if mode else 1
        self.each, sharers = self.extent // len(parts), gemm.schedule.cluster[1 - mode] // holders
        self.held = self.each // holders
        size = parts[0].memory.dtype.size
        self.line_bytes = self.per_item and gemm.tile_k // self.per_item * size
        """The bytes that a stage has of each row of A or column of B."""
        self.length = len(parts) * self.held * self.line_bytes
        self.copies = [self._copy_of(part, sharers) for part in parts if self.per_item]
        self.codes = BlockScales(self, group, threads) if gemm.block_scaled else None
        promoted = [part for part in parts if part.scales and not self.codes]
        self.scales = [ScaleCopy(gemm, part, group, self.each, threads) for part in promoted]
        self.grain = self.scales[0].scales.grain if self.scales else None

    def _copy_of(self, part: Operand, sharers: int) -> Copy:
        if part.position:
            return RowGather(self.gemm, part, self.group, self.held)
        if part.alignment != ALIGNMENT:
            return ThreadCopy(self.gemm, part, self.group, self.held)
        if part.later_segments:
            return SegmentedCopy(part, self.group, lambda b, n: self._tma_feed(b, n, sharers))
        return self._tma_feed(part, self.group, sharers)

    def _tma_feed(self, part: Operand, group: Group, sharers: int) -> TmaCopy:
        gemm = self.gemm.in_items(self.parts[0]) if self.prologue else self.gemm
        if part.major == "mn":
            kind = RaggedKCopy if gemm.k_range else MnMajorCopy
            return kind(gemm, part, group, self.held, sharers)
        pitch = self.held if self.mode else None if gemm.offsets else gemm.tile_m
        return KMajorCopy(gemm, part, group, self.held, sharers, pitch)

    def begin_tile(self, tile: Tile, thread: Value, rank: Value) -> None:
        if self.mode:
            whole = self.gemm.tiles_divide_n
            lines = Lines(
                tile.batch, tile.n * self.each, None if whole else self.group.size, tile.k_range
            )
        else:
            lines = Lines(tile.batch, tile.first_row, tile.row_end, tile.k_range)
        own = (
            replace(lines, first=lines.first + rank * self.held) if self.held < self.each else lines
        )
        for copy in self.copies:
            copy.begin_tile(own, thread, rank)
        for scales in self.scales:
            scales.begin_tile(lines, thread, rank)
        if self.codes:
            self.codes.begin_tile(lines.batch, lines.first, thread)

    def line(self, tile: Tile, number: Value) -> Line:
        """One of the tile's columns of B. Those past the end of N repeat the last."""
        gemm, (part, within) = self.gemm, udivmod(number, self.each)
        column = imin(tile.n * self.each + within, gemm.n.size - 1)
        return Line({**gemm.batch.point(tile.batch), **gemm.n.point(column)}, part)

    def prefetch_groups(self, tile: Tile, steps: Steps, thread: Value, threads: int) -> None:
        """Bring to the L2 the scales and the like that a decoder would wait for at a tile's start.

        The tile may start with its first step or with its last.
        """
        gemm, ends = self.gemm, (steps.first, steps.first + steps.count - 1)
        sources = self.prologue.group_sources if self.prologue else ()
        for source, step in itertools.product((x for x in sources if not x.position), ends):
            k = gemm.k.point(imin(step * gemm.tile_k, gemm.k.size - 1))
            for first in range(0, self.extent, threads):
                view = self.line(tile, imin(first + thread, self.extent - 1)).view(source)
                prefetch(view.at(k).address, only_if=gemm.k.size > 0)

    def allocate(self, shared: SharedMemory, address: Value, pitch: int) -> None:
        """`address` is that of the first stage's lines, and stages are `pitch` bytes apart."""
        self.address, self.pitch, stages = address, pitch, self.gemm.schedule.stages
        self.scales_length = sum(copy.count for copy in self.scales) * F32.size
        self.scales_address = shared.take_small(stages * self.scales_length)

    def place(self, line: Value) -> Value:
        """Where a line of the tile lies in the MMA, which takes one CTA's lines first."""
        if self.held == self.each or len(self.parts) == 1:
            return line
        part, line = udivmod(line, self.each)
        holder, line = udivmod(line, self.held)
        return (holder * len(self.parts) + part) * self.held + line

    def part_address(self, stage: Value, part: int) -> Value:
        return self.address + stage * self.pitch + part * self.held * self.line_bytes

    def items_in(self, k: Value) -> Value:
        return k if self.per_item == 1 else udivmod(k, self.per_item)[0]

    def scale_address(self, stage: Value, position: Value) -> Value:
        slot = udivmod(position, self.grain)[0]
        return self.scales_address + stage * self.scales_length + slot * F32.size

    def scale_run(self, stage: Value, position: Value, count: int) -> list[Value]:
        """The scales of `count` neighbouring grains."""
        return load_run("shared", self.scale_address(stage, position), F32, count)


class Product:
    """The A and the B of one product. `threads` copy what TMA cannot."""

    def __init__(self, gemm: Gemm, threads: int) -> None:
        self.gemm = gemm
        self.a = StagedOperand(gemm, [gemm.a], gemm.m, 0, threads)
        n = gemm.n if gemm.b[0].prologue else gemm.n_of(gemm.b[0].memory)
        self.b = StagedOperand(gemm, gemm.b, n, 1, threads)
        self.operands = (self.b, self.a) if gemm.schedule.swap_ab else (self.a, self.b)
        """The operand of the MMA's rows, and that of its columns."""
        self.parts = [
            (operand, *part) for operand in (self.a, self.b) for part in enumerate(operand.copies)
        ]
        self.by_tma = [
            (operand, n, copy) for operand, n, copy in self.parts if isinstance(copy, TmaCopy)
        ]
        self.maps = [tensor_map for *_, copy in self.by_tma for tensor_map in copy.maps]
        self.tma_of_b = [copy for operand, _, copy in self.by_tma if operand is self.b]

    def allocate(self, shared: SharedMemory, address: Value, pitch: int) -> None:
        """An MMA with more rows than its operand reads on into the other one, and no further."""
        left, right = self.operands
        left.allocate(shared, address, pitch)
        right.allocate(shared, address + left.length, pitch)
        for codes in filter(None, (self.a.codes, self.b.codes)):
            codes.allocate(shared)

    def begin_tile(self, tile: Tile, thread: Value, rank: Value) -> None:
        self.a.begin_tile(tile, thread, rank)
        self.b.begin_tile(tile, thread, rank)
        self.tma_bytes = uniform(sum(copy.length for *_, copy in self.by_tma))

    def seek(self, k: Value) -> None:
        """The copies that follow are of successive steps from `k` on."""
        for scales in (*self.a.scales, *self.b.scales):
            scales.seek(k)

    def copy(self, stage: Value, k: Value, *, short: bool) -> None:
        """Start the threads' copies of one step."""
        for operand in (self.a, self.b):
            for part, scales in enumerate(operand.scales):
                scales.load(operand.scale_address(stage, part * operand.each), k)
            if operand.codes:
                operand.codes.load(stage, k, short=short)
        for operand, part, copy in self.parts:
            if isinstance(copy, ThreadCopy):
                copy.load(operand.part_address(stage, part), k, short=short)

    def request(self, stage: Value, k: Value, barrier: cute.Pointer) -> None:
        """Start TMA's copies of one step. One thread calls this."""
        for operand, part, copy in self.by_tma:
            copy.load(operand.part_address(stage, part), operand.items_in(k), barrier)

    def prefetch_b(self, k: Value) -> None:
        for copy in self.tma_of_b:
            copy.prefetch(self.b.items_in(k))
