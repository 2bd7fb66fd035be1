"""Quantising and dequantising, over the primitives. docs/formats.md states what these compute."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch

from fusewright.frontend import build, nibbles, released_quantizer
from fusewright.frontend.dims import Dim, dim, size_of
from fusewright.frontend.formats import FP4, INTEGERS, LARGEST, NIBBLES, Format
from fusewright.frontend.library import maximum, minimum, where
from fusewright.frontend.tensor import Operand, Tensor, apply, derived
from fusewright.ir import decoding, sizes
from fusewright.ir.decoding import EXPONENT_BIAS, MANTISSA_BITS, NAN_EXPONENT
from fusewright.ir.sizes import Shape, Size
from fusewright.torch_types import from_torch

_FP32_TINY, _FP32_MAX = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def finite_global_scale(value: Tensor | float) -> Tensor | float:
    """The usual `448 * 6 / amax` is infinite for zeros, and then counts as the largest float."""
    if not isinstance(value, Tensor):
        return min(value, _FP32_MAX)
    finite = minimum(value, _FP32_MAX)
    released_quantizer.note(finite, value)
    return finite


def block_lengths(rank: int, fmt: Format) -> list[int | None]:
    """A block's length along each axis. A block of all rows covers the leading axes as well."""
    rows, cols = fmt.block
    return [*[None if rows is None else 1] * rank, rows, cols][-rank:]


def scale_shape(shape: Sequence[Size], fmt: Format) -> Shape:
    pairs = zip(shape, block_lengths(len(shape), fmt), strict=True)
    return tuple(1 if length is None else sizes.blocks(size, length) for size, length in pairs)


def _dims(like: Tensor, shape: Sequence[Size]) -> list[int | Dim]:
    return [dim(like.solver, size) for size in shape]


def _tiling(shape: Sequence[Size], fmt: Format) -> tuple[Shape, Shape]:
    """`shape` padded to whole blocks, and that with each axis split into (blocks, length)."""
    lengths = [
        length or size for length, size in zip(block_lengths(len(shape), fmt), shape, strict=True)
    ]
    pairs = list(zip(scale_shape(shape, fmt), lengths, strict=True))
    return tuple(a * b for a, b in pairs), tuple(size for pair in pairs for size in pair)


def _block_amax(x: Tensor, fmt: Format) -> Tensor:
    shape = tuple(map(size_of, x.shape))
    if fmt.block == (None, None):
        # Reduce each row first, so that the work is spread over many CTAs.
        return x.abs().amax(-1).amax().reshape([1] * x.ndim)
    padded, tiled = _tiling(shape, fmt)
    magnitude = x.abs().node
    blocks = Tensor(x.solver, build.node("pad", [magnitude], magnitude.dtype, padded))
    inside = [
        2 * axis + 1
        for axis, n in enumerate(block_lengths(len(shape), fmt))
        if n != 1 or axis == x.ndim - 1
    ]
    return blocks.reshape(_dims(x, tiled)).amax(inside).reshape(_dims(x, scale_shape(shape, fmt)))


def _per_element(scales: Tensor, shape: Shape, fmt: Format) -> Tensor:
    # Accesses to whole blocks are vectorised only if their number in a row is fixed.
    scales.solver.widths.append(shape[-1])
    padded, tiled = _tiling(shape, fmt)
    spaced = scales.reshape(
        _dims(scales, [n for size in scale_shape(shape, fmt) for n in (size, 1)])
    )
    spread = spaced.expand(_dims(scales, tiled)).reshape(_dims(scales, padded)).node
    for axis, size in enumerate(shape):
        spread = build.narrow(spread, axis, 0, size)
    return Tensor(scales.solver, spread)


def _bits_of(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])


def _exponent(target: Tensor, fmt: Format) -> Tensor:
    """The biased exponent of a power-of-two scale. A logarithm would be wrong near such powers."""
    bits, largest = target.view(torch.int32), _bits_of(LARGEST[fmt.element])
    if fmt.rule == "ceil":
        exponent = (bits - largest + (1 << MANTISSA_BITS) - 1) >> MANTISSA_BITS
    else:
        exponent = (bits >> MANTISSA_BITS) - (largest >> MANTISSA_BITS)
    return maximum(exponent + EXPONENT_BIAS, 0)


def _power_of_two(exponent: Tensor) -> Tensor:
    node = decoding.power_of_two(build.builder(), exponent.node)
    return derived(exponent.solver, node, [exponent])


def code(dtype: torch.dtype) -> str:
    return from_torch(dtype, "A format's type").name


def scale_value(scales: Tensor, fmt: Format) -> Tensor:
    """The fp32 values of stored scales."""
    if fmt.scale_dtype == torch.float32:
        return scales.float()
    node = decoding.decode_scales(build.builder(), scales.node, code(fmt.scale_dtype))
    return Tensor(scales.solver, node)


def _largest_amax(fmt: Format) -> float:
    """The largest amax for which no element times its rounded scale overflows."""
    if _is_exact_fp32(fmt):
        return _FP32_MAX / (1 + 2**-20)
    largest = LARGEST[fmt.element]
    growth = {"exact": 1 + 2**-4, "ceil": 2, "floor": 2 * math.frexp(largest)[0]}[fmt.rule]
    if fmt.element in INTEGERS:
        growth *= (largest + 1) / largest
    return _FP32_MAX / growth


def _floored(amax: Tensor, fmt: Format) -> Tensor:
    floored = maximum(amax, min(fmt.amax_floor, _FP32_MAX)) if fmt.amax_floor else amax
    least = LARGEST[fmt.element] * _FP32_TINY
    if _is_exact_fp32(fmt) and fmt.amax_floor < least:
        # A subnormal scale may have no reciprocal.
        return where(floored == 0, 0.0, maximum(floored, least))
    return floored


def _capped(amax: Tensor, fmt: Format, global_scale: Operand | None) -> Tensor:
    """amax times the global scale, capped so that dequantising stays finite."""
    most = _largest_amax(fmt)
    if global_scale is not None:
        return minimum(amax * global_scale, minimum(apply("abs", global_scale), 1.0) * most)
    return amax if fmt.scale_dtype == torch.float8_e4m3fn else minimum(amax, most)


def _exact_scales(amax: Tensor, fmt: Format, global_scale: Operand | None) -> Tensor:
    target = _floored(amax, fmt)
    # Such a format needs no cap: its largest element times its scale rounds back to a finite amax.
    plain = _is_exact_fp32(fmt) and fmt.element not in INTEGERS and global_scale is None
    if not plain:
        target = _capped(target, fmt, global_scale) + _nan_unless_finite(amax)
    return (target / LARGEST[fmt.element]).to(fmt.scale_dtype)


def _scales(amax: Tensor, fmt: Format, global_scale: Operand | None) -> tuple[Tensor, Tensor]:
    """The scales to store, and what to multiply their blocks by."""
    if fmt.rule == "exact":
        scales = _exact_scales(amax, fmt, global_scale)
        released_quantizer.note_exact_scales(scales, amax, fmt, global_scale)
        return scales, reciprocal(scales, fmt, global_scale)
    exponent = _exponent(_capped(_floored(amax, fmt), fmt, global_scale), fmt)
    exponent = where(amax < math.inf, exponent, NAN_EXPONENT)
    inverse = ((2 * EXPONENT_BIAS - exponent) << MANTISSA_BITS).view(torch.float32)
    inverse = inverse + _nan_unless_finite(amax)
    if global_scale is not None:
        inverse = _zero_if_infinite(inverse * global_scale)
    released_quantizer.note_exponent(exponent, inverse, amax, fmt, global_scale)
    if fmt.scale_dtype == torch.float32:
        return _power_of_two(exponent), inverse
    return exponent.to(torch.uint8).view(fmt.scale_dtype), inverse


def _is_exact_fp32(fmt: Format) -> bool:
    return fmt.rule == "exact" and fmt.scale_dtype == torch.float32


def _nan_unless_finite(amax: Tensor) -> Tensor:
    """NaN or 0. Adding it takes one instruction, where a comparison and a select take two."""
    return amax * 0.0


def _zero_if_infinite(factor: Tensor) -> Tensor:
    return where(factor.abs() == math.inf, 0.0, factor)


def reciprocal(scales: Tensor, fmt: Format, global_scale: Operand | None) -> Tensor:
    """The factor that makes elements. It is 0 for a scale that is too small to divide by."""
    numerator = 1.0 if global_scale is None else global_scale
    value = scale_value(scales, fmt)
    factor = _zero_if_infinite(apply("div", numerator, value))
    released_quantizer.note_reciprocal(factor, value, global_scale)
    return factor


def quantized(
    x: Tensor, fmt: Format, static: Tensor | None, global_scale: Operand | None
) -> tuple[Tensor, Tensor]:
    """The elements, and the scales in the shape of `scale_shape`."""
    x = x.float()
    shape = tuple(map(size_of, x.shape))
    if static is None:
        scales, factor = _scales(_block_amax(x, fmt), fmt, global_scale)
    else:
        scales = static.expand(_dims(x, scale_shape(shape, fmt)))
        factor = reciprocal(scales, fmt, global_scale)
    scaled = x * _per_element(factor, shape, fmt)
    if fmt.element == FP4:
        return apply("pack_e2m1", scaled[..., 0::2], scaled[..., 1::2]), scales
    if fmt.element in NIBBLES:
        return nibbles.encoded(scaled, fmt), scales
    return scaled.to(fmt.element), scales


def elements(data: Tensor, fmt: Format, zero_point: Tensor | int | None) -> Tensor:
    """The fp32 values of stored elements, less their zero points."""
    if fmt.element == FP4:
        return Tensor(data.solver, decoding.unpack_e2m1(build.builder(), data.node))
    values = nibbles.decoded(data, fmt) if fmt.element in NIBBLES else data.view(fmt.element)
    if isinstance(zero_point, Tensor):
        if fmt.element in NIBBLES:
            # This changes no valid zero point, and proves that 16 bits hold the difference.
            zero_point = zero_point.to(torch.int8)
        zero_point = _per_element(zero_point, tuple(map(size_of, values.shape)), fmt)
    return (values if zero_point is None else values - zero_point).float()


def dequantized(
    values: Tensor, scales: Tensor, fmt: Format, global_scale: Operand | None
) -> Tensor:
    shape, factors = tuple(map(size_of, values.shape)), scale_value(scales, fmt)
    factors = factors if global_scale is None else factors / global_scale
    return values * _per_element(factors, shape, fmt)
