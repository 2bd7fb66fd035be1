"""How a CuTe attention divides its work. The host and the device code share this."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.backends.cute.gemm.schedule import WGMMA_M
from fusewright.backends.hardware import STAGE_K_BYTES, round_up

ELEMENT_BYTES = 2
TILE_NOTE_BYTES = 16
"""What the producer tells the consumers of each tile, beside its queries."""
_FEATURE_GRAIN = 32


def padded(features: int) -> int:
    """The features that shared memory holds of a query, a key or a value."""
    return round_up(features, _FEATURE_GRAIN)


def swizzle(features: int) -> int:
    """The bytes of a line in each panel of shared memory."""
    return math.gcd(STAGE_K_BYTES, padded(features) * ELEMENT_BYTES)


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
    """With one, CTAs are persistent. With two, each takes one tile."""

    @property
    def warpgroups(self) -> int:
        """The consumer warpgroups."""
        return self.tile[0] // WGMMA_M

    @property
    def pingpong(self) -> bool:
        return self.warpgroups > 1

    @property
    def reduced_rows(self) -> int:
        return self.tile[0]

    @property
    def row_grain(self) -> int:
        return self.tile[0]
