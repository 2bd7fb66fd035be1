"""Indexing a quantised tensor: what an index of its values selects of its elements and scales.

This is arithmetic on sizes alone, so it serves traced tensors and plain ones alike.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusewright.frontend.formats import Format
from fusewright.frontend.quantization import block_lengths
from fusewright.ir.decoding import TILE_COLS, TILE_ROWS
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import ceil_div

_ALL = slice(None)
_OTHERWISE = "Otherwise index `.dequantize()`."


class Selection(NamedTuple):
    data: tuple[Any, ...]
    scale: tuple[Any, ...]
    format: Format
    shares_scales: bool
    """Whether elements outside the selection use some of its scales."""


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def is_integer(key: Any) -> bool:
    return not isinstance(key, slice | torch.Tensor)


def key_for_each_axis(key: Any, shape: Sequence[Any]) -> list[Any]:
    keys = list(key) if isinstance(key, tuple) else [key]
    gaps = [at for at, item in enumerate(keys) if item is ...]
    if len(gaps) > 1 or len(keys) - len(gaps) > len(shape):
        raise FusewrightError(f"Too many indices. Give at most {len(shape)}, and one `...`.")
    at = gaps[0] if gaps else len(keys)
    keys[at : at + 1] = [_ALL] * (len(shape) - len(keys) + len(gaps))
    for axis, (item, size) in enumerate(zip(keys, shape, strict=True)):
        if isinstance(item, torch.Tensor):
            valid = axis == 0 and item.dtype in (torch.int32, torch.int64)
        else:
            valid = isinstance(item, slice | int) and not isinstance(item, bool)
        if not valid:
            raise FusewrightError(
                f"A quantised tensor takes integers, slices, `...`, and first a tensor of row "
                f"numbers, and got {item!r}. {_OTHERWISE}"
            )
        if is_integer(item) and not -size <= item < size:
            raise FusewrightError(f"Index {item} is outside an axis of {size}. Use a smaller one.")
    return keys


def _bounds(key: Any, size: Any) -> tuple[int, int]:
    """The start and the stop of an integer, or of a slice without gaps."""
    if is_integer(key):
        first = operator.index(key) % int(size)
        return first, first + 1
    if not isinstance(key, slice) or key.step not in (None, 1):
        raise FusewrightError(
            f"Elements along this axis share bytes or scales, so give a plain slice. {_OTHERWISE}"
        )
    start, stop, _ = key.indices(int(size))
    return start, max(start, stop)


def _blocks(key: Any, size: Any, length: int | None) -> tuple[Any, bool]:
    """The key of the scales along one axis, and whether it cuts a block."""
    if length == 1 or _is_all(key):
        return key, False
    if length is None:
        return 0 if is_integer(key) else _ALL, True
    start, stop = _bounds(key, size)
    first, last = start // length, ceil_div(stop, length) if stop > start else start // length
    if start % length and last - first > 1:
        raise FusewrightError(
            f"This slice starts at {start}, inside a block of {length}. Start it at a multiple of "
            f"{length}. {_OTHERWISE}"
        )
    cuts = start % length != 0 or (stop % length != 0 and stop != size)
    return first if is_integer(key) else slice(first, last), cuts


def _items(key: Any, size: Any, per_item: int) -> slice:
    start, stop = _bounds(key, size)
    if start % per_item or stop % per_item:
        bounds = "even bounds" if per_item == 2 else f"multiples of {per_item}"
        raise FusewrightError(
            f"These elements are stored {per_item} together, so give {bounds}. {_OTHERWISE}"
        )
    return slice(start // per_item, stop // per_item)


def of_scales(
    keys: Sequence[Any], shape: Sequence[Any], lengths: Sequence[int | None]
) -> tuple[tuple[Any, ...], bool]:
    """The key of the scales of blocks with these lengths, and whether it cuts a block."""
    scale, cuts = zip(*map(_blocks, keys, shape, lengths), strict=True)
    if lengths[0] is None and isinstance(keys[0], torch.Tensor):
        # The one scale keeps its rank, however many axes the index brings.
        scale = (0, *[None] * keys[0].ndim, *scale[1:])
    return scale, any(cuts)


def select(keys: Sequence[Any], shape: Sequence[Any], fmt: Format, per_item: int) -> Selection:
    """`keys` and `shape` are in the stored order, where blocks run along the last axis."""
    if not isinstance(keys[-1], slice):
        raise FusewrightError(f"The axis of a format's blocks can only be sliced. {_OTHERWISE}")
    scale, cuts = of_scales(keys, shape, block_lengths(len(shape), fmt))
    data = list(keys)
    if per_item > 1 and not _is_all(keys[-1]):
        data[-1] = _items(keys[-1], shape[-1], per_item)
    rows, cols = fmt.block
    if rows not in (1, None) and keys[1:] and is_integer(keys[-2]):
        # The rows are gone, and the axis that takes their place has a scale for each index.
        fmt = Format.from_parts({**fmt.parts(), "block": (1, cols)})
    return Selection(tuple(data), scale, fmt, cuts)


def swizzled_range(keys: Sequence[Any], blocks: Sequence[Any]) -> slice:
    """Where the scales that `keys` select of `blocks` lie in the swizzled vector."""
    if all(map(_is_all, keys)):
        return _ALL
    if keys[1:] and all(map(_is_all, keys[1:])) and not isinstance(keys[0], torch.Tensor):
        inner, tile_row = math.prod(blocks[1:-1]), ceil_div(blocks[-1], TILE_COLS) * TILE_COLS
        start, stop = (inner * bound for bound in _bounds(keys[0], blocks[0]))
        if start % TILE_ROWS == 0 and (stop % TILE_ROWS == 0 or stop == inner * blocks[0]):
            return slice(start * tile_row, ceil_div(stop, TILE_ROWS) * TILE_ROWS * tile_row)
    raise FusewrightError(
        f"Swizzled scales can only be cut along the first axis, every {TILE_ROWS} of their rows. "
        f'For other cuts, use the "row" layout. {_OTHERWISE}'
    )
