"""The warps that keep the ring of stages filled with A, B and their scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import cutlass.cute as cute
from cutlass import Boolean

from fusewright.backends.cute.conventions import ALIGNMENT
from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.block_scales import BlockScales
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    both,
    least,
    loop,
    select,
    split,
    when,
)
from fusewright.backends.cute.device.feeds import Feed, Lines, ScaleFeed, ThreadFeed
from fusewright.backends.cute.device.memory import Group, SharedMemory, load_run
from fusewright.backends.cute.device.problem import Gemm, Operand
from fusewright.backends.cute.device.scheduler import Scheduler, Tile
from fusewright.backends.cute.device.tma import WIDEST_SWIZZLE
from fusewright.backends.cute.device.tma_feeds import KMajorFeed, MnMajorFeed, TmaFeed
from fusewright.ir.dtypes import F32

_FEW_ROWS = 32
"""Up to these, a GEMM only streams its weights, and gains from a deeper prefetch."""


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
        gemm = self.gemm
        if part.alignment != ALIGNMENT:
            return ThreadFeed(gemm, part, self.group, self.held)
        if part.major == "mn":
            return MnMajorFeed(gemm, part, self.group, self.held, sharers)
        pitch = self.held if self.mode else None if gemm.offsets else gemm.tile_rows
        return KMajorFeed(gemm, part, self.group, self.held, sharers, pitch)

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


class Loader:
    """Its last warp drives TMA. Scales add a warp, and threads that load an operand
    make it a warpgroup. Scales that the MMA applies add two warps.
    """

    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.threaded = gemm, bool(gemm.schedule.threaded)
        scaled = bool(gemm.a.scales or gemm.b[0].scales)
        self.copiers = WARPGROUP if self.threaded else WARP * (2 if gemm.block_scaled else scaled)
        self.threads = WARPGROUP if self.threaded else self.copiers + WARP
        self.a = Side(gemm, [gemm.a], gemm.rows, 0, self.copiers)
        self.b = Side(gemm, gemm.b, gemm.cols_of(gemm.b[0].memory), 1, self.copiers)
        self.parts = [(side, *part) for side in (self.a, self.b) for part in enumerate(side.feeds)]
        self.by_tma = [(side, n, feed) for side, n, feed in self.parts if isinstance(feed, TmaFeed)]
        self.maps = [tensor_map for *_, feed in self.by_tma for tensor_map in feed.maps]
        self.sides = (self.b, self.a) if gemm.schedule.swapped else (self.a, self.b)
        """The MMA's rows, and its columns."""
        self.pitch = self.a.length + self.b.length

    def allocate(self, shared: SharedMemory) -> None:
        """An MMA with more rows than its side has reads on into the other side, and no further."""
        left, right = self.sides
        self.address = shared.take(self.gemm.schedule.stages * self.pitch, shared.ALIGNMENT)
        left.allocate(shared, self.address, self.pitch)
        right.allocate(shared, self.address + left.length, self.pitch)
        for codes in filter(None, (self.a.codes, self.b.codes)):
            codes.allocate(shared)

    def _copy(self, stage: Value, k: Value, *, short: bool) -> None:
        for side in (self.a, self.b):
            for part, scales in enumerate(side.scales):
                scales.load(side.scale_address(stage, part * side.each), k)
            if side.codes:
                side.codes.load(stage, k, short=short)
        for side, part, feed in self.parts:
            if isinstance(feed, ThreadFeed):
                feed.load(side.part_address(stage, part), k, short=short)

    def _fill(self, ring: Ring, stage: Value, step: Value, *, short: bool) -> None:
        k, leads = step * self.gemm.tile_depth, True
        if self.copiers:
            with when(self.thread < self.copiers):
                self._copy(stage, k, short=short)
                ring.full.include_copies(stage)
            leads = self._leads()
        with cute.arch.elect_one():
            ring.full.expect(stage, select(leads, self.length, 0))
            with when(leads):
                for side, part, feed in self.by_tma:
                    feed.load(side.part_address(stage, part), k, ring.full[stage])

    def _leads(self) -> Value:
        return not self.copiers or cute.arch.make_warp_uniform(self.thread) >= self.threads - WARP

    def _prefetch(self, tile: Tile) -> None:
        """Have the first stages of B brought to L2. That reads nothing, so it needs no wait."""
        schedule = self.gemm.schedule
        few_rows = schedule.tile[0] <= _FEW_ROWS
        steps = least(tile.steps, min(schedule.stages, 8 if few_rows else 4))
        with when(both(self._leads(), tile.first_row == 0)), cute.arch.elect_one():
            for step in loop(tile.first_step, tile.first_step + steps):
                for feed in (feed for side, _, feed in self.by_tma if side is self.b):
                    feed.prefetch(step * self.gemm.tile_depth)

    def run(
        self, ring: Ring, scheduler: Scheduler, thread: Value, *, lent: int, drains: bool
    ) -> None:
        """After each tile, `lent` stages go to the epilogue unfilled.

        All that comes before the first load overlaps the previous kernel.
        """
        self.thread, rank, cursor = thread, scheduler.rank(), Cursor(ring.stages)
        is_first = Variable(Boolean(True))
        if self.gemm.offsets:
            cute.arch.griddepcontrol_wait()
        for tile in scheduler.tiles():
            self.a.begin_tile(tile, thread, rank)
            self.b.begin_tile(tile, thread, rank)
            self.length = sum(feed.length for *_, feed in self.by_tma)
            if not self.gemm.offsets:
                # Memory would also lie idle while the epilogue has most of the stages.
                with when(2 * lent > ring.stages or is_first.get()):
                    self._prefetch(tile)
                    cute.arch.griddepcontrol_wait()
                is_first.set(Boolean(False))
            end = tile.first_step + tile.steps
            if self.threaded or self.gemm.remainder or self.a.codes:
                # The step that may be short goes first, so the loop has no bounds along K.
                end = end - 1
                self._fill(ring, ring.await_empty(cursor), end, short=True)
            for step in loop(tile.first_step, end):
                self._fill(ring, ring.await_empty(cursor), step, short=False)
            # Any sooner, and the next kernel's prefetch would compete with these loads.
            cute.arch.griddepcontrol_launch_dependents()
            for _ in range(lent):
                ring.full.arrive(ring.await_empty(cursor))
        if self.copiers:
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)
        if drains:
            ring.drain(cursor)
