"""The forms in which checkpoints and engines hold quantised tensors, traced or plain."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.frontend.formats import FP4, Format
from fusewright.frontend.library import arange, where
from fusewright.frontend.quantization import scale_shape
from fusewright.frontend.tensor import Tensor
from fusewright.ir import sizes
from fusewright.ir.decoding import swizzled_length
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import Size


def hints(x: Any) -> list[int]:
    """A tensor's sizes in this call, without fixing any."""
    return x.place.hints if isinstance(x, Tensor) else list(x.shape)


def unpacked(shape: Sequence[Any], fmt: Format) -> tuple[Any, ...]:
    """The shape of the values that data of `shape` holds."""
    return (*shape[:-1], shape[-1] * 2) if fmt.element == FP4 else tuple(shape)


def check_types(data: Any, scale: Any, fmt: Format) -> None:
    for name, part, dtype in (("data", data, fmt.element), ("scale", scale, fmt.scale_dtype)):
        others = [torch.uint8] if dtype.itemsize == 1 else [torch.bfloat16, torch.float16]
        if not isinstance(part, torch.Tensor) or part.dtype not in (dtype, *others):
            found = getattr(part, "dtype", type(part).__name__)
            raise FusewrightError(
                f"`{name}` is {found}. Give this format a tensor of {[dtype, *others]}."
            )
    if not data.ndim:
        raise FusewrightError("`data` has no axes. Give a vector or a matrix.")


def check_shapes(data: Any, scale: Any, fmt: Format, layout: str) -> None:
    shape, given = unpacked(hints(data), fmt), tuple(hints(scale))
    blocks = scale_shape(shape, fmt)
    if layout == "swizzled":
        wanted: tuple[Size, ...] = (swizzled_length(blocks),)
        fits = sizes.product(given) == wanted[0]
    else:
        wanted, forms = blocks, [blocks, (sizes.product(blocks[:-1]), blocks[-1])]
        if blocks[-1] == 1:
            forms.append(blocks[:-1])
        if fmt.block[0] is None:
            forms.append(blocks[-1:])
        fits = given in forms or sizes.product(given) == sizes.product(blocks) == 1
    if not fits:
        fix = "Check the format, the layout and which axis comes last."
        if fmt.block == (None, None):
            fix = "For a scale for each part, such as q, k and v, give their `widths=`."
        raise FusewrightError(
            f"`scale` has shape {given}, and {shape} elements of this format have {wanted} in the "
            f"{layout} layout. {fix}"
        )


def upright(data: Any, scale: Any, fmt: Format) -> tuple[Any, Any, bool]:
    """The data, scales of (1, N) as a column, and whether the data was transposed to match.

    `torch._scaled_mm` takes them beside column-major (K, N) weights, and checkpoints beside
    row-major (N, K) ones. The dense axis tells the two apart, even where N equals K.
    """
    shape, given = hints(data), hints(scale)
    by_row = fmt.block == (1, None) and len(given) == len(shape) > 1
    if not by_row or given[-2] != 1 or given[-1] == 1:
        return data, scale, False
    strides = data.place.strides if isinstance(data, Tensor) else data.stride()
    if strides[-2] == 1 and strides[-1] != 1 and shape[-2] > 1:
        return (data.mT, scale.mT, True) if given[-1] == shape[-1] else (data, scale, False)
    return data, scale.mT if given[-1] == shape[-2] else scale, False


def scales_by_row(data: Any, scale: Any, fmt: Format, widths: Any) -> tuple[Any, Format]:
    """From one scale for each range of rows to one for each row, and the format that has those."""
    counted = isinstance(widths, Sequence) and all(isinstance(n, int) and n >= 0 for n in widths)
    shape = hints(data)
    if fmt.block != (None, None) or not counted or shape[-2:-1] != [sum(widths)]:
        raise FusewrightError(
            f"`widths` is {widths!r}, for data of shape {tuple(shape)}. Give a format with one "
            "scale, such as `fw.FP8_TENSOR`, and numbers of rows that add up to all of them."
        )
    wanted = [*shape[:-2], len(widths)]
    if hints(scale) not in (wanted, [*wanted, 1]):
        raise FusewrightError(
            f"`scale` has shape {tuple(hints(scale))}. Give {tuple(wanted)}, one for each part."
        )
    parts = scale if scale.ndim == data.ndim else scale[..., None]
    by_row = Format.from_parts({**fmt.parts(), "block": (1, None)})
    if not isinstance(scale, Tensor):
        rows = [
            part.expand(*shape[:-2], n, 1)
            for part, n in zip(parts.split(1, -2), widths, strict=True)
        ]
        return torch.cat(rows, -2), by_row
    if fmt.scale_dtype.itemsize == 1:
        parts = parts.view(torch.uint8)
    row, chosen = arange(sum(widths))[:, None], parts[..., :1, :]
    for part, start in enumerate(itertools.accumulate(widths[:-1]), start=1):
        chosen = where(row < start, chosen, parts[..., part : part + 1, :])
    return chosen.to(parts.dtype).expand(*data.shape[:-2], sum(widths), 1), by_row
