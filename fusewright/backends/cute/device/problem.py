"""What an emitted module tells the GEMM skeleton."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from fusewright.backends.cute.conventions import ALIGNMENT, PAIR
from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.device.memory import Group, Memory, Point
from fusewright.backends.cute.device.tma import WIDEST_SWIZZLE
from fusewright.backends.cute.gemm_schedule import Schedule

if TYPE_CHECKING:
    from fusewright.backends.cute.device.direct import Fill
    from fusewright.backends.cute.device.epilogue import Input, Output


@dataclass(frozen=True)
class Scales:
    memory: Memory
    block: tuple[int, int]
    """The rows or columns, and the depth, that one scale covers."""
    grain: int
    """Each run of this many of a tile's rows or columns has one scale."""
    position: Callable[[Point], Value] = lambda at: 0
    """Which of the operand's own rows or columns a point is."""
    codes: tuple[str, str] | None = None
    """If the MMA applies them: the types that the bytes of the operand and of these stand for."""
    swizzled: bool = False


@dataclass(frozen=True)
class Operand:
    memory: Memory
    major: Literal["k", "mn"]
    alignment: int = ALIGNMENT
    """With less than the copy engine needs, threads load it."""
    scales: Scales | None = None
    later_segments: Sequence[Memory] = ()
    """For a B that only covers the first segment of N, the B of each other segment."""


@dataclass
class Gemm:
    schedule: Schedule
    shared_bytes: int
    batch: Group
    rows: Group
    cols: Group
    depth: Group
    a: Operand
    b: Sequence[Operand]
    """One for each part of the tile, or a single one that holds two parts in paired columns."""
    outputs: Sequence[Output]
    inputs: Sequence[Input] = ()
    fills: Sequence[Fill] = ()
    offsets: Memory | None = None
    """With these, the batch is of groups that each have their own range of the rows."""
    later_products: Sequence[tuple[Group, Operand, Sequence[Operand]]] = ()
    """The K, the A and the B of each further product that the accumulators add."""
    factor: Value = None
    """Scales the first product, before the later ones are added."""
    promotes: bool = False
    accesses_in_flight: tuple[int, int] = 64, 16
    """Of each thread that loads an operand, and of each that moves an epilogue's tile."""
    frugal: bool = False
    """Whether an epilogue spends a few instructions to free each subtile's registers at its end."""
    mma_blocks: int = 1
    """Blocks that share each MMA."""
    accumulators: int = 1
    """Tiles of sums in tensor memory."""
    formats: Value = None
    """If the launch says which FP8 the operands are: bit 0 is set for E5M2 in A, and bit 1 in B."""

    def __post_init__(self) -> None:
        groups = self.batch, self.rows, self.cols, self.depth
        self.batch, self.rows, self.cols, self.depth = (group.narrowed() for group in groups)
        self.paired = PAIR in self.b[0].memory.strides
        self.block_scaled = bool(self.a.scales and self.a.scales.codes)
        self.parts = 2 if self.paired else len(self.b)
        self.tile_cols = self.schedule.tile[1] // self.parts
        size, span = self.cols.size, self.tile_cols * self.schedule.cluster[1]
        self.tiles_divide_cols = isinstance(size, int) and size % span == 0
        self.tile_rows: Value = self.schedule.tile[0]
        """With swap-AB, the launch fits this to M."""
        self.tile_depth = WIDEST_SWIZZLE // self.a.memory.dtype.size
        known = isinstance(self.depth.size, int) and self.schedule.split == 1 and not self.promotes
        short_first = known and not self.later_products
        self.remainder = self.depth.size % self.tile_depth if short_first else 0
        """The depth of a short step that is taken first, and then needs fewer MMAs."""

    def products(self) -> Iterator[Gemm]:
        """For each product, this GEMM with that product's K, A and B."""
        yield self
        for k, a, b in self.later_products:
            product = copy.copy(self)
            product.depth, product.a, product.b = k.narrowed(), a, b
            yield product

    def cols_of(self, memory: Memory) -> Group:
        """The columns as `memory` has them: twice as many in pairs, half as many if packed."""
        extents, size = dict(self.cols.extents), self.cols.size
        if PAIR in memory.strides:
            return Group(**extents, **{PAIR: 2}).ending_at(2 * size)
        if extents and extents.popitem()[0] not in memory.strides:
            return Group(**extents).ending_at(size // 2)
        return self.cols
