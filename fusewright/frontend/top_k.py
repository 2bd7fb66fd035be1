"""The k best elements along an axis.

The k best elements lie in the k blocks whose own best elements are the best. So a long row is read
once for the best of each block, and then the search narrows to ever smaller blocks within the k
that are left. Each step chooses among a short row of candidates. For a small k it does so in k
rounds of a reduction, and otherwise by counting the candidates that come before each one.
"""

from __future__ import annotations

import functools
import math

from fusewright.frontend import build, gathers, selection
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32, I32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size

LARGEST_K = 64
_LONGEST_AXIS = 1 << 31
"""The lower half of a key holds the position and one more bit."""
_MOST_ROUNDS = 16
"""Rounds need only one kernel, but its code grows with k."""
_MOST_HELD, _MOST_IN_ALL_ROUNDS = 2048, 16384
"""Candidates that rounds keep in registers, and that the k rounds of one kernel visit in all."""
_MOST_COUNTED = 512
"""Candidates of which every pair is compared."""


class _Search:
    """A search along the last axis. An int64 does not fit a key, so it is always counted."""

    def __init__(self, solver: Solver, x: Node, k: int, largest: bool) -> None:
        self.solver, self.x, self.k, self.largest = solver, x, k, largest
        self.make = functools.partial(compute, solver)
        self.outer, self.length, self.axis = x.shape[:-1], x.shape[-1], len(x.shape) - 1
        self.in_rounds = k <= _MOST_ROUNDS and x.dtype != I64

    def _shaped(self, x: Node, *inner: Size) -> Node:
        return build.reshape(self.solver, x, (*self.outer, *inner))

    # The best of a short row of candidates

    def _keys(self, x: Node, positions: Node, largest: bool) -> Node:
        """Distinct integers, the least for the best. NaN is the largest value, as in PyTorch."""
        ranks = selection.rank(self.solver, "max", x)
        lower = self.make("shl", positions, 1)
        if x.dtype == F32:
            # A rank does not tell the two zeros apart, so the key's last bit is the sign.
            lower = self.make("bitor", lower, self.make("lt", build.bitcast(x, I32), 0))
        return selection.key(self.solver, ranks if largest else self.make("invert", ranks), lower)

    def _decoded(self, keys: Node, floats: bool, largest: bool) -> tuple[Node, Node]:
        make = self.make
        ranks, lower = selection.halves(self.solver, keys)
        ranks = ranks if largest else make("invert", ranks)
        if floats:
            sign = make("shl", build.cast(lower, I32), 31)
            values = build.bitcast(make("bitor", make("abs", ranks), sign), F32)
        else:
            values = make("invert", ranks)
        return values, make("shr", lower, 1)

    def _by_rounds(self, keys: Node) -> Node:
        """Each round takes the least key that is above the one before."""
        found, left = list[Node](), keys
        for _ in range(self.k):
            found.append(build.reduce_keeping(self.solver, "min", left, [self.axis]))
            left = self.make("select", self.make("lt", found[-1], keys), keys, identity("min", I64))
        return build.concat(self.solver, found, self.axis)

    def _pairs(self, x: Node) -> tuple[Node, Node]:
        """Views that broadcast to all pairs: the other candidate, and the one to be placed."""
        *outer, count = x.shape
        others, own = (*outer, count, 1), (*outer, 1, count)
        return build.reshape(self.solver, x, others), build.reshape(self.solver, x, own)

    def _in_order(self, precedes: Node, values: Node, positions: Node) -> tuple[Node, Node]:
        """Scatter each candidate to its place, which is the number of those that precede it."""
        make, solver = self.make, self.solver
        # These counts are exact in fp32, whose sums are cheaper than those of int64.
        place = build.cast(build.reduce("sum", build.cast(precedes, F32), [self.axis]), I32)
        start = make("mul", build.positions(solver, values, range(self.axis)), self.k)
        index = make("select", make("lt", place, self.k), make("add", start, place), -1)

        def scattered(x: Node) -> Node:
            operands = index, build.stretch(solver, x, index.shape)
            flat = build.node("scatter", operands, x.dtype, [sizes.product(self.outer) * self.k])
            return self._shaped(flat, self.k)

        return scattered(values), scattered(positions)

    def _best(self, x: Node, positions: Node, largest: bool) -> tuple[Node, Node]:
        make = self.make
        if x.dtype == I64:
            other, own = self._pairs(x)
            better = make("lt", own, other) if largest else make("lt", other, own)
            tied = make("bitand", make("eq", other, own), make("lt", *self._pairs(positions)))
            return self._in_order(make("bitor", better, tied), x, positions)
        keys, floats = self._keys(x, positions, largest), x.dtype == F32
        if self.in_rounds:
            return self._decoded(self._by_rounds(keys), floats, largest)
        return self._in_order(make("lt", *self._pairs(keys)), *self._decoded(keys, floats, largest))

    # Narrowing a long row

    def _block_sizes(self) -> list[int]:
        """Falling powers of two: as few as keep every step short, with like work in each step."""
        most = min(_MOST_HELD, _MOST_IN_ALL_ROUNDS // self.k) if self.in_rounds else _MOST_COUNTED
        if (self.in_rounds and self.k == 1) or self.solver.at_most(self.length, most):
            return []
        needed = 1
        while not self.solver.at_most(self.length, most << needed):
            needed += 1
        most_in_step = (most // self.k).bit_length() - 1
        steps = sizes.ceil_div(needed, most_in_step)
        even = int((needed + math.log2(most / self.k)) * steps / (steps + 1))
        bits = min(max(needed, even), steps * most_in_step)
        return [1 << sizes.ceil_div(bits * step, steps) for step in range(steps, 0, -1)]

    def _or_worst(self, inside: Node, x: Node) -> Node:
        """Beyond the row's end is the worst value. It loses ties too, as it comes last."""
        least, greatest = x.dtype.extremes
        worst = least if self.largest else math.nan if x.dtype == F32 else greatest
        return self.make("select", inside, x, worst)

    def _all_blocks(self, size: int) -> Node:
        x, count = self.x, sizes.blocks(self.solver.resolve(self.length), size)
        if count * size != self.solver.resolve(self.length):
            every = build.stretch(self.solver, build.constant(True), (self.length,))
            inside = build.node("pad", [every], every.dtype, [count * size])
            x = self._or_worst(inside, build.node("pad", [x], x.dtype, (*self.outer, count * size)))
        return self._shaped(x, count, size)

    def _parts(self, blocks: Node, count: int) -> Node:
        """The numbers of the `count` equal parts of each of these blocks."""
        first = self.make("mul", self._shaped(blocks, blocks.shape[-1], 1), count)
        parts = self.make("add", first, build.node("iota", (), I64, [count]))
        return self._shaped(parts, blocks.shape[-1] * count)

    def _at(self, positions: Node) -> Node:
        found = gathers.elements(self.solver, self.x, -1, positions)
        inside = self.make("lt", positions, gathers.number(self.solver, self.length))
        return self._or_worst(inside, found)

    def _best_blocks(self, blocks: Node, numbers: Node) -> Node:
        if not self.largest:
            # A minimum would take a NaN, which is the worst here. These scores fall as values rise.
            floats = blocks.dtype == F32
            flip = functools.partial(selection.rank, self.solver, "max")
            blocks = flip(blocks) if floats else self.make("invert", blocks)
        return self._best(build.reduce("max", blocks, [self.axis + 1]), numbers, True)[1]

    def result(self) -> tuple[Node, Node]:
        block_sizes = self._block_sizes()
        if not block_sizes:
            positions = build.positions(self.solver, self.x, [self.axis])
            return self._best(self.x, positions, self.largest)
        size, *smaller_sizes = block_sizes
        blocks = self._all_blocks(size)
        chosen = self._best_blocks(blocks, build.node("iota", (), I64, [blocks.shape[-2]]))
        for smaller in smaller_sizes:
            numbers, size = self._parts(chosen, size // smaller), smaller
            blocks = self._shaped(self._at(self._parts(numbers, size)), numbers.shape[-1], size)
            chosen = self._best_blocks(blocks, numbers)
        positions = self._parts(chosen, size)
        return self._best(self._at(positions), positions, self.largest)


def top_k(solver: Solver, x: Node, k: object, dim: int, largest: bool) -> tuple[Node, Node]:
    """The values and their positions, the best first. A tie goes to the lowest position."""
    axis = build.axis_of(dim, len(x.shape))
    if not isinstance(k, int) or not 0 <= k <= LARGEST_K:
        raise FusewrightError(
            f"`topk` takes a constant k from 0 to {LARGEST_K}, and got {k!r}. For a k of each "
            "row's own, take the largest and mask the rest."
        )
    length = x.shape[axis]
    if not solver.at_most(k, length) or not solver.at_most(length, _LONGEST_AXIS):
        raise FusewrightError(
            f"Axis {axis} has {solver.hint(length)} elements, and `topk({k})` needs from {k} to "
            f"2^31. Use a smaller k, or another axis."
        )
    x = build.cast(x, build.common_type([x.dtype, I32]))
    if k == 0:
        nothing = build.narrow(x, axis, 0, 0)
        return nothing, build.cast(nothing, I64)
    last = len(x.shape) - 1
    values, positions = _Search(solver, build.moved(x, [axis], last), k, largest).result()
    return build.moved(values, [last], axis), build.moved(positions, [last], axis)
