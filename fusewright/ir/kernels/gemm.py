"""The GEMM kernel: accumulators over M and N, and an epilogue on them.

Each `Dot` is one set of accumulators. A gated epilogue has several in the same columns, each with
its own B. Ranges of N may also be segments, such as q, k and v, each with its own stores and
perhaps its own B. Every access of a segment names its `columns`, and is indexed by the kernel's N.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import ClassVar, NamedTuple, Protocol, Self, cast

from fusewright.ir import sizes
from fusewright.ir.dtypes import DType
from fusewright.ir.kernels.access import Access, Axes, Axis, Buffer, extent_of, names_of, position
from fusewright.ir.kernels.dot import Dot, Offsets, Operand, Product, Scales, Side
from fusewright.ir.kernels.kernel import Count, Kernel, Schedule, Variant
from fusewright.ir.kernels.row import RowKernel
from fusewright.ir.kernels.values import (
    BlockReduce,
    Const,
    Fill,
    Index,
    Load,
    MemoryOp,
    Pair,
    Pointwise,
    Reduce,
    ReducingLoad,
    Reduction,
    Store,
    Unpair,
    Value,
    buffers_of,
    reachable,
    rebuild,
)
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import Shape, Size

PROLOGUES = "prologues"
"""The feature of a mainloop that can compute or gather its operands, and widen 16-bit scales."""
RAGGED_K = "ragged K"
"""The feature of a mainloop that takes a dot's `k_range`."""


class Segment(NamedTuple):
    """A range of N, with the accumulators and the stores that exist in it."""

    columns: range
    dots: tuple[Dot, ...]
    stores: tuple[Store, ...]


class TileAxes(NamedTuple):
    """The axes that number the partials of a reduction across tiles, along M and along N."""

    m: Axis
    n: Axis


class Tiling(Schedule, Protocol):
    """What other layers know of a GEMM's schedule. The rest of it is the backend's own."""

    @property
    def tile(self) -> tuple[int, int]:
        """M and N of the accumulators. The parts of a gated tile share N."""

    @property
    def reduced_rows(self) -> int:
        """The rows that one partial of a reduction over M covers."""


@dataclass(frozen=True, eq=False)
class GemmKernel(Kernel):
    m: Axes
    n: Axes
    batch: Axes = ()
    """With ragged M, the one axis that counts the groups."""
    pair: Axis | None = None
    """An axis of two inside N, which tells apart neighbouring columns that move together."""
    unpadded: tuple[Size, Size] | None = None
    """The true M and N, where the axes count whole blocks and so overshoot them."""
    tiles: TileAxes | None = None
    """Set once each `Reduce` only covers a tile, and is stored as a partial."""
    skeleton: ClassVar[str] = "gemm"
    repacks_loads: ClassVar[bool] = True

    @property
    def dots(self) -> list[Dot]:
        return self.find(Dot)

    @property
    def products(self) -> tuple[Product, ...]:
        """The first dot's products. All dots agree on each product's A and K, and differ in B."""
        return self.dots[0].products

    @property
    def is_sum_of_products(self) -> bool:
        """Whether its dots have several products, or a factor on their first."""
        return len(self.products) > 1 or any(dot.factor for dot in self.dots)

    def operands(self, side: Side) -> list[Operand]:
        """The first product's A, or its B in each dot."""
        dots = self.dots[:1] if side == "a" else self.dots
        return [dot.products[0].operand(side) for dot in dots]

    @property
    def operand_dtype(self) -> DType:
        """The type of A's elements. B's have the same size."""
        return self.products[0].a.dtype

    @cached_property
    def prologues(self) -> list[Operand]:
        """The operands that the mainloop computes or gathers."""
        products = (product for dot in self.dots for product in dot.products)
        return list(dict.fromkeys(x for a, b, _ in products for x in (a, b) if not x.is_bare))

    @property
    def features(self) -> frozenset[str]:
        narrow = any(scales.dtype.size == 2 for scales in self.find(Scales))
        needs = {PROLOGUES: self.prologues or narrow, RAGGED_K: self.k_range}
        return frozenset(feature for feature, needed in needs.items() if needed)

    @property
    def k(self) -> Axes:
        """The axes of K, of every product in turn."""
        return self.dots[0].binds

    @property
    def offsets(self) -> Offsets | None:
        return self.dots[0].offsets

    @property
    def k_range(self) -> tuple[Offsets, ...]:
        return self.dots[0].k_range

    @property
    def m_extent(self) -> Size:
        return self.unpadded[0] if self.unpadded else extent_of(self.m)

    @property
    def n_extent(self) -> Size:
        return self.unpadded[1] if self.unpadded else extent_of(self.n)

    @property
    def k_extent(self) -> Size:
        return sizes.total(extent_of(product.k) for product in self.products)

    @property
    def domain(self) -> dict[str, Axes]:
        groups = {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k}
        return {**groups, "tiles": self.partial_axes}

    @property
    def problem(self) -> tuple[Hashable, ...]:
        return self.batch, self.m, self.n, self.pair, self.unpadded

    @cached_property
    def axes(self) -> Axes:
        return (*super().axes, *self.pair_axes)

    @property
    def pair_axes(self) -> Axes:
        return (self.pair,) if self.pair else ()

    def is_paired(self, value: Value) -> bool:
        return self.varies_along(value, self.pair_axes)

    @property
    def columns(self) -> Axes:
        return self.n

    @property
    def extents(self) -> Extents:
        return Extents(self.m_extent, extent_of(self.n), self.k_extent, extent_of(self.batch))

    @property
    def points(self) -> Size:
        return extent_of((*self.batch, *self.m, *self.n))

    @property
    def group_count(self) -> Size:
        return extent_of(self.batch) if self.offsets else 1

    @property
    def implicit_axes(self) -> Axes:
        return self.batch if self.offsets else ()

    @property
    def indexed_in_32_bits(self) -> tuple[Size, ...]:
        return (*map(extent_of, (self.batch, self.m, self.n)), self.k_extent)

    @cached_property
    def operand_axes(self) -> dict[Value, tuple[Axes, Axes]]:
        """For the body of each A and then of each B, its axes along M or N, and along K."""
        found = {a.body: (self.m, k) for a, _, k in self.products}
        for _, b, k in (product for dot in self.dots for product in dot.products):
            found[b.body] = (*self.n, *(self.pair_axes if self.is_paired(b.body) else ())), k
        return found

    def is_bare_operand(self, op: MemoryOp) -> bool:
        return op in self.operand_axes and not op.indirect

    @cached_property
    def mainloop_loads(self) -> set[Load]:
        """The loads of the operands, their scales and the offsets of groups."""
        return {load for dot in self.dots for load in dot.loads}

    @cached_property
    def boundaries(self) -> list[int]:
        """The columns inside N at which one segment ends or another starts."""
        ranges = filter(None, (op.access.columns for op in self.accesses))
        return sorted({end for r in ranges for end in (r.start, r.stop)} - {0, self.n_extent})

    @cached_property
    def segments(self) -> list[Segment]:
        """The ranges between the `boundaries`. A kernel that has none has no segments."""
        if not self.boundaries:
            return []

        def segment(start: int, stop: int) -> Segment:
            stores = (s for s in self.stores if start in (s.access.columns or [start]))
            dots = (dot for dot in self.dots if start in (dot.columns or [start]))
            return Segment(range(start, stop), tuple(dots), tuple(stores))

        ends = [0, *self.boundaries, sizes.estimate(self.n_extent)]
        return list(itertools.starmap(segment, itertools.pairwise(ends)))

    @property
    def has_segmented_b(self) -> bool:
        return any(dot.columns for dot in self.dots)

    @cached_property
    def parts(self) -> int:
        dots = self.segments[0].dots if self.segments else self.dots
        return sum(2 if self.is_paired(dot) else 1 for dot in dots)

    def mask(self, op: MemoryOp) -> tuple[Size, ...]:
        """With a segment's columns as two bounds, for a skeleton that masks and does not branch."""
        if (columns := op.access.columns) is None:
            return op.access.mask
        outer = self._axes_counting(columns)
        each = sizes.estimate(extent_of(self.n[len(outer) :]))
        first, last = columns.start // each, columns.stop // each - 1
        return position(outer) - first, last - position(outer), *op.access.mask

    def end_bounds(self, varies: Container[str]) -> list[Size]:
        """The mask that padded M and N imply for a value that varies along those axes."""
        bounds = []
        for group, end in zip((self.m, self.n), self.unpadded or (), strict=False):
            index = [axis.symbol if axis.name in varies else 0 for axis in group]
            if end != extent_of(group) and any(index):
                bounds.append(end - 1 - sizes.ravel(index, [axis.extent for axis in group]))
        return bounds

    def _axes_counting(self, columns: range) -> Axes:
        """The leading axes of N that count a segment's units: its heads, or else its columns."""
        store = next((s for s in self.stores if s.access.columns == columns), self.stores[0])
        inner = {
            a for v in reachable([store]) if isinstance(v, BlockReduce | Unpair) for a in v.binds
        }
        leading = next((i for i in store.access.index if self.n[0].name in sizes.symbols(i)), 0)
        for count, axis in enumerate(self.n[1:], start=1):
            each = sizes.estimate(extent_of(self.n[count:]))
            unit = axis in inner or axis.name not in sizes.symbols(leading)
            if unit and columns.start % each == columns.stop % each == 0:
                return self.n[:count]
        return self.n

    @property
    def flops(self) -> Size:
        matrices = 1 if self.offsets or self.k_range else extent_of(self.batch)
        packed = any("e2m1x2" in (scales.codes or ()) for scales in self.find(Scales))
        k = 2 * self.k_extent if packed else self.k_extent
        return 2 * matrices * self.m_extent * self.n_extent * self.parts * k

    def elements_touched(self, op: MemoryOp) -> Size:
        if isinstance(op, Scales | Offsets):
            return sizes.product(op.buffer.shape)
        count = super().elements_touched(op)
        if op.access.columns and self.varies_along(op, self.n[:1]):
            return sizes.divide(count * len(op.access.columns), self.n_extent) or count
        return count

    def groups_reached(self, symbols: Mapping[str, int]) -> int:
        """The most groups that can have rows. The weights of the others are never read."""
        return min(sizes.evaluate(size, symbols) for size in (self.group_count, self.m_extent))

    def elements_reached(self, op: MemoryOp, symbols: Mapping[str, int]) -> int:
        count = super().elements_reached(op, symbols)
        if self.offsets and op is not self.offsets and self.varies_along(op, self.batch) and count:
            return count * self.groups_reached(symbols) // sizes.evaluate(self.group_count, symbols)
        return count

    def strided(self, op: MemoryOp) -> Axes:
        """An operand has a stride for every axis of each of its groups, as a tensor map does."""
        if not self.is_bare_operand(op):
            return super().strided(op)
        mn, k = self.operand_axes[op]
        return (*self.batch, *mn, *k) if op.access.among(self.batch) else (*mn, *k)

    def copied_extents(self, load: MemoryOp) -> Shape:
        """A padded group is copied as one flat range, which stops at its true end.

        The copy of a load in a segment stops where the segment does.
        """
        extents = {axis: axis.extent for axis in self.strided(load)}
        if (columns := load.access.columns) and self.n[0] in extents:
            extents[self.n[0]] = sizes.blocks(columns.stop, sizes.estimate(extent_of(self.n[1:])))
        for group, end in zip((self.m, self.n), self.unpadded or (), strict=False):
            if end != extent_of(group) and group[-1] in extents:
                extents |= {**dict.fromkeys(group, 1), group[-1]: end}
        return tuple(extents.values())

    def sizes_used(self) -> Iterator[Size]:
        yield from super().sizes_used()
        yield from self.unpadded or ()
        yield from (scales.mn for scales in self.find(Scales) if scales.mn is not None)

    @property
    def partial_axes(self) -> Axes:
        return tuple(self.tiles or ())

    def counts(self, variant: Variant) -> list[Count]:
        if not self.tiles or variant.split:
            return super().counts(variant)
        tiling = cast(Tiling, variant.schedule)
        return [
            Count(str(self.tiles.m.extent), self.m_extent, tiling.reduced_rows),
            Count(str(self.tiles.n.extent), self.n_extent, tiling.tile[1] // self.parts),
        ]

    def with_partial_axes(self, tag: str) -> Self:
        if not self.find(Reduce):
            return self
        m, n = (Axis(name, sizes.symbol(f"{name}_count{tag}")) for name in ("tm", "tn"))
        return replace(self, tiles=TileAxes(m, n))

    def reduces_over(self, reduction: Reduce) -> tuple[bool, bool]:
        """Whether `reduction` is over M, and whether it is over N."""
        over = set(reduction.over)
        return not over.isdisjoint(self.m), not over.isdisjoint(self.n)

    def partials_of(self, reduction: Reduce) -> Axes:
        tiles = itertools.compress(self.partial_axes, self.reduces_over(reduction))
        return *(axis for axis in self.batch if axis in reduction.over), *tiles

    def with_totals(self, totals: Mapping[Load, Reduce], *, few: bool) -> Self | None:
        """Every tile reduces its rows' partials again, which is cheaper than a launch."""
        loads: dict[Value, Value] = {}
        for load, total in totals.items():
            by_row = load.access.among(self.m) and not load.access.among(self.n)
            if not by_row or load.indirect or load in self.mainloop_loads or not few:
                return None
            loads[load] = ReducingLoad(cast(Load, total.term).access, total.kind, total.over)
        return replace(self, stores=rebuild(self.stores, lambda value: loads.get(value, value)))

    def split(self, ranges: int) -> tuple[Kernel, Kernel] | None:
        """Split-K. The ranges become a batch, so only an unbatched GEMM with a static K has it."""
        plain = not (self.is_sum_of_products or self.batch)
        if (
            not (plain and self.k and self._epilogue_fits_rows())
            or self.has_segmented_b
            or self.k_range
        ):
            return None
        whole = self.k_extent
        if not isinstance(whole, int) or sizes.divide(self.k[0].extent, ranges) is None:
            return None
        if any(scales.blocks_in(whole // ranges) is None for scales in self.find(Scales)):
            return None
        columns = 2 * self.n_extent if self.is_paired(self.dots[0]) else self.n_extent
        shape = ranges, len(self.dots), self.m_extent, columns
        partials = Buffer("partials", self.dots[0].dtype, shape, "temporary")
        return self._partial_gemm(partials, ranges), self._finish(partials, ranges)

    def _epilogue_fits_rows(self) -> bool:
        """Whether a row kernel can run the epilogue, which it cannot if rows depend on others."""
        if any(set(node.over) & set(self.m) for node in self.find(Reduction)):
            return False
        return self.n_extent == extent_of(self.n) or not self.find(Reduce)

    def _partial_of(self, partials: Buffer, dot: Dot, number: Size) -> Access:
        columns = (*self.n, *self.pair_axes) if self.is_paired(dot) else self.n
        return Access(partials, (number, self.dots.index(dot), position(self.m), position(columns)))

    def _partial_gemm(self, partials: Buffer, ranges: int) -> GemmKernel:
        length, (outer, *inner) = sizes.estimate(self.k_extent) // ranges, self.k
        split, k = Axis("split", ranges), Axis(outer.name, sizes.estimate(outer.extent) // ranges)

        def in_range(value: Value) -> Value:
            if isinstance(value, Dot):
                return replace(value, products=(value.products[0]._replace(k=(k, *inner)),))
            axis, step = k, k.extent
            if isinstance(value, Scales):
                axis, step = value.k_block, cast(int, value.blocks_in(length))
            return value.substituted({axis.name: axis.symbol + step * split.symbol})

        stores, pair = [], self.pair if self.is_paired(self.dots[0]) else None
        for dot, part in zip(self.dots, rebuild(self.dots, in_range), strict=True):
            value = Pair(pair, Unpair(part, pair, 0), Unpair(part, pair, 1)) if pair else part
            stores.append(Store(self._partial_of(partials, dot, split.symbol), value))
        return GemmKernel(tuple(stores), self.m, self.n, (split,), pair, self.unpadded)

    def _finish(self, partials: Buffer, ranges: int) -> RowKernel:
        """The epilogue as a row kernel, in which segments and padding have become masks."""

        def masked(access: Access, mask: tuple[Size, ...], like: Value) -> Access:
            mask = tuple(dict.fromkeys((*mask, *self.end_bounds(self.varies[like]))))
            whole_row = {axis.name: 0 for axis in self.partial_axes}
            return replace(access, mask=mask, columns=None).substituted(whole_row)

        made: dict[Value, Value] = {}
        for old in self.body:
            new = old.with_operands([made[operand] for operand in old.operands])
            if isinstance(old, Dot):
                places = (self._partial_of(partials, old, number) for number in range(ranges))
                terms: list[Value] = [Load(masked(place, (), old)) for place in places]
                new = reduce(lambda x, y: Pointwise("add", (x, y), partials.dtype), terms)
            elif isinstance(new, BlockReduce):
                new = Reduce(new.kind, new.over, new.term)
            elif isinstance(new, MemoryOp):
                new = replace(new, access=masked(new.access, self.mask(new), old))
            if isinstance(new, ReducingLoad):
                new = Reduce(new.kind, new.over, Load(new.access))
            made[old] = new
        stores = rebuild([cast(Store, made[store]) for store in self.stores])
        return RowKernel(stores, self.m, (*self.n, *self.pair_axes))

    def violations(self) -> Iterator[str]:
        shared = {
            (*((a, k) for a, _, k in dot.products), dot.offsets, dot.k_range) for dot in self.dots
        }
        if len(shared) != 1:
            yield "the dots of a GEMM must agree on each product's A and K, and on the offsets"
            return
        if len(set(self.k)) < len(self.k):
            yield "each product needs its own axes of K"
        for a, b, _ in (product for dot in self.dots for product in dot.products):
            if self.varies_along(a.body, self.n) or self.varies_along(b.body, self.m):
                yield "A must not vary along N, nor B along M"
        computed = reachable(operand.body for operand in self.prologues)
        if not all(type(value) in (Load, Pointwise, Const, Index) for value in computed):
            yield "a prologue can only load, gather and do pointwise work"
        if self.k_range and (self.prologues or self.has_segmented_b):
            yield "a GEMM with a ragged K reads one A and one B from memory"
        if any(dot.factor and self.varies[dot.factor] for dot in self.dots):
            yield "the factor of a product must be the same everywhere"
        if any(self.varies_along(store, self.k) for store in self.stores):
            yield "only a dot may use values that vary along K"
        if any(self.is_paired(s) and not isinstance(s.value, Pair) for s in self.stores):
            yield "a store of neighbouring columns needs a pair of values"
        users = (v for v in self.body if any(isinstance(x, Reduce) for x in v.operands))
        if not all(isinstance(user, Store) for user in users):
            yield "a GEMM cannot use its own reduction"
        filled_from = buffers_of(v for v in reachable(self.find(Fill)) if isinstance(v, Load))
        if filled_from & buffers_of(self.stores):
            yield "a fill cannot read what its kernel writes"
        yield from self._reduction_violations()
        yield from self._segment_violations()

    def _reduction_violations(self) -> Iterator[str]:
        for block, group in itertools.product(self.find(BlockReduce), (self.m, self.n)):
            reduced = tuple(axis for axis in group if axis in block.over)
            if group[len(group) - len(reduced) :] != reduced:
                yield "a block reduction must cover trailing axes"
        for node, group in itertools.product(self.find(Reduce), (self.m, self.n)):
            if len({axis in node.over for axis in group}) > 1:
                yield "a reduction must cover all of M or none, and all of N or none"

    def _segment_violations(self) -> Iterator[str]:
        if not self.boundaries:
            return
        if self.find(Reduce):
            yield "a GEMM with segments cannot reduce across tiles"
        if len({len(segment.dots) for segment in self.segments}) > 1:
            yield "every segment needs the same number of dots"
        for store in self.stores:
            own = store.access.columns or range(sizes.estimate(self.n_extent))
            needed = (v.access.columns for v in reachable([store]) if isinstance(v, Load))
            if any(r and not r.start <= own.start <= own.stop <= r.stop for r in needed):
                yield "a store cannot use a load of another segment"


def in_segment(
    stores: Sequence[Store], n: Axes, columns: range, *, own_b: bool = False
) -> tuple[Store, ...]:
    """`stores` as a segment: they, and their loads along its outermost axis, get `columns`.

    The dots' B and its scales get them too if `own_b`, and otherwise still cover all of N.
    """
    dots = [value for value in reachable(stores) if isinstance(value, Dot)]
    mainloop = {load for dot in dots for load in dot.loads}
    weights = {x for dot in dots for _, b, _ in dot.products for x in (*b.loads, b.scales)}

    def rule(value: Value) -> Value:
        if not isinstance(value, MemoryOp):
            return value
        along = bool(value.mentions & names_of(n[:1])) and value not in mainloop
        if along or isinstance(value, Store) or (own_b and value in weights):
            return replace(value, access=replace(value.access, columns=columns))
        return value

    return rebuild(stores, rule)
