"""The warps that keep the ring of stages filled with A, B and their scales."""

from __future__ import annotations

from collections.abc import Sequence

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.block_scales import BlockScales
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    least,
    loop,
    select,
    split,
    when,
)
from fusewright.backends.cute.device.feeds import BoxFeed, ScaleFeed, ThreadFeed
from fusewright.backends.cute.device.memory import Group, SharedMemory, load_run
from fusewright.backends.cute.device.problem import Gemm, Operand
from fusewright.backends.cute.device.scheduler import Scheduler
from fusewright.backends.cute.device.tma import WIDEST_SWIZZLE, shared_tensor, swizzled_layout
from fusewright.ir.dtypes import F32
from fusewright.ir.program import ALIGNMENT


class Side:
    """A or B, in all stages. The parts of B lie together, each straight from its own weights.

    Where two blocks share each MMA, each holds its half of every part of B, and all of its scales.
    """

    def __init__(
        self, gemm: Gemm, parts: Sequence[Operand], group: Group, mode: int, threads: int
    ) -> None:
        self.gemm, self.extent = gemm, gemm.schedule.tile[mode]
        self.dtype, self.major = parts[0].memory.dtype, parts[0].major
        self.parts, holders = parts, gemm.mma_blocks if mode else 1
        self.each, sharers = self.extent // len(parts), gemm.schedule.cluster[1 - mode] // holders
        self.held = self.each // holders
        self.length = len(parts) * self.held * WIDEST_SWIZZLE
        self.feeds = [
            BoxFeed(gemm, part, group, self.held, sharers)
            if part.alignment == ALIGNMENT
            else ThreadFeed(gemm, part, group, self.held)
            for part in parts
        ]
        self.codes = BlockScales(self, group, threads) if gemm.block_scaled else None
        promoted = [part for part in parts if part.scales and not self.codes]
        self.scales = [ScaleFeed(gemm, part, group, self.each, threads) for part in promoted]
        self.grain = self.scales[0].scales.grain if self.scales else None

    def allocate(self, shared: SharedMemory) -> None:
        stages = self.gemm.schedule.stages
        self.address = shared.take(stages * self.length, shared.ALIGNMENT)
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
        return self.address + stage * self.length + part * self.held * WIDEST_SWIZZLE

    def scale_address(self, stage: Value, position: Value) -> Value:
        slot = split(position, self.grain)[0]
        return self.scales_address + stage * self.scales_length + slot * F32.size

    def scale_run(self, stage: Value, position: Value, count: int) -> list[Value]:
        """The scales of `count` neighbouring grains."""
        return load_run("shared", self.scale_address(stage, position), F32, count)

    def staged(self, first: Value, extent: int) -> cute.Tensor:
        """Some of the tile's rows or columns, as (M or N, K, stage)."""
        shape = extent, self.gemm.tile_depth
        layout = swizzled_layout(self.dtype, shape, int(self.major == "k"), self.each)
        stages = cute.make_layout(self.gemm.schedule.stages, stride=self.length // self.dtype.size)
        address = self.address + first * WIDEST_SWIZZLE
        return shared_tensor(address, self.dtype, layout, cute.append(layout.outer, stages))


class Loader:
    """Its last warp drives the copy engine. Scales add a warp, and threads that load an operand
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
        self.boxes = [feed.boxes for *_, feed in self.parts if isinstance(feed, BoxFeed)]

    def allocate(self, shared: SharedMemory) -> None:
        self.address = shared.take(0, shared.ALIGNMENT)
        self.a.allocate(shared)
        self.b.allocate(shared)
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

    def _fill(self, ring: Ring, stage: Value, step: Value, rank: Value, *, short: bool) -> None:
        k, leads = step * self.gemm.tile_depth, True
        if self.copiers:
            with when(self.thread < self.copiers):
                self._copy(stage, k, short=short)
                ring.full.include_copies(stage)
            leads = cute.arch.make_warp_uniform(self.thread) >= self.threads - WARP
        ring.full.expect(stage, select(leads, sum(boxes.length for boxes in self.boxes), 0))
        with when(leads):
            for side, part, feed in self.parts:
                if isinstance(feed, BoxFeed):
                    feed.load(side.part_address(stage, part), k, ring.full[stage], rank)

    def prefetch(self, scheduler: Scheduler) -> None:
        """Have the first stages of B brought to L2. That reads nothing, so it needs no wait."""
        for tile in scheduler.tiles():
            for step in loop(0, least(tile.steps, self.gemm.schedule.stages)):
                box = tile.n * self.b.each, (tile.first_step + step) * self.gemm.tile_depth
                for feed in self.b.feeds:
                    if isinstance(feed, BoxFeed):
                        feed.boxes.prefetch(self.address, box, tile.batch)

    def run(self, ring: Ring, scheduler: Scheduler, thread: Value, *, drains: bool) -> None:
        self.thread, rank, cursor = thread, scheduler.rank(), Cursor(ring.stages)
        for tile in scheduler.tiles():
            for side, first in ((self.a, tile.first_row), (self.b, tile.n * self.b.each)):
                own = first + rank * side.held if side.held < side.each else first
                for feed in side.feeds:
                    feed.begin_tile(tile.batch, own, thread)
                for scales in side.scales:
                    scales.begin_tile(tile.batch, first, thread)
                if side.codes:
                    side.codes.begin_tile(tile.batch, first, thread)
            end = tile.first_step + tile.steps
            if self.threaded or self.gemm.remainder or self.a.codes:
                # The step that may be short goes first, so the loop has no bounds along K.
                end = end - 1
                self._fill(ring, ring.await_empty(cursor), end, rank, short=True)
            for step in loop(tile.first_step, end):
                self._fill(ring, ring.await_empty(cursor), step, rank, short=False)
        if self.copiers:
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)
        if drains:
            ring.drain(cursor)
