"""The forms in which checkpoints and engines hold quantised tensors, traced or plain."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.frontend.formats import INTEGERS, NIBBLES, UINT4, Format, per_item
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


def unpacked(shape: Sequence[Any], stored: torch.dtype, fmt: Format) -> tuple[Any, ...]:
    """The shape of the values that data of this shape and type holds."""
    return (*shape[:-1], shape[-1] * per_item(fmt, stored))


def _holders(dtype: torch.dtype) -> list[torch.dtype]:
    """The types of tensor that may hold elements or scales of `dtype`."""
    if dtype in NIBBLES:
        return [torch.uint8, torch.int8, torch.int32]
    return [dtype, torch.uint8] if dtype.itemsize == 1 else [dtype, torch.bfloat16, torch.float16]


def _check_type(name: str, part: Any, types: list[torch.dtype]) -> None:
    if not isinstance(part, torch.Tensor) or part.dtype not in types:
        found = getattr(part, "dtype", type(part).__name__)
        raise FusewrightError(f"`{name}` is {found}. Give this format a tensor of {types}.")


def check_types(data: Any, scale: Any, fmt: Format) -> None:
    _check_type("data", data, _holders(fmt.element))
    _check_type("scale", scale, _holders(fmt.scale_dtype))
    if not data.ndim:
        raise FusewrightError("`data` has no axes. Give a vector or a matrix.")


def check_zero_point(zero_point: Any, scale: Any, fmt: Format, layout: str) -> None:
    if fmt.element not in INTEGERS:
        raise FusewrightError(f"Elements of {fmt.element} have no zero point. Leave it out.")
    if type(zero_point) is int:
        least, most = INTEGERS[fmt.element]
        if not least <= zero_point <= most:
            raise FusewrightError(f"`zero_point` is {zero_point}. Give from {least} to {most}.")
        return
    unsigned = [torch.uint8] if fmt.element == UINT4 else []
    _check_type("zero_point", zero_point, [*unsigned, torch.int8, torch.int32])
    if layout == "swizzled" or hints(zero_point) != hints(scale):
        raise FusewrightError(
            f"`zero_point` has shape {tuple(hints(zero_point))}. Give an integer, or unpack it to "
            f'the shape of the scales, {tuple(hints(scale))}, in the "row" or "column" layout.'
        )


def check_shapes(data: Any, scale: Any, fmt: Format, layout: str) -> None:
    shape, given = unpacked(hints(data), data.dtype, fmt), tuple(hints(scale))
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


def turned(data: Any, scale: Any, fmt: Format) -> tuple[str, ...]:
    """The parts to transpose, so that scales of (1, N) become a column beside (N, K) data.

    `torch._scaled_mm` takes them beside column-major (K, N) weights, and checkpoints beside
    row-major (N, K) ones. The dense axis tells the two apart, even where N equals K.
    """
    shape, given = hints(data), hints(scale)
    per_row = fmt.block == (1, None) and len(given) == len(shape) > 1
    if not per_row or given[-2] != 1 or given[-1] == 1:
        return ()
    strides = data.place.strides if isinstance(data, Tensor) else data.stride()
    if strides[-2] == 1 and strides[-1] != 1 and shape[-2] > 1:
        return ("data", "scale") if given[-1] == shape[-1] else ()
    return ("scale",) if given[-1] == shape[-2] else ()


def by_row(data: Any, scale: Any, widths: Any, name: str) -> Any:
    """From one scale for each range of rows to a column with one for each row."""
    counted = isinstance(widths, Sequence) and all(isinstance(n, int) and n >= 0 for n in widths)
    shape = hints(data)
    if not counted or shape[-2:-1] != [sum(widths)]:
        raise FusewrightError(
            f"`widths` is {widths!r}, for data of shape {tuple(shape)}. Give numbers of rows that "
            "add up to all of them."
        )
    wanted = [*shape[:-2], len(widths)]
    if hints(scale) not in (wanted, [*wanted, 1]):
        raise FusewrightError(
            f"`{name}` has shape {tuple(hints(scale))}. Give {tuple(wanted)}, one for each part."
        )
    parts = scale if scale.ndim == data.ndim else scale[..., None]
    if not isinstance(scale, Tensor):
        rows = [
            part.expand(*shape[:-2], n, 1)
            for part, n in zip(parts.split(1, -2), widths, strict=True)
        ]
        return torch.cat(rows, -2)
    if parts.dtype.itemsize == 1:
        parts = parts.view(torch.uint8)
    row, chosen = arange(sum(widths))[:, None], parts[..., :1, :]
    for part, start in enumerate(itertools.accumulate(widths[:-1]), start=1):
        chosen = where(row < start, chosen, parts[..., part : part + 1, :])
    return chosen.to(parts.dtype).expand(*data.shape[:-2], sum(widths), 1).view(scale.dtype)
