"""4-bit integer elements. Decoding them is elementwise work and views."""

from __future__ import annotations

import torch

from fusewright.frontend.formats import UINT4, Format, per_item
from fusewright.frontend.library import arange
from fusewright.frontend.tensor import Tensor

_MIDDLE = 8
"""The zero point that centres uint4 as int4 is centred."""


def symmetric_zero_point(fmt: Format) -> int | None:
    """The zero point of what `encoded` makes."""
    return _MIDDLE if fmt.element == UINT4 else None


def encoded(x: Tensor, fmt: Format) -> Tensor:
    """Bytes that each hold two 4-bit integers, the even one in the low nibble."""
    value = x.to(torch.int8).clamp(-_MIDDLE, _MIDDLE - 1)
    code = value + _MIDDLE if fmt.element == UINT4 else value & 15
    return (code[..., 0::2] | (code[..., 1::2] << 4)).to(torch.uint8)


def decoded(data: Tensor, fmt: Format) -> Tensor:
    """The integers that `data` holds. The first of each byte or word is in its lowest bits."""
    shifts = (arange(per_item(fmt, data.dtype)) * 4).to(torch.int32)
    code = ((data[..., None] >> shifts) & 15).flatten(-2)
    return code if fmt.element == UINT4 else (code ^ _MIDDLE) - _MIDDLE
