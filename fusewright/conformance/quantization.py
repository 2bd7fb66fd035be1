"""An oracle for quantised tensors. It looks values up in tables, and shares no code with ours."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

FP4 = torch.float4_e2m1fn_x2
INT4, UINT4 = torch.int4, torch.uint4  # type: ignore[attr-defined]

_INTEGER_LIMITS = {torch.int8: (-128, 127), INT4: (-8, 7)}
_FP32 = torch.finfo(torch.float32)
_SLACK = 1e-5
"""How far fp32 arithmetic may have moved the values, relative to their block's largest."""


def magnitudes(dtype: torch.dtype) -> torch.Tensor:
    """The finite values of a type from 0 up, in the order of their codes."""
    if dtype == FP4:
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    if dtype == INT4:
        return torch.arange(8, dtype=torch.float64)
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()]


def nearest(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to the nearest value of `dtype`, with ties to the even code, and saturate."""
    if dtype in _INTEGER_LIMITS:
        return x.double().round().clamp(*_INTEGER_LIMITS[dtype])
    table, size = magnitudes(dtype), x.double().abs().contiguous()
    above = torch.searchsorted(table, size).clamp(1, len(table) - 1)
    middle = (table[above - 1] + table[above]) / 2
    up = (size > middle) | ((size == middle) & (above % 2 == 0))
    return torch.where(x.isnan(), math.nan, table[above - 1 + up.long()].copysign(x))


def values_of(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in (FP4, INT4):
        nibbles = torch.stack([codes.view(torch.uint8) & 15, codes.view(torch.uint8) >> 4], -1)
        nibbles = nibbles.flatten(-2).long()
        if dtype == INT4:
            return torch.where(nibbles < 8, nibbles, nibbles - 16).double()
        return magnitudes(FP4).to(codes.device)[nibbles & 7] * (1 - 2 * (nibbles >> 3))
    if dtype == torch.float8_e8m0fnu:
        byte = codes.view(torch.uint8).double()
        return torch.where(byte == 255, math.nan, 2 ** (byte - 127))
    return codes.view(dtype).double()


def unswizzle(flat: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Swizzled scales as a matrix, with their padding."""
    down, across = -(-rows // 128), -(-cols // 4)
    return flat.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)


@dataclass(frozen=True)
class Quantization:
    """What quantising `values` must give. With `exact` they are fp32, and every bit counts."""

    values: torch.Tensor
    format: Any
    layout: str = "row"
    global_scale: Any = 1.0
    static: float | None = None
    exact: bool = False

    def _blocks(self) -> tuple[torch.Tensor, int, int]:
        """The values as (batch, rows, columns), and the height and the width of a block."""
        (height, width), x = self.format.block, self.values
        whole = height is None or x.ndim == 1
        x = x.reshape(
            1 if whole else math.prod(x.shape[:-2]),
            math.prod(x.shape[:-1]) if whole else x.shape[-2],
            x.shape[-1],
        )
        return x, height or max(x.shape[1], 1), width or x.shape[2]

    def _global_scale(self) -> torch.Tensor:
        return torch.as_tensor(self.global_scale).float().clamp(max=_FP32.max)

    def _scale_for(self, amax: torch.Tensor) -> torch.Tensor:
        """The scale of blocks with this amax. NaN stands for any scale that is not finite."""
        fmt, largest = self.format, float(magnitudes(self.format.element)[-1])
        if self.static is not None:
            return torch.full_like(amax, self.static).double()
        finite, amax = amax.isfinite(), amax.float().clamp(min=fmt.amax_floor)
        if fmt.rule == "exact" and fmt.scale_dtype == torch.float32:
            amax = torch.where(amax == 0, 0, amax.clamp(min=largest * _FP32.tiny))
        amax = amax * self._global_scale()
        if fmt.rule == "exact":
            scale = amax / torch.tensor(largest)
            narrow = fmt.scale_dtype != torch.float32
            scale = nearest(scale, fmt.scale_dtype) if narrow else scale.double()
            return torch.where(finite, scale, math.nan)
        if fmt.rule == "ceil":
            fraction, exponent = torch.frexp(amax.double() / largest)
            exponent = exponent - (fraction == 0.5).int()
        else:
            exponent = torch.frexp(amax.double())[1] - math.frexp(largest)[1]
        highest = math.floor(math.log2(_FP32.max / largest))
        exponent = torch.where(amax == 0, -127, exponent.clamp(-127, highest))
        return torch.where(finite, 2.0 ** exponent.double(), math.nan)

    def _stored_scales(self, scale: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
        if self.layout == "column" and rows * cols:
            pitch = -(-rows // 4) * 4
            assert cols == 1 or scale.stride(-1) == pitch, (
                f"the scales' strides are {scale.stride()}"
            )
            assert scale.shape[-2:-1] <= (1,) or scale.stride(-2) == 1, (
                "the scales are not by column"
            )
        if self.layout == "swizzled":
            raw = torch.uint8 if scale.element_size() == 1 else torch.int32
            whole = unswizzle(scale.view(raw), rows, cols)
            assert not whole[rows:].any() and not whole[:, cols:].any(), "the padding is not zero"
            scale = whole[:rows, :cols]
        return values_of(scale, self.format.scale_dtype)

    def check(self, data: torch.Tensor, scale: torch.Tensor, what: str) -> None:
        x, height, width = self._blocks()
        padded = functional.pad(x.abs(), (0, -x.shape[2] % width, 0, -x.shape[1] % height))
        amax = (
            padded.unflatten(2, (-1, width))
            .unflatten(1, (padded.shape[1] // height, height))
            .amax((2, 4))
        )
        if not x.numel():
            assert not data.numel(), f"{what} should be empty"
            return

        def spread(each: torch.Tensor) -> torch.Tensor:
            whole = each.repeat_interleave(height, 1).repeat_interleave(width, 2)
            return whole[:, : x.shape[1], : x.shape[2]]

        def require(right: torch.Tensor, part: str, got: torch.Tensor, want: torch.Tensor) -> None:
            if not right.all():
                at = tuple((~right).nonzero()[0].tolist())
                count = int((~right).sum())
                raise AssertionError(
                    f"{what} has {count} wrong {part}, first at {at}: {got[at]} for {want[at]}"
                )

        slack = 0 if self.exact else _SLACK
        scales = self._stored_scales(scale, math.prod(amax.shape[:2]), amax.shape[2]).reshape(
            amax.shape
        )
        low, high = (self._scale_for(amax * (1 + way * slack)) for way in (-1, 1))
        require(
            (low <= scales) & (scales <= high) | (low.isnan() & ~scales.isfinite()),
            "scales",
            scales,
            low,
        )

        factor = self._global_scale() / scales.float()
        factor = spread(torch.where(factor.isinf(), 0, factor))
        got = values_of(data, self.format.element).reshape(x.shape)
        moved = (x + way * slack * spread(amax) if slack else x for way in (-1, 1))
        low, high = (nearest(y.float() * factor, self.format.element) for y in moved)
        right = (low <= got) & (got <= high)
        if self.exact and self.format.element not in _INTEGER_LIMITS:
            right &= got.signbit() == low.signbit()
        # A block that holds NaN or infinity shows that in its scale, and its elements are free.
        require(right | ~spread(scales * amax).isfinite(), "elements", got, low)
