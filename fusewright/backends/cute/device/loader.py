"""The warp that keeps the ring of stages filled with A and B, by TMA."""

from __future__ import annotations

from typing import Any

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Cursor, Ring
from fusewright.backends.cute.device.control import Value, at_least_one, ceil_div, loop, select
from fusewright.backends.cute.device.memory import Group, SharedMemory
from fusewright.backends.cute.device.problem import Gemm, Operand
from fusewright.backends.cute.device.scheduler import Scheduler
from fusewright.backends.cute.device.tma import (
    WIDEST_SWIZZLE,
    Boxes,
    shared_tensor,
    swizzled_layout,
)


class TmaLoader:
    """A stage holds the tile of A, and then each part of B straight from its own weights."""

    def __init__(self, gemm: Gemm) -> None:
        self.gemm = gemm
        self.tile_k = WIDEST_SWIZZLE // gemm.a.memory.dtype.size
        self.steps = at_least_one(ceil_div(gemm.depth.size, self.tile_k))
        (tile_m, tile_n), (cluster_m, cluster_n) = gemm.schedule.tile, gemm.schedule.cluster

        def boxes(operand: Operand, group: Group, extent: int, sharers: int) -> Boxes:
            modes, shape, major = (
                (group, gemm.depth),
                (extent, self.tile_k),
                int(operand.major == "k"),
            )
            return Boxes(
                operand.memory, modes, gemm.batch, major=major, shape=shape, sharers=sharers
            )

        self.a = boxes(gemm.a, gemm.rows, tile_m, cluster_n)
        self.b = [
            boxes(b, gemm.cols_of(b.memory), tile_n // len(gemm.b), cluster_m) for b in gemm.b
        ]
        self.boxes = [self.a, *self.b]
        self.stage_bytes = sum(boxes.length for boxes in self.boxes)

    def allocate(self, shared: SharedMemory) -> None:
        self.address = shared.take(self.gemm.schedule.stages * self.stage_bytes, shared.ALIGNMENT)

    def _staged(self, boxes: Boxes, offset: Value, extent: int) -> cute.Tensor:
        dtype = boxes.memory.dtype
        layout = swizzled_layout(dtype, (extent, self.tile_k), boxes.major, boxes.shape[0])
        stages = cute.make_layout(self.gemm.schedule.stages, stride=self.stage_bytes // dtype.size)
        return shared_tensor(
            self.address + offset, dtype, layout, cute.append(layout.outer, stages)
        )

    def staged(self, first_row: Value, rows: int) -> tuple[Any, Any]:
        """Some rows of A, and B with all its parts, each as (M or N, K, stage)."""
        a = self._staged(self.a, first_row * WIDEST_SWIZZLE, rows)
        return a, self._staged(self.b[0], self.a.length, self.gemm.schedule.tile[1])

    def run(self, ring: Ring, scheduler: Scheduler) -> None:
        depth, rank, cursor = self.gemm.depth.size, scheduler.rank(), Cursor(ring.stages)
        # A descriptor cannot be empty. With K = 0 the one step reads past it, and so gets zeros.
        first = 0 if isinstance(depth, int) else select(depth == 0, 1, 0)
        for tile in scheduler.tiles():
            for k in loop(first, first + self.steps):
                stage = ring.await_empty(cursor)
                ring.full.expect(stage, self.stage_bytes)
                address = self.address + stage * self.stage_bytes
                for boxes in self.boxes:
                    box = tile.m if boxes is self.a else tile.n, k
                    boxes.load(address, box, tile.batch, ring.full[stage], rank)
                    address = address + boxes.length
        if ring.blocks > 1:
            ring.drain(cursor)
