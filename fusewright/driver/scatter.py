"""`scatter_rows`, into a tensor or into the elements and scales of a `Quantized`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.driver.quantized import Quantized, quantize
from fusewright.frontend import build, global_scales, layouts, nibbles, scatter
from fusewright.frontend.dims import dim, size_of
from fusewright.frontend.library import arange, where
from fusewright.frontend.misuse import checks_arguments
from fusewright.frontend.quantization import block_lengths
from fusewright.frontend.tensor import Operand, Tensor, unwrap
from fusewright.ir.errors import FusewrightError


@checks_arguments
def scatter_rows(
    dst: Tensor | Quantized,
    index: Tensor | Sequence[Tensor],
    value: Operand | Quantized,
    mask: Operand | None = None,
) -> None:
    """dst[index] = value, for the indices that are in range and where `mask` is nonzero.

    `index` is one tensor, or a tuple of them for as many leading axes, such as `(page, slot)`.
    Into a `Quantized`, the value is quantised to its format, under its global scale.
    """
    if isinstance(dst, Quantized):
        indices: list[Any] = list(index) if isinstance(index, tuple | list) else [index]
        _into_quantized(dst, indices, value, mask)
    else:
        scatter.scatter_rows(dst, index, _plain(value), mask)


def _plain(value: Any) -> Any:
    return value.dequantize() if isinstance(value, Quantized) else value


def _as_bytes(part: Tensor) -> Tensor:
    return part.view(torch.uint8) if part.dtype.itemsize == 1 else part


def _is_symmetric_bytes(q: Quantized) -> bool:
    """Whether its elements are stored as `quantize` stores them."""
    usual = nibbles.symmetric_zero_point(q.format)
    centred = not isinstance(q.zero_point, Tensor) and q.zero_point == usual
    return centred and q._data.dtype.itemsize == 1


def _into_quantized(dst: Quantized, indices: Sequence[Tensor], value: Any, mask: Any) -> None:
    fmt, rank = dst.format, dst._data.ndim
    lengths = set(block_lengths(rank, fmt)[: len(indices)])
    whole_blocks = lengths == {None} or (lengths == {1} and not dst._shares_scales)
    traced = all(isinstance(x, Tensor) for x in (dst._data, *indices))
    if not (traced and whole_blocks and len(indices) < rank) or dst._transposed:
        raise FusewrightError(
            "`scatter_rows` writes whole blocks of a quantised argument of a fused function. "
            "Index its leading axes by tensors, in a format whose blocks do not span those."
        )
    if not _is_symmetric_bytes(dst) or global_scales.varies(dst.global_scale):
        raise FusewrightError(
            "`scatter_rows` writes bytes and zero points as `fw.quantize` makes them, under one "
            "global scale. Otherwise scatter into `.data` and `.scale` yourself."
        )
    shape = (*functools.reduce(operator.add, indices).shape, *dst.shape[len(indices) :])
    if lengths == {None}:
        # All rows share these scales, so they stay, and the new rows are quantised under them.
        rows = _quantized_like(dst, value, shape, dst._scales()[(0,) * (rank - 1)])
    else:
        rows = value if _fits(value, dst, shape) else _quantized_like(dst, value, shape, None)
        _scatter_scales(dst, indices, _as_bytes(rows._scales()), mask)
    scatter.scatter_rows(_as_bytes(dst._data), indices, _as_bytes(rows._data), mask)


def _fits(value: Any, dst: Quantized, shape: tuple[Any, ...]) -> bool:
    """Whether the elements and scales of `value` mean the same in `dst`."""
    if not isinstance(value, Quantized) or value._transposed or value.format != dst.format:
        return False
    same_scale = value.global_scale is dst.global_scale
    return _is_symmetric_bytes(value) and same_scale and value.shape == shape


def _quantized_like(dst: Quantized, value: Any, shape: tuple[Any, ...], scale: Any) -> Quantized:
    solver, (node,) = dst._data.solver, unwrap(_plain(value))[1]
    values = Tensor(solver, build.stretch(solver, node, tuple(map(size_of, shape))))
    if scale is not None and scale.dtype == torch.uint8:
        scale = scale.view(dst.format.scale_dtype)
    return quantize(values, dst.format, scale=scale, global_scale=dst.global_scale)


def _scatter_scales(dst: Quantized, indices: Sequence[Tensor], scales: Tensor, mask: Any) -> None:
    if dst.layout != "swizzled":
        scatter.scatter_rows(_as_bytes(dst._scales()), indices, scales, mask)
        return
    # The layout counts all leading axes as rows, and gives each scale a position of its own.
    blocks = dst._block_counts()
    counts = [dim(dst._data.solver, count) for count in blocks[:-1]]
    row: Any = 0
    wanted: Any = True if mask is None else mask
    for index, count in zip(indices, counts, strict=False):
        wanted = where(wanted, (index >= 0) & (index < count), False)
        row = row * count + index.to(torch.int64)
    for count in counts[len(indices) :]:
        row, wanted = row[..., None] * count + arange(count), wanted[..., None]
    positions = layouts.positions_of_rows(row, blocks)
    scatter.scatter_rows(_as_bytes(dst._scale.reshape(-1)), positions, scales, wanted[..., None])
