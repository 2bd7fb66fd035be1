"""A and B in the pipeline's stages: where they lie, and the copies that bring them there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import cutlass.cute as cute

from fusewright.backends.cute.conventions import ALIGNMENT
from fusewright.backends.cute.device.block_scales import BlockScales
from fusewright.backends.cute.device.control import Value, split, uniform
from fusewright.backends.cute.device.feeds import Feed, Lines, ScaleFeed, ThreadFeed
from fusewright.backends.cute.device.memory import Group, SharedMemory, load_run
from fusewright.backends.cute.device.problem import Gemm, Operand
from fusewright.backends.cute.device.scheduler import Tile
from fusewright.backends.cute.device.tma import WIDEST_SWIZZLE
from fusewright.backends.cute.device.tma_feeds import (
    KMajorFeed,
    MnMajorFeed,
    SegmentedFeed,
    TmaFeed,
)
from fusewright.ir.dtypes import F32


class Side:
    """A or B, in all stages. The parts of B lie together, each straight from its own weights.

    Where two blocks share each MMA, each holds its half of every part of B, and all of its scales.
    """

    def __init__(
        self, gemm: Gemm, parts: Sequence[Operand], group: Group, mode: int, threads: int
    ) -> None:
        self.gemm, self.group, self.mode = gemm, group, mode
        self.extent = gemm.schedule.tile[mode]
        self.dtype, self.major = parts[0].memory.dtype, parts[0].major
        self.parts, holders = parts, gemm.mma_blocks if mode else 1
        self.each, sharers = self.extent // len(parts), gemm.schedule.cluster[1 - mode] // holders
        self.held = self.each // holders
        self.length = len(parts) * self.held * WIDEST_SWIZZLE
        self.feeds = [self._feed(part, sharers) for part in parts]
        self.codes = BlockScales(self, group, threads) if gemm.block_scaled else None
        promoted = [part for part in parts if part.scales and not self.codes]
        self.scales = [ScaleFeed(gemm, part, group, self.each, threads) for part in promoted]
        self.grain = self.scales[0].scales.grain if self.scales else None

    def _feed(self, part: Operand, sharers: int) -> Feed:
        if part.alignment != ALIGNMENT:
            return ThreadFeed(self.gemm, part, self.group, self.held)
        if part.later_segments:
            return SegmentedFeed(part, self.group, lambda b, n: self._tma_feed(b, n, sharers))
        return self._tma_feed(part, self.group, sharers)

    def _tma_feed(self, part: Operand, group: Group, sharers: int) -> TmaFeed:
        gemm = self.gemm
        if part.major == "mn":
            return MnMajorFeed(gemm, part, group, self.held, sharers)
        pitch = self.held if self.mode else None if gemm.offsets else gemm.tile_rows
        return KMajorFeed(gemm, part, group, self.held, sharers, pitch)

    def begin_tile(self, tile: Tile, thread: Value, rank: Value) -> None:
        if self.mode:
            whole = self.gemm.tiles_divide_cols
            lines = Lines(tile.batch, tile.n * self.each, None if whole else self.group.size)
        else:
            lines = Lines(tile.batch, tile.first_row, tile.row_end)
        own = (
            replace(lines, first=lines.first + rank * self.held) if self.held < self.each else lines
        )
        for feed in self.feeds:
            feed.begin_tile(own, thread, rank)
        for scales in self.scales:
            scales.begin_tile(lines, thread, rank)
        if self.codes:
            self.codes.begin_tile(lines.batch, lines.first, thread)

    def allocate(self, shared: SharedMemory, address: Value, pitch: int) -> None:
        """`address` is that of the first stage's lines, and stages are `pitch` bytes apart."""
        self.address, self.pitch, stages = address, pitch, self.gemm.schedule.stages
        self.scales_length = sum(feed.count for feed in self.scales) * F32.size
        self.scales_address = shared.take_small(stages * self.scales_length)

    def place(self, line: Value) -> Value:
        """Where a line of the tile lies in the MMA, which takes one block's lines first."""
        if self.held == self.each or len(self.parts) == 1:
            return line
        part, line = split(line, self.each)
        holder, line = split(line, self.held)
        return (holder * len(self.parts) + part) * self.held + line

    def part_address(self, stage: Value, part: int) -> Value:
        return self.address + stage * self.pitch + part * self.held * WIDEST_SWIZZLE

    def scale_address(self, stage: Value, position: Value) -> Value:
        slot = split(position, self.grain)[0]
        return self.scales_address + stage * self.scales_length + slot * F32.size

    def scale_run(self, stage: Value, position: Value, count: int) -> list[Value]:
        """The scales of `count` neighbouring grains."""
        return load_run("shared", self.scale_address(stage, position), F32, count)


class Product:
    """The A and the B of one product. `threads` copy what TMA cannot."""

    def __init__(self, gemm: Gemm, threads: int) -> None:
        self.gemm = gemm
        self.a = Side(gemm, [gemm.a], gemm.rows, 0, threads)
        self.b = Side(gemm, gemm.b, gemm.cols_of(gemm.b[0].memory), 1, threads)
        self.sides = (self.b, self.a) if gemm.schedule.swapped else (self.a, self.b)
        """The operand of the MMA's rows, and that of its columns."""
        self.parts = [(side, *part) for side in (self.a, self.b) for part in enumerate(side.feeds)]
        self.by_tma = [(side, n, feed) for side, n, feed in self.parts if isinstance(feed, TmaFeed)]
        self.maps = [tensor_map for *_, feed in self.by_tma for tensor_map in feed.maps]

    def allocate(self, shared: SharedMemory, address: Value, pitch: int) -> None:
        """An MMA with more rows than its side has reads on into the other side, and no further."""
        left, right = self.sides
        left.allocate(shared, address, pitch)
        right.allocate(shared, address + left.length, pitch)
        for codes in filter(None, (self.a.codes, self.b.codes)):
            codes.allocate(shared)

    def begin_tile(self, tile: Tile, thread: Value, rank: Value) -> None:
        self.a.begin_tile(tile, thread, rank)
        self.b.begin_tile(tile, thread, rank)
        self.tma_bytes = uniform(sum(feed.length for *_, feed in self.by_tma))

    def seek(self, k: Value) -> None:
        """The copies that follow are of successive steps from `k` on."""
        for scales in (*self.a.scales, *self.b.scales):
            scales.seek(k)

    def copy(self, stage: Value, k: Value, *, short: bool) -> None:
        """Start the threads' copies of one step."""
        for side in (self.a, self.b):
            for part, scales in enumerate(side.scales):
                scales.load(side.scale_address(stage, part * side.each), k)
            if side.codes:
                side.codes.load(stage, k, short=short)
        for side, part, feed in self.parts:
            if isinstance(feed, ThreadFeed):
                feed.load(side.part_address(stage, part), k, short=short)

    def request(self, stage: Value, k: Value, barrier: cute.Pointer) -> None:
        """Start TMA's copies of one step. One thread calls this."""
        for side, part, feed in self.by_tma:
            feed.load(side.part_address(stage, part), k, barrier)

    def prefetch_b(self, k: Value) -> None:
        for feed in (feed for side, _, feed in self.by_tma if side is self.b):
            feed.prefetch(k)
