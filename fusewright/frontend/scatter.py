"""`scatter_rows`: writing rows of an argument by index, as into a paged KV cache.

A kernel's scatter moves along one axis of its destination. Where the rows lie along several, as
pages and slots do, the argument's strides are pinned, and they turn the indices into one position.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from fusewright.frontend import build, strides
from fusewright.frontend.dims import dim
from fusewright.frontend.library import where
from fusewright.frontend.misuse import checks_arguments
from fusewright.frontend.mutation import Contents, Views, check_writable, joins_axes, viewed
from fusewright.frontend.solver import Priority, Solver
from fusewright.frontend.tensor import Operand, Tensor, unwrap
from fusewright.ir import sizes
from fusewright.ir.dtypes import I64
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size

_UNEVEN = (
    "The rows of this view of a cache are not evenly spaced, so no one number can name them. Pass "
    "the cache with an axis for pages and one for slots, and the index as `(page, slot)`."
)


def _pin_strides(contents: Contents, actual: Sequence[int]) -> Shape:
    """Pin each stride as a multiple of the extent inside it, so other sizes share the graph."""
    if contents.pinned_strides is None:
        solver, shape = contents.solver, contents.initial.shape
        hints = [solver.hint(size) for size in shape]
        plain = strides.is_contiguous(hints, tuple(actual))
        order = sorted(range(len(shape)), key=lambda axis: 0 if plain else -actual[axis])
        pinned: list[Size] = [0] * len(shape)
        extent: Size = 1
        for axis in reversed(order):
            if not plain and hints[axis] > 1:
                times, rest = divmod(actual[axis], max(solver.hint(extent), 1))
                if rest:
                    solver.specialise(extent, up_to=Priority.NAMED)
                extent = actual[axis] if rest else extent * times
            pinned[axis], extent = extent, extent * shape[axis]
        contents.pinned_strides = tuple(pinned)
    return contents.pinned_strides


def _located(solver: Solver, views: Views, pinned: Shape) -> tuple[Size, Shape]:
    """The offset and the strides of a view of an argument, in elements."""
    offset: Size = 0
    found = pinned
    for view in views:
        found = tuple(map(solver.resolve, found))
        starts = view.attrs.get("starts", ())
        offset += sizes.total(a * b for a, b in zip(starts, found, strict=False))
        if (further := strides.through(view, found, solver.resolve)) is None:
            # The strides of this call may allow it for these sizes alone.
            for size in (*view.operand.shape, *view.shape, *found):
                solver.specialise(size)
            further = strides.through(view, tuple(map(solver.resolve, found)), solver.resolve)
        if further is None:
            raise FusewrightError(_UNEVEN)
        found = further
    return offset, tuple(map(solver.resolve, found))


def _as_rows(dst: Tensor, indices: Sequence[Tensor]) -> tuple[Node, Tensor]:
    """`dst` with its indexed axes as one, and the position along that."""
    solver, contents, root = dst.solver, dst.contents, dst.place
    while root.parent:
        root = root.parent
    pinned = _pin_strides(contents, root.strides)
    offset, steps = _located(solver, dst.place.views, pinned)
    shape = tuple(map(solver.resolve, dst.place.node.shape))

    # The stride of an axis of size 1 does not matter, since its index is 0.
    moving = [axis for axis in range(len(indices)) if shape[axis] != 1]
    finest = min(map(solver.resolve, pinned), key=sizes.estimate)
    unit = sizes.common_factor(*(steps[axis] for axis in moving)) if moving else finest
    if any(sizes.divide(solver.resolve(s), finest) is None for s in (*pinned, unit)):
        raise FusewrightError("No axis of this cache is dense. Pass one whose last axis is.")
    multiples = {axis: sizes.divide(steps[axis], unit) or 0 for axis in moving}
    count = 1 + sizes.total((shape[axis] - 1) * times for axis, times in multiples.items())
    position = Tensor(solver, build.cast(build.constant(0), I64))
    for axis, times in multiples.items():
        wide = Tensor(solver, build.cast(indices[axis].node, I64))
        term = wide * dim(solver, times)
        position = term if axis == moving[0] else position + term
    place = build.node(
        "as_strided",
        [contents.initial],
        contents.initial.dtype,
        (count, *shape[len(indices) :]),
        offset=offset,
        strides=(unit, *steps[len(indices) :]),
    )
    return place, position


@checks_arguments
def scatter_rows(
    dst: Tensor, index: Tensor | Sequence[Tensor], value: Operand, mask: Operand | None = None
) -> None:
    """dst[index] = value, for the indices that are in range and where `mask` is nonzero.

    `index` is one tensor, or a tuple of them for as many leading axes, such as `(page, slot)`.
    """
    given = index if isinstance(index, tuple | list) else [index]
    if not isinstance(dst, Tensor) or not dst.contents.is_argument or not dst.ndim:
        raise FusewrightError(
            "`scatter_rows` writes rows of an argument. Pass one, or a view of one. As in PyTorch, "
            "`reshape` and `flatten` copy rows that are not evenly spaced: for those, give the "
            "index as `(page, slot)`."
        )
    if not 0 < len(given) <= dst.ndim:
        raise FusewrightError(f"Got {len(given)} indices. Give from 1 to {dst.ndim}.")
    solver, (*nodes, source) = unwrap(*given, value)
    indices = [Tensor(solver, build.row_index(node, "The index")) for node in nodes]
    inside = ((at >= 0) & (at < size) for at, size in zip(indices, dst.shape, strict=False))
    wanted = functools.reduce(operator.and_, inside)
    wanted = wanted if mask is None else where(mask, wanted, False)

    views = dst.place.views
    check_writable(views)
    if indices[1:] or any(joins_axes(dst.solver, view) for view in views):
        place, position = _as_rows(dst, indices)
    else:
        moves = [view for view in views if view.op != "bitcast"]
        place, position = viewed(dst.contents.initial, moves), indices[0]
    at = where(wanted, position, -1).node
    source = build.cast(source, dst.place.dtype)
    source = source if source.dtype == place.dtype else build.bitcast(source, place.dtype)
    # One KV head into a cache of one head is no broadcast, which would keep it out of an epilogue.
    for given_size, size in zip(source.shape[::-1], place.shape[:0:-1], strict=False):
        if given_size == 1:
            solver.unify(size, 1)
    source = build.stretch(dst.solver, source, (*at.shape, *place.shape[1:]))
    dst.contents.scatter(place, build.node("scatter", [at, source], place.dtype, place.shape))
