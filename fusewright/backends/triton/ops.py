"""The device functions that emitted kernels call. Only they import this module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

Value: TypeAlias = tl.tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Adding this to a float32 leaves no bits below 1, which rounds it to even."""


def device(function: Any) -> Any:
    """The interpreter can call a plain function, and many times faster than one of its own."""
    return function if _INTERPRETED else triton.jit(function)


@device
def ceil_div(size: Value, by: tl.constexpr) -> Value:
    return (size + (by - 1)) // by


@device
def place(program: Value, down: Value, across: Value, raster: tl.constexpr) -> Value:
    """A program's matrix and tile. The tiles of a raster group share operands in L2."""
    within = program % (down * across)
    top = within // (raster * across) * raster
    rows, rest = tl.minimum(down - top, raster), within - top * across
    return program // (down * across), top + rest % rows, rest // rows


@device
def _boundary(offsets: Value, stride: Value, count: Value, rows: Value, at: Value) -> Value:
    """Where a range of rows starts. The first is before all groups, and the last is after them."""
    given = tl.load(offsets + (at - 1) * stride, (at > 0) & (at <= count + 1), 0).to(tl.int64)
    return tl.where(at > count + 1, rows, tl.minimum(tl.maximum(given, 0), rows))


@device
def find_group(
    offsets: Value, stride: Value, count: Value, rows: Value, slot: Value, tile_m: tl.constexpr
) -> Value:
    """The nearest group of a tile, whether the tile is in it, and the tile's first and last rows.

    The tiles of range s take the slots from `start // tile_m + s` on, so no prefix sum is needed.
    """
    part, start = tl.full([], 0, tl.int64), 0
    while start <= count:
        at = start + 1 + tl.arange(0, 128).to(tl.int64)
        begun = _boundary(offsets, stride, count, rows, at) // tile_m + at <= slot
        part += tl.sum((begun & (at <= count + 1)).to(tl.int64))
        start += 128
    top = _boundary(offsets, stride, count, rows, part)
    first = top + tl.maximum(slot - part - top // tile_m, 0) * tile_m
    group = tl.minimum(tl.maximum(part - 1, 0), count - 1)
    end = _boundary(offsets, stride, count, rows, part + 1)
    return group, (group == part - 1).to(tl.int64), first, end


@device
def pointer(address: Value, dtype: tl.constexpr) -> Value:
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@device
def _addresses(base: Value, offsets: Value, inside: Value, vector: tl.constexpr) -> Value:
    """The addresses and their mask, with the promise that each `vector` moves as one access."""
    if _INTERPRETED or len(offsets.shape) < 2:
        addresses, mask = base + offsets, inside != 0
    elif vector is None:
        # Told nothing, Triton 3.6 would give neighbouring threads neighbouring rows.
        if offsets.numel != offsets.shape[0] and offsets.numel != offsets.shape[-1]:
            offsets, inside = tl.ravel(offsets), tl.ravel(inside)
        addresses, mask = base + offsets, inside
    else:
        shape: tl.constexpr = (offsets.shape[0], offsets.numel // offsets.shape[0])
        size: tl.constexpr = (base.dtype.element_ty.primitive_bitwidth + 7) // 8
        offsets, mask = tl.reshape(offsets, shape), tl.reshape(inside, shape)
        addresses = base + offsets
        if vector[0] * vector[1] > 1:
            addresses = tl.multiple_of(addresses, (vector[0] * size, vector[1] * size))
            addresses = tl.max_contiguous(addresses, (vector[0], vector[1]))
            # A promise sticks to the operation that made a value, so the mask needs its own.
            mask = tl.max_constancy(tl.where(mask, offsets, -1) >= 0, (vector[0], vector[1]))
    return addresses, mask


@device
def _turned(x: Value) -> Value:
    """A matrix whose columns are the first dimension of `x`."""
    return tl.trans(tl.reshape(x, (x.shape[0], x.numel // x.shape[0])))


@device
def load(
    base: Value,
    offsets: Value,
    inside: Value,
    vector: tl.constexpr = None,
    down: tl.constexpr = False,
) -> Value:
    """With `down`, neighbouring threads read along the first dimension and not the last."""
    offsets, inside = tl.broadcast(tl.cast(offsets, tl.int64), tl.cast(inside, tl.int1))
    shape: tl.constexpr = offsets.shape
    if down:
        offsets, inside = _turned(offsets), _turned(inside)
    addresses, mask = _addresses(base, offsets, inside, vector)
    x = tl.load(addresses, mask, None if _INTERPRETED else tl.full([], 0, base.dtype.element_ty))
    if down:
        x = tl.trans(tl.reshape(x, offsets.shape))
    return tl.reshape(x, shape) if len(x.shape) < len(shape) else x


@device
def store(
    x: Value,
    base: Value,
    offsets: Value,
    inside: Value,
    vector: tl.constexpr = None,
    down: tl.constexpr = False,
) -> None:
    offsets, x = tl.broadcast(tl.cast(offsets, tl.int64), x)
    offsets, inside = tl.broadcast(offsets, tl.cast(inside, tl.int1))
    if down:
        x = _turned(tl.broadcast_to(x, offsets.shape))
        offsets, inside = _turned(offsets), _turned(inside)
    addresses, mask = _addresses(base, offsets, inside, vector)
    if len(addresses.shape) < len(offsets.shape):
        x = tl.reshape(tl.broadcast_to(x, offsets.shape), addresses.shape)
    tl.store(addresses, x, mask)


@device
def zero_outside(x: Value, inside: Value) -> Value:
    raw: tl.constexpr = tl.core.get_int_dtype(x.dtype.primitive_bitwidth, False)
    return tl.where(inside, x.to(raw, bitcast=True), tl.full([], 0, raw)).to(x.dtype, bitcast=True)


@device
def as_matrix(x: Value, shape: tl.constexpr) -> Value:
    """`x`, which broadcasts to `shape`, with all dimensions after the first as one."""
    x, _ = tl.broadcast(x, tl.full(shape, 0, tl.int1))
    return tl.reshape(x, (x.shape[0], x.numel // x.shape[0]))


@device
def accumulate(a: Value, b: Value, sums: Value, tile_k: tl.constexpr, scale: Value) -> Value:
    a = tl.broadcast_to(a, (sums.shape[0], tile_k))
    b = tl.broadcast_to(b, (tile_k, sums.shape[1]))
    if _INTERPRETED:
        a, b = _widen(a).to(tl.float32), _widen(b).to(tl.float32)
    if scale is not None:
        sums += tl.dot(a, b).to(tl.float32) * scale
    elif _INTERPRETED or a.dtype.is_fp8():
        # Tensor cores keep few bits of FP8 sums. The limit stops Triton from moving the add in.
        sums += tl.dot(a, b, max_num_imprecise_acc=tile_k).to(sums.dtype)
    else:
        sums = tl.dot(a, b, sums, out_dtype=sums.dtype)
    return sums


@device
def maximum(a: Value, b: Value) -> Value:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@device
def minimum(a: Value, b: Value) -> Value:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@device
def combine(kind: tl.constexpr, a: Value, b: Value) -> Value:
    return a + b if kind == "sum" else maximum(a, b) if kind == "max" else minimum(a, b)


@device
def _reduce_dimension(kind: tl.constexpr, x: Value, dim: tl.constexpr) -> Value:
    if kind == "sum":
        folded = tl.sum(x, dim, keep_dims=True)
    elif _INTERPRETED:
        # The interpreter is only quick with Triton's own reductions, which skip NaN.
        nan = x != x
        folded = (tl.max if kind == "max" else tl.min)(tl.where(nan, 0, x), dim, keep_dims=True)
        if x.dtype.is_floating():
            folded += tl.sum(tl.where(nan, x, 0), dim, keep_dims=True)
    elif kind == "max":
        folded = tl.reduce(x, dim, maximum, keep_dims=True)
    else:
        folded = tl.reduce(x, dim, minimum, keep_dims=True)
    return folded


@device
def reduce(kind: tl.constexpr, x: Value, shape: tl.constexpr) -> Value:
    """Reduce the dimensions in which `shape` is not 1."""
    x, _ = tl.broadcast(x, tl.full(shape, 0, tl.int1))
    for dim in tl.static_range(len(shape) - 1, -1, -1):
        if shape[dim] > 1:
            x = _reduce_dimension(kind, x, dim)
    return x


@device
def pick(x: Value, chosen: Value, dim: tl.constexpr) -> Value:
    """The one lane along `dim` that is chosen. Its bits are summed with zeros, which is exact."""
    raw: tl.constexpr = tl.core.get_int_dtype(x.dtype.primitive_bitwidth, False)
    bits = zero_outside(x, chosen).to(raw, bitcast=True)
    return tl.sum(bits, dim, keep_dims=True).to(raw).to(x.dtype, bitcast=True)


@device
def key_steps(
    first: Value, end: Value, inside: Value, keys: Value, rows: tl.constexpr, step: tl.constexpr
) -> Value:
    """The range of keys of each row and of all rows, and where three loops over the latter start.

    Every row sees all keys of the second loop. Steps start at multiples of `step`, so that the
    order of a row's sums does not depend on the other rows.
    """
    zeros = tl.full([rows, 1], 0, tl.int64)
    first, end = tl.maximum(first + zeros, 0), tl.minimum(end + zeros, keys)
    exists = zeros == 0 if inside is None else inside
    sees = exists & (first < end)
    lowest, highest = tl.min(tl.where(sees, first, keys)), tl.max(tl.where(sees, end, 0))
    before = lowest // step * step
    whole = ceil_div(tl.max(tl.where(exists, first, 0)), step) * step
    after = tl.maximum(tl.min(tl.where(exists, end, keys)) // step * step, whole)
    whole, after = tl.minimum(whole, highest), tl.minimum(after, highest)
    return first, end, lowest, highest, before, whole, after


@device
def attend(scores: Value, values: Value, top: Value, total: Value, sums: Value) -> Value:
    """One step of an online softmax: the new maximum, and the sums around it."""
    scores, _ = tl.broadcast(scores, tl.full([sums.shape[0], values.shape[0]], 0, tl.int1))
    new_top = maximum(top, _reduce_dimension("max", scores, 1))
    shift = tl.where(new_top == -float("inf"), 0.0, new_top)
    weights, decay = tl.exp(scores - shift), tl.exp(top - shift)
    sums = accumulate(cast(weights, values.dtype), values, sums * decay, values.shape[0], None)
    return new_top, total * decay + tl.sum(weights, 1, keep_dims=True), sums


@device
def tanh(x: Value) -> Value:
    """The hardware's tanh is too coarse for a soft cap. Near 0 the quotient would cancel."""
    y = x * x
    series = x * (1 + y * (-1 / 3 + y * (2 / 15 - y * (17 / 315))))
    return tl.where(y < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))


def _from_libdevice(name: str, on_arrays: Callable[..., Any]) -> Any:
    """The interpreter cannot call libdevice, so there NumPy computes the function in float64."""
    if not _INTERPRETED:
        return getattr(libdevice, name)

    def interpreted(*operands: Value) -> Value:
        first, *rest = tl.broadcast(*operands) if operands[1:] else operands
        result = first.handle.clone()
        arrays = (x.handle.data.astype(np.float64) for x in (first, *rest))
        result.data = on_arrays(*arrays).astype(result.data.dtype)
        return tl.tensor(result, first.type)

    return interpreted


sin = _from_libdevice("sin", np.sin)
cos = _from_libdevice("cos", np.cos)
log1p = _from_libdevice("log1p", np.log1p)
expm1 = _from_libdevice("expm1", np.expm1)
floor = _from_libdevice("floor", np.floor)
ceil = _from_libdevice("ceil", np.ceil)
roundeven = _from_libdevice("rint", np.rint)
_pow = _from_libdevice("pow", np.float_power)


@device
def power(base: Value, exponent: Value) -> Value:
    """In float64, since Triton's own `powf` loses digits as the result gets far from 1."""
    return _pow(base.to(tl.float64), exponent.to(tl.float64)).to(tl.float32)


@device
def mod(a: Value, b: Value) -> Value:
    """The result has the sign of `b`. Triton's own remainder has that of `a`."""
    rest = a % tl.where(b == 0, 1, b)
    return tl.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@device
def floordiv(a: Value, b: Value) -> Value:
    divisor = tl.where(b == 0, 1, b)
    rounded_up = (a % divisor != 0) & ((a ^ b) < 0)
    return tl.where(b == 0, 0, a // divisor - rounded_up.to(a.dtype))


@device
def shl(a: Value, b: Value) -> Value:
    """Shift twice: LLVM turns a select of 0 into a shift that ignores the count's high word."""
    width: tl.constexpr = a.dtype.primitive_bitwidth
    count = tl.where((b >= 0) & (b < width), b, width)
    return (a << (count >> 1)) << (count - (count >> 1))


@device
def shr(a: Value, b: Value) -> Value:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((b >= 0) & (b < last), b, last)


@device
def _e2m1(x: Value) -> Value:
    """The codes are evenly spaced up to 2, then up to 4, then up to 6."""
    size = tl.minimum(tl.abs(x), 6.0)
    code = tl.minimum(
        tl.minimum(2 * size + _ROUNDER, size + (2 + _ROUNDER)), size * 0.5 + (4 + _ROUNDER)
    )
    sign = x.to(tl.int32, bitcast=True) >> 28 & 8
    return tl.where(x == x, code.to(tl.int32, bitcast=True) & 7 | sign, 0)


@device
def pack_e2m1(low: Value, high: Value) -> Value:
    return (_e2m1(low) | _e2m1(high) << 4).to(tl.uint8)


@device
def _widen(x: Value) -> Value:
    """Convert to the type that arithmetic is done in."""
    if _INTERPRETED and (x.dtype.is_bf16() or x.dtype.is_fp8()):
        wide = _decode(x)
    elif x.dtype.is_floating():
        wide = x.to(tl.float32)
    elif x.dtype.primitive_bitwidth < 32:
        wide = x.to(tl.int32)
    else:
        wide = x
    return wide


@device
def _to_integer(x: Value, dtype: tl.constexpr) -> Value:
    """Narrow types round to even, and wide ones towards zero. Floats saturate, and NaN gives 0."""
    low: tl.constexpr = dtype.get_int_min_value()
    high: tl.constexpr = dtype.get_int_max_value()
    if x.dtype.is_floating():
        x = tl.where(x == x, x, 0.0)
    if dtype.primitive_bitwidth < 32:
        x = tl.minimum(tl.maximum(x, low), high)
        if x.dtype.is_floating():
            x = x + _ROUNDER - _ROUNDER
    elif x.dtype.is_floating():
        whole = tl.maximum(x, low * 1.0).to(dtype)
        x = tl.where(x >= low * -1.0, tl.full([], high, dtype), whole)
    return x.to(dtype)


@device
def cast(x: Value, dtype: tl.constexpr) -> Value:
    wide = _widen(x)
    if dtype == tl.int1:
        result = wide != 0
    elif dtype.is_int():
        result = _to_integer(wide, dtype)
    elif _INTERPRETED and (dtype.is_bf16() or dtype.is_fp8()):
        result = _encode(wide.to(tl.float32), dtype)
    elif dtype.is_fp8():
        # On sm89 Triton's own conversion truncates to float16 first, and so rounds twice.
        name: tl.constexpr = "e5m2" if dtype == tl.float8e5 else "e4m3"
        code: tl.constexpr = "cvt.rn.satfinite." + name + "x2.f32 $0, $1, $1;"
        both = tl.inline_asm_elementwise(code, "=h,f", [wide.to(tl.float32)], tl.int16, True, 1)
        result = both.to(tl.int8).to(dtype, bitcast=True)
    else:
        result = wide.to(tl.float32).to(dtype)
    return result


@device
def bitcast(x: Value, dtype: tl.constexpr) -> Value:
    """A bool is a byte in memory, and a bit to Triton."""
    if x.dtype == tl.int1:
        x = x.to(tl.uint8)
    return x.to(tl.uint8, bitcast=True) != 0 if dtype == tl.int1 else x.to(dtype, bitcast=True)


# The interpreter truncates to bfloat16, multiplies it as integers, and rounds FP8's ties and
# overflows wrongly. So there these two do what a GPU's conversions do.


@device
def _decode(x: Value) -> Value:
    if x.dtype.is_bf16():
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    byte = x.to(tl.uint8, bitcast=True).to(tl.uint16)
    if x.dtype == tl.float8e5:
        return (byte << 8).to(tl.float16, bitcast=True).to(tl.float32)
    half = ((byte & 128) << 8 | (byte & 127) << 7).to(tl.float16, bitcast=True)
    return tl.where(byte & 127 == 127, float("nan"), half.to(tl.float32) * 256)


@device
def _encode(x: Value, dtype: tl.constexpr) -> Value:
    bits = x.to(tl.uint32, bitcast=True)
    if dtype.is_bf16():
        rounded = (bits.to(tl.uint64) + 0x7FFF + (bits >> 16 & 1)) >> 16
        return tl.where(x == x, rounded, 0x7FFF).to(tl.uint16).to(dtype, bitcast=True)
    kept, bias = dtype.fp_mantissa_width, dtype.exponent_bias
    size = tl.minimum(tl.abs(x), 57344.0 if dtype == tl.float8e5 else 448.0)
    power = (size.to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    rounder = tl.maximum(power, 2.0 ** (1 - bias)) * 2.0 ** (23 - kept)
    code = ((size + rounder - rounder) * 2.0 ** (bias - 127)).to(tl.uint32, bitcast=True)
    byte = tl.where(x == x, code >> (23 - kept) | bits >> 24 & 128, 127)
    return byte.to(tl.uint8).to(dtype, bitcast=True)
