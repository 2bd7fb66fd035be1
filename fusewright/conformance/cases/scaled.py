"""GEMMs on quantised operands. Elements are small whole numbers, which FP8 MMAs add exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import BF16, COOPERATIVE, F16, F32, MANY_TILES, N, same
from fusewright.conformance.quantization import FP4, unswizzle, values_of

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DEPTH = 400
"""Three blocks of 128, and a short one."""


@dataclass(frozen=True)
class Side:
    """An operand, given as elements and scales. Without a format its scales are ignored."""

    shape: tuple[int | str, ...]
    format: fw.Format | None
    layout: str = "row"
    dtype: torch.dtype = BF16

    def args(self) -> list[Data]:
        fmt, (*batch, rows, depth) = self.format, self.shape
        if fmt is None:
            return [Data(self.shape, self.dtype, whole=True), Data((1,))]
        if fmt.element == FP4:
            shape = (*batch, rows, int(depth) // 2)
            data = Data(shape, torch.uint8, fill=lambda n, g: torch.randint(256, n, generator=g))
        else:
            data = Data(self.shape, fmt.element, 30 if fmt.element == torch.int8 else 1, whole=True)

        def scales(shape: list[int], generator: torch.Generator) -> torch.Tensor:
            counts = [-(-n // b) if b else 1 for n, b in zip(shape[-2:], fmt.block, strict=True)]
            if self.layout == "swizzled":
                counts = [-(-counts[0] // 128) * -(-counts[1] // 4) * 512]
            values = torch.rand(*shape[:-2], *counts, generator=generator) + 0.5
            return values.mT.contiguous().mT if self.layout == "column" else values

        return [data, Data(self.shape, fmt.scale_dtype, fill=scales)]

    def traced(self, data: Value, scale: Value) -> Any:
        return fw.Quantized(data, scale, self.format, self.layout) if self.format else data

    def exact(self, data: Value, scale: Value) -> Any:
        if self.format is None:
            return data
        if self.format.element == FP4:
            data = values_of(data.byte(), FP4)
        if self.layout == "swizzled":
            scale = unswizzle(scale, len(data), data.shape[1] // (self.format.block[1] or 1))
        for axis, length in zip((-2, -1), self.format.block, strict=True):
            size = data.shape[axis]
            scale = scale.repeat_interleave(length or size, axis).narrow(axis, 0, size)
        return data * scale


def product(
    name: str,
    a: Side,
    b: Side,
    then: Function = lambda y: y,
    exactly: Function | None = None,
    more: Sequence[Data] = (),
    **options: Any,
) -> Case:
    """`then(a @ b.mT, *more)`."""

    def fn(x: Value, xs: Value, w: Value, ws: Value, *rest: Value) -> Any:
        return then(a.traced(x, xs) @ b.traced(w, ws).mT, *rest)

    def expect(x: Value, xs: Value, w: Value, ws: Value, *rest: Value) -> Any:
        return (exactly or then)(a.exact(x, xs) @ b.exact(w, ws).mT, *rest)

    return Case(name, fn, expect, [*a.args(), *b.args(), *more], **options)


ROWS = Side((M, DEPTH), fw.FP8_1x128)
COLUMNS = Side((M, DEPTH), fw.FP8_1x128, "column")
WEIGHTS = Side((N, DEPTH), fw.FP8_128x128)


def everything(y: Value, bias: Value, residual: Value) -> Any:
    y = y + bias + residual
    return y, y.amax(-1), y.amin(0)


def interleaved(y: Value) -> Any:
    return y[:, 0::2] * y[:, 1::2]


def _both(name: str, fmt: fw.Format, **options: Any) -> Case:
    return product(name, Side((M, DEPTH), fmt), Side((N, DEPTH), fmt), **options)


def _dequantising(name: str, a: fw.Format | None, b: fw.Format, layout: str) -> Case:
    return product(name, Side((M, 192), a), Side((N, 192), b, layout), kernels=2, sizes=(130, 1))


CASES = [
    product(
        "groupwise-128x256",
        COLUMNS,
        WEIGHTS,
        lambda y: y.to(BF16),
        lambda y: y,
        dtypes=[BF16],
        sizes=(*MANY_TILES, 1, 0),
        pinned=COOPERATIVE,
    ),
    product("groupwise-256x128", ROWS, WEIGHTS, pinned={"tile": (256, 128), "cluster": (1, 2)}),
    product(
        "groupwise-128x192-with-everything",
        ROWS,
        Side((N, DEPTH), fw.FP8_128x128, "column"),
        everything,
        more=[Data((N,)), Data((M, N))],
        dtypes=[F32] * 3,
        kernels=3,
        pinned={"tile": (128, 192)},
    ),
    product(
        "groupwise-batch-of-square-blocks",
        Side((3, M, DEPTH), fw.Format(E5M2, (128, 128))),
        Side((3, N, DEPTH), fw.FP8_128x128),
    ),
    product("groupwise-by-column-of-b", ROWS, Side((N, DEPTH), fw.Format(E5M2, 256))),
    product("groupwise-interleaved-gate", ROWS, WEIGHTS, interleaved, pinned=COOPERATIVE),
    product("groupwise-weights-only", Side((M, DEPTH), None, dtype=F16), WEIGHTS),
    _both("groupwise-int8", fw.Format(torch.int8, 128)),
    _both("fp8-per-tensor", fw.FP8_TENSOR, pinned=COOPERATIVE),
    _both("fp8-per-row-e5m2", fw.Format(E5M2, (1, None))),
    _both("int8-per-row", fw.INT8_ROW),
    same(
        "int8-n-major",
        lambda x, w: x @ w,
        [Data((M, DEPTH), torch.int8, 40), Data((DEPTH, N), torch.int8, 40)],
        dtypes=[torch.int32],
        pinned=COOPERATIVE,
    ),
    _dequantising("nvfp4-operands", fw.NVFP4, fw.NVFP4, "swizzled"),
    _dequantising("mxfp8-by-mxfp4", fw.MXFP8, fw.MXFP4, "row"),
]
