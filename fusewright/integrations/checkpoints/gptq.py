"""The layouts of GPTQ and AWQ. Both store the transpose of the weights, with zero points."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
import torch

from fusewright.integrations.checkpoints.files import Config
from fusewright.integrations.checkpoints.layer import Layer
from fusewright.integrations.checkpoints.source import FLOATS, MATRIX, Source
from fusewright.integrations.checkpoints.words import WORDS, layer_of, unpacked
from fusewright.ir.sizes import ceil_div

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of eight rows lies in a word."""


class _Grouped(msgspec.Struct, kw_only=True):
    group_size: Annotated[int, msgspec.Meta(ge=-1)]
    """-1 stands for a whole row."""

    @property
    def group(self) -> int | None:
        return None if self.group_size == -1 else self.group_size

    def __post_init__(self) -> None:
        if not self.group_size:
            raise ValueError("`group_size` is 0")


class _Gptq(_Grouped, kw_only=True):
    bits: Literal[4, 8]
    desc_act: bool = False
    sym: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2", None] = None
    format: Literal["gptq", "gptq_v2", None] = None
    is_marlin_format: bool = False
    rotation: None = None
    dynamic: dict[str, Any] = {}
    """Settings for some layers. Other bits or groups show as shapes that do not fit."""
    meta: dict[str, Any] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_marlin_format:
            raise ValueError("`is_marlin_format` is true")
        if len({self.checkpoint_format, self.format} - {None}) > 1:
            raise ValueError("`checkpoint_format` and `format` differ")


class _Awq(_Grouped, kw_only=True):
    bits: Literal[4]
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"


def _scales_and_zeros(
    source: Source, codes: torch.Tensor, bits: int, group: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = codes.shape
    groups = ceil_div(width, group or width)
    scales = source.take(".scales", FLOATS, (groups, rows))
    return scales.T, source.take(".qzeros", WORDS, (groups, ceil_div(rows * bits, 32)))


def _gptq_zero_points(source: Source, words: torch.Tensor, settings: _Gptq) -> torch.Tensor:
    """The first format stores each zero point less 1, which a zero point of 0 does not survive.

    GPTQModel lets it borrow from the next in its word, and adding to the whole word undoes that.
    """
    bits = settings.bits
    if "gptq_v2" in (settings.checkpoint_format, settings.format):
        return unpacked(words, bits)
    borrows = "gptqmodel" in str(settings.meta.get("quantizer"))
    if not borrows and (unpacked(words, bits) == 2**bits - 1).any():
        raise source.error(
            ".qzeros",
            f"holds {2**bits - 1}, which some tools read as a zero point of 0 and others as "
            f'{2**bits}. Save the model in the format "gptq_v2".',
        )
    return unpacked(words + (0x11111111 if bits == 4 else 0x01010101), bits)


def read_gptq(source: Source, config: Config) -> Layer:
    settings = config.read(_Gptq)
    bits, middle = settings.bits, 2 ** (settings.bits - 1)
    codes = unpacked(source.take(".qweight", WORDS, MATRIX).T, bits)
    scale, words = _scales_and_zeros(source, codes, bits, settings.group)
    zeros = _gptq_zero_points(source, words, settings).T[: len(codes)]
    symmetric = settings.sym and not settings.dynamic
    if symmetric and (zeros != middle).any():
        raise source.error(
            ".qzeros",
            f"gives zero points other than {middle}, though `sym` is true. Check the config's "
            "`checkpoint_format`.",
        )
    index = ".g_idx" if settings.desc_act or ".g_idx" in source else None
    zero_point = middle if symmetric else zeros
    return layer_of(source, codes, bits, settings.group, scale, zero_point, index)


def _awq_unpacked(words: torch.Tensor) -> torch.Tensor:
    by_word = unpacked(words, 4).view(*words.shape, 8)
    return by_word[..., _AWQ_NIBBLES].flatten(1).T


def read_awq(source: Source, config: Config) -> Layer:
    group = config.read(_Awq).group
    codes = _awq_unpacked(source.take(".qweight", WORDS, MATRIX))
    scale, words = _scales_and_zeros(source, codes, 4, group)
    return layer_of(source, codes, 4, group, scale, _awq_unpacked(words))
