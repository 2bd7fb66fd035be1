"""The layouts of compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

import msgspec
import torch

from fusewright.driver.quantized import Quantized
from fusewright.frontend.formats import MXFP4, MXFP8, NVFP4, Format
from fusewright.integrations.checkpoints.files import Config, known
from fusewright.integrations.checkpoints.layer import Layer
from fusewright.integrations.checkpoints.source import FLOATS, MATRIX, Source
from fusewright.integrations.checkpoints.words import WORDS, layer_of, unpacked
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import ceil_div

_Length = Annotated[int, msgspec.Meta(gt=0)]


class _Weights(msgspec.Struct):
    num_bits: Literal[4, 8]
    type: Literal["int", "float"]
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"]
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[_Length, _Length] | None = None
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        if "group" in self.strategy and (self.group_size or 0) < 1:
            raise ValueError("groups need a `group_size`")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("blocks need a `block_structure`")

    @property
    def block(self) -> tuple[int | None, int | None]:
        blocks = {"tensor": (None, None), "channel": (1, None), "block": self.block_structure}
        return blocks.get(self.strategy) or (1, self.group_size)


class _Group(msgspec.Struct):
    targets: list[str]
    weights: dict[str, Any] | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Group]
    format: str
    transform_config: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("`transform_config` may rotate the layer's input")


def _matches(target: str, name: str) -> bool:
    try:
        return target.startswith("re:") and re.match(target[3:], name) is not None
    except re.error as problem:
        raise FusewrightError(f"The target {target!r} is no pattern: {problem}.") from None


def _group_of(name: str, settings: _Settings) -> _Group:
    """A target is a layer's name, a pattern or a class, and they take precedence in that order."""
    groups = [group for group in settings.config_groups.values() if group.weights]
    found = (
        [group for group in groups if name in group.targets]
        or [group for group in groups if any(_matches(target, name) for target in group.targets)]
        or [group for group in groups if "Linear" in group.targets]
    )
    if not found or any(
        (g.weights, g.format) != (found[0].weights, found[0].format) for g in found
    ):
        raise FusewrightError(
            f"It is a target of {len(found)} of the `config_groups`, and not one."
        )
    return found[0]


def _packed_integers(source: Source, weights: _Weights) -> Layer:
    """Elements and zero points are both stored with half of their range added."""
    bits, group = weights.num_bits, weights.block[1]
    codes = unpacked(source.take(".weight_packed", WORDS, MATRIX), bits)
    rows, width = source.take(".weight_shape", (torch.int64, torch.int32), [2]).tolist()
    if codes.shape != (rows, ceil_div(width, 32 // bits) * 32 // bits) or width * bits % 8:
        raise source.error(".weight_packed", f"is not {rows} by {width} elements in whole bytes.")
    groups = ceil_div(width, group or width)
    scale = source.take(".weight_scale", FLOATS, (rows, groups))
    zero_point: torch.Tensor | int = 2 ** (bits - 1)
    if not weights.symmetric:
        words = source.take(".weight_zero_point", WORDS, (ceil_div(rows * bits, 32), groups))
        zero_point = unpacked(words.T, bits).T[:rows]
    reordered = weights.actorder in (True, "group", "dynamic") or ".weight_g_idx" in source
    index = ".weight_g_idx" if reordered else None
    return layer_of(source, codes[:, :width], bits, group, scale, zero_point, index)


def _bytes(source: Source, weights: _Weights) -> Quantized:
    fmt = Format(torch.int8 if weights.type == "int" else torch.float8_e4m3fn, weights.block)
    weight = source.quantized(fmt)
    if weights.symmetric:
        return weight
    shapes = weight.scale.shape, *([(1,)] if weight.scale.numel() == 1 else [])
    zero_point = source.take(".weight_zero_point", [torch.int8], *shapes).view_as(weight.scale)
    return Quantized(weight.data, weight.scale, fmt, zero_point=zero_point)


def read(source: Source, config: Config) -> Layer:
    settings = config.read(_Settings)
    group = _group_of(source.name, settings)
    weights = known(group.weights or {}, _Weights, "`config_groups`")
    layout = group.format or settings.format
    match layout, weights.type, weights.num_bits, weights.block:
        case "pack-quantized", "int", _, (1, _):
            return _packed_integers(source, weights)
        case "nvfp4-pack-quantized", "float", 4, (1, 16):
            divisor = source.number(".weight_global_scale")
            weight = source.quantized(NVFP4, ".weight_packed", global_scale=divisor)
        case "mxfp4-pack-quantized", "float", 4, (1, 32):
            weight = source.quantized(MXFP4, ".weight_packed")
        case "mxfp8-quantized", "float", 8, (1, 32):
            weight = source.quantized(MXFP8)
        case "int-quantized" | "float-quantized" | "naive-quantized", _, 8, _:
            weight = _bytes(source, weights)
        case _:
            raise FusewrightError(
                f"Fusewright does not read the format {layout!r} with {weights.num_bits}-bit "
                f"{weights.type} weights by {weights.strategy}."
            )
    return Layer(weight, source.bias(weight.shape[:1]))
