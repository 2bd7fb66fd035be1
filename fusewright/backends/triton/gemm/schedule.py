"""The tiles that Triton gets for a GEMM, and the layouts of its accesses."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import ClassVar

from fusewright.backends import tiles
from fusewright.backends.hardware import STAGE_K_BYTES, VECTOR_BYTES
from fusewright.backends.prologues import runs_along_k
from fusewright.backends.transposed import padded
from fusewright.backends.triton.gemm import prologue
from fusewright.backends.triton.lanes import Lanes
from fusewright.backends.vectors import contiguous_along
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    BlockReduce,
    GemmKernel,
    Layout,
    Load,
    MemoryOp,
    Operand,
    Reduce,
    Store,
    Variant,
)
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

_TILES = ((128, 256), (128, 128), (64, 64), (32, 64))
_INTERPRETED_TILE = 256, 256
_NARROWEST_TILE, _WIDEST_BLOCK = 16, 256


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int]
    """M and N of the accumulators. The parts of a gated GEMM share N."""
    stages: int
    raster_group: ClassVar[int] = 8
    """Tiles along M that are walked together, so that a wave shares operands in L2."""
    pingpong: ClassVar[bool] = False
    buffers: ClassVar[int] = 1
    """Triton passes the epilogue's tiles through shared memory."""

    @property
    def reduced_rows(self) -> int:
        return self.tile[0]


class GemmLanes(Lanes):
    kernel: GemmKernel

    def __init__(self, kernel: GemmKernel) -> None:
        super().__init__(kernel, kernel.find(BlockReduce))
        self.program_axes = () if kernel.offsets else kernel.batch
        self.inner_axes = kernel.pair_axes
        self.computed_from: dict[MemoryOp | None, Operand] = {
            load: operand for operand in kernel.prologues for load in operand.loads
        }
        """For each load of a prologue, that operand."""

    def bounds(self, op: MemoryOp) -> list[Size]:
        """A tile lies in one segment, so the B that it picks needs no mask."""
        picked = op in self.kernel.operand_axes and op.access.columns
        return [] if picked else super().bounds(op)

    def end_bounds(self, names: Container[str], op: MemoryOp | None = None) -> list[Size]:
        """The mainloop's own masks stop at the true ends, unless a prologue splits those axes."""
        masked = op in self.kernel.mainloop_loads and op not in self.computed_from
        return [] if masked else self.kernel.end_bounds(names)


def _operand_layout(kernel: GemmKernel, load: MemoryOp) -> Layout:
    """An MN-major operand must end on a whole vector, since a vector is masked as one."""
    if any(load is product.a.body for product in kernel.products):
        length = kernel.m_extent
    else:
        length = kernel.n_extent * (2 if kernel.is_paired(load) else 1)
    ragged = sizes.divide(length * load.dtype.size, VECTOR_BYTES) is None
    return tiles.operand_layout(kernel, load, k_major=ragged)


def _layout(plan: GemmLanes, op: MemoryOp) -> Layout | None:
    kernel = plan.kernel
    if kernel.is_bare_operand(op):
        return _operand_layout(kernel, op)
    if operand := plan.computed_from.get(op):
        mn, k = kernel.operand_axes[operand.body]
        return prologue.layout_of(plan, operand, op, k if runs_along_k(kernel, operand) else mn)
    return epilogue_layout(plan, op)


def epilogue_layout(plan: GemmLanes, op: MemoryOp) -> Layout | None:
    kernel, access = plan.kernel, op.access
    partial = isinstance(op, Store) and isinstance(op.value, Reduce)
    if partial or op.indirect or op in kernel.mainloop_loads:
        return None
    dense = plan.dense_axes(op)
    shape = contiguous_along(kernel, op, dense)
    if isinstance(op, Load):
        # A load that turns out otherwise is copied, which takes whole groups of axes.
        if not kernel.m or access.among(kernel.m) != kernel.m or dense[: len(kernel.n)] != kernel.n:
            return None
        shape = Layout((dense, kernel.m, *filter(None, [access.among(kernel.batch)])))
    layout = plan.with_vectors(op, shape)
    if layout and op.buffer.role != "argument":
        return replace(layout, certain=True)
    # A GEMM has no general variant, so a store to a caller's tensor must take any strides.
    return layout if isinstance(op, Load) and not kernel.mask(op) else None


def declines(kernel: GemmKernel) -> str | None:
    if objection := tiles.declines_epilogue(kernel, _WIDEST_BLOCK):
        return objection
    if kernel.has_segmented_b and kernel.is_sum_of_products:
        return "a sum of products cannot also switch weights between ranges of columns"
    return tiles.declines_switching_b(kernel, max(_NARROWEST_TILE, tiles.largest_block(kernel)[1]))


def gemm_variants(kernel: GemmKernel, target: Target, *, large: bool) -> list[Variant]:
    plan = GemmLanes(kernel)
    layouts = tuple(_layout(plan, op) for op in kernel.accesses)
    # The widest tile leaves registers for one more tile of values, if that moves in vectors.
    of_tiles = [
        layout
        for op, layout in zip(kernel.accesses, layouts, strict=True)
        if op.access.among(kernel.m) and op.access.among(kernel.n)
    ]
    roomy = len(of_tiles) <= 1 and all(of_tiles) and not tiles.promotes(kernel)
    roomy &= target.shared_memory >= 3 * STAGE_K_BYTES * sum(_TILES[0])
    schedules = []
    for m, n in [_INTERPRETED_TILE] if large else _TILES if roomy else _TILES[1:]:
        m = max(m, plan.block_lanes(kernel.m))
        n = math.gcd(n // padded(kernel.parts), tiles.segment_grain(kernel))
        n = kernel.parts * max(n, plan.block_lanes(kernel.n), _NARROWEST_TILE)
        stages = min(target.shared_memory // (STAGE_K_BYTES * (m + n)), 4 if m > 32 else 6)
        schedules.append(Schedule((m, n), stages))
    return [Variant(schedule, layouts) for schedule in dict.fromkeys(schedules)]
