"""The elementwise operators that take more than one of the DSL's."""

from __future__ import annotations

import math
from typing import Any

import torch

from fusewright.frontend import library as fw
from fusewright.frontend.tensor import Number, Operand, Tensor, apply
from fusewright.ir.errors import FusewrightError


def scaled(x: Any, factor: Operand) -> Any:
    """`x * factor`, with no multiplication for the usual constant 1."""
    return x if type(factor) in (int, float, bool) and factor == 1 else x * factor


def _is_float(x: Operand) -> bool:
    return x.dtype.is_floating_point if isinstance(x, Tensor) else isinstance(x, float)


def truth(x: Tensor) -> Tensor:
    return x.to(torch.bool)


def trunc(x: Tensor) -> Tensor:
    return fw.where(x < 0, x.ceil(), x.floor()) if _is_float(x) else x


def sign(x: Tensor) -> Tensor:
    return fw.where(x > 0, 1, fw.where(x < 0, -1, 0))


def signbit(x: Tensor) -> Tensor:
    return (x.float().view(torch.int32) if _is_float(x) else x) < 0


def remainder(a: Operand, b: Operand) -> Tensor:
    if _is_float(a) or _is_float(b):
        raise FusewrightError(
            "There is no exact remainder or floored quotient of floats. Use integers, or "
            "`(a / b).floor()` where its rounding will do."
        )
    return apply("mod", a, b)


def fmod(a: Any, b: Operand) -> Tensor:
    """The remainder with the sign of `a`."""
    rest = remainder(a, b)
    return fw.where((rest != 0) & ((rest < 0) != (a < 0)), rest - b, rest)


def divide(a: Any, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return apply("div", a, b)
    if rounding_mode == "trunc" and (_is_float(a) or _is_float(b)):
        return trunc(apply("div", a, b))
    return apply("floordiv", a - (fmod if rounding_mode == "trunc" else remainder)(a, b), b)


def sinh(x: Tensor) -> Tensor:
    # Halving the argument keeps `exp` finite wherever the result is.
    half = fw.expm1(x.abs() * 0.5)
    size = half * (0.5 + 0.5 / (half + 1)) * (half + 1 + 1 / (half + 1))
    y, x = fw.where(x < 0, -size, size), x.clone()
    return y._with_gradients((x, lambda g: g * cosh(x)))


def cosh(x: Tensor) -> Tensor:
    half = fw.exp(x.abs() * 0.5)
    return 0.5 * half * half + 0.5 / (half * half)


def atanh(x: Tensor) -> Tensor:
    return 0.5 * (fw.log1p(x) - fw.log1p(-x))


def logarithm(x: Tensor, base: float) -> Tensor:
    """Powers of the base, as far as fp32 holds them exactly, give whole numbers."""
    result = fw.log(x) / math.log(base)
    whole = result.round()
    return fw.where(fw.pow(base, whole) == x, whole, result)._with_gradient_of(lambda: result)


def leaky_relu(x: Tensor, negative_slope: Operand = 0.01) -> Tensor:
    return fw.where(x > 0, x, x * negative_slope)


def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if isinstance(value, Number | float) and not _is_float(x):
        value = apply("add", value, 0).to(x.dtype)
    return fw.where(mask, value, x)
