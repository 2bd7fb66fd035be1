"""`Quantized` and `quantize`, for traced tensors and for plain ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from fusewright.driver.fused import library_op
from fusewright.frontend import block_index, layouts, matmul, quantization, stored
from fusewright.frontend.dims import dim, size_of
from fusewright.frontend.formats import FP4, LAYOUTS, Format
from fusewright.frontend.tensor import Tensor, is_real, unwrap
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.pytrees import PytreeNode, leaves


def _check_options(format: object, layout: object, global_scale: Any) -> None:
    if not isinstance(format, Format):
        raise FusewrightError(
            f"{format!r} is not a format. Give a `fw.Format`, such as `fw.NVFP4`."
        )
    if layout not in LAYOUTS:
        raise FusewrightError(f"There is no layout {layout!r}. Choose one of {', '.join(LAYOUTS)}.")
    one = isinstance(global_scale, Tensor | torch.Tensor) and set(stored.hints(global_scale)) <= {1}
    if not one and not isinstance(global_scale, int | float | None):
        raise FusewrightError("`global_scale` must be one number. Give a float or a tensor of one.")


def _global_scale(global_scale: Any) -> Any:
    if isinstance(global_scale, Tensor):
        return quantization.finite_global_scale(global_scale.reshape(()).float())
    return None if global_scale is None else quantization.finite_global_scale(float(global_scale))


class Quantized(PytreeNode):
    """Narrow elements and their scales. Wrapping a checkpoint's tensors copies nothing.

    With `widths`, each range of that many rows has one scale, as q, k and v do in fused weights.
    Those scales are copied out, into one for each row.
    """

    def __init__(
        self,
        data: Any,
        scale: Any,
        format: Format,
        layout: str = "row",
        global_scale: Any = None,
        *,
        widths: Sequence[int] | None = None,
    ) -> None:
        _check_options(format, layout, global_scale)
        stored.check_types(data, scale, format)
        if widths is not None:
            scale, format = stored.scales_by_row(data, scale, format, widths)
        transposed = False
        if layout != "swizzled":
            data, scale, transposed = stored.upright(data, scale, format)
        stored.check_shapes(data, scale, format, layout)
        if layout == "swizzled" and is_real(scale) and scale.is_contiguous():
            scale = scale.view(-1) if scale.ndim != 1 else scale
        self._data, self._scale, self._transposed = data, scale, transposed
        self.format, self.layout, self.global_scale = format, layout, global_scale

    def parts(self) -> dict[str, Any]:
        return {
            "data": self._data,
            "scale": self._scale,
            "global_scale": self.global_scale,
            "format": self.format,
            "layout": self.layout,
            "transposed": self._transposed,
        }

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        self = cls.__new__(cls)
        self._data, self._scale = parts["data"], parts["scale"]
        self.format, self.layout = parts["format"], parts["layout"]
        self.global_scale, self._transposed = parts["global_scale"], parts["transposed"]
        return self

    def __repr__(self) -> str:
        shape = tuple(stored.hints(self.data))
        return f"Quantized(data of {shape}, {self.format}, layout={self.layout!r})"

    @property
    def data(self) -> Any:
        return self._data.mT if self._transposed else self._data

    @property
    def scale(self) -> Any:
        return self._scale.mT if self._transposed and self._scale.ndim > 1 else self._scale

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the values. FP4 `data` is half as wide, since a byte holds two."""
        return tuple(self._oriented(stored.unpacked(self._data.shape, self.format)))

    def _oriented(self, axes: Sequence[Any]) -> list[Any]:
        """Reorder `axes` from the stored order to that of the values, or back."""
        return [*axes[:-2], axes[-1], axes[-2]] if self._transposed else list(axes)

    def _with(self, **changes: Any) -> Quantized:
        changed = self.from_parts({**self.parts(), **changes})
        changed.shared_parts = self.shared_parts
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
        values = quantization.elements(self._data, self.format)
        divisor = _global_scale(self.global_scale)
        result = quantization.dequantized(values, self._scales(), self.format, divisor)
        return result.mT if self._transposed else result

    def _block_counts(self) -> tuple[Any, ...]:
        shape = stored.unpacked(list(map(size_of, self._data.shape)), self.format)
        return quantization.scale_shape(shape, self.format)

    def _scales(self) -> Any:
        """One scale for each block. The swizzled layout can only be undone while tracing."""
        if is_real(self._scale):
            return self._scale.reshape(self._block_counts())
        return layouts.read_back(self._scale, self.layout, self._block_counts())

    def __getitem__(self, key: Any) -> Quantized:
        """Some of the values, as views of the elements and the scales where PyTorch gives views."""
        keys = self._oriented(block_index.key_for_each_axis(key, self.shape))
        picked = block_index.select(keys, self._oriented(self.shape), self.format)
        if self.layout == "swizzled":
            counts = self._block_counts()
            if isinstance(self._data, Tensor):
                counts = tuple(dim(self._data.solver, count) for count in counts)
            scale = self._scale.reshape(-1)[block_index.swizzled_range(picked.scale, counts)]
        else:
            scale = _indexed(self._scales(), picked.scale)
        transposed = self._transposed and not block_index.is_integer(keys[-2])
        data = _indexed(self._data, picked.data)
        part = self._with(data=data, scale=scale, format=picked.format, transposed=transposed)
        if picked.shares_scales:
            part.shared_parts = ("scale",)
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
    def _arrangement(self) -> tuple[Format, bool, bool]:
        """What a copy's two sides must share. The row and column layouts differ only in strides."""
        return self.format, self._transposed, self.layout == "swizzled"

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
        scale, place = source._scale, self._scale
        scale = scale if scale.ndim == place.ndim else scale.reshape(place.shape)
        place.copy_(scale.view(place.dtype) if place.dtype.itemsize == 1 else scale)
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


def _multiply(make: Callable[..., Node], a: Any, b: Any, *more: Any) -> Tensor:
    """The product that `make` builds, divided by the global scales of its operands."""
    solver, nodes = unwrap(*(x._data if isinstance(x, Quantized) else x for x in (a, b)), *more)
    factors = [
        quantization.factor(x._data, x._scale, x.format, x.layout, x._transposed)
        if isinstance(x, Quantized)
        else matmul.Factor(node)
        for x, node in zip((a, b), nodes, strict=False)
    ]
    product = Tensor(solver, make(solver, *factors, *nodes[2:]))
    for x in (a, b):
        if isinstance(x, Quantized) and x.global_scale is not None:
            product = product * (1 / _global_scale(x.global_scale))
    return product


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
    _check_options(format, layout, global_scale)
    if is_real(x):
        result: Quantized = _quantize(x, format, layout, scale, global_scale)
        return result
    solver, _ = unwrap(x)
    if not isinstance(x, Tensor) or not x.ndim or (format.element == FP4 and x.shape[-1] % 2):
        raise FusewrightError(
            "`quantize` takes a vector or a matrix, for FP4 of even width. Reshape or pad it."
        )
    static = None
    if scale is not None:
        static = Tensor(solver, unwrap(x, scale)[1][1])
        if static.dtype != format.scale_dtype:
            static = static.to(format.scale_dtype)
    data, scales = quantization.quantized(x, format, static, _global_scale(global_scale))
    parts = {"data": data, "scale": layouts.laid_out(scales, layout), "global_scale": global_scale}
    return Quantized.from_parts({**parts, "format": format, "layout": layout, "transposed": False})


@library_op
def _quantize(x: Any, format: Format, layout: str, scale: Any, global_scale: Any) -> Quantized:
    return quantize(x, format, layout=layout, scale=scale, global_scale=global_scale)


@library_op
def _dequantize(q: Quantized) -> Any:
    return q.dequantize()


@library_op
def _copy(destination: Quantized, source: Quantized) -> None:
    destination.copy_(source)
