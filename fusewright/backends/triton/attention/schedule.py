"""The tiles that Triton gets for attention, their layouts, and a model that ranks them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.backends import tiles
from fusewright.backends.costs import gemm as costs
from fusewright.backends.transposed import padded
from fusewright.backends.triton.gemm import prologue
from fusewright.backends.triton.gemm.schedule import GemmLanes, epilogue_layout
from fusewright.ir import sizes
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import AttentionKernel, Layout, MemoryOp, Scores, Variant, extent_of
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

_TILES = (128, 64), (64, 64), (16, 64), (64, 32), (16, 32)
"""Queries, and keys in each step."""
_NARROWEST, _MOST_SUMS = 16, 128 * 128
_STEP_OVERHEAD, _TILE_OVERHEAD = 400, 2500


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int]
    """The queries and the lanes of the accumulators. One tile has all features of a head."""
    keys: int
    stages: int

    @property
    def reduced_rows(self) -> int:
        return self.tile[0]


def lanes_of(features: Size) -> int:
    return max(padded(features), _NARROWEST)


def _bytes_for_each_key(kernel: AttentionKernel) -> int:
    heads = (extent_of(scores.binds) for scores in kernel.find(Scores))
    return kernel.operand_dtype.size * sum(map(lanes_of, (*heads, kernel.n_extent)))


def declines(kernel: AttentionKernel) -> str | None:
    return tiles.declines_heads(kernel) or tiles.declines_epilogue(kernel, tiles.WIDEST_HEAD)


def _layouts(kernel: AttentionKernel) -> tuple[Layout | None, ...]:
    """Queries, keys and values move in vectors along their features."""
    plan = GemmLanes(kernel)
    features = {x: each.binds for each in kernel.find(Scores) for x in each.product[:2]}

    def layout(op: MemoryOp) -> Layout | None:
        if operand := plan.computed_from.get(op):
            return prologue.layout_of(plan, operand, op, features.get(operand, kernel.n))
        return epilogue_layout(plan, op)

    return tuple(map(layout, kernel.accesses))


def variants(kernel: AttentionKernel, target: Target, *, few: bool) -> list[Variant]:
    """Shared memory holds the queries, and the keys and the values of each stage."""
    lanes, each, found = lanes_of(kernel.n_extent), _bytes_for_each_key(kernel), []
    for queries, keys in _TILES:
        stages = min((target.shared_memory - queries * each) // (keys * each), 3)
        if stages > 1 and queries * lanes <= _MOST_SUMS:
            found.append(Schedule((queries, lanes), keys, stages))
    schedules = (found[:1] if few else found) or [Schedule((_NARROWEST, lanes), _NARROWEST, 1)]
    layouts = _layouts(kernel)
    return [Variant(schedule, layouts) for schedule in schedules]


class AttentionModel:
    """The card's limits on arithmetic and bandwidth. It has not been fitted to measurements."""

    least_gain = 0.15, 2000.0

    def __init__(self, kernel: AttentionKernel, target: Target) -> None:
        self.kernel, self.target = kernel, target

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        ends = {"m": (16, 64, 512), "k": (256, 2048), "batch": (8, 32, 128)}
        return {
            name: [*(Cell(n, n) for n in ends[name]), Cell(None, 8 * ends[name][-1])]
            for name in dynamic
        }

    def order_of_sums(self, variant: Variant) -> Hashable:
        return variant

    def cycles(self, variant: Variant, at: Extents) -> Any:
        schedule, sm_count = variant.schedule, self.target.sm_count
        assert isinstance(schedule, Schedule)
        loaded, keys = _bytes_for_each_key(self.kernel), at.k / self.kernel.ranges
        multiplying = schedule.tile[0] * loaded / costs.BYTE_MACS_PER_CYCLE
        step = schedule.keys * max(multiplying, loaded / costs.INTAKE_BYTES_PER_CYCLE)
        tile = _TILE_OVERHEAD + np.ceil(keys / schedule.keys) * (step + _STEP_OVERHEAD)
        waves = np.ceil(at.batch * sizes.ceil_div(at.m, schedule.tile[0]) / sm_count)
        streaming = at.batch * keys * loaded / (costs.DRAM_BYTES_PER_CYCLE * sm_count)
        return costs.LAUNCH + costs.smooth_max(waves * tile, streaming)
