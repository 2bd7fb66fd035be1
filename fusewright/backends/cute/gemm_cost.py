"""The cycles of a CuTe GEMM's variants on Hopper."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.costs.gemm import BYTE_MACS_PER_CYCLE, GemmWork
from fusewright.backends.cute.gemm_schedule import STAGE_ROW_BYTES, STRIP_ROWS, WGMMA_M, Schedule
from fusewright.backends.cute.gemm_timing import Geometry, Rates, cycles
from fusewright.backends.cute.gemm_variants import Needs
from fusewright.ir.backend import Cell
from fusewright.ir.chunks import level
from fusewright.ir.program import Variant
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import ceil_div
from fusewright.ir.target import Target


def _cells(sizes: Sequence[int], largest: int) -> list[Cell]:
    """Time only rises with a size, so each cell is priced at its end."""
    return [*(Cell(size, size) for size in sizes), Cell(None, largest)]


_STEPS_OF_M = (0, 8), (256, 16), (512, 32), (2048, 64), (4096, 128), (16384, 0)
_FINE = _cells(
    [
        m
        for (a, step), (b, _) in itertools.pairwise(_STEPS_OF_M)
        for m in range(a + step, b + 1, step)
    ],
    65536,
)
"""Every number of rows at which a tile or a wave may be added."""
OCTAVES = _cells([1 << n for n in range(4, 16)], 65536)
_COARSE = _cells([64, 256, 1024, 4096], 16384)
_BATCHES = _cells([1, 4, 16, 64], 256)


_CACHE_LINE = 128
_UNSTAGED = 20
_INPUT_WAITS = 3


class HopperModel(GemmWork):
    least_gain = 0.02, 200.0
    rates = Rates()

    def __init__(self, needs: Needs, target: Target) -> None:
        super().__init__(needs.kernel, target)
        self.needs = needs
        stores = (edge for edge in needs.kernel.stores if edge.operands[0].op != "reduce")
        self.stored = (
            sum(
                e.dtype.size / level(needs.kernel, e)
                for e in stores
                if not needs.kernel.for_whole_launch(e)
            )
            / self.parts
        )
        """Bytes for each accumulator."""
        self.reads_tiles = needs.full > len(needs.kernel.stores)

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        """The more sizes vary, the fewer cells each gets."""
        cells = {name: _BATCHES if name == "batch" else _COARSE for name in dynamic}
        for name in dynamic[:1]:
            waves_matter = name in ("m", "n") and len(dynamic) <= 2 and not self.grouped
            cells[name] = _FINE if waves_matter else OCTAVES
        return cells

    def order_of_sums(self, variant: Variant) -> Hashable:
        """The tensor cores add along K alike for any tile, but reductions follow the tile."""
        schedule = variant.schedule
        assert isinstance(schedule, Schedule)
        partials = (schedule.tile[1], schedule.subtile) if self.kernel.find("reduce") else None
        return schedule.split, bool(schedule.threaded), partials

    def _piece(self, schedule: Schedule, width: Any) -> Any:
        """Below 64 columns an MMA waits for its rows to come from shared memory."""
        each = width / schedule.pieces
        return WGMMA_M * np.maximum(each, 32 + each / 2) * STAGE_ROW_BYTES / BYTE_MACS_PER_CYCLE

    def _lines(self, variant: Variant, side: int, lines: Any) -> Any:
        """Where M or N is the dense axis, a tile that splits cache lines loads at half the speed."""
        schedule, packing = variant.schedule, self.packings(variant)[side]
        assert isinstance(schedule, Schedule) and packing is not None
        extent = schedule.tile[side] // (len(self.kernel.find("dot")) if side else 1)
        splits = packing.groups[0] != self.kernel.depth and extent * self.element % _CACHE_LINE
        return 2 * lines if splits else lines

    def geometry(self, variant: Variant, at: Extents) -> Geometry:
        schedule = variant.schedule
        assert isinstance(schedule, Schedule)
        (tile_m, tile_n), (ctas_m, ctas_n) = schedule.tile, schedule.cluster
        across = at.batch * ceil_div(at.n * self.parts, tile_n * ctas_n)
        if schedule.swapped and not self.grouped:
            tile_m = schedule.fitted_rows(at.m, across, self.sm_count, np.maximum)
        down = self.tiles_down(at.m, tile_m * ctas_m)
        rows, cols = at.m / (down * ctas_m), np.minimum(at.n * self.parts, tile_n)
        rows = rows if self.grouped and schedule.swapped else np.minimum(at.m, tile_m)

        (strips, warp_cols), width, transposed = self.needs.share_of_a_warp(schedule), tile_n, 0
        if schedule.swapped:
            widths, grid = schedule.mma_widths, self.needs.grid(schedule)
            width = np.maximum(np.ceil(rows / widths.step) * widths.step, widths.start)
            strips = np.ceil(rows / (grid.down * grid.team * STRIP_ROWS))
            transposed = np.ceil(rows / STRIP_ROWS) * STRIP_ROWS * tile_n
        a_bytes, b_bytes = self.operand_bytes(at)
        by_column = (
            self.needs.scales(schedule)[not schedule.swapped] >= schedule.tile[not schedule.swapped]
        )
        subtiles = strips * warp_cols / schedule.subtile
        instructions = self.instructions + _UNSTAGED * (not schedule.buffers)
        clusters = schedule.clusters_in_a_wave(self.sm_count) * schedule.ctas_per_sm
        # Without clusters, neighbouring SMs take neighbouring rows, and so the same columns.
        neighbours = np.minimum(down, 2 if schedule.cluster_size == 1 else 1)
        a_lines, b_lines = self._lines(variant, 0, rows), self._lines(variant, 1, cols)
        return Geometry(
            ctas=down * across * schedule.cluster_size,
            wave=clusters * schedule.cluster_size,
            steps=np.ceil(at.k * self.element / (STAGE_ROW_BYTES * schedule.split)),
            stages=schedule.stages,
            piece=self._piece(schedule, width),
            pieces=schedule.pieces * schedule.wgmma_strips,
            warpgroups=1 if schedule.pingpong else schedule.warpgroups,
            promotes=self.needs.promotes,
            promoted=width / schedule.pieces / 2,
            column_scales=width / schedule.pieces / 4 if by_column else 0,
            by_threads=self.by_threads(variant, schedule.tile),
            lines=a_lines + b_lines,
            l2_lines=a_lines / ctas_n + b_lines / ctas_m,
            paired_lines=b_lines * (1 - 1 / neighbours),
            dram_bytes=a_bytes + b_bytes,
            reread_bytes=a_bytes * np.log2(across / at.batch) + b_bytes * np.log2(down),
            paired_bytes=b_bytes * (neighbours - 1),
            stored_bytes=rows * cols * self.stored / schedule.split,
            epilogue_work=strips * warp_cols / 2 * instructions,
            epilogue_waits=subtiles
            / max(schedule.buffers, 1)
            * (_INPUT_WAITS if self.reads_tiles else 1),
            transposed=transposed,
            split=schedule.split,
            multicast=ctas_m * ctas_n > 1,
            overlaps=schedule.pingpong,
            shares_sm=schedule.ctas_per_sm > 1,
        )

    def cycles(self, variant: Variant, at: Extents) -> Any:
        busy = cycles(self.geometry(variant, at), self.rates, self.sm_count)
        return busy + self.padding(variant, at)
