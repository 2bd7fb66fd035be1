"""Reading at indices that are tensors: `x[:, ids]`, `index_select` and `gather`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusewright.frontend import build
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.arithmetic import compute
from fusewright.frontend.custom_gradients import Edge, is_training, with_edges, with_gradient_of
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import BF16, F16, F32, I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS, identity
from fusewright.ir.sizes import Size

_MOST_COMPUTED_AGAIN = 64


def number(solver: Solver, size: Size) -> Node | int:
    size = solver.resolve(size)
    return size if isinstance(size, int) else build.size_node(size)


def _in_range(solver: Solver, index: Node, count: Size) -> Node:
    """A negative index counts from the end. A kernel cannot raise, so others take the nearest."""
    make = functools.partial(compute, solver)
    index = build.row_index(index, "The index")
    if not solver.at_most(1, count):
        raise FusewrightError("The table has no rows to gather. Pass one with at least a row.")
    if index.op == "group_of_row" and solver.unify(index.operand.shape[0] - 1, count):
        return index
    index = make("add", index, make("mul", make("lt", index, 0), number(solver, count)))
    return make("min", make("max", index, 0), number(solver, count - 1))


def _through_inverse(solver: Solver, found: Node, index: Node) -> Node:
    """A gather by `p` or by `p // k`, for a permutation `p`, has a gather for its gradient."""
    table, repeats, active = found.operands[0], 1, ACTIVE.get()
    if index.op == "floordiv" and (divisor := folded(index.operands[1])).op == "const":
        index, repeats = index.operands[0], divisor.attrs["value"]
    inverse, count = active and active.inverses.get(index), sizes.product(index.shape)
    if not isinstance(inverse, Node) or not solver.unify(table.shape[0] * repeats, count):
        return found

    def backward(g: Node) -> Node:
        rows = build.reshape(solver, g, (count, *table.shape[1:]))
        readers = build.reshape(solver, inverse, (table.shape[0], repeats))
        return build.reduce("sum", build.gather(rows, readers), [1])

    return with_edges(found, Edge(table, backward))


def _advanced(solver: Solver, table: Node, indices: Mapping[int, Node]) -> Node:
    """The indices broadcast together. Their axes replace adjacent ones, and otherwise go first."""
    axes = sorted(indices)
    table = build.moved(table, axes, 0)
    counts, rest = table.shape[: len(axes)], table.shape[len(axes) :]
    to = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    for index in indices.values():
        if rest[to:] and index.shape:
            solver.counts_rows(index.shape[-1])
    flat = _in_range(solver, indices[axes[0]], counts[0])
    for axis, count in zip(axes[1:], counts[1:], strict=True):
        start = compute(solver, "mul", build.cast(flat, I64), number(solver, count))
        flat = compute(solver, "add", start, _in_range(solver, indices[axis], count))
    if axes[1:]:
        table = build.reshape(solver, table, (sizes.product(counts), *rest))
    found = build.gather(table, flat)
    if is_training() and not axes[1:]:
        found = _through_inverse(solver, found, indices[axes[0]])
    return build.moved(found, range(len(flat.shape)), to)


def _is_every_row(solver: Solver, table: Node, rows: Node, columns: Node) -> bool:
    """Whether this is `table[arange(len(table)), columns]`, which needs no flat copy of `table`."""
    if rows.op != "iota" or len(columns.shape) != 1:
        return False
    return all(solver.unify(index.shape[0], table.shape[0]) for index in (rows, columns))


def indexed(solver: Solver, table: Node, indices: Mapping[int, Node]) -> Node:
    """`table[...]`, with an index for some axes. One that has no axes acts as an integer does."""
    others: dict[int, Node] = {}
    for number, (axis, index) in enumerate(sorted(indices.items())):
        axis -= number - len(others)
        if index.shape:
            others[axis] = index
        else:
            table = _advanced(solver, table, {axis: index})
    if len(others) == len(table.shape) == 2 and _is_every_row(solver, table, *others.values()):
        column = build.reshape(solver, others[1], (table.shape[0], 1))
        return build.reshape(solver, elements(solver, table, 1, column), table.shape[:1])
    return _advanced(solver, table, others) if others else table


def slices(solver: Solver, table: Node, dim: int, index: Node) -> Node:
    """`torch.index_select`."""
    if len(index.shape) > 1:
        raise FusewrightError(
            f"`index_select` takes a vector, and got {build.describe(solver, index.shape)}. "
            "Flatten the index, or write `x[:, index]`."
        )
    vector = index if index.shape else build.reshape(solver, index, [1])
    return _advanced(solver, table, {build.axis_of(dim, len(table.shape)): vector})


def axis_of_both(solver: Solver, table: Node, dim: int, index: Node) -> int:
    if len(index.shape) != len(table.shape):
        raise FusewrightError(
            f"The index has shape {build.describe(solver, index.shape)}, and needs as many axes as "
            f"{build.describe(solver, table.shape)}. Add one, as in `index[:, None]`."
        )
    return build.axis_of(dim, len(table.shape))


def cut_to(
    solver: Solver, x: Node, index: Node, whole: int | None, advice: str = "Shorten the index."
) -> Node:
    """The part of `x` that is as long as `index` along every axis but `whole`."""
    for axis, (size, used) in enumerate(zip(x.shape, index.shape, strict=True)):
        if axis == whole or solver.unify(size, used):
            continue
        if not solver.at_most(used, size):
            raise FusewrightError(
                f"Axis {axis} is {solver.hint(used)} in the index, and only {solver.hint(size)} "
                f"in the tensor. {advice}"
            )
        x = build.narrow(x, axis, 0, used)
    return x


def _is_computed(x: Node) -> bool:
    """Whether each element is computed for itself: it is no argument's, and is not repeated."""
    while x.op in VIEWS and x.op != "broadcast":
        x = x.operand
    return x.op not in ("input", "broadcast")


def along(table: Node, axis: int, index: Node) -> Node:
    """`torch.gather`, for an index that is in range and is as long as `table` on the other axes."""
    last = len(table.shape) - 1
    operands = [build.moved(each, [axis], last) for each in (table, index)]
    attrs = {"batch": last} if last else {}
    gathered = build.node("gather", operands, table.dtype, operands[1].shape, **attrs)
    return build.moved(gathered, [last], axis)


def _picked(solver: Solver, table: Node, axis: int, index: Node) -> Node:
    """One element along `axis`, as the maximum of a row in which all the others are -inf.

    A gather needs its table in memory. This does not, so a target's logit needs no stored logits.
    """
    hit = compute(solver, "eq", build.positions(solver, table, [axis]), index)
    terms = compute(solver, "select", hit, table, identity("max", F32))
    picked = build.cast(build.reduce("max", terms, [axis]), table.dtype)
    picked = build.reshape(solver, picked, index.shape)
    return with_gradient_of(picked, lambda: along(table, axis, index))


def _to_compute_again(solver: Solver, table: Node, most: int) -> list[Node]:
    """The elementwise ops that end in `table`, if they had better run on what is gathered.

    That saves storing the table, provided that nothing else as large must be stored in its place.
    """

    def operands(x: Node) -> Sequence[Node]:
        return x.operands if x.op in POINTWISE else ()

    def count(x: Node) -> int:
        return solver.hint(sizes.product(x.shape))

    nodes = list(postorder([table], operands))
    large = (x for x in nodes if not operands(x) and count(x) == count(table))
    if len(nodes) <= most and not any(map(_is_computed, large)):
        return list(filter(operands, nodes))
    return [table] if table.op == "cast" and table.dtype == table.operand.dtype.wide else []


def computed_after(solver: Solver, table: Node, gather: Callable[[Node], Node], most: int) -> Node:
    """`gather(table)`, up to a broadcast. Elementwise work on at most so many values comes last."""
    found: dict[Node, Node] = {}

    def at_index(x: Node) -> Node:
        if x not in found and x.op != "const":
            found[x] = gather(x if x is table else build.stretch(solver, x, table.shape))
        return found.get(x, x)

    for x in _to_compute_again(solver, table, most):
        operands = tuple(map(at_index, x.operands))
        shape = build.broadcast_shape(solver, [each.shape for each in operands])
        found[x] = replace(x, operands=operands, shape=shape)
    return at_index(table)


def _gathered(solver: Solver, table: Node, axis: int, index: Node) -> Node:
    gather = functools.partial(along, axis=axis, index=index)
    if solver.hint(index.shape[axis]) > solver.hint(table.shape[axis]):
        return gather(table)
    gathered = computed_after(solver, table, gather, _MOST_COMPUTED_AGAIN)
    return build.stretch(solver, gathered, index.shape)


def elements(solver: Solver, table: Node, dim: int, index: Node) -> Node:
    """`torch.gather`. Along the other axes, the index may be shorter than the table."""
    axis = axis_of_both(solver, table, dim, index)
    advice = "Shorten the index, or use `take_along_dim`, which broadcasts."
    table = cut_to(solver, table, index, axis, advice)
    index = _in_range(solver, index, table.shape[axis])
    single = solver.resolve(index.shape[axis]) == 1
    if single and table.dtype in (F32, BF16, F16) and _is_computed(table):
        return _picked(solver, table, axis, index)
    return _gathered(solver, table, axis, index)


def broadcast_elements(solver: Solver, table: Node, dim: int | None, index: Node) -> Node:
    """`torch.take_along_dim`. The other axes broadcast, and without `dim` both are flattened."""
    if dim is None:
        table, index = (build.reshape(solver, x, [sizes.product(x.shape)]) for x in (table, index))
        return elements(solver, table, 0, index)
    axis = axis_of_both(solver, table, dim, index)
    others = [(*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in (table, index)]
    joint = build.broadcast_shape(solver, others)

    def stretched(x: Node) -> Node:
        shape = (*joint[:axis], x.shape[axis], *joint[axis + 1 :])
        same = list(map(solver.resolve, shape)) == list(map(solver.resolve, x.shape))
        return x if same else build.stretch(solver, x, shape)

    return elements(solver, stretched(table), axis, stretched(index))
