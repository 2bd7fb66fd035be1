"""A GEMM's shape and operands, as an emitted module describes them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fusewright.backends.cute.conventions import ALIGNMENT, PAIR
from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.device.memory import Group, Memory, Point
from fusewright.backends.cute.gemm.device.prologue import Function, Prologue
from fusewright.backends.cute.gemm.device.tma import WIDEST_SWIZZLE
from fusewright.backends.cute.gemm.schedule import EpilogueSchedule, Schedule


@dataclass(frozen=True)
class Scales:
    memory: Memory
    block: tuple[int, int]
    """The extent of one scale's block along M or N, and along K."""
    grain: int
    """Each run of this many of a tile's rows or columns has one scale."""
    position: Callable[[Point], Value] = lambda at: 0
    """Gives the operand's own row or column at a point."""
    codes: tuple[str, str] | None = None
    """If the MMA applies the scales, the types that the operand's bytes and theirs stand for."""
    swizzled: bool = False


@dataclass(frozen=True)
class Operand:
    memory: Memory
    major: Literal["k", "mn"]
    alignment: int = ALIGNMENT
    """With less alignment than TMA needs, threads load the operand."""
    scales: Scales | None = None
    later_segments: Sequence[Memory] = ()
    """For a B that only covers the first segment of N, the B of each other segment."""
    position: Function | None = None
    """For an A whose rows are gathered, gives the position of one in `memory`."""
    prologue: Prologue | None = None
    """For a B that is computed. `memory` then has its packed weights."""


@dataclass(kw_only=True)
class Result:
    """The matrices that a kernel's accumulators cover, which is all that an epilogue knows."""

    schedule: EpilogueSchedule
    shared_bytes: int
    batch: Group
    m: Group
    n: Group
    accesses_in_flight: tuple[int, int] = 64, 16
    """The limit for each thread that loads an operand, and each that moves an epilogue's tile."""
    saves_registers: bool = False
    """Whether an epilogue spends a few instructions to free each subtile's registers at its end."""

    def __post_init__(self) -> None:
        self.batch, self.m, self.n = (group.narrowed() for group in (self.batch, self.m, self.n))
        self.tile_n = self.schedule.tile[1] // self.parts
        size, span = self.n.size, self.tile_n * self.tiles_side_by_side
        self.tiles_divide_n = isinstance(size, int) and size % span == 0

    @property
    def parts(self) -> int:
        return 1

    @property
    def tiles_side_by_side(self) -> int:
        """The tiles along N that always run together."""
        return 1

    def n_of(self, memory: Memory) -> Group:
        """N as `memory` has it: doubled if it holds pairs, and halved if it is packed FP4."""
        extents, size = dict(self.n.extents), self.n.size
        if PAIR in memory.strides:
            return Group(**extents, **{PAIR: 2}).ending_at(2 * size)
        if extents and extents.popitem()[0] not in memory.strides:
            return Group(**extents).ending_at(size // 2)
        return self.n


@dataclass(kw_only=True)
class Gemm(Result):
    schedule: Schedule
    k: Group
    a: Operand
    b: Sequence[Operand]
    """An operand for each part of the tile, or one that holds two parts in paired columns."""
    offsets: Memory | None = None
    """With offsets, the batch counts groups, and each group has its own range of M."""
    k_range: Sequence[Memory] = ()
    """For each matrix of the batch, the first and the end of its own range of K."""
    later_products: Sequence[tuple[Group, Operand, Sequence[Operand]]] = ()
    """The K, the A and the B of each further product that the accumulators add."""
    factor: Value = None
    """Scales the first product, before the later ones are added."""
    promotes: bool = False
    mma_ctas: int = 1
    """The CTAs that share each MMA."""
    accumulators: int = 1
    """The accumulator buffers in tensor memory."""
    formats: Value = None
    """If the launch says which FP8 the operands are: bit 0 is set for E5M2 in A, and bit 1 in B."""

    def __post_init__(self) -> None:
        self.paired = PAIR in self.b[0].memory.strides
        super().__post_init__()
        self.k = self.k.narrowed()
        self.block_scaled = bool(self.a.scales and self.a.scales.codes)
        self.tile_m: Value = self.schedule.tile[0]
        """The M of a tile. With swap-AB, the launch fits it to the problem."""
        self.tile_k = WIDEST_SWIZZLE * self.schedule.panels // self.a.memory.dtype.size
        known = isinstance(self.k.size, int) and self.schedule.split_k == 1 and not self.promotes
        plain = not (self.later_products or self.b[0].prologue or self.k_range)
        self.remainder = self.k.size % self.tile_k if known and plain else 0
        """The K of a short step that is taken first, and then needs fewer MMAs."""
        self.short_first = bool(self.schedule.threaded or self.remainder or self.block_scaled)
        """Whether the step that may be short goes first, so that the loop has no bounds along K."""

    @property
    def parts(self) -> int:
        return 2 if self.paired else len(self.b)

    @property
    def tiles_side_by_side(self) -> int:
        return self.schedule.cluster[1]

    @property
    def is_ragged(self) -> bool:
        """Whether the scheduler reads offsets from global memory."""
        return bool(self.offsets or self.k_range)

    @property
    def whole_steps(self) -> bool:
        """Whether every step of every tile is known to lie within K."""
        size, step = self.k.size, self.tile_k
        even = isinstance(size, int) and size % step == 0 and size >= step * self.schedule.split_k
        return even and not self.is_ragged

    def in_items(self, b: Operand) -> Gemm:
        """This GEMM with a K that counts the items of packed weights."""
        assert b.prologue is not None
        items = copy.copy(self)
        items.k = Group(**{a: n for a, n in self.k.extents.items() if a in b.memory.strides})
        items.tile_k = self.tile_k // b.prologue.per_item
        return items

    def products(self) -> Iterator[Gemm]:
        """For each product, this GEMM with that product's K, A and B."""
        yield self
        for k, a, b in self.later_products:
            product = copy.copy(self)
            product.k, product.a, product.b = k.narrowed(), a, b
            yield product
