"""How a CuTe attention divides its work. The host and the device code share this."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.cute.gemm.schedule import STRIP_ROWS, WGMMA_M
from fusewright.backends.hardware import ceil_div, round_up

ELEMENT_BYTES = 2
TILE_NOTE_BYTES = 16
"""What the producer tells the consumers of each tile, beside its queries."""
WARPS = 4
COPIED_QUERIES = 32
"""The fewest lines that a warpgroup copies."""
_FEATURE_GRAIN = 32


def padded(features: int) -> int:
    """The features that shared memory holds of a query, a key or a value."""
    return round_up(features, _FEATURE_GRAIN)


def exchange_pitch(columns: int) -> int:
    """The bytes of a row of one warp's sums. Its statistics also shift it to the next banks."""
    return 4 * (columns + 8)


@dataclass(frozen=True)
class Schedule:
    tile: tuple[int, int]
    """The queries and the columns of the accumulators. One tile has all features of a value."""
    keys: int
    """The keys in each step."""
    stages: int
    """The stages of the keys' pipeline, and of the values'."""
    query_stages: int
    """With two, the next tile's queries arrive while this one's are in use."""
    subtile: int
    """Columns that a warp of the epilogue handles at a time."""
    buffers: int
    """With 1, the epilogue's tiles pass through shared memory. With 0, they do not."""
    ctas_per_sm: int = 1

    @property
    def few_queries(self) -> bool:
        """Whether all warps have the same queries, and divide the keys."""
        return self.tile[0] < WGMMA_M

    @property
    def is_persistent(self) -> bool:
        """Otherwise each CTA takes one tile."""
        return self.ctas_per_sm == 1 and not self.few_queries

    def cache_bytes(self, stage_bytes: int) -> int:
        """With few queries, the stages' memory also holds the warps' sums at the end."""
        sums = WARPS * STRIP_ROWS * exchange_pitch(self.tile[1]) if self.few_queries else 0
        return round_up(max(self.stages * stage_bytes, sums), 1024)

    @property
    def warpgroups(self) -> int:
        """The consumer warpgroups."""
        return ceil_div(self.tile[0], WGMMA_M)

    @property
    def pingpong(self) -> bool:
        return self.warpgroups > 1

    @property
    def extra_load_buffers(self) -> int:
        return 0

    @property
    def reduced_rows(self) -> int:
        return self.tile[0]

    @property
    def row_grain(self) -> int:
        return self.tile[0]
