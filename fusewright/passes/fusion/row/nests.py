"""Sort statements into loop nests, and decide what a row is in each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from fusewright.ir import sizes
from fusewright.ir.graph import Node, postorder
from fusewright.ir.kernels import Axes, Axis, Load, Value, extent_of, reachable
from fusewright.ir.sizes import Size
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.reader import Loop
from fusewright.passes.fusion.row.columns import Member, Nest
from fusewright.passes.fusion.statements import Masked, Statement

_LONGEST_BLOCK = 512
LONGEST_LONE_ROW = 1 << 16


class Nests:
    """Knows the loops under every value, so that statements which share code are walked once."""

    def __init__(self) -> None:
        self.loops: dict[Value, Loop] = {}
        """The loop of each reduction. Readers add to it."""
        self._under: dict[Value, tuple[tuple[Loop, ...], bool]] = {}

    def _loops_and_padding(self, root: Value) -> tuple[tuple[Loop, ...], bool]:
        for value in postorder([root], lambda v: () if v in self._under else v.operands):
            if value not in self._under:
                below = [self._under[operand] for operand in value.operands]
                own = [self.loops[value]] if value in self.loops else []
                loops = dict.fromkeys(itertools.chain(own, *(each for each, _ in below)))
                padded = isinstance(value, Masked) or any(each for _, each in below)
                self._under[value] = tuple(loops), padded
        return self._under[root]

    def of(self, statements: Iterable[Statement]) -> dict[Nest, list[Statement]]:
        alike: dict[tuple[Axes, tuple[Loop, ...], bool, Axes], list[Statement]] = {}
        for statement in statements:
            loops, padded = self._loops_and_padding(statement.store)
            overshoots = padded or bool(statement.store.access.mask)
            key = statement.axes, loops, overshoots, statement.across
            alike.setdefault(key, []).append(statement)
        return {Nest(tuple(s.store for s in some), *key): some for key, some in alike.items()}

    def reductions(self, stores: Sequence[Value], loops: Iterable[Loop]) -> list[Node]:
        """The graph's reductions that `stores` compute in any of `loops`."""
        wanted, body = set(loops), reachable(stores)
        return [self.loops[value].node for value in body if self.loops.get(value) in wanted]

    def members(self, nest: Nest) -> list[Member]:
        """The ways to divide a nest's axes into rows and columns, the best first."""
        axes, free = nest.axes, {loop: nest.free(loop) for loop in nest.loops}
        lone_row = not nest.across and (len(axes) <= 1 or _at_most(axes, LONGEST_LONE_ROW))
        # Every CTA repeats a reduction of everything, so that must be short: a vector at most.
        repeated = [loop for loop in free if not (free[loop] or lone_row or loop.over_a_vector)]
        if repeated:
            reason = "it reduces a whole tensor, which each CTA would have to repeat"
            raise Refusal(reason, *self.reductions(nest.stores, repeated))

        # The axes that reductions keep must be nested, as rows are outside blocks.
        chain = sorted(dict.fromkeys(kept for kept in free.values() if kept or lone_row), key=len)
        strays = [small for small, large in itertools.pairwise(chain) if not small < large]
        strays += [kept for kept in chain if axes and axes[-1] in kept and len(kept) < len(axes)]
        if strays:
            nodes = self.reductions(nest.stores, (loop for loop in free if free[loop] in strays))
            raise Refusal("its user's rows are not the rows that it reduces", *nodes)
        if nest.across:
            if not all(kept.issuperset(nest.across) for kept in chain):
                raise Refusal("it needs a reduction that is not within one of its rows")
            return [Member(nest, nest.across, axes[len(nest.across) :])]
        axes = tuple(sorted(axes, key=lambda axis: sum(axis not in kept for kept in chain)))
        splits = (
            _splits(axes, free, self._kept(nest, chain)) if chain else _elementwise_splits(nest)
        )
        return [Member(nest, axes[:split], axes[split:]) for split in dict.fromkeys(splits)]

    def _kept(self, nest: Nest, chain: Sequence[frozenset[Axis]]) -> int:
        """How many axes the rows have. Inner reductions are usually blocks of the outermost's row.

        The terms of one over a middle axis are too far apart for that. It gets rows of its own, and
        each of those repeats the outer reductions, such as the sum that normalises its weights.
        That is only cheap in loops that are unrolled, and no longer than its own.
        """
        inner = [loop for loop in nest.loops if nest.free(loop) == chain[-1]]
        if len(chain) == 1 or any(loop.along_last_axis for loop in inner):
            return len(chain[0])
        length = extent_of(inner[0].over)
        outer = (loop for loop in nest.loops if nest.free(loop) in chain[:-1])
        if long := [x for x in outer if sizes.symbols(length) or not _at_most(x.over, length)]:
            reason = "its user reduces a middle axis, and each of those rows would repeat it"
            raise Refusal(reason, *self.reductions(nest.stores, long))
        return len(chain[-1])


def _at_most(axes: Axes, most: Size) -> bool:
    return sizes.at_most(extent_of(axes), most)


def _elementwise_splits(nest: Nest) -> list[int]:
    """Any split is right. The best leaves the columns static, and otherwise as long as can be.

    The rows of a transpose include the axis along which its load is dense.
    """
    axes, outer = nest.axes, list(enumerate(nest.axes[:-1], 1))
    loads = (value.access for value in reachable(nest.stores) if isinstance(value, Load))
    strided = [x for x in loads if x.among(axes) == axes and x.stride(axes[-1:]) != 1]
    transposing = [count for x in strided for count, axis in outer if x.stride((axis,)) == 1]
    symbolic = [count for count, axis in outer if sizes.symbols(axis.extent)]
    return [max(transposing + symbolic, default=1 if outer else 0), *range(len(axes), 0, -1)]


def _splits(axes: Axes, free: Mapping[Loop, frozenset[object]], kept: int) -> list[int]:
    """Short reductions along the last axis may be blocks of a longer row, if there is one."""
    loops = [loop for loop in free if free[loop]]
    short = all(loop.along_last_axis and _at_most(loop.over, _LONGEST_BLOCK) for loop in loops)
    if kept <= 1 or not short:
        return [kept]
    return [kept - 1, kept] if isinstance(axes[kept - 1].extent, int) else [kept, kept - 1]
