"""The warps that keep the ring of stages filled with A, B and their scales."""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean

from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    both,
    least,
    loop,
    select,
    uniform,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.device.operands import Product
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.scheduler import Scheduler, Steps, Tile

_FEW_ROWS = 32
"""Up to these, a GEMM only streams its weights, and gains from a deeper prefetch."""


class _Role(NamedTuple):
    copies: bool
    """Whether the warp's threads copy scales or operands themselves."""
    drives_tma: Value
    """Known while compiling, unless a whole warpgroup copies."""


class Loader:
    """Its last warp drives TMA. Scales add a warp, and threads that load an operand
    make it a warpgroup. Scales that the MMA applies add two warps.
    """

    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.threaded = gemm, bool(gemm.schedule.threaded)
        scaled = bool(gemm.a.scales or gemm.b[0].scales)
        self.copiers = WARPGROUP if self.threaded else WARP * (2 if gemm.block_scaled else scaled)
        self.threads = WARPGROUP if self.threaded else self.copiers + WARP
        self.products = [Product(product, self.copiers) for product in gemm.products()]
        self.maps = [tensor_map for product in self.products for tensor_map in product.maps]
        self.sides = self.products[0].sides
        self.pitch = sum(side.length for side in self.sides)

    def allocate(self, shared: SharedMemory) -> None:
        """The products take turns in the same stages."""
        self.address = shared.take(self.gemm.schedule.stages * self.pitch, shared.ALIGNMENT)
        for product in self.products:
            product.allocate(shared, self.address, self.pitch)

    def run(
        self, ring: Ring, scheduler: Scheduler, thread: Value, *, lent: int, drains: bool
    ) -> None:
        """After each tile, `lent` stages go to the epilogue unfilled.

        Each role has a short loop of its own, since it shares a scheduler with the MMAs' warps.
        """
        self.ring, self.cursor, self.thread = ring, Cursor(ring.stages), thread
        if not self.copiers:
            self._load_tiles(scheduler, _Role(copies=False, drives_tma=True), lent)
        elif self.threaded:
            is_last = uniform(thread) >= self.threads - WARP
            self._load_tiles(scheduler, _Role(copies=True, drives_tma=is_last), lent)
        else:
            first_thread = uniform(thread)
            with when(first_thread < self.copiers):
                self._load_tiles(scheduler, _Role(copies=True, drives_tma=False), lent)
            with when(first_thread >= self.copiers):
                self._load_tiles(scheduler, _Role(copies=False, drives_tma=True), lent)
        if drains:
            ring.drain(self.cursor)

    def _load_tiles(self, scheduler: Scheduler, role: _Role, lent: int) -> None:
        """All that comes before the first load overlaps the previous kernel."""
        ring, rank, is_first = self.ring, scheduler.rank(), Variable(Boolean(True))
        if self.gemm.offsets:
            cute.arch.griddepcontrol_wait()
        for tile in scheduler.tiles():
            for product, steps in zip(self.products, tile.k_steps, strict=True):
                product.begin_tile(tile, self.thread, rank)
                if product is self.products[0] and not self.gemm.offsets:
                    # Memory would also lie idle while the epilogue has most of the stages.
                    with when(2 * lent > ring.stages or is_first.get()):
                        self._prefetch(tile, role)
                        cute.arch.griddepcontrol_wait()
                    is_first.set(Boolean(False))
                self._load_steps(product, steps, role)
            # Any sooner, and the next kernel's prefetch would compete with these loads.
            cute.arch.griddepcontrol_launch_dependents()
            for _ in range(lent):
                ring.full.arrive(ring.await_empty(self.cursor))
        if role.copies:
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)

    def _prefetch(self, tile: Tile, role: _Role) -> None:
        """Have the first stages of B brought to L2. That reads nothing, so it needs no wait."""
        if role.drives_tma is False:
            return
        schedule, steps = self.gemm.schedule, tile.k_steps[0]
        count = least(steps.count, min(schedule.stages, 8 if schedule.tile[0] <= _FEW_ROWS else 4))
        with when(both(role.drives_tma, tile.first_row == 0)), cute.arch.elect_one():
            for step in loop(steps.first, steps.first + count):
                self.products[0].prefetch_b(step * self.gemm.tile_depth)

    def _load_steps(self, product: Product, steps: Steps, role: _Role) -> None:
        end = steps.first + steps.count
        if self.threaded or self.gemm.remainder or product.a.codes:
            # The step that may be short goes first, so the loop has no bounds along K.
            end = end - 1
            product.seek(end * self.gemm.tile_depth)
            self._load_step(product, end, role, short=True)
        product.seek(steps.first * self.gemm.tile_depth)
        for step in loop(steps.first, end):
            self._load_step(product, step, role, short=False)

    def _load_step(self, product: Product, step: Value, role: _Role, *, short: bool) -> None:
        full, k = self.ring.full, step * self.gemm.tile_depth
        stage = self.ring.await_empty(self.cursor)
        if role.copies:
            product.copy(stage, k, short=short)
            full.include_copies(stage)
        with cute.arch.elect_one():
            full.expect(stage, select(role.drives_tma, product.tma_bytes, 0))
            if role.drives_tma is not False:
                with when(role.drives_tma):
                    product.request(stage, k, full[stage])
