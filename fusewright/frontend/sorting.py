"""A stable sort of small integers, made of reductions, gathers and scatters.

Each id becomes a key with its position in the lower half, so no two keys are equal. A key's place
is then the number of keys below it. Short runs count that directly. Sorted runs are merged, many at
once, by a binary search in each. The work does not depend on the values of the ids.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusewright.frontend import build, selection
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.dtypes import I32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size

_RUN, _WAYS = 1024, 64
_LONGEST = 1 << 30
"""Ids and places are int32."""


def numbers(count: Size) -> Node:
    """0, 1, 2 and so on, in the type of a place."""
    return build.cast(build.node("iota", (), I64, [count]), I32)


def _capacity(solver: Solver, count: Size) -> int:
    """A power of two that is at least `count`. A symbolic count keeps it over a wide range."""
    if isinstance(count, int):
        return 1 << (count - 1).bit_length()
    capacity = _RUN * _WAYS
    while not solver.at_most(count, capacity):
        capacity *= _WAYS
    return min(capacity, _LONGEST)


def _count_below(solver: Solver, keys: Node, bound: Node, start: Node | int, length: int) -> Node:
    """How many keys are below `bound`, of those that exist among the sorted `length` from `start`.

    `length` is a power of two.
    """
    make = functools.partial(compute, solver)
    last = build.cast(build.size_node(keys.shape[0] - 1), I32)
    at = make("sub", start, 1)
    for step in (*(length >> shift for shift in range(1, length.bit_length())), 1):
        probe = make("min", make("add", at, step), last)
        at = make("select", make("lt", build.gather(keys, probe), bound), probe, at)
    return make("max", make("sub", make("add", at, 1), start), 0)


def placed(values: Node, places: Node, shape: Sequence[Size] = ()) -> Node:
    """Each value at its place, or left out if that is negative. By default all have a place."""
    shape = shape or [sizes.product(values.shape)]
    return build.node("scatter", [places, values], values.dtype, shape)


def from_end(solver: Solver, ids: Node, groups: Node | int) -> Node:
    """`id - groups` in int32. Ids outside `[0, groups)` give 0, and sort last with any padding."""
    make = functools.partial(compute, solver)
    shifted = make("select", make("lt", ids, 0), 0, make("sub", ids, groups))
    return build.cast(make("min", shifted, 0), I32)


def _in_sorted_runs(solver: Solver, ids: Node, length: int) -> Node:
    """The keys of `ids`, padded with zeros to runs of `length`, with each run in order."""
    make = functools.partial(compute, solver)
    count = sizes.blocks(solver.resolve(ids.shape[0]), length)
    runs = build.reshape(solver, build.node("pad", [ids], I32, [count * length]), (count, length))
    own = build.reshape(solver, runs, (count, length, 1))
    other = build.reshape(solver, runs, (count, 1, length))
    down, across = (build.cast(build.positions(solver, own, [1]), I32), numbers(length))
    ranks = build.reduce("sum", make("lt", other, make("add", own, make("lt", across, down))), [2])
    starts = make("mul", build.positions(solver, runs, [0]), length)
    keys = selection.key(solver, runs, build.positions(solver, runs, [0, 1]))
    return placed(keys, make("add", starts, ranks))


def _merged(solver: Solver, keys: Node, length: int, ways: int) -> Node:
    """`keys`, with every `ways` sorted runs of `length` made into one."""
    make = functools.partial(compute, solver)
    first = make("bitand", numbers(keys.shape[0]), -length * ways)
    own, start = (build.reshape(solver, x, (*x.shape, 1)) for x in (keys, first))
    starts = make("add", start, make("mul", numbers(ways), length))
    ranks = build.reduce("sum", _count_below(solver, keys, own, starts, length), [1])
    return placed(keys, make("add", first, ranks))


class SortedIds:
    """A vector of ids, not empty, in stable order. Ids outside `[0, groups)` count as `groups`."""

    def __init__(self, solver: Solver, ids: Node, groups: Size) -> None:
        self.count, self.groups = solver.resolve(ids.shape[0]), groups
        if not (solver.at_most(self.count, _LONGEST) and solver.at_most(groups, _LONGEST)):
            raise FusewrightError(
                f"This sorts {solver.hint(self.count):,} indices into {solver.hint(groups):,} "
                "groups, and the limit on both is 2^30. Call the function on parts of the tensors."
            )
        self.capacity = _capacity(solver, self.count)
        """A power of two that `count` does not exceed in any call of this trace."""
        self._solver, self._groups = solver, build.cast(build.size_node(groups), I32)

        length = min(_RUN, self.capacity)
        self._keys = _in_sorted_runs(solver, from_end(solver, ids, self._groups), length)
        while length < self.capacity:
            ways = min(_WAYS, self.capacity // length)
            self._keys, length = _merged(solver, self._keys, length, ways), length * ways

    def at(self, places: Node) -> tuple[Node, Node]:
        """The ids at these places of the sorted order, and the positions that they came from."""
        shifted, positions = selection.halves(self._solver, build.gather(self._keys, places))
        return compute(self._solver, "add", shifted, self._groups), build.cast(positions, I32)

    def offsets(self) -> Node:
        """The place at which each group starts, and then that at which the last one ends."""
        shifted = compute(self._solver, "sub", numbers(self.groups + 1), self._groups)
        bounds = selection.key(self._solver, shifted, build.constant(0))
        return _count_below(self._solver, self._keys, bounds, 0, self.capacity)
