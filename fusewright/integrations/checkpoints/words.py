"""Integers of 4 or 8 bits in int32 words, as GPTQ, AWQ and compressed-tensors hold them."""

from __future__ import annotations

import torch

from fusewright.driver.quantized import Quantized
from fusewright.frontend.formats import UINT4, Format
from fusewright.integrations.checkpoints.layer import Layer
from fusewright.integrations.checkpoints.source import Source

WORDS = (torch.int32,)


def unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each integer, along the last axis. The first of a word is in its lowest bits."""
    octets = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _sorting_order(source: Source, suffix: str, width: int, group: int) -> torch.Tensor | None:
    """The order of columns that puts each group together, unless they are in it."""
    groups, order = source.take(suffix, (torch.int32, torch.int64), [width]).sort(stable=True)
    columns = torch.arange(width, device=groups.device)
    if not groups.long().equal(columns // group):
        raise source.error(suffix, f"does not put {group} columns in each group.")
    return None if order.equal(columns) else order


def layer_of(
    source: Source,
    codes: torch.Tensor,
    bits: int,
    group: int | None,
    scale: torch.Tensor,
    zero_point: torch.Tensor | int,
    group_index: str | None = None,
) -> Layer:
    """From (N, K) unsigned `codes`. The tensor `group_index` has the group of each column."""
    rows, width = codes.shape
    order = _sorting_order(source, group_index, width, group or width) if group_index else None
    codes = codes if order is None else codes[:, order]
    if bits == 4:
        data, fmt = codes[:, 0::2] | (codes[:, 1::2] << 4), Format(UINT4, (1, group))
        return Layer(Quantized(data, scale, fmt, zero_point=zero_point), source.bias([rows]), order)
    # Taking 128 from both makes them int8, and leaves their difference as it is.
    zero = zero_point - 128 if isinstance(zero_point, int) else (zero_point ^ 128).view(torch.int8)
    weight = Quantized(
        (codes ^ 128).view(torch.int8),
        scale,
        Format(torch.int8, (1, group)),
        zero_point=None if isinstance(zero, int) and not zero else zero,
    )
    return Layer(weight, source.bias([rows]), order)
