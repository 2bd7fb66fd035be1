"""Where scales go: one for each block, in the orders that GEMMs read them."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.frontend import build
from fusewright.frontend.dims import Dim, dim, size_of
from fusewright.frontend.library import arange
from fusewright.frontend.tensor import Tensor
from fusewright.ir import decoding, sizes
from fusewright.ir.decoding import TILE_COLS, TILE_ROWS, swizzled_length
from fusewright.ir.dtypes import RAW
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size

_COLUMN_PITCH = 4


def _count(like: Tensor, size: Size) -> int | Dim:
    return dim(like.solver, size)


def _matrix(shape: Sequence[Size]) -> tuple[Size, Size]:
    return sizes.product(shape[:-1]), shape[-1]


def positions_of_rows(rows: Tensor, shape: Shape) -> Tensor:
    """Where the swizzled layout of `shape` has the scales of `rows`, along a new last axis."""
    make = build.builder()
    at = decoding.swizzled_position(make, rows[..., None].node, make.iota(shape[-1]), shape[-1])
    return Tensor(rows.solver, at)


def _swizzled(scales: Tensor) -> Tensor:
    """The scales in the swizzled layout. GEMMs read whole tiles, so the padding is zeroed."""
    shape = tuple(map(size_of, scales.shape))
    rows, cols = _matrix(shape)
    all_rows = sizes.blocks(rows, TILE_ROWS) * TILE_ROWS
    all_cols = sizes.blocks(cols, TILE_COLS) * TILE_COLS
    make, dtype = build.builder(), scales.node.dtype

    def indices(start: Size, stop: Size) -> Tensor:
        return arange(_count(scales, stop - start)) + _count(scales, start)

    def zeros(row: Tensor, col: Tensor) -> list[Node]:
        at = decoding.swizzled_position(make, row[:, None].node, col.node, cols)
        zero = build.bitcast(build.cast(build.constant(0), RAW[dtype.size]), dtype)
        return [at, build.node("broadcast", [zero], dtype, at.shape)]

    below = zeros(indices(rows, all_rows), indices(0, all_cols))
    beside = zeros(indices(0, rows), indices(cols, all_cols))
    operands = [decoding.swizzled_positions(make, shape), scales.node, *below, *beside]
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
    vector = swizzled_vector(stored, shape)
    return Tensor(stored.solver, decoding.unswizzle(build.builder(), vector.node, shape))


def swizzled_vector(stored: Tensor, shape: Shape) -> Tensor:
    """Swizzled scales of `shape` may be stored under any shape that has their number."""
    return stored.reshape(_count(stored, swizzled_length(shape)))
