"""Where scales go: one for each block, in the orders that GEMMs read them."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.frontend import build
from fusewright.frontend.dims import Dim, dim, size_of
from fusewright.frontend.library import arange
from fusewright.frontend.tensor import Tensor
from fusewright.ir import sizes
from fusewright.ir.dtypes import I32, RAW
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size
from fusewright.torch_types import TO_TORCH

TILE_ROWS, TILE_COLS = 128, 4
_COLUMN_PITCH = 4


def _count(like: Tensor, size: Size) -> int | Dim:
    return dim(like.solver, size)


def _matrix(shape: Sequence[Size]) -> tuple[Size, Size]:
    return sizes.product(shape[:-1]), shape[-1]


def swizzled_length(shape: Sequence[Size]) -> Size:
    rows, cols = _matrix(shape)
    return sizes.blocks(rows, TILE_ROWS) * sizes.blocks(cols, TILE_COLS) * TILE_ROWS * TILE_COLS


def _swizzle(row: Tensor, col: Tensor, tiles_across: int | Dim) -> Tensor:
    """Tiles of 128 by 4 follow each other. Inside one, rows that are 32 apart are neighbours."""
    col = col.to(TO_TORCH[I32])
    start = (row >> 7) * tiles_across * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4
    return start + ((col >> 2) * 512 + (col & 3))


def _positions(like: Tensor, shape: Shape) -> Tensor:
    """Of each scale in the swizzled layout. Leading axes count as rows."""
    row = arange(_count(like, _matrix(shape)[0])).reshape([_count(like, n) for n in shape[:-1]])
    return positions_of_rows(row, shape)


def positions_of_rows(rows: Tensor, shape: Shape) -> Tensor:
    """Where the swizzled layout of `shape` has the scales of `rows`, along a new last axis."""
    across = _count(rows, sizes.blocks(shape[-1], TILE_COLS))
    return _swizzle(rows[..., None], arange(_count(rows, shape[-1])), across)


def _swizzled(scales: Tensor) -> Tensor:
    """GEMMs read whole tiles, so the padding is written too."""
    shape = tuple(map(size_of, scales.shape))
    rows, cols = _matrix(shape)
    across = sizes.blocks(cols, TILE_COLS)
    all_rows, all_cols = sizes.blocks(rows, TILE_ROWS) * TILE_ROWS, across * TILE_COLS

    def span(start: Size, stop: Size) -> Tensor:
        return arange(_count(scales, stop - start)) + _count(scales, start)

    def zeros(at: Tensor) -> list[Node]:
        zero = build.bitcast(build.cast(build.constant(0), RAW[dtype.size]), dtype)
        return [at.node, build.node("broadcast", [zero], dtype, at.node.shape)]

    dtype, tiles = scales.node.dtype, _count(scales, across)
    below = _swizzle(span(rows, all_rows)[:, None], span(0, all_cols), tiles)
    beside = _swizzle(span(0, rows)[:, None], span(cols, all_cols), tiles)
    operands = [_positions(scales, shape).node, scales.node, *zeros(below), *zeros(beside)]
    return Tensor(scales.solver, build.node("scatter", operands, dtype, [swizzled_length(shape)]))


def _column_major(scales: Tensor) -> Tensor:
    x = scales.node
    pitch = sizes.blocks(_matrix(x.shape)[0], _COLUMN_PITCH) * _COLUMN_PITCH
    leading = (sizes.product(x.shape[axis + 1 : -1]) for axis in range(len(x.shape) - 1))
    return Tensor(
        scales.solver, build.node("strided", [x], x.dtype, x.shape, strides=(*leading, pitch))
    )


def laid_out(scales: Tensor, layout: str) -> Tensor:
    if layout == "row":
        return scales
    return _column_major(scales) if layout == "column" else _swizzled(scales)


def read_back(stored: Tensor, layout: str, shape: Shape) -> Tensor:
    """The scales as a tensor of `shape`."""
    if layout != "swizzled":
        if stored.ndim == len(shape):
            # Axis by axis, since equal products of symbols would not say which is which.
            for given, size in zip(stored.place.node.shape, shape, strict=False):
                stored.solver.unify(given, size)
        return stored.reshape([_count(stored, size) for size in shape])
    length = swizzled_length(shape)
    table = stored.reshape(_count(stored, length))
    at = _positions(stored, shape).clamp(max=_count(stored, length - 1))
    return Tensor(
        stored.solver, build.node("gather", [table.node, at.node], table.node.dtype, shape)
    )
