"""`scatter_rows`: writing rows of an argument by index."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from fusewright.frontend import build
from fusewright.frontend.library import where
from fusewright.frontend.misuse import checks_arguments
from fusewright.frontend.mutation import check_writable, joins_axes, viewed
from fusewright.frontend.tensor import Operand, Tensor, unwrap
from fusewright.ir.errors import FusewrightError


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
        raise FusewrightError(
            "`scatter_rows` writes along one axis of an argument. Pass the destination with its "
            "rows along the first."
        )
    moves = [view for view in views if view.op != "bitcast"]
    place, position = viewed(dst.contents.initial, moves), indices[0]
    at = where(wanted, position, -1).node
    source = build.cast(source, dst.place.dtype)
    source = source if source.dtype == place.dtype else build.bitcast(source, place.dtype)
    source = build.stretch(dst.solver, source, (*at.shape, *place.shape[1:]))
    dst.contents.scatter(place, build.node("scatter", [at, source], place.dtype, place.shape))
