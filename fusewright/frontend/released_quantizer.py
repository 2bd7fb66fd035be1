"""The arithmetic with which release 0.1.0 made scales. It never runs, and must never change.

A tuning record is filed under a hash of its kernel's body, and the quantiser has been corrected
since that release. So a trace notes what each corrected value was then, and the driver uses that
to find the release's records.
"""

from __future__ import annotations

import math
import struct

import torch

from fusewright.frontend.active import ACTIVE
from fusewright.frontend.formats import LARGEST, Format
from fusewright.frontend.library import maximum, where
from fusewright.frontend.tensor import Operand, Tensor, apply
from fusewright.ir.decoding import EXPONENT_BIAS, MANTISSA_BITS, NAN_EXPONENT


def note(value: Tensor, released: Tensor) -> None:
    """Record that the release computed `released` where we compute `value`."""
    if active := ACTIVE.get():
        active.released_values[value.node] = released.node


def note_reciprocal(factor: Tensor, scale_value: Tensor, global_scale: Operand | None) -> None:
    numerator = 1.0 if global_scale is None else global_scale
    note(factor, where(scale_value == 0, 0.0, apply("div", numerator, scale_value)))


def _target(amax: Tensor, fmt: Format, global_scale: Operand | None) -> Tensor:
    floored = maximum(amax, fmt.amax_floor) if fmt.amax_floor else amax
    return floored if global_scale is None else floored * global_scale


def note_exact_scales(
    scales: Tensor, amax: Tensor, fmt: Format, global_scale: Operand | None
) -> None:
    note(scales, (_target(amax, fmt, global_scale) / LARGEST[fmt.element]).to(fmt.scale_dtype))


def note_exponent(
    exponent: Tensor, factor: Tensor, amax: Tensor, fmt: Format, global_scale: Operand | None
) -> None:
    """Note the biased exponent of a power-of-two scale, and the factor for its block."""
    target = _target(amax, fmt, global_scale)
    bits = target.view(torch.int32)
    (largest,) = struct.unpack("i", struct.pack("f", LARGEST[fmt.element]))
    if fmt.rule == "ceil":
        unbiased = (bits - largest + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS
    else:
        unbiased = (bits >> MANTISSA_BITS) - (largest >> MANTISSA_BITS)
    biased = where(target < math.inf, maximum(unbiased + EXPONENT_BIAS, 0), NAN_EXPONENT)
    inverse = ((2 * EXPONENT_BIAS - biased) << MANTISSA_BITS).view(torch.float32)
    inverse = where(biased == NAN_EXPONENT, math.nan, inverse)
    note(exponent, biased)
    note(factor, inverse if global_scale is None else inverse * global_scale)
