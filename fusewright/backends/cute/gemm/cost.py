"""The cycles of a CuTe GEMM's variants on Hopper."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.costs.gemm import BYTE_MACS_PER_CYCLE, GemmWork
from fusewright.backends.cute.gemm.resources import Resources
from fusewright.backends.cute.gemm.schedule import STRIP_ROWS, WGMMA_M, Schedule
from fusewright.backends.cute.gemm.timing import Geometry, Rates, cycles
from fusewright.backends.hardware import CACHE_LINE, STAGE_K_BYTES, WARP
from fusewright.backends.tiles import is_k_major
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import (
    Reduce,
    Reduction,
    Variant,
    columns_sharing,
    extent_of,
    reachable,
)
from fusewright.ir.ops import POINTWISE
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import ceil_div, estimate
from fusewright.ir.target import Target

_UNSTAGED = 20
"""Instructions for an element that a thread moves itself."""
_ROOMY_SUBTILE, _SPILLING = 16 * 128, 3
"""On subtiles of more elements, a body spills and takes about this many times as long."""
_INPUT_WAITS = 3
"""An epilogue waits this many times as long for a tile that it loads as for one that it stores."""
_BESIDE_MMAS = 1.25
"""Threads that load an operand are this much slower while the tensor cores run."""
_L2_TRAFFIC_OF_GROUPS = 1.3
"""The tiles of groups drift apart, so the L2 answers fewer of their requests together."""
_FOR_A_STEP, _FOR_A_BATCH, _FOR_A_GROUP = 60, 20, 20
"""A decoding warp's instructions besides those for elements: on barriers, MMAs and scales."""
_NARROWEST_FROM_REGISTERS = 16
"""An MMA whose rows are in registers takes as long with fewer columns as with these."""


def _cells(sizes: Iterable[int], largest: int) -> list[Cell]:
    """Time only rises with a size, so each cell is priced at its end."""
    return [*(Cell(size, size) for size in sizes), Cell(None, largest)]


_STEPS = (8, 256, 8), (256, 512, 16), (512, 2048, 32), (2048, 4096, 64), (4096, 16385, 128)
_FINE = _cells((size for steps in _STEPS for size in range(*steps)), 65536)
"""These have a cell for about every size at which a tile or a wave is added."""
OCTAVES = _cells((1 << n for n in range(4, 16)), 65536)
_GROUP_ROWS = [
    Cell(1, 0.25),
    *_cells(sorted([*(1 << n for n in range(3, 16)), 48, 96, 192, 384]), 65536),
]
"""A few tokens leave most groups empty. Groups that just fill a tile need a taller one."""
_COARSE = _cells((64, 256, 1024, 4096), 16384)
_BATCHES = _cells((1, 4, 16, 64), 256)


def _schedule_of(variant: Variant) -> Schedule:
    assert isinstance(variant.schedule, Schedule)
    return variant.schedule


class HopperModel(GemmWork):
    least_gain = 0.015, 200.0
    rates = Rates()

    def __init__(self, resources: Resources, target: Target) -> None:
        super().__init__(kernel := resources.kernel, target)
        self.resources = resources
        computed = reachable(operand.body for operand in kernel.prologues)
        in_mainloop = len(kernel.mainloop_loads) + sum(node.op in POINTWISE for node in computed)
        self.epilogue_instructions = self.instructions - in_mainloop
        self.decoder = next(iter(resources.decoders.values()), None)
        tiles = (
            store
            for store in kernel.stores
            if not isinstance(store.value, Reduce) and not kernel.once_per_launch(store)
        )
        self.stored = (
            sum(s.dtype.size / columns_sharing(kernel.n, kernel.varies[s]) for s in tiles)
            / self.parts
        )
        """The bytes that are stored for each accumulator."""

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        """The more sizes vary, the fewer cells each gets."""
        cells = {name: _BATCHES if name == "batch" else _COARSE for name in dynamic}
        for name in dynamic[:1]:
            waves_matter = name in ("m", "n") and len(dynamic) <= 2
            cells[name] = _GROUP_ROWS if self.grouped else _FINE if waves_matter else OCTAVES
        return cells

    def order_of_sums(self, variant: Variant) -> Hashable:
        """The tensor cores add along K alike for any tile, but reductions follow the tile."""
        schedule = _schedule_of(variant)
        partials = (schedule.tile[1], schedule.subtile) if self.kernel.find(Reduce) else None
        adds_lanes = self.kernel.find(Reduction) or self.resources.reducing_loads
        lanes = schedule.strip_rows if adds_lanes else None
        steps = schedule.panels if schedule.split_k > 1 or schedule.threaded else None
        return schedule.split_k, bool(schedule.threaded), steps, partials, lanes

    def operand_bytes(self, at: Extents) -> list[Any]:
        a, b = super().operand_bytes(at)
        return [a, b * self.decoder.narrowing if self.decoder else b]

    def by_threads(self, variant: Variant, tile: tuple[int, int]) -> float:
        """Rows are gathered in whole vectors, and `decoding` counts the other prologues."""
        return 0 if self.kernel.prologues else super().by_threads(variant, tile)

    def _decoding(self, schedule: Schedule) -> float:
        if self.decoder is None:
            return 0
        elements = 2 * schedule.panels * STAGE_K_BYTES / self.element / 4
        batches = 4 * schedule.panels / schedule.decoded_at_once
        loads = 2 * _FOR_A_GROUP * self.decoder.group_loads(schedule.panels)
        strip = elements * self.decoder.instructions + loads + _FOR_A_BATCH * batches
        return schedule.wgmma_strips * strip + _FOR_A_STEP

    def _lines(self, variant: Variant, side: int, lines: Any) -> Any:
        """Where M or N is the dense axis, a tile that splits cache lines loads half as fast."""
        extent = _schedule_of(variant).tile[side]
        if side and not self.kernel.is_paired(self.kernel.dots[0]):
            extent //= self.parts
        lines = lines * _schedule_of(variant).panels
        if side and self.decoder:
            return lines * self.decoder.narrowing
        whole_lines = self._is_k_major(variant, side) or extent * self.element % CACHE_LINE == 0
        return lines if whole_lines else 2 * lines

    def _is_k_major(self, variant: Variant, side: int) -> bool:
        layout = self.layouts(variant)[side]
        return layout is None or is_k_major(self.kernel, self.operands[side].load, layout)

    def _straddles(self, variant: Variant, at: Extents) -> Any:
        """A copy is padded to whole cache lines. Of several products the longest counts."""
        sides = enumerate(zip(self.operands, self.layouts(variant), strict=True))
        in_place = (side for side, (x, layout) in sides if not self.is_copied(x, layout))
        each = [estimate(extent_of(product.k)) for product in self.kernel.products]
        k = max(each) if each[1:] else at.k
        k_major = any(self._is_k_major(variant, side) for side in in_place)
        return k_major and k * self.element % CACHE_LINE != 0

    def _mainloop(self, variant: Variant, rows: Any) -> dict[str, Any]:
        schedule = _schedule_of(variant)
        width: Any = schedule.tile[1]
        if schedule.swap_ab:
            widths = schedule.mma_widths
            width = np.maximum(np.ceil(rows / widths.step) * widths.step, widths.start)
        each, scales, side = (
            width / schedule.pieces,
            self.resources.scales(schedule),
            schedule.mma_n_side,
        )
        # Below 64 columns an MMA waits for its rows to come from shared memory.
        columns = np.maximum(each, _NARROWEST_FROM_REGISTERS if self.decoder else 32 + each / 2)
        return {
            "stages": schedule.stages,
            "piece": WGMMA_M * columns * STAGE_K_BYTES * schedule.panels / BYTE_MACS_PER_CYCLE,
            "pieces": schedule.pieces * schedule.wgmma_strips,
            "warpgroups": 1 if schedule.pingpong else schedule.warpgroups,
            "promotes": self.resources.promotes,
            "promoted": each / 2,
            "column_scales": each / 4 if scales[side] == schedule.tile[side] else 0,
            "scales": sum(scales),
            "by_threads": _BESIDE_MMAS * self.by_threads(variant, schedule.tile),
            "decoding": self._decoding(schedule),
        }

    def _epilogue(self, schedule: Schedule, rows: Any, cols: Any) -> dict[str, Any]:
        (strips, warp_cols), transposed = self.resources.share_of_a_warp(schedule), 0
        if schedule.swap_ab:
            grid = self.resources.grid(schedule)
            strips = np.ceil(rows / (grid.down * grid.together * schedule.strip_rows))
            transposed = np.ceil(rows / STRIP_ROWS) * STRIP_ROWS * schedule.tile[1]
        instructions = self.epilogue_instructions
        if not schedule.buffers:
            instructions += _UNSTAGED
        if schedule.subtile * schedule.strip_rows > _ROOMY_SUBTILE:
            instructions *= _SPILLING
        buffers = max(schedule.buffers + schedule.extra_load_buffers, 1)
        waits = strips * warp_cols / schedule.subtile / buffers
        return {
            "stored_bytes": rows * cols * self.stored / schedule.split_k,
            "epilogue_work": strips * warp_cols * schedule.strip_rows / WARP * instructions,
            "epilogue_waits": waits * _INPUT_WAITS if self.resources.loaded_tiles else waits,
            "transposed": transposed,
        }

    def geometry(self, variant: Variant, at: Extents) -> Geometry:
        schedule = _schedule_of(variant)
        (tile_m, tile_n), (ctas_m, ctas_n) = schedule.tile, schedule.cluster
        across = ceil_div(at.n * self.parts, tile_n * ctas_n)
        if schedule.swap_ab and not self.grouped:
            tile_m = schedule.fitted_rows(at.m, at.batch * across, self.sm_count, np.maximum)
        down = self.tiles_down(at.m, tile_m * ctas_m)
        rows, cols = np.minimum(at.m, tile_m), np.minimum(at.n * self.parts, tile_n)
        if schedule.swap_ab and self.grouped:
            rows = at.m / (down * ctas_m)

        # Without swap-AB, TMA's box runs on into the rows of the next groups.
        whole_box = self.grouped and not (schedule.swap_ab or schedule.threaded)
        lines = (
            self._lines(variant, 0, tile_m if whole_box else rows),
            self._lines(variant, 1, cols),
        )
        l2_lines = lines[0] / ctas_n + lines[1] / ctas_m
        operands, readers = self.operand_bytes(at), (across, down)
        # Neighbouring clusters share B, or A if a raster group is one tile high.
        shared = 0 if schedule.raster_group == 1 else 1
        pairs = schedule.cluster[1 - shared] == 1 and not self.grouped
        neighbours = np.minimum(readers[shared], 2 if pairs else 1)
        clusters = schedule.clusters_in_a_wave(self.sm_count) * schedule.ctas_per_sm
        return Geometry(
            ctas=at.batch * down * across * schedule.cluster_size,
            wave=clusters * schedule.cluster_size,
            split_k=schedule.split_k,
            multicast=ctas_m * ctas_n > 1,
            shares_b=ctas_m > 1,
            shares_sm=schedule.ctas_per_sm > 1,
            overlaps=schedule.pingpong,
            steps=np.ceil(
                at.k * self.element / (STAGE_K_BYTES * schedule.panels * schedule.split_k)
            ),
            lines=sum(lines),
            l2_lines=l2_lines * _L2_TRAFFIC_OF_GROUPS if self.grouped else l2_lines,
            paired_lines=lines[shared] * (1 - 1 / neighbours),
            straddles=self._straddles(variant, at),
            dram_bytes=sum(operands),
            reread_bytes=operands[0] * np.log2(across) + operands[1] * np.log2(down),
            paired_bytes=operands[shared] * (neighbours - 1) if schedule.cluster_size == 1 else 0,
            **self._mainloop(variant, rows),
            **self._epilogue(schedule, rows, cols),
        )

    def _markup_of_groups(self, variant: Variant, rows: Any) -> Any:
        """Measured: with groups, multicast and swap-AB on many rows gain less than they should."""
        schedule = _schedule_of(variant)
        markup = 1.0 if schedule.cluster == (1, 1) else 1.06
        return markup + 0.3 * np.minimum(rows / 128, 1) if schedule.swap_ab else markup

    def cycles(self, variant: Variant, at: Extents) -> Any:
        at = self.of_one_matrix(at)
        busy = cycles(self.geometry(variant, at), self.rates, self.sm_count)
        if self.grouped:
            busy = busy * self._markup_of_groups(variant, at.m)
        return busy + self.padding(variant, at)
