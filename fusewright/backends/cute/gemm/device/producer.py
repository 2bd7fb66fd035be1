"""The producer: the warps that keep the pipeline filled with A, B and their scales."""

from __future__ import annotations

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean

from fusewright.backends.cute.device.barriers import Pipeline, PipelineState
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    Variable,
    both,
    imin,
    loop,
    select,
    uniform,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.gemm.device.operands import Product
from fusewright.backends.cute.gemm.device.problem import Gemm
from fusewright.backends.cute.gemm.device.scheduler import Scheduler, Steps, Tile

_FEW_ROWS = 32
"""Up to this M, a GEMM only streams its weights, and gains from a deeper prefetch."""


class _Role(NamedTuple):
    copies: bool
    """Whether the warp's threads copy scales or operands themselves."""
    drives_tma: Value
    """Whether the warp issues TMA, which is static unless a whole warpgroup copies."""


class Producer:
    """The last warp issues TMA.

    Scales add a warp, or two if the MMA applies them. Where threads load an operand, the producer
    is a whole warpgroup.
    """

    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.threaded = gemm, bool(gemm.schedule.threaded)
        scale_warps = 2 if gemm.block_scaled else 1 if gemm.a.scales or gemm.b[0].scales else 0
        self.copiers = WARPGROUP if self.threaded else WARP * scale_warps
        self.threads = WARPGROUP if self.threaded else self.copiers + WARP
        self.products = [Product(product, self.copiers) for product in gemm.products()]
        self.maps = [tensor_map for product in self.products for tensor_map in product.maps]
        self.operands = self.products[0].operands
        self.pitch = max(sum(x.length for x in product.operands) for product in self.products)
        self.maps_of_b = [each for x in self.products for copy in x.tma_of_b for each in copy.maps]
        for each in self.maps_of_b if gemm.schedule.fetches_two_lines else ():
            each.promotion *= 2

    def allocate(self, shared: SharedMemory) -> None:
        """The products take turns in the same stages."""
        self.address = shared.take(self.gemm.schedule.stages * self.pitch, shared.ALIGNMENT)
        for product in self.products:
            product.allocate(shared, self.address, self.pitch)

    def run(
        self, pipeline: Pipeline, scheduler: Scheduler, thread: Value, *, lent: int, drains: bool
    ) -> None:
        """After each tile, `lent` stages go to the epilogue unfilled.

        Each role has a short loop of its own, since it shares a scheduler with the MMAs' warps.
        """
        self.pipeline, self.state, self.thread = pipeline, PipelineState(pipeline.stages), thread
        self._mark_streamed_weights(scheduler.height)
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
            pipeline.drain(self.state)

    def _mark_streamed_weights(self, height: Value) -> None:
        """Weights that only one cluster reads should push nothing else out of the L2.

        A line that is fetched a step early must stay for that long, so it keeps its priority.
        """
        gemm = self.gemm
        # Groups differ in size, so their mean must leave room in a tile.
        rows = height * gemm.batch.size // 2 if gemm.offsets else height
        for each in () if gemm.schedule.fetches_two_lines else self.maps_of_b:
            each.read_once = gemm.m.size <= rows

    def _load_tiles(self, scheduler: Scheduler, role: _Role, lent: int) -> None:
        """All that comes before the first load overlaps the previous kernel."""
        pipeline, rank, is_first = self.pipeline, scheduler.rank(), Variable(Boolean(True))
        reads_first = self.gemm.is_ragged or any(x.gemm.a.position for x in self.products)
        if reads_first:
            cute.arch.griddepcontrol_wait()
        for tile in scheduler.tiles():
            for product, steps in zip(self.products, tile.k_steps, strict=True):
                product.begin_tile(tile, self.thread, rank)
                product.b.prefetch_groups(tile, steps, self.thread, self.threads)
                if product is self.products[0] and not reads_first:
                    # Memory would also lie idle while the epilogue has most of the stages.
                    with when(2 * lent > pipeline.stages or is_first.get()):
                        self._prefetch(tile, role)
                        cute.arch.griddepcontrol_wait()
                    is_first.set(Boolean(False))
                self._load_steps(product, steps, role)
            # Any sooner, and the next kernel's prefetch would compete with these loads.
            cute.arch.griddepcontrol_launch_dependents()
            for _ in range(lent):
                pipeline.full.arrive(pipeline.await_empty(self.state))
        if role.copies:
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)

    def _prefetch(self, tile: Tile, role: _Role) -> None:
        """Prefetch the first stages of B to L2. That needs no wait for the previous kernel."""
        if role.drives_tma is False:
            return
        schedule, steps = self.gemm.schedule, tile.k_steps[0]
        count = imin(steps.count, min(schedule.stages, 8 if schedule.tile[0] <= _FEW_ROWS else 4))
        with when(both(role.drives_tma, tile.first_row == 0)), cute.arch.elect_one():
            for step in loop(steps.first, steps.first + count):
                self.products[0].prefetch_b(step * self.gemm.tile_k)

    def _load_steps(self, product: Product, steps: Steps, role: _Role) -> None:
        end = steps.first + steps.count
        if self.gemm.short_first:
            end = end - 1
            product.seek(end * self.gemm.tile_k)
            self._load_step(product, end, role, short=True)
        product.seek(steps.first * self.gemm.tile_k)
        for step in loop(steps.first, end):
            self._load_step(product, step, role, short=False)

    def _load_step(self, product: Product, step: Value, role: _Role, *, short: bool) -> None:
        full, k = self.pipeline.full, step * self.gemm.tile_k
        stage = self.pipeline.await_empty(self.state)
        if role.copies:
            product.copy(stage, k, short=short)
            full.include_copies(stage)
        with cute.arch.elect_one():
            full.expect(stage, select(role.drives_tma, product.tma_bytes, 0))
            if role.drives_tma is not False:
                with when(role.drives_tma):
                    product.request(stage, k, full[stage])
