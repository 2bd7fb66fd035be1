"""Put statements over the axes of their product: the batch, M and N.

This is the one mechanism for columns. N is factored until every loop of a statement is a run of
its axes. A reduction within a head or a quantisation block is then a `BlockReduce` over trailing
axes, and a neighbouring column is an `Unpair` along an axis of two.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.kernels import (
    Attention,
    Axes,
    Axis,
    BlockReduce,
    Load,
    Reduce,
    Store,
    Unpair,
    Value,
    extent_of,
    free_symbols,
    names_of,
    position,
    reachable,
    rebuild,
)
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.gemm.accumulators import Accumulator, accumulators_in
from fusewright.passes.fusion.gemm.reader import InGroup
from fusewright.passes.fusion.indices import Renaming, combined, disjoint, steps, unify_spans
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.pairs import with_neighbours_shared
from fusewright.passes.fusion.statements import Masked, Statement, renamed

Groups: TypeAlias = tuple[Axes, Axes, Axes]
"""The axes of the batch, of M and of N."""

LETTERS = "bmn"
_MOST_ACCUMULATORS = 12
"""Enough for four parts, each read whole and as two neighbours. More is not worth offering."""

_MIXES_TILES = "its user broadcasts it, or mixes elements of different tiles"
_NOT_BLOCKS = "its user's blocks are not runs of its rows and columns"
_PADS = "its user pads it to something other than whole blocks"


class PartialsRefusal(Refusal):
    """The reductions across tiles are all that is wrong."""


class Footprint(NamedTuple):
    """The elements of a product that an index reaches as it runs over `axes`."""

    product: Node
    at: Shape
    axes: Axes

    def overlaps(self, other: Footprint) -> bool:
        same = self.product is other.product
        return same and not disjoint(self.at, self.axes, other.at, other.axes)


@dataclass(frozen=True, eq=False)
class Epilogue:
    stores: tuple[Store, ...]
    groups: Groups
    ends: tuple[Size, Size, Size]
    """The true extent of each group. Its axes overshoot that if a last block is short."""

    @property
    def n(self) -> Axes:
        return self.groups[2]

    @property
    def is_padded(self) -> bool:
        return self.ends != tuple(map(extent_of, self.groups))

    @cached_property
    def body(self) -> list[Value]:
        return reachable(self.stores)

    @cached_property
    def accumulators(self) -> list[Accumulator]:
        return [value for value in self.body if isinstance(value, Accumulator)]

    @property
    def columns(self) -> list[Size]:
        return list(dict.fromkeys(read.column for read in self.accumulators))

    @property
    def skips_columns(self) -> bool:
        """Whether its columns are unevenly spaced, like a part of each head. B would be copied."""

        def is_even(column: Size) -> bool:
            step = sizes.coefficient(column, self.n[-1].name)
            return not sizes.symbols(column - step * position(self.n)) & names_of(self.n)

        return bool(self.n) and not all(map(is_even, self.columns))

    @cached_property
    def footprints(self) -> list[Footprint]:
        """What each accumulator covers of its product, up to the true ends."""
        axes: list[Axis] = []
        flat: dict[str, Size] = {}
        for group, end in zip(self.groups, self.ends, strict=True):
            if end == extent_of(group):
                axes += group
            else:
                axes.append(Axis(group[-1].name, end))
                flat |= {axis.name: 0 for axis in group[:-1]}
        return [
            Footprint(read.product, tuple(sizes.substitute(i, flat) for i in read.index), (*axes,))
            for read in self.accumulators
        ]

    def overlaps(self, other: Epilogue) -> bool:
        return any(a.overlaps(b) for a in self.footprints for b in other.footprints)


def _directions(reads: Iterable[Accumulator], axes: Axes) -> list[dict[Axis, Size]]:
    """For the batch, M and N: the axes that move along each, with their steps."""
    found: list[dict[Axis, Size]] = [{}, {}, {}]
    for read in reads:
        for moves, coordinate in zip(found, read.coordinates, strict=True):
            for axis, step in steps(coordinate, axes).items():
                moves.setdefault(axis, step)
    if sum(map(len, found)) != len(axes) or {a for moves in found for a in moves} != set(axes):
        raise Refusal(_MIXES_TILES)
    return found


def _along(moves: dict[Axis, Size], axes: Iterable[Axis]) -> Axes:
    """Those of `axes` that move in one direction, outermost first."""
    return tuple(steps(sizes.total(axis.symbol * step for axis, step in moves.items()), axes))


def _factored(
    own: Axes, blocks: dict[BlockReduce, frozenset[str]], reads: list[Accumulator]
) -> tuple[Groups, Renaming]:
    """The axes of the product of which `own` are a leading run, and each block a trailing one."""
    axes = tuple(dict.fromkeys((*own, *(axis for block in blocks for axis in block.over))))
    groups: list[Axes] = []
    renamings: list[Renaming] = []
    for letter, moves in zip(LETTERS, _directions(reads, axes), strict=True):
        spans: list[tuple[Size, Axes]] = [(1, _along(moves, own))]
        for block, free in blocks.items():
            if inside := _along(moves, block.over):
                spans.append((extent_of(axis for axis in moves if axis.name in free), inside))
        if (common := unify_spans(spans, letter)) is None:
            raise Refusal(_NOT_BLOCKS)
        groups.append(common[0])
        renamings += common[1]
    if (renaming := combined(renamings)) is None:
        raise Refusal(_NOT_BLOCKS)
    for block, free in blocks.items():
        kept = {new for name in free for new in renaming.get(name, ())}
        if any(new in kept or new in groups[0] for old in block.over for new in renaming[old.name]):
            raise Refusal(_NOT_BLOCKS)
    return (groups[0], groups[1], groups[2]), renaming


def _checked_groups(store: Store) -> Store:
    """`store` without its `InGroup` marks, each of which must be about the product's own row."""
    rows = {read.index[-2] for read in accumulators_in([store])}

    def rule(value: Value) -> Value:
        if isinstance(value, InGroup) and rows != {value.row}:
            raise Refusal("these are not the groups of the rows of this GEMM", value.groups)
        return value.value if isinstance(value, InGroup) else value

    return rebuild([store], rule)[0]


def last_bound(group: Axes, end: Size, store: Store) -> Size | None:
    """The mask that stops `store` at the true `end` of a group, unless it needs none."""
    moving = store.mentions.union(*(value.mentions for value in reachable(store.positions)))
    count = max((i for i, axis in enumerate(group, 1) if axis.name in moving), default=0)
    each = extent_of(group[count:])
    if not count or end == extent_of(group) or not isinstance(each, int):
        return None
    needed = sizes.blocks(end, each)
    return None if needed == extent_of(group[:count]) else needed - 1 - position(group[:count])


def _true_ends(store: Store, groups: Groups) -> tuple[Size, Size, Size]:
    """Where each group really ends. Nothing that is stored may depend on what lies beyond."""
    body = reachable([store])
    pads = [value for value in body if isinstance(value, Masked)]
    stated = {*store.access.mask, *(bound for pad in pads for bound in pad.bounds)}
    ends = [extent_of(group) for group in groups]
    if not stated:
        return ends[0], ends[1], ends[2]

    exact, every = set(), names_of(axis for group in groups for axis in group)
    for number in (1, 2):
        for bound in sorted(stated, key=str):
            if groups[number] and not sizes.symbols(bound + position(groups[number])) & every:
                ends[number] = bound + position(groups[number]) + 1
                exact.add(bound)
                break
        first = groups[number][:1]
        each = extent_of(groups[number][1:])
        whole = isinstance(each, int) and sizes.blocks(ends[number], each) == extent_of(first)
        if ends[number] != extent_of(groups[number]) and not whole:
            raise Refusal(_PADS)
    masks = {last_bound(group, end, store) for group, end in zip(groups, ends, strict=True)}
    if set(store.access.mask) != masks - {None} or any(set(pad.bounds) != exact for pad in pads):
        raise Refusal(_PADS)

    # Beyond the end, what is read is junk. Padding must replace it before it is reduced or paired.
    junk: set[Value] = set()
    short = (group for group, end in zip(groups, ends, strict=True) if end != extent_of(group))
    padded = names_of(axis for group in short for axis in group)
    for value in body:
        tainted = any(operand in junk for operand in value.operands)
        if isinstance(value, Reduce) or (isinstance(value, BlockReduce) and tainted):
            raise Refusal(_PADS)
        if isinstance(value, Unpair):
            group = next(group for group in groups if value.axis in group)
            pair = extent_of(group[group.index(value.axis) :])
            if sizes.divide(ends[groups.index(group)], pair) is None:
                raise Refusal(_PADS)
        read = isinstance(value, Accumulator | Load) and bool(value.mentions & padded)
        if (read or tainted) and not isinstance(value, Masked):
            junk.add(value)
    return ends[0], ends[1], ends[2]


def _row_as_a_block(epilogue: Epilogue) -> Epilogue:
    """A GEMM's blocks are a power of two wide, so N is padded to one if a block covers it.

    An attention's tile is as wide as its head, whatever that is.
    """
    n, end = epilogue.n, epilogue.ends[2]
    if len(n) > 1 or epilogue.is_padded or not isinstance(end, int) or end.bit_count() == 1:
        return epilogue
    covered = any(isinstance(x, BlockReduce) and x.over == n for x in epilogue.body)
    if not covered or isinstance(epilogue.accumulators[0].dot, Attention):
        return epilogue
    longer, inside = (Axis(n[0].name, 1 << end.bit_length()),), (end - 1 - position(n),)

    def rule(value: Value) -> Value:
        if isinstance(value, BlockReduce) and value.over == n:
            term = Masked(value.term, inside, identity(value.kind, value.dtype))
            return replace(value, over=longer, term=term)
        return value

    stores = tuple(with_mask(store, longer, end) for store in rebuild(epilogue.stores, rule))
    return Epilogue(stores, (*epilogue.groups[:2], longer), epilogue.ends)


def epilogue_of(statement: Statement, crosses_tiles: bool) -> Epilogue:
    """`crosses_tiles` says that the stored value is a reduction which each tile only adds to."""
    total = statement.store.value
    across = total.over if crosses_tiles and isinstance(total, Reduce) else ()

    def rule(value: Value) -> Value:
        if isinstance(value, Reduce) and value.over != across:
            return BlockReduce(value.kind, value.over, value.term)
        return value

    (store,) = rebuild([_checked_groups(statement.store)], rule)
    body, own = reachable([store]), (*statement.axes, *across)
    free = free_symbols(body)
    blocks = {value: free[value] for value in body if isinstance(value, BlockReduce)}
    groups, renaming = _factored(own, blocks, accumulators_in([store]))
    if across and sum(len(renaming[axis.name]) for axis in own) < sum(map(len, groups)):
        raise PartialsRefusal("it reduces one value of each block, and not every element")

    (store,) = renamed([store], renaming)
    if len(accumulators_in([store])) > _MOST_ACCUMULATORS:
        raise Refusal(f"its user combines more than {_MOST_ACCUMULATORS} of its columns")
    if blocks:
        (store,) = with_neighbours_shared((store,), groups[2])
    for read in accumulators_in([store]):
        moving = (set(steps(at, group)) for at, group in zip(read.coordinates, groups, strict=True))
        if list(moving) != list(map(set, groups)):
            raise Refusal(_MIXES_TILES)
    return _row_as_a_block(Epilogue((store,), groups, _true_ends(store, groups)))


def with_mask(store: Store, group: Axes, end: Size) -> Store:
    bound = last_bound(group, end, store)
    mask = store.access.mask if bound is None else (*store.access.mask, bound)
    return replace(store, access=replace(store.access, mask=mask))
