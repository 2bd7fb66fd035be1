"""`sort_by_group`, which puts the rows of each group together for `grouped_matmul`.

An id's place is the number of smaller ids, plus the number of equal ones before it. One kernel
counts how many ids of each block are below each group. A second adds up those counts for each id,
and the ties in its own block. More ids or groups than that suits go to the merge sort of `sorting`.
"""

from __future__ import annotations

import functools

from fusewright.frontend import build
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.dims import Dim
from fusewright.frontend.misuse import checks_arguments
from fusewright.frontend.solver import Solver
from fusewright.frontend.sorting import SortedIds, from_end, numbers, placed
from fusewright.frontend.tensor import Tensor, unwrap
from fusewright.ir import sizes
from fusewright.ir.dtypes import I32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node

_BLOCKS = 256, 512, 1024
"""The most ids in a block. There are no more blocks than that, so one loop runs over both."""
_MOST_GROUPS, _WIDEST_ROW = 1024, 64


def _total(terms: Node) -> Node:
    """The sum along the last axis, in int32."""
    *kept, _ = terms.shape
    return build.node("reduce", [build.cast(terms, I32)], I32, kept, kind="sum", axes=(len(kept),))


def _as_rows(solver: Solver, ids: Node) -> Node:
    """`ids` with one leading axis. A short last axis stays, since a flat view may need a copy."""
    if ids.shape[1:]:
        solver.prefer_fixed(ids.shape[-1])
        if isinstance(width := solver.resolve(ids.shape[-1]), int) and width <= _WIDEST_ROW:
            return build.reshape(solver, ids, (sizes.product(ids.shape[:-1]), width))
    return build.reshape(solver, ids, [sizes.product(ids.shape)])


def _by_counting(solver: Solver, ids: Node, groups: int, height: int) -> tuple[Node, Node, Node]:
    """A block is `height` rows of `ids`."""
    make, shaped = functools.partial(compute, solver), functools.partial(build.reshape, solver)
    rows, *row_shape = map(solver.resolve, ids.shape)
    width = solver.specialise(sizes.product(row_shape))
    length = height * width

    def keys_of(blocks: sizes.Size) -> Node:
        shape = (blocks * height, *row_shape)
        padded = build.node("pad", [from_end(solver, ids, groups)], I32, shape)
        return make("add", shaped(padded, (blocks, length)), groups)

    bounds = shaped(numbers(groups + 2), (groups + 2, 1, 1))
    below = _total(make("lt", keys_of(sizes.blocks(rows, height)), bounds))

    # A group's offset is the place that its id would have before all others. Rows of padding ask
    # for those places, so that the offsets need no kernel of their own.
    blocks = sizes.blocks(rows + sizes.ceil_div(groups + 1, width), height)
    keys, position = keys_of(blocks), shaped(numbers(blocks * length), (blocks, length))
    group = make("sub", position, build.cast(build.size_node(rows * width), I32))
    is_id = make("lt", group, 0)
    own = make("select", is_id, keys, make("min", group, groups))
    before = shaped(make("select", is_id, position, 0), (blocks, length, 1))

    earlier = make("le", make("mul", make("add", numbers(length), 1), length), before)
    up_to_own, below_own = (
        build.node("pad", [build.gather(below, bound)], I32, (blocks, length, length))
        for bound in (make("add", own, 1), own)
    )
    equal = make("eq", shaped(keys, (blocks, 1, length)), shaped(own, (blocks, length, 1)))
    ties = make("bitand", equal, make("lt", shaped(position, (blocks, 1, length)), before))
    place = _total(make("add", make("select", earlier, up_to_own, below_own), ties))

    row = numbers(blocks * height)
    row = make("select", make("lt", row, build.size_node(rows)), row, -1)
    return (
        placed(build.cast(position, I64), make("select", is_id, place, -1), [rows * width]),
        placed(build.cast(shaped(place, (*row.shape, *row_shape)), I64), row, ids.shape),
        placed(place, make("select", make("eq", own, group), own, -1), [groups + 1]),
    )


def _sorted(solver: Solver, ids: Node, groups: int) -> tuple[Node, Node, Node]:
    count = sizes.product(ids.shape)
    flat = build.reshape(solver, ids, [count])
    if not solver.at_most(1, count):
        nothing = build.cast(flat, I64)
        return nothing, nothing, build.stretch(solver, build.constant(0), (groups + 1,))
    if groups <= _MOST_GROUPS:
        rows = _as_rows(solver, ids)
        width = solver.hint(sizes.product(rows.shape[1:]))
        for height in (block // width for block in _BLOCKS):
            if solver.at_most(count, (height * width) ** 2):
                return _by_counting(solver, rows, groups, height)
    merged, places = SortedIds(solver, flat, groups), numbers(count)
    _, order = merged.at(places)
    return build.cast(order, I64), placed(build.cast(places, I64), order), merged.offsets()


@checks_arguments
def sort_by_group(ids: Tensor, groups: int | Dim) -> tuple[Tensor, Tensor, Tensor]:
    """`order`, `place` and `offsets`. Ids outside `[0, groups)` sort last, and are in no group.

    `order` is the stable argsort of `ids.flatten()`. `place` has the shape of `ids`, and is the
    inverse of `order`. `offsets` is what `grouped_matmul` takes for rows in that order.
    """
    if not isinstance(groups, int | Dim) or isinstance(groups, bool) or groups < 1:
        raise FusewrightError(f"`groups` is {groups!r}. Give the number of groups, 1 or more.")
    solver, (given,) = unwrap(ids)
    if given.dtype.kind != "int":
        raise FusewrightError(f"`ids` is {given.dtype.torch_name}. Give a tensor of integers.")
    if given.shape:
        solver.counts_rows(given.shape[0])
    order, place, offsets = _sorted(solver, build.cast(given, given.dtype.wide), int(groups))
    place = build.reshape(solver, place, given.shape)
    if active := ACTIVE.get():
        active.inverses |= {order: place, place: order}
    return Tensor(solver, order), Tensor(solver, place), Tensor(solver, offsets)
