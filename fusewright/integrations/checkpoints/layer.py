"""A layer that has been read, and how layers are cut into shards and joined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fusewright.driver.quantized import Quantized
from fusewright.frontend.formats import Format
from fusewright.ir.errors import FusewrightError

Shard: TypeAlias = tuple[int, int]
"""The number of a part, and the count of equal parts."""


class Layer(NamedTuple):
    """It computes `x[..., input_order] @ weight.mT + bias`. Only `weight` is never None."""

    weight: Any
    bias: torch.Tensor | None = None
    input_order: torch.Tensor | None = None


def _range(shard: Shard, size: int, block: int | None, axis: str) -> slice:
    match shard:
        case (int(number), int(count)) if 0 <= number < count:
            length, rest = divmod(size, count)
        case _:
            raise FusewrightError(f"`{axis}` is {shard!r}. Give (shard, shards), such as (0, 2).")
    if rest:
        raise FusewrightError(f"Its {size} {axis} do not make {count} equal shards.")
    if block and count > 1 and length % block:
        raise FusewrightError(
            f"A shard of its {axis} would start at {length}, inside a block of {block}. Use a "
            "number of shards that gives each whole blocks."
        )
    return slice(number * length, (number + 1) * length) if count > 1 else slice(None)


def sharded(layer: Layer, rows: Shard, columns: Shard) -> Layer:
    weight, bias, order = layer
    height, width = weight.format.block if isinstance(weight, Quantized) else (None, None)
    down = _range(rows, weight.shape[-2], height, "rows")
    across = _range(columns, weight.shape[-1], width, "columns")
    if order is not None and across != slice(None):
        raise FusewrightError(
            "Its groups are in activation order, so each shard of columns would hold parts of "
            "blocks. Shard it by rows."
        )
    return Layer(weight[..., down, across], None if bias is None else bias[..., down], order)


def _with_scales_by_row(weight: Quantized) -> dict[str, Any]:
    """The parts of `weight`, where each that the whole tensor shares is repeated for each row."""
    parts, column = weight.parts(), (*weight.shape[:-1], 1)
    shared = ["global_scale"]
    if weight.format.block == (None, None):
        parts["format"] = Format.from_parts({**weight.format.parts(), "block": (1, None)})
        shared += ["scale", "zero_point"]
    return parts | {k: parts[k].expand(column) for k in shared if torch.is_tensor(parts.get(k))}


def _joined(name: str, values: Sequence[Any], join: Callable[[Any], torch.Tensor]) -> Any:
    """Tensors are joined, and anything else must be the same in every layer."""
    kinds = {(v.dtype, v.ndim) if torch.is_tensor(v) else v for v in values}
    if len(kinds) > 1:
        raise FusewrightError(f"They differ in `{name}`. Read them one by one.")
    try:
        return join(values) if torch.is_tensor(values[0]) else values[0]
    except RuntimeError as problem:
        raise FusewrightError(f"Their shapes do not fit together: {problem}") from None


def _joined_weights(weights: Sequence[Any], join: Callable[[Any], torch.Tensor]) -> Any:
    quantized = [isinstance(weight, Quantized) for weight in weights]
    if not _joined("quantisation", quantized, join):
        return _joined("weight", weights, join)
    parts = [_with_scales_by_row(weight) for weight in weights]
    keys = dict.fromkeys(["format", *(key for each in parts for key in each)])
    return Quantized.from_parts({k: _joined(k, [p.get(k) for p in parts], join) for k in keys})


def joined(layers: Sequence[Layer], *, stacked: bool) -> Layer:
    """Layers of one input as one: with their rows in turn, or `stacked` along a new first axis."""
    weights, biases, orders = zip(*layers, strict=True)
    if len({order if order is None else tuple(order.tolist()) for order in orders}) > 1:
        raise FusewrightError("Their activation orders differ. Read them one by one.")
    if stacked:
        weight = _joined_weights(weights, torch.stack)
        return Layer(weight, _joined("bias", biases, torch.stack), orders[0])
    for weight in weights[:-1]:
        if isinstance(weight, Quantized) and weight.shape[-2] % (weight.format.block[0] or 1):
            raise FusewrightError("One would start inside a block of rows. Read them one by one.")
    weight = _joined_weights(weights, lambda parts: torch.cat(parts, -2))
    return Layer(weight, _joined("bias", biases, lambda parts: torch.cat(parts, -1)), orders[0])
