"""The layouts of ModelOpt, gpt-oss and DeepSeek. `Quantized` takes their tensors as they are."""

from __future__ import annotations

from typing import Any, Literal

import msgspec
import torch

from fusewright.driver.quantized import Quantized
from fusewright.frontend import formats
from fusewright.integrations.checkpoints.files import Config, known
from fusewright.integrations.checkpoints.layer import Layer
from fusewright.integrations.checkpoints.source import Source
from fusewright.ir.errors import FusewrightError

_MODELOPT_FORMATS = {
    "FP8": formats.FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": formats.FP8_ROW,
    "FP8_PB_WO": formats.FP8_128x128,
    "MXFP8": formats.MXFP8,
    "W8A16": formats.INT8_ROW,
    "NVFP4": formats.NVFP4,
    "W4A16_NVFP4": formats.NVFP4,
    "MXFP4": formats.MXFP4,
    "W4A16_MXFP4": formats.MXFP4,
    "W4A8_MXFP4_FP8": formats.MXFP4,
}


class _ModelOpt(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None
    quantized_layers: dict[str, dict[str, Any]] = {}


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[int, int]
    fmt: Literal["e4m3"] = "e4m3"


def read_modelopt(source: Source, config: Config) -> Layer:
    settings = config.read(_ModelOpt)
    if settings.quant_algo == "MIXED_PRECISION":
        own = settings.quantized_layers.get(source.name, {})
        settings = known(own, _ModelOpt, "its entry of `quantized_layers`")
    fmt = _MODELOPT_FORMATS.get(settings.quant_algo)
    if fmt is None or (fmt.block[1] and settings.group_size not in (None, fmt.block[1])):
        raise FusewrightError(
            f"Fusewright does not read the `quant_algo` {settings.quant_algo!r} with the "
            f"`group_size` {settings.group_size}. It reads {', '.join(_MODELOPT_FORMATS)}."
        )
    divisor = 1 / source.number(".weight_scale_2") if fmt == formats.NVFP4 else None
    weight = source.quantized(fmt, global_scale=divisor)
    return Layer(weight, source.bias(weight.shape[:1]))


def read_fp8(source: Source, config: Config) -> Layer:
    """`weight_scale_inv` multiplies the elements, despite its name."""
    fmt = formats.Format(torch.float8_e4m3fn, config.read(_Fp8).weight_block_size)
    weight = source.quantized(fmt, scale=".weight_scale_inv")
    return Layer(weight, source.bias(weight.shape[:1]))


def read_gpt_oss(source: Source, config: Config) -> Layer:
    """All experts are one tensor, with an axis for the 16 bytes of each block."""
    blocks = source.take("_blocks", [torch.uint8], (None, None, None, 16))
    scales = source.take("_scales", [torch.uint8], blocks.shape[:-1])
    weight = Quantized(blocks.flatten(-2), scales, formats.MXFP4)
    return Layer(weight, source.bias(blocks.shape[:2], "_bias"))
