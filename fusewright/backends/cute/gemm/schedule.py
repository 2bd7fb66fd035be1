"""How a CuTe GEMM divides its work. The candidates, the cost model and the device code share this.

With swap-AB, B takes the MMA's rows and A its columns, which come in steps of 8. Such a tile has no
fixed number of rows: each launch fits it to M, up to `tile[0]`, so that the last wave is full.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fusewright.backends.hardware import ceil_div

WGMMA_M = 64
STRIP_ROWS = 16
"""The rows that one warp has of an MMA's accumulators, with four lanes on each."""
THIN_ROWS, THIN_LANES = 2, 16
"""The rows of a thin strip, and the lanes that share each."""

_FEWEST_ROWS_TO_FILL_A_WAVE = 32
_UNUSED_SMS = {3: 15, 4: 12, 5: 22, 6: 30, 8: 12}
"""The SMs of an H100 that clusters of each size leave unused."""


class EpilogueSchedule(Protocol):
    """What an epilogue reads of its skeleton's schedule. `Schedule` says what each means."""

    @property
    def tile(self) -> tuple[int, int]: ...
    @property
    def subtile(self) -> int: ...
    @property
    def buffers(self) -> int: ...
    @property
    def extra_load_buffers(self) -> int: ...
    @property
    def pingpong(self) -> bool: ...
    @property
    def reduced_rows(self) -> int: ...
    @property
    def row_grain(self) -> int: ...


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int]
    """M and N of the accumulators. The parts of a gated GEMM share N."""
    cluster: tuple[int, int]
    """CTAs along M and N that share operands by multicast."""
    pingpong: bool
    stages: int
    raster_group: int
    """Clusters along M in a raster group, whose tiles share operands in L2."""
    subtile: int
    """Columns that a warp of the epilogue handles at a time."""
    buffers: int
    """Subtiles that each staged load or store has in flight. With 0, none is staged."""
    reduced_rows: int = 64
    swap_ab: bool = False
    split_k: int = 1
    """CTAs of a cluster that share the K of one tile."""
    threaded: str = ""
    """Which of "a" and "b" threads load, because TMA would need a padded copy."""
    row_step: int = 0
    """With swap-AB, the rows of a tile are a multiple of this."""
    fewest_rows: int = 0
    """With swap-AB, the narrowest MMA. A tile with fewer rows takes as long as one with these."""
    ctas_per_sm: int = 1
    """With two CTAs on an SM, the next kernel starts and prefetches while this one ends."""
    pieces: int = 1
    """Where Hopper promotes sums, it multiplies a strip's columns in so many pieces."""
    panels: int = 1
    """A stage has this many times 128 bytes of K, so that packed weights fill whole cache lines."""
    strip_rows: int = STRIP_ROWS
    """Rows that a warp of the epilogue takes at a time. Only swap-AB has thin strips."""
    extra_load_buffers: int = 0
    """A load by TMA has this many more buffers, since it waits for DRAM and a store does not."""

    @property
    def is_thin(self) -> bool:
        return self.strip_rows == THIN_ROWS

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.split_k

    @property
    def fetches_two_lines(self) -> bool:
        """Whether the L2 fetches 256 bytes of B at a time, for this step and the next.

        With so many columns to an SM, DRAM would close a page between two steps that read it.
        """
        is_wide = self.tile[1] * self.ctas_per_sm >= 256
        return is_wide and self.swap_ab and self.cluster_size == self.panels == 1

    @property
    def mma_n_side(self) -> int:
        """Which of A (0) and B (1) gives the MMA its N."""
        return 0 if self.swap_ab else 1

    @property
    def row_grain(self) -> int:
        """Without groups, every tile starts on a multiple of this many rows."""
        return self.row_step if self.swap_ab else self.tile[0]

    @property
    def warpgroups(self) -> int:
        """On Hopper, the number of consumer warpgroups."""
        strips = ceil_div(self.tile[1], WGMMA_M)
        return strips if self.swap_ab and strips % 2 else 2

    @property
    def wgmma_strips(self) -> int:
        """On Hopper, the MMAs of 64 rows that one warpgroup's share of a tile takes."""
        sharers = 1 if self.pingpong else self.warpgroups
        return ceil_div(self.tile[1 - self.mma_n_side], sharers * WGMMA_M)

    @property
    def decoded_at_once(self) -> int:
        """Where the consumers decode B, the MMAs along K whose registers are filled together."""
        has_room = self.wgmma_strips == 1 and 1 in (self.ctas_per_sm, self.warpgroups)
        return 4 if self.panels > 1 and has_room else 2

    def clusters_in_a_wave(self, sm_count: Any) -> Any:
        """The clusters that run at once. A cluster lies in one GPC, so large ones waste SMs."""
        size = self.cluster_size
        return (sm_count - _UNUSED_SMS.get(size, 0)) // size

    @property
    def mma_widths(self) -> range:
        """With swap-AB, the N of each MMA. A tile takes the first that holds its rows."""
        return range(self.fewest_rows, self.tile[0] + 1, self.row_step)

    def fitted_rows(self, m: Any, across: Any, sm_count: Any, maximum: Callable[..., Any]) -> Any:
        """With swap-AB, the rows of a tile: the fewest that add no wave.

        `across` counts the clusters along N and the batch. The sizes may be Python's, NumPy's or
        the DSL's integers, each with its own `maximum`.
        """

        def ceil(size: Any, by: Any) -> Any:
            return maximum((size + by - 1) // by, 1)

        most, ctas, across = self.tile[0], self.cluster[0], maximum(across, 1)
        wave = maximum(self.clusters_in_a_wave(sm_count), 1)
        waves = ceil(ceil(m, most * ctas) * across, wave)
        down = waves * wave // across
        rows = maximum(
            ceil(m, down * ctas), min(most, max(self.fewest_rows, _FEWEST_ROWS_TO_FILL_A_WAVE))
        )
        evened = ceil(m, ceil(m, rows * ctas) * ctas)
        return ceil(evened, self.row_step) * self.row_step


@dataclass(frozen=True)
class WarpGrid:
    """How the epilogue's warps, in all CTAs of a split-K cluster, share a swap-AB tile.

    Sets of warps form a grid. Each keeps its columns, and takes every `down`th strip of rows.
    """

    together: int
    """Warps that take neighbouring strips together."""
    cols: int
    across: int
    down: int
    strips: int
    """The most strips that one warp takes."""
    busy_warps: int
    """The warps of one CTA that have any strip."""

    @classmethod
    def of(
        cls, schedule: Schedule, warps: int, parts: int, together: int, *, reduces: bool
    ) -> WarpGrid:
        """A reduction across tiles stores one partial for a tile's columns, so a warp takes all."""
        tile_cols = schedule.tile[1] // parts
        cols = tile_cols if reduces else schedule.subtile
        across = tile_cols // cols
        strip_sets = ceil_div(schedule.tile[0], together * schedule.strip_rows)
        down = min(strip_sets, warps // together * schedule.split_k // across)
        busy = ceil_div(down * across, schedule.split_k) * together
        return cls(together, cols, across, down, ceil_div(strip_sets, down), busy)
