"""Quantising to every format and layout, alone and after other work, and reading it back."""

import math
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import BF16, F16, F32
from fusewright.conformance.cases.norms import rms_exactly
from fusewright.conformance.quantization import FP4, Quantization, unswizzle, values_of

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

FORMATS = {
    "fp8-tensor": fw.FP8_TENSOR,
    "fp8-row": fw.FP8_ROW,
    "fp8-1x128": fw.FP8_1x128,
    "fp8-128x128": fw.FP8_128x128,
    "int8-row": fw.INT8_ROW,
    "mxfp8": fw.MXFP8,
    "mxfp4": fw.MXFP4,
    "nvfp4": fw.NVFP4,
    "fp8-power-of-two": fw.Format(E4M3, 128, F32, "ceil", 1e-4),
    "ocp-mxfp4": fw.Format(FP4, 32, E8M0, "floor", 0),
    "e5m2-1x48": fw.Format(torch.float8_e5m2, 48),
}
SPANNING_ROWS = ("fp8-tensor", "fp8-128x128")
ROWS = (300, 1, 0)


def every_16_bit_value(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """In order, so that neighbours are alike and scales take every size; then shuffled."""
    bits = torch.arange(-(2**15), 2**15).short()
    values = torch.cat([bits.view(BF16).float(), bits.view(F16).float()])
    finite = values.nan_to_num(0, 0, 0)
    return torch.cat([values, finite[torch.randperm(len(values), generator=generator)]]).view(shape)


def near_ties(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Multiples of 1/64 up to 6, and the floats next to them, times a power of two a row."""
    grid = torch.randint(-384, 385, shape, generator=generator) / 64
    grid[:, ::16] = torch.tensor([6.0, 7.0])[torch.arange(shape[0]) % 2, None]
    nudge = torch.randint(-1, 2, shape, generator=generator, dtype=torch.int32) * (grid != 0)
    nudge[::3] = 0
    powers = 2.0 ** (torch.arange(shape[0]) % 25 - 16)
    return (grid.view(torch.int32) + nudge).view(F32) * powers[:, None]


def to_the_bit(name: str, fmt: Any) -> Case:
    spans = name in SPANNING_ROWS
    special = [] if spans else [Data((1024, 256), F32, fill=every_16_bit_value)]
    return Case(
        f"{name}-to-the-bit",
        lambda x: fw.quantize(x, fmt),
        lambda x: Quantization(x, fmt, exact=True),
        [Data((M, 256), F32, fill=near_ties)],
        [None],
        kernels=1 + (name == "fp8-tensor"),
        sizes=(300, 1),
        also=special or None,
    )


def after_norm(name: str, fmt: Any, layout: str, width: int, **options: Any) -> Case:
    return Case(
        f"norm-to-{name}-{layout}-{width}",
        lambda x, gain: fw.quantize(fw.rms_norm(x, gain), fmt, layout=layout),
        lambda x, gain: Quantization(rms_exactly(x, gain), fmt, layout),
        [Data((M, width)), Data((width,))],
        [None],
        kernels=1 + (name in SPANNING_ROWS),
        sizes=ROWS,
        **options,
    )


def add_norm_twice(width: int) -> Case:
    """The residual in place, the unquantised result, and the scales in two layouts."""

    def fn(x: Value, residual: Value, gain: Value, global_scale: Value) -> Any:
        residual.copy_(x + residual)
        y = fw.rms_norm(residual, gain)
        both = (
            fw.quantize(y, fw.NVFP4, layout=layout, global_scale=global_scale)
            for layout in ("swizzled", "row")
        )
        return y.to(BF16), *both

    def expect(x: Value, residual: Value, gain: Value, global_scale: Value) -> Any:
        residual.copy_((x + residual).to(BF16))
        y = rms_exactly(residual, gain)
        return y, *(
            Quantization(y, fw.NVFP4, layout, global_scale) for layout in ("swizzled", "row")
        )

    args = [
        Data((2, M, width)),
        Data((2, M, width)),
        Data((width,)),
        Data((1,), BF16, plant={0: 168}),
    ]
    return Case(
        f"add-norm-to-two-layouts-{width}", fn, expect, args, [BF16, None, None], sizes=(150, 1)
    )


def gated(name: str, halves: Function, fmt: Any) -> Case:
    def fn(x: Value) -> Any:
        gate, up = halves(x)
        return fw.quantize(fw.silu(gate) * up, fmt)

    def expect(x: Value) -> Any:
        gate, up = halves(x)
        return Quantization(functional.silu(gate) * up, fmt)

    return Case(f"swiglu-to-{name}", fn, expect, [Data((M, 2 * 2880))], [None], sizes=(40, 1))


def any_byte(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(256, shape, generator=generator)


def moderate_exponent(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(120, 127, shape, generator=generator)


def read_back(name: str, layout: str, rows: int, width: int) -> Case:
    fmt = FORMATS[name]
    height, length, packed = fmt.block[0] or rows, fmt.block[1] or width, fmt.element == FP4
    down, across = -(-rows // height), -(-width // length)
    stored = (-(-down // 128) * -(-across // 4) * 512,) if layout == "swizzled" else (down, across)

    def fn(data: Value, scale: Value) -> Any:
        y = fw.Quantized(data, scale, fmt, layout, 2.0).dequantize()
        return fw.rms_norm(y) if height == 1 else y

    def expect(data: Value, scale: Value) -> Any:
        scale = (
            values_of(scale.to(torch.uint8), fmt.scale_dtype) if fmt.scale_dtype != F32 else scale
        )
        scale = unswizzle(scale, down, across) if layout == "swizzled" else scale
        scale = scale.repeat_interleave(height, 0).repeat_interleave(length, 1)
        y = (values_of(data.to(torch.uint8), FP4) if packed else data) * scale[:rows, :width] / 2
        return rms_exactly(y) if height == 1 else y

    data = (
        Data((rows, width // 2), torch.uint8, fill=any_byte)
        if packed
        else Data((rows, width), fmt.element, 30)
    )
    scale = (
        Data(stored, F32)
        if fmt.scale_dtype == F32
        else Data(stored, torch.uint8, fill=moderate_exponent)
    )
    return Case(f"read-{name}-{layout}", fn, expect, [data, scale], sizes=(1,))


NAN_NEXT_DOOR = Data((8, 64), plant={(1, 3): math.nan, (2, 40): math.inf, 3: math.nan, 4: 0})

CASES = [
    *(to_the_bit(name, fmt) for name, fmt in FORMATS.items()),
    *(after_norm(name, FORMATS[name], "row", 2880) for name in list(FORMATS)[:8]),
    *(
        after_norm(name, FORMATS[name], "column", 1024)
        for name in ("fp8-1x128", "int8-row", "mxfp8", "fp8-128x128")
    ),
    *(
        after_norm(name, FORMATS[name], "swizzled", 2112)
        for name in ("fp8-1x128", "fp8-row", "mxfp8", "mxfp4")
    ),
    after_norm("nvfp4", fw.NVFP4, "swizzled", 80),
    after_norm("nvfp4", fw.NVFP4, "swizzled", 7168),
    after_norm("nvfp4", fw.NVFP4, "row", 1002),
    after_norm("fp8-1x128", fw.FP8_1x128, "row", 131),
    after_norm(
        "fp8-1x128", fw.FP8_1x128, "row", 16_448, pinned={"hold": "shared", "ctas_per_row": 2}
    ),
    add_norm_twice(4096),
    add_norm_twice(1000),
    gated("fp8-1x128", lambda x: x.chunk(2, dim=-1), fw.FP8_1x128),
    gated("mxfp4-interleaved", lambda x: (x[:, 0::2], x[:, 1::2]), fw.MXFP4),
    Case(
        "static-scale",
        lambda x, scale: fw.quantize(fw.rms_norm(x), fw.FP8_TENSOR, scale=scale),
        lambda x, scale: Quantization(rms_exactly(x), fw.FP8_TENSOR, static=scale),
        [Data((M, 520)), 2.0**-8],
        [None],
    ),
    Case(
        "norm-per-head-to-fp8",
        lambda x: fw.quantize(fw.rms_norm(x.unflatten(-1, (-1, 64))).flatten(-2), fw.MXFP8),
        lambda x: Quantization(rms_exactly(x.unflatten(-1, (-1, 64))).flatten(-2), fw.MXFP8),
        [Data((M, 320))],
        [None],
    ),
    Case(
        "nan-and-zero-rows",
        lambda x: [fw.quantize(x, fmt) for fmt in (fw.FP8_ROW, fw.INT8_ROW, fw.MXFP4, fw.NVFP4)],
        lambda x: [
            Quantization(x, fmt, exact=True)
            for fmt in (fw.FP8_ROW, fw.INT8_ROW, fw.MXFP4, fw.NVFP4)
        ],
        [NAN_NEXT_DOOR],
        [None] * 4,
        sizes=(1,),
    ),
    read_back("fp8-1x128", "row", 70, 2880),
    read_back("fp8-128x128", "row", 300, 200),
    read_back("int8-row", "row", 70, 200),
    read_back("mxfp4", "row", 70, 2880),
    read_back("nvfp4", "swizzled", 130, 80),
    read_back("mxfp8", "swizzled", 130, 1024),
]
