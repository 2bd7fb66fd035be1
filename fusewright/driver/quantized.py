"""`Quantized` and `quantize`, for traced tensors and for plain ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from fusewright.driver.fused import library_op
from fusewright.frontend import (
    block_index,
    factors,
    global_scales,
    layouts,
    matmul,
    nibbles,
    quantization,
    stored,
)
from fusewright.frontend.custom_gradients import is_training, refused
from fusewright.frontend.dims import dim, size_of
from fusewright.frontend.formats import LAYOUTS, Format, per_item
from fusewright.frontend.tensor import Tensor, is_real, unwrap
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.pytrees import PytreeNode, leaves

_NO_GRADIENT = (
    "a quantised tensor passes gradients on only through `@` and `.dequantize()`, within the fused "
    "function that quantises it. For frozen weights, quantise `w.detach()`"
)


def _check_options(format: object, layout: object) -> None:
    if not isinstance(format, Format):
        raise FusewrightError(
            f"{format!r} is not a format. Give a `fw.Format`, such as `fw.NVFP4`."
        )
    if layout not in LAYOUTS:
        raise FusewrightError(f"There is no layout {layout!r}. Choose one of {', '.join(LAYOUTS)}.")


class Quantized(PytreeNode):
    """Narrow elements and their scales. Wrapping a checkpoint's tensors copies nothing.

    A value is `(element - zero_point) * scale / global_scale`. With `widths`, each range of that
    many rows has one scale or one global scale, as q, k and v do in fused weights. Those are
    copied out, into one for each row.
    """

    _source: Tensor | None = None
    """In a trace for training, what was quantised. Gradients pass straight through to it."""

    def __init__(
        self,
        data: Any,
        scale: Any,
        format: Format,
        layout: str = "row",
        global_scale: Any = None,
        *,
        widths: Sequence[int] | None = None,
        zero_point: Any = None,
    ) -> None:
        _check_options(format, layout)
        stored.check_types(data, scale, format)
        if zero_point is not None:
            stored.check_zero_point(zero_point, scale, format, layout)
        self._data, self._scale, self._zero_point, self._transposed = data, scale, zero_point, False
        self.format, self.layout = format, layout
        if widths is not None and format.block == (None, None):
            self._change_scales(lambda part: stored.by_row(data, part, widths, "scale"))
            self.format = Format.from_parts({**format.parts(), "block": (1, None)})
        elif widths is not None and not global_scales.varies(global_scale) and len(widths) != 1:
            raise FusewrightError(
                "`widths` needs a scale for each part. Give a format with one scale, such as "
                "`fw.FP8_TENSOR`, or a `global_scale` for each part."
            )
        if layout != "swizzled" and (turned := stored.turned(data, self._scale, self.format)):
            self._change_scales(lambda part: part.mT)
            if "data" in turned:
                self._data, self._transposed = data.mT, True
        stored.check_shapes(self._data, self._scale, self.format, layout)
        if layout == "swizzled" and is_real(scale) and self._scale.is_contiguous():
            self._scale = self._scale.view(-1) if scale.ndim != 1 else self._scale
        self.global_scale = global_scales.aligned(global_scale, self._data, self.format, widths)

    def _change_scales(self, change: Callable[[Any], Any]) -> None:
        """A tensor of zero points has the shape of the scales, and follows them."""
        self._scale = change(self._scale)
        if isinstance(self._zero_point, torch.Tensor):
            self._zero_point = change(self._zero_point)

    def parts(self) -> dict[str, Any]:
        parts = {
            "data": self._data,
            "scale": self._scale,
            "global_scale": self.global_scale,
            "format": self.format,
            "layout": self.layout,
            "transposed": self._transposed,
        }
        # Bundles name each part as an argument, and those of release 0.1.0 have no zero point.
        if self._zero_point is not None:
            parts["zero_point"] = self._zero_point
        return parts

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        self = cls.__new__(cls)
        self._data, self._scale = parts["data"], parts["scale"]
        self.format, self.layout = parts["format"], parts["layout"]
        self.global_scale, self._transposed = parts["global_scale"], parts["transposed"]
        self._zero_point = parts.get("zero_point")
        return self

    def __repr__(self) -> str:
        shape = tuple(stored.hints(self.data))
        return f"Quantized(data of {shape}, {self.format}, layout={self.layout!r})"

    @property
    def data(self) -> Any:
        return self._as_seen(self._data)

    def _as_seen(self, part: Any) -> Any:
        return part.mT if self._transposed and getattr(part, "ndim", 0) > 1 else part

    @property
    def scale(self) -> Any:
        return self._as_seen(self._scale)

    @property
    def zero_point(self) -> Any:
        return self._as_seen(self._zero_point)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the values. 4-bit `data` is narrower, since each byte holds two."""
        data = self._data
        return tuple(self._oriented(stored.unpacked(data.shape, data.dtype, self.format)))

    def _oriented(self, axes: Sequence[Any]) -> list[Any]:
        """Reorder `axes` from the stored order to that of the values, or back."""
        return [*axes[:-2], axes[-1], axes[-2]] if self._transposed else list(axes)

    def _with(self, **changes: Any) -> Quantized:
        changed = self.from_parts({**self.parts(), **changes})
        changed.shared_parts, changed._source = self.shared_parts, self._source
        return changed

    @property
    def mT(self) -> Quantized:
        """The last two axes swapped. Blocks and packed pairs then run down the columns."""
        if self._data.ndim < 2:
            raise FusewrightError("A quantised vector has no transpose. Quantise a matrix.")
        return self._with(transposed=not self._transposed)

    @property
    def T(self) -> Quantized:
        if self._data.ndim > 2:
            raise FusewrightError("`.T` of a quantised batch would move its rows. Use `.mT`.")
        return self.mT if self._data.ndim == 2 else self

    def dequantize(self) -> Any:
        """The values that this stands for, in fp32."""
        if not isinstance(self._data, Tensor):
            return _dequantize(self)
        zero_point = self._zero_point
        zero_point = self._by_block(zero_point) if isinstance(zero_point, Tensor) else zero_point
        values = quantization.elements(self._data, self.format, zero_point)
        divisor = global_scales.divisor(self.global_scale)
        values = quantization.dequantized(values, self._scales(), self.format, divisor)
        if (source := self._source) is not None:
            values = values._with_gradient_of(lambda: source)
        return self._as_seen(values)

    def _rounded(self, dtype: torch.dtype) -> Any:
        """The values. They are rounded before any transpose, which a GEMM does for free."""
        return self._as_seen(self._with(transposed=False).dequantize().to(dtype))

    def _block_counts(self) -> tuple[Any, ...]:
        shape = stored.unpacked(list(map(size_of, self._data.shape)), self._data.dtype, self.format)
        return quantization.scale_shape(shape, self.format)

    def _by_block(self, part: Any) -> Any:
        """One value for each block. The swizzled layout can only be undone while tracing."""
        if is_real(part):
            return part.reshape(self._block_counts())
        return layouts.read_back(part, self.layout, self._block_counts())

    def _scales(self) -> Any:
        return self._by_block(self._scale)

    def __getitem__(self, key: Any) -> Quantized:
        """Some of the values, as views of the elements and the scales where PyTorch gives views."""
        keys = self._oriented(block_index.key_for_each_axis(key, self.shape))
        shape, count = self._oriented(self.shape), per_item(self.format, self._data.dtype)
        picked = block_index.select(keys, shape, self.format, count)
        transposed = self._transposed and not block_index.is_integer(keys[-2])
        data = _indexed(self._data, picked.data)
        part = self._with(data=data, format=picked.format, transposed=transposed)
        if self.layout == "swizzled":
            counts = self._block_counts()
            if isinstance(self._data, Tensor):
                counts = tuple(dim(self._data.solver, count) for count in counts)
            part._scale = self._scale.reshape(-1)[block_index.swizzled_range(picked.scale, counts)]
        else:
            part._change_scales(lambda each: _indexed(self._by_block(each), picked.scale))
        if any(varying := global_scales.axes_that_vary(self.global_scale)):
            lengths = [1 if each else None for each in varying]
            part.global_scale = self.global_scale[block_index.of_scales(keys, shape, lengths)[0]]
        if self._source is not None:
            part._source = self._source[tuple(keys)]
        if picked.shares_scales:
            part.shared_parts = "scale", "zero_point"
        return part

    def __setitem__(self, key: Any, source: Quantized) -> None:
        if any(isinstance(item, torch.Tensor) for item in leaves(key)):
            raise FusewrightError(
                "To write rows by index, use `fw.scatter_rows(dst, index, value)`."
            )
        self[key].copy_(source)

    def __iter__(self) -> Iterator[Quantized]:
        return (self[row] for row in range(self.shape[0]))

    @property
    def _shares_scales(self) -> bool:
        """True of a slice that cuts a block, whose scale the rest of that block still needs."""
        return "scale" in self.shared_parts

    @property
    def _arrangement(self) -> tuple[object, ...]:
        """What a copy's two sides must share. The row and column layouts differ only in strides."""
        zero_point = "tensor" if isinstance(self._zero_point, torch.Tensor) else self._zero_point
        swizzled = self.layout == "swizzled"
        return self.format, self._transposed, swizzled, self._data.dtype.itemsize, zero_point

    def copy_(self, source: Quantized) -> Quantized:
        """Write the elements and the scales of `source` into this value's tensors."""
        if self._shares_scales:
            raise FusewrightError(
                "This slice shares scales with elements outside it, which a copy would change. "
                "Write whole blocks, or only `.data`."
            )
        if not isinstance(self._data, Tensor):
            _copy(self, source)
            return self
        if not isinstance(source, Quantized) or source._arrangement != self._arrangement:
            raise FusewrightError(
                f"Only a like tensor can be copied into {self}. "
                "Write `dst.copy_(fw.quantize(x, dst.format, layout=dst.layout))`."
            )
        self._data.copy_(source._data.view(self._data.dtype))
        self._source = source._source
        scale, place = source._scale, self._scale
        scale = scale if scale.ndim == place.ndim else scale.reshape(place.shape)
        place.copy_(scale.view(place.dtype) if place.dtype.itemsize == 1 else scale)
        if isinstance(self._zero_point, Tensor):
            self._zero_point.copy_(source._zero_point.reshape(self._zero_point.shape))
        return self

    def __matmul__(self, other: Any) -> Any:
        return _multiply(matmul.matmul, self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _multiply(matmul.matmul, other, self)


def _indexed(part: Any, key: tuple[Any, ...]) -> Any:
    """PyTorch cannot gather every one-byte type, so those are gathered as bytes."""
    if part.dtype.itemsize == 1 and isinstance(key[0], torch.Tensor):
        return part.view(torch.uint8)[key].view(part.dtype)
    return part[key]


def _multiply(make: Callable[..., Node], *operands: Any) -> Tensor:
    """Its gradient is that of the product of the operands' values in 16 bits."""
    unwrapped = (factors.Parts(**x.parts()) if isinstance(x, Quantized) else x for x in operands)
    product, pair = factors.multiply(make, *unwrapped), operands[:2]
    if not any(isinstance(x, Quantized) for x in pair):
        return product

    def in_16_bits() -> Tensor:
        is_half = any(getattr(x, "dtype", None) == torch.float16 for x in pair)
        dtype = torch.float16 if is_half else torch.bfloat16
        rounded = (x._rounded(dtype) if isinstance(x, Quantized) else x.to(dtype) for x in pair)
        return factors.multiply(make, *rounded, *operands[2:])

    return product._with_gradient_of(in_16_bits)


def grouped_matmul(a: Any, b: Any, offsets: Any) -> Tensor:
    """Rows `offsets[g]` up to `offsets[g + 1]` of `a` (M, K), times `b[g]` of `b` (G, K, N).

    `offsets` is only read on the device. Given G of them, they are the ends of the groups, as in
    `torch._grouped_mm`. Rows outside all groups give zeros.
    """
    return _multiply(matmul.grouped_matmul, a, b, offsets)


def quantize(
    x: Any, format: Format, *, layout: str = "row", scale: Any = None, global_scale: Any = None
) -> Quantized:
    """Round `x` to `format`, in blocks along its last axes.

    `scale` is a static scale, used in place of one from the data. `global_scale` multiplies the
    values before their scales are made, so that they fit a narrow scale type.
    """
    _check_options(format, layout)
    if is_real(x):
        result: Quantized = _quantize(x, format, layout, scale, global_scale)
        return result
    solver, _ = unwrap(x)
    if not isinstance(x, Tensor) or not x.ndim or (per_item(format) > 1 and x.shape[-1] % 2):
        raise FusewrightError(
            "`quantize` takes a vector or a matrix, for FP4 of even width, and for 4-bit "
            "integers too. Reshape or pad it."
        )
    static = None
    if scale is not None:
        static = Tensor(solver, unwrap(x, scale)[1][1])
        if static.dtype != format.scale_dtype:
            static = static.to(format.scale_dtype)
    global_scale = global_scales.aligned(global_scale, x, format)
    data, scales = quantization.quantized(x, format, static, global_scales.divisor(global_scale))
    data, scales = (t._marked(refused(t.node, _NO_GRADIENT, x.node)) for t in (data, scales))
    parts = {"data": data, "scale": layouts.laid_out(scales, layout), "global_scale": global_scale}
    parts |= {"format": format, "layout": layout, "transposed": False}
    result = Quantized.from_parts({**parts, "zero_point": nibbles.symmetric_zero_point(format)})
    result._source = x.clone() if is_training() else None
    return result


@library_op
def _quantize(x: Any, format: Format, layout: str, scale: Any, global_scale: Any) -> Quantized:
    return quantize(x, format, layout=layout, scale=scale, global_scale=global_scale)


@library_op
def _dequantize(q: Quantized) -> Any:
    return q.dequantize()


@library_op
def _copy(destination: Quantized, source: Quantized) -> None:
    destination.copy_(source)
