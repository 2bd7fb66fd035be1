"""Matmuls of quantised tensors: their elements, scales and global scales as a GEMM takes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.frontend import build, global_scales, layouts, quantization, stored
from fusewright.frontend.dims import size_of
from fusewright.frontend.formats import FP4, INTEGERS, NIBBLES, Format
from fusewright.frontend.matmul import Factor
from fusewright.frontend.quantization import code, scale_shape
from fusewright.frontend.tensor import Tensor, unwrap
from fusewright.ir import decoding
from fusewright.ir.definitions.reductions import BLOCK_SCALED_CODES
from fusewright.ir.dtypes import BF16, F16, DType
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape

_16_BITS = torch.bfloat16, torch.float16


def _exact_in(fmt: Format) -> tuple[DType, ...]:
    """Types with the digits and the range for every element times every scale."""
    if fmt.rule != "exact":
        return (BF16,)
    if fmt.scale_dtype != torch.float8_e4m3fn or fmt.element in INTEGERS:
        return ()
    return (BF16, F16) if fmt.element == FP4 else (BF16,)


@dataclass(frozen=True, eq=False)
class Parts:
    """Those of a traced `Quantized`."""

    data: Tensor
    scale: Tensor
    global_scale: Any
    format: Format
    layout: str
    transposed: bool
    zero_point: Tensor | int | None = None

    def _elements(self, counts: Shape, other: Any) -> Node:
        """Integers that need decoding take the other operand's type, if that holds them all."""
        fmt, zero_point = self.format, self.zero_point
        if fmt.element not in NIBBLES and zero_point is None:
            return decoding.decode_elements(build.builder(), self.data.node, code(fmt.element))
        if isinstance(zero_point, Tensor):
            zero_point = layouts.read_back(zero_point, self.layout, counts)
        narrow = (torch.int8, torch.float8_e4m3fn) if fmt.element in NIBBLES else ()
        dtype = other if other in (*_16_BITS, *narrow) else torch.bfloat16
        return quantization.elements(self.data, fmt, zero_point).to(dtype).node

    def _composite(self, shape: Shape, scales: Tensor) -> Node | None:
        """The operand as a `dequantize`, if its format is one that an MMA may decode."""
        fmt, (rows, cols) = self.format, self.format.block
        if fmt.element in INTEGERS or rows != 1 or cols is None:
            return None
        attrs: dict[str, Any] = {"block": cols, "codes": (code(fmt.element), code(fmt.scale_dtype))}
        if attrs["codes"] not in BLOCK_SCALED_CODES:
            return None
        if self.layout == "swizzled":
            scales = layouts.swizzled_vector(self.scale, scale_shape(shape, fmt))
            attrs["swizzled"] = True
        operands = [self.data.node, scales.node]
        return build.builder().node("dequantize", operands, BF16, shape, **attrs)

    def factor(self, other: Any) -> Factor:
        """`other` is the type of the other operand's elements."""
        fmt, (rows, cols) = self.format, self.format.block
        shape = stored.unpacked(tuple(map(size_of, self.data.shape)), self.data.dtype, fmt)
        scales = layouts.read_back(self.scale, self.layout, counts := scale_shape(shape, fmt))
        return Factor(
            self._elements(counts, other),
            quantization.scale_value(scales, fmt).node,
            (rows or 1, cols or 1),
            self.transposed,
            _exact_in(fmt),
            self._composite(shape, scales),
            rounds=fmt.element in NIBBLES and other in _16_BITS and cols is not None,
        )


def multiply(make: Callable[..., Node], a: Any, b: Any, *offsets: Any) -> Tensor:
    """The product that `make` builds, divided by the global scales of its operands."""
    solver, nodes = unwrap(*(x.data if isinstance(x, Parts) else x for x in (a, b)), *offsets)
    types = [
        x.format.element if isinstance(x, Parts) else getattr(x, "dtype", None) for x in (a, b)
    ]
    left = a.factor(types[1]) if isinstance(a, Parts) else Factor(nodes[0])
    right = b.factor(types[0]) if isinstance(b, Parts) else Factor(nodes[1])
    product = Tensor(solver, make(solver, left, right, *nodes[2:]))
    for x, k_axis, other in (a, -1, nodes[1]), (b, -2, nodes[0]):
        if not isinstance(x, Parts) or x.global_scale is None:
            continue
        if offsets and k_axis == -2:
            rows = product.shape[0]
            divisor = global_scales.of_groups(x.global_scale, x.transposed, offsets[0], rows)
        else:
            rank = len(other.shape)
            divisor = global_scales.of_operand(x.global_scale, x.transposed, k_axis, rank)
        product = product * (1 / divisor)
    return product
