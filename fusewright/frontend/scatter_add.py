"""`index_add` and `scatter_add` without atomics, so that equal calls give equal bits.

Sorting the index makes the rows for one destination a run. The sorted order is cut into blocks, and
a run's total is its rows in its last block, plus what it carries into that block. The carries are
running totals of the same kind, over one row for each block. So every sum has a fixed length,
however many rows share a destination.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusewright.frontend import build, gathers
from fusewright.frontend.arithmetic import compute, fits
from fusewright.frontend.custom_gradients import Edge, is_training, with_edges
from fusewright.frontend.solver import Solver
from fusewright.frontend.sorting import SortedIds, numbers
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32, I32
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size

_BLOCKS = 8, 8, 16, 64
"""The length of a block at each level. The last serves all later ones, which have few rows."""
_CHEAP = 10
"""A source that is made of this few values is computed where it is added, and is not stored."""


def _by_row(solver: Solver, values: Node, rows: Node) -> Node:
    """`values`, with axes of 1 so that they broadcast along the leading axes of `rows`."""
    return build.reshape(solver, values, (*values.shape, *[1] * len(rows.shape))[: len(rows.shape)])


def _running_totals(
    solver: Solver, order: SortedIds, rows: Node, ends: Node, level: int = 0, span: int = 1
) -> Node:
    """For each of the items `ends`, the total of its run up to and including it.

    Item i has the id at the sorted place `i * span`. At level 0 its row is the one that came with
    that id, and at later levels it is row i.
    """
    make = functools.partial(compute, solver)
    block = min(_BLOCKS[min(level, len(_BLOCKS) - 1)], order.capacity // span)

    def id_of(items: Node) -> Node:
        return order.at(make("mul", items, span))[0]

    def within_block(last: Node, wanted: Node) -> Node:
        """The total of the items with the id `wanted`, from the start of a block up to `last`."""
        last, wanted = (build.reshape(solver, x, (*x.shape, 1)) for x in (last, wanted))
        items = make("add", make("bitand", last, -block), numbers(block))
        nearest = make("max", make("min", items, last), 0)
        ids, origins = order.at(make("mul", nearest, span))
        counts = make("bitand", make("eq", items, nearest), make("eq", ids, wanted))
        # The other items all read row 0, which stays in the cache. So a row leaves memory once.
        at = make("select", counts, nearest if level else origins, 0)
        terms = gathers.computed_after(solver, rows, lambda x: build.gather(x, at), _CHEAP)
        terms = build.stretch(solver, terms, (*at.shape, *rows.shape[1:]))
        return build.reduce("sum", make("select", _by_row(solver, counts, terms), terms, 0), [1])

    own = within_block(ends, id_of(ends))
    if span * block == order.capacity:
        return own
    blocks = numbers(sizes.blocks(order.count, span * block))
    starts = make("mul", blocks, block)
    from_before = within_block(make("sub", starts, 1), id_of(starts))
    carries = _running_totals(solver, order, from_before, blocks, level + 1, span * block)
    carry = build.gather(carries, make("shr", ends, block.bit_length() - 1))
    continues = make("eq", id_of(make("bitand", ends, -block)), id_of(ends))
    return make("add", own, make("select", _by_row(solver, continues, own), carry, 0))


def _check_type(table: Node, added: Node) -> None:
    if not fits(build.common_type([added.dtype]), build.common_type([table.dtype])):
        raise FusewrightError(
            f"A tensor of {table.dtype.torch_name} cannot hold sums of {added.dtype.torch_name}. "
            "Cast one of them with `.to`."
        )


def _with_an_axis(solver: Solver, *nodes: Node) -> list[Node]:
    return [x if x.shape else build.reshape(solver, x, [1]) for x in nodes]


class IndexAdd:
    """`torch.index_add`, except that an index which is out of range adds nothing."""

    def __init__(
        self, solver: Solver, table: Node, dim: int, index: Node, source: Node, alpha: Node | None
    ) -> None:
        for added in filter(None, (source, alpha)):
            _check_type(table, added)
        if len(index.shape) > 1:
            raise FusewrightError(
                f"`index_add` takes a vector, and got {build.describe(solver, index.shape)}. "
                "Flatten the index, and the same axes of the source."
            )
        self._solver, self._shape, self._alpha = solver, table.shape, alpha
        table, index, source = _with_an_axis(solver, table, index, source)
        self._axis = axis = build.axis_of(dim, len(table.shape))
        needed = (*table.shape[:axis], *index.shape, *table.shape[axis + 1 :])
        if len(source.shape) != len(needed) or not all(map(solver.unify, source.shape, needed)):
            raise FusewrightError(
                f"The source has shape {build.describe(solver, source.shape)}. Give it the shape "
                f"{build.describe(solver, needed)}, with a slice along axis {axis} for each index."
            )
        solver.counts_rows(index.shape[0])
        self._table, self._rows = (build.moved(x, [axis], 0) for x in (table, source))
        self._index, empty = (
            build.row_index(index, "The index"),
            not solver.at_most(1, index.shape[0]),
        )
        self._order = None if empty else SortedIds(solver, self._index, table.shape[axis])

    def _has_few_ids(self, order: SortedIds) -> bool:
        """Whether in this call most slices of the table stay as they are."""
        return 2 * self._solver.hint(order.count) < self._solver.hint(self._table.shape[0])

    def _totals_at_each_place(self, order: SortedIds) -> Node:
        return _running_totals(self._solver, order, self._rows, numbers(order.count))

    def _added(self, old: Node, totals: Node) -> Node:
        if self._alpha:
            totals = compute(self._solver, "mul", totals, self._alpha)
        return compute(self._solver, "add", old, totals)

    def whole(self) -> Node:
        """The new tensor, in the type that the old one computes in."""
        solver, table, make = self._solver, self._table, functools.partial(compute, self._solver)
        if order := self._order:
            targets = numbers(table.shape[0])
            # This is a gather and not a slice, so that the search for each offset is done once.
            offsets = build.gather(order.offsets(), make("add", targets, 1))
            ends = make("max", make("sub", offsets, 1), 0)
            named = _by_row(solver, make("eq", order.at(ends)[0], targets), table)
            if self._has_few_ids(order):
                totals = build.gather(self._totals_at_each_place(order), ends)
            else:
                totals = _running_totals(solver, order, self._rows, ends)
            table = make("select", named, self._added(table, totals), table)
        table = with_edges(
            build.cast(table, build.common_type([self._table.dtype])), *self._edges()
        )
        return build.reshape(solver, build.moved(table, [0], self._axis), self._shape)

    def _edges(self) -> Iterator[Edge]:
        """Each row of the source has the cotangent of its destination, if it has one."""
        solver, make = self._solver, functools.partial(compute, self._solver)

        def of_rows(factor: Node | None, g: Node) -> Node:
            last = build.size_node(g.shape[0] - 1)
            nearest = make("max", make("min", self._index, last), 0)
            inside = _by_row(solver, make("eq", nearest, self._index), self._rows)
            share = make("select", inside, build.gather(g, nearest), 0)
            return make("mul", share, factor) if factor else share

        yield Edge(self._table, lambda g: g)
        if is_training() and solver.at_most(1, self._table.shape[0]):
            yield Edge(self._rows, functools.partial(of_rows, self._alpha))
            if self._alpha:
                yield Edge(self._alpha, functools.partial(of_rows, self._rows))

    def as_scatter(self) -> tuple[Node, Node] | None:
        """A write of only the slices that change, if in this call that moves less than `whole`."""
        solver, table, make = self._solver, self._table, functools.partial(compute, self._solver)
        order, length = self._order, table.shape[0]
        if not (order and self._has_few_ids(order) and solver.at_most(1, length)):
            return None
        places = numbers(order.count)
        last_place, last_row = (
            build.cast(build.size_node(n - 1), I32) for n in (order.count, length)
        )
        ids, following = (
            order.at(make("min", make("add", places, n), last_place))[0] for n in (0, 1)
        )
        ends_run = make("bitor", make("ne", ids, following), make("eq", places, last_place))
        targets = make("select", make("bitand", ends_run, make("le", ids, last_row)), ids, -1)
        old = build.gather(table, make("min", ids, last_row))
        new = self._added(old, self._totals_at_each_place(order))
        operands = targets, build.cast(build.cast(new, table.dtype.wide), table.dtype)
        return table, build.node("scatter", operands, table.dtype, table.shape)


def added_to_zeros(solver: Solver, length: Size, index: Node, rows: Node) -> Node:
    """`length` rows, each the sum of the `rows` whose index names it. The index has any shape."""
    count, row = sizes.product(index.shape), rows.shape[len(index.shape) :]
    index, rows = build.reshape(solver, index, [count]), build.reshape(solver, rows, (count, *row))
    return IndexAdd(solver, build.zeros(F32, (length, *row)), 0, index, rows, None).whole()


def scatter_add(solver: Solver, table: Node, dim: int, index: Node, source: Node) -> Node:
    """`torch.scatter_add`, as an `index_add` of slices if it can be, and otherwise of elements."""
    make, shape = functools.partial(compute, solver), table.shape
    table, index, source = _with_an_axis(solver, table, index, source)
    axis = gathers.axis_of_both(solver, table, dim, index)
    gathers.axis_of_both(solver, source, dim, index)
    source = gathers.cut_to(solver, source, index, None)
    covers = gathers.cut_to(solver, table, index, axis) is table

    vector, count = index.operand if index.op == "broadcast" else index, index.shape[axis]
    lengths = (*[1] * len(index.shape), *map(solver.resolve, vector.shape))[-len(index.shape) :]
    if covers and lengths[axis] == sizes.product(lengths) == solver.resolve(count):
        index = build.reshape(solver, vector, [count])
    else:
        index, flat = build.row_index(index, "The index"), build.constant(0)
        for other, size in enumerate(table.shape):
            at = index if other == axis else build.positions(solver, index, [other])
            flat = make("add", make("mul", flat, build.size_node(size)), at)
        below = make("lt", index, build.size_node(table.shape[axis]))
        flat = make("select", make("bitand", make("le", 0, index), below), flat, -1)
        vectors = (
            build.reshape(solver, x, [sizes.product(x.shape)]) for x in (table, flat, source)
        )
        (table, index, source), axis = vectors, 0
    return build.reshape(solver, IndexAdd(solver, table, axis, index, source, None).whole(), shape)
