"""`Quantized` and `quantize`, for traced tensors and for plain ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from fusewright.driver.fused import library_op
from fusewright.frontend import layouts, matmul, quantization
from fusewright.frontend.dims import size_of
from fusewright.frontend.formats import FP4, LAYOUTS, Format
from fusewright.frontend.tensor import Tensor, is_real, unwrap
from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.interface import Record
from fusewright.ir.sizes import Size


def _hints(x: Any) -> list[int]:
    """A tensor's sizes in this call, without fixing any."""
    return (
        [x.solver.hint(n) for n in x.place.node.shape] if isinstance(x, Tensor) else list(x.shape)
    )


def _check_options(format: object, layout: object, global_scale: Any) -> None:
    if not isinstance(format, Format):
        raise FusewrightError(
            f"{format!r} is not a format. Give a `fw.Format`, such as `fw.NVFP4`."
        )
    if layout not in LAYOUTS:
        raise FusewrightError(f"There is no layout {layout!r}. Choose one of {', '.join(LAYOUTS)}.")
    one = isinstance(global_scale, Tensor | torch.Tensor) and set(_hints(global_scale)) <= {1}
    if not one and not isinstance(global_scale, int | float | None):
        raise FusewrightError("`global_scale` must be one number. Give a float or a tensor of one.")


def _number(global_scale: Any) -> Any:
    if isinstance(global_scale, Tensor):
        return quantization.finite_global_scale(global_scale.reshape(()).float())
    return None if global_scale is None else quantization.finite_global_scale(float(global_scale))


class Quantized(Record):
    """Narrow elements and their scales. Wrapping a checkpoint's tensors copies nothing."""

    def __init__(
        self, data: Any, scale: Any, format: Format, layout: str = "row", global_scale: Any = None
    ) -> None:
        _check_options(format, layout, global_scale)
        for name, part, dtype in (
            ("data", data, format.element),
            ("scale", scale, format.scale_dtype),
        ):
            allowed = [
                dtype,
                *([torch.uint8] if dtype.itemsize == 1 else [torch.bfloat16, torch.float16]),
            ]
            if not isinstance(part, Tensor | torch.Tensor) or part.dtype not in allowed:
                found = getattr(part, "dtype", type(part).__name__)
                raise FusewrightError(
                    f"`{name}` is {found}. Give this format a tensor of {allowed}."
                )
        shape = _hints(data)
        if not shape:
            raise FusewrightError("`data` has no axes. Give a vector or a matrix.")
        shape[-1] *= 2 if format.element == FP4 else 1
        blocks, given = quantization.scale_shape(shape, format), tuple(_hints(scale))
        if layout == "swizzled":
            wanted: tuple[Size, ...] = (layouts.swizzled_length(blocks),)
            fits = sizes.product(given) == wanted[0]
        else:
            wanted = blocks
            flat = (sizes.product(blocks[:-1]), blocks[-1]), *[blocks[:-1]] * (blocks[-1] == 1)
            fits = given in (blocks, *flat) or sizes.product(given) == sizes.product(blocks) == 1
        if not fits:
            raise FusewrightError(
                f"`scale` has shape {given}, and {tuple(shape)} elements of this format have "
                f"{wanted} in the {layout} layout. Check the format, the layout and which axis "
                "comes last."
            )
        if layout == "swizzled" and is_real(scale) and scale.is_contiguous():
            scale = scale.view(-1) if scale.ndim != 1 else scale
        self._data, self._scale, self._transposed = data, scale, False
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
        return (
            f"Quantized(data of {tuple(_hints(self.data))}, {self.format}, layout={self.layout!r})"
        )

    @property
    def data(self) -> Any:
        return self._data.mT if self._transposed else self._data

    @property
    def scale(self) -> Any:
        return self._scale.mT if self._transposed and self._scale.ndim > 1 else self._scale

    @property
    def mT(self) -> Quantized:
        """The last two axes swapped. Blocks and packed pairs then run down the columns."""
        if self._data.ndim < 2:
            raise FusewrightError("A quantised vector has no transpose. Quantise a matrix.")
        return self.from_parts({**self.parts(), "transposed": not self._transposed})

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
        divisor = _number(self.global_scale)
        result = quantization.dequantized(values, self._scales(), self.format, divisor)
        return result.mT if self._transposed else result

    def _scales(self) -> Tensor:
        """One for each block, whatever the layout."""
        *leading, width = map(size_of, self._data.shape)
        width *= 2 if self.format.element == FP4 else 1
        shape = quantization.scale_shape((*leading, width), self.format)
        return layouts.read_back(self._scale, self.layout, shape)

    @property
    def _arrangement(self) -> tuple[Format, bool, bool]:
        """The row and column layouts differ only in strides."""
        return self.format, self._transposed, self.layout == "swizzled"

    def copy_(self, source: Quantized) -> Quantized:
        """Write another's elements and scales into this one's tensors."""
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


def _multiply(make: Callable[..., Node], a: Any, b: Any, *more: Any) -> Tensor:
    """Global scales divide the product."""
    solver, nodes = unwrap(*(x._data if isinstance(x, Quantized) else x for x in (a, b)), *more)
    factors = [
        quantization.factor(x._data, x._scales(), x.format, x._transposed)
        if isinstance(x, Quantized)
        else matmul.Factor(node)
        for x, node in zip((a, b), nodes, strict=False)
    ]
    product = Tensor(solver, make(solver, *factors, *nodes[2:]))
    for x in (a, b):
        if isinstance(x, Quantized) and x.global_scale is not None:
            product = product * (1 / _number(x.global_scale))
    return product


def grouped_matmul(a: Any, b: Any, offsets: Any) -> Tensor:
    """Rows `offsets[g]` up to `offsets[g + 1]` of `a` (M, K), times `b[g]` of `b` (G, K, N).

    `offsets` is int32, and is only read on the device. Rows outside all groups give zeros.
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
    data, scales = quantization.quantized(x, format, static, _number(global_scale))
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
