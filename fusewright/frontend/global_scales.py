"""Global scales: one number, or a tensor with one for each matrix or row of quantised data.

Such a tensor is kept with the rank of the data, and with a length of 1 along every axis on which
it does not vary.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.frontend import quantization, stored
from fusewright.frontend.formats import Format
from fusewright.frontend.library import group_of_row
from fusewright.frontend.tensor import Tensor
from fusewright.ir.errors import FusewrightError


def axes_that_vary(global_scale: Any) -> list[bool]:
    """A trace keeps to calls in which the other axes are 1 too. These may have any length."""
    if not isinstance(global_scale, Tensor | torch.Tensor):
        return []
    axes = zip(stored.hints(global_scale), global_scale.shape, strict=True)
    return [hint != 1 or size != 1 for hint, size in axes]


def varies(global_scale: Any) -> bool:
    return any(axes_that_vary(global_scale))


def aligned(global_scale: Any, data: Any, fmt: Format, widths: Sequence[int] | None = None) -> Any:
    """A global scale in any form that callers have, as it is kept."""
    if not isinstance(global_scale, Tensor | torch.Tensor | int | float | None):
        raise FusewrightError("`global_scale` must be one number. Give a float or a tensor.")
    if not varies(global_scale):
        return global_scale
    if widths is not None:
        global_scale = stored.by_row(data, global_scale, widths, "global_scale")
    given, missing = stored.hints(global_scale), data.ndim - global_scale.ndim
    lengths = [*quantization.block_lengths(data.ndim, fmt)[:-1], None]
    axes = zip(axes_that_vary(global_scale), global_scale.shape, data.shape, lengths, strict=False)
    fits = all(length == 1 and size == whole for varying, size, whole, length in axes if varying)
    if not fits or not 0 <= missing <= 2:
        raise FusewrightError(
            f"`global_scale` has shape {tuple(given)}, for data of shape "
            f"{tuple(stored.hints(data))}. It must be one number, or have one for each matrix or "
            "row, and no block may span two. For ranges of rows, give their `widths=`."
        )
    return global_scale[(..., *[None] * missing)] if missing else global_scale


def divisor(global_scale: Any) -> Any:
    """The finite fp32 value of a traced global scale, or None."""
    if isinstance(global_scale, Tensor):
        value = global_scale if varies(global_scale) else global_scale.reshape(())
        return quantization.finite_global_scale(value.float())
    return None if global_scale is None else quantization.finite_global_scale(float(global_scale))


def _oriented(global_scale: Tensor, transposed: bool, k_axis: int) -> Tensor:
    oriented = global_scale.mT if transposed else global_scale
    if axes_that_vary(oriented)[k_axis]:
        raise FusewrightError(
            "The global scale of an operand of `@` varies along K, so it cannot divide the "
            "product. Transpose the weights, or multiply `.dequantize().to(torch.bfloat16)`."
        )
    return oriented


def of_operand(global_scale: Any, transposed: bool, k_axis: int, other_rank: int) -> Any:
    """The divisor of an operand of `@`, shaped to broadcast against the product."""
    if not varies(global_scale):
        return divisor(global_scale)
    oriented = _oriented(global_scale, transposed, k_axis)
    return divisor(oriented.squeeze(k_axis) if other_rank == 1 else oriented)


def of_groups(global_scale: Any, transposed: bool, offsets: Tensor, rows: Any) -> Any:
    """The divisor of a grouped matmul's weights, for each row of the product."""
    if not varies(global_scale):
        return divisor(global_scale)
    table = _oriented(global_scale, transposed, -2)[:, 0]
    picked = table[group_of_row(offsets, rows)] if axes_that_vary(table)[0] else table
    return quantization.finite_global_scale(picked.float())
