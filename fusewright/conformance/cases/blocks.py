"""Epilogues that work on blocks of their tile: quantised outputs, and norms of heads."""

from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import (
    BF16,
    COOPERATIVE,
    F32,
    MANY_TILES,
    PINGPONG,
    SWAPPED,
    WHOLE_W,
    WHOLE_X,
    K,
    X,
)
from fusewright.conformance.cases.scaled import COLUMNS, DEPTH, E4M3, ROWS, Side, product
from fusewright.conformance.quantization import FP4, Quantization


def quantized(name: str, fmt: fw.Format, layout: str = "row", width: int = 0, **more: Any) -> Case:
    """The sums are exact, so every bit of the result counts."""
    return Case(
        f"gemm-to-{name}",
        lambda x, w: fw.quantize(x @ w.T * 0.375, fmt, layout=layout),
        lambda x, w: Quantization((x @ w.T * 0.375).float(), fmt, layout, exact=True),
        [WHOLE_X, Data((width, K), whole=True) if width else WHOLE_W],
        [None],
        **more,
    )


def swiglu(name: str, a: Side, half: int, **options: Any) -> Case:
    def then(y: Value) -> Any:
        gate, up = (y / 16).chunk(2, dim=-1)
        return fw.quantize(fw.silu(gate) * up, fw.FP8_1x128, layout=a.layout)

    def exactly(y: Value) -> Any:
        gate, up = (y / 16).chunk(2, dim=-1)
        return Quantization(functional.silu(gate) * up, fw.FP8_1x128, a.layout)

    weights = Side((2 * half, DEPTH), fw.FP8_128x128)
    return product(f"fp8-swiglu-fp8{name}", a, weights, then, exactly, dtypes=[None], **options)


def head_norm(x: Value, w: Value, gain: Value) -> Any:
    y = x @ w.T
    return y.to(BF16), fw.rms_norm(y.unflatten(-1, (-1, 64)), gain).flatten(-2).to(BF16)


def head_norm_exactly(x: Value, w: Value, gain: Value) -> Any:
    y = x @ w.T
    return y, functional.rms_norm(y.unflatten(-1, (-1, 64)), [64], gain, eps=1e-6).flatten(-2)


def _centred_pairs(x: Value, w: Value) -> Value:
    y = x @ w.T
    heads = (y[:, 0::2] * y[:, 1::2]).unflatten(-1, (-1, 64))
    return (heads - heads.amax(-1, keepdim=True)).flatten(1)


def centred_pairs(x: Value, w: Value) -> Any:
    """Alternating parts, blocks of two widths, and a reduction across tiles."""
    y = _centred_pairs(x, w)
    return fw.quantize(y, fw.MXFP4), y.amin(-1)


def centred_pairs_exactly(x: Value, w: Value) -> Any:
    y = _centred_pairs(x, w)
    return Quantization(y.float(), fw.MXFP4, exact=True), y.amin(-1)


CASES = [
    quantized("fp8-1x128", fw.FP8_1x128, "column", pinned=PINGPONG),
    quantized("fp8-128x128", fw.FP8_128x128),
    quantized("mxfp8", fw.MXFP8, "swizzled", 352, pinned=COOPERATIVE, sizes=(777, 1, 0)),
    quantized("mxfp4", fw.MXFP4, pinned=PINGPONG),
    quantized("nvfp4", fw.NVFP4, "swizzled", 352, pinned=COOPERATIVE),
    quantized("nvfp4-swapped", fw.NVFP4, "swizzled", 336, pinned=SWAPPED, sizes=(40, 1)),
    quantized("fp4-16x16", fw.Format(FP4, (16, 16), E4M3, "exact", 0)),
    quantized("int8-32x4", fw.Format(torch.int8, (32, 4))),
    Case(
        "gemm-to-fp8-with-a-static-scale",
        lambda x, w, s: fw.quantize(x @ w.T, fw.FP8_TENSOR, scale=s),
        lambda x, w, s: Quantization((x @ w.T).float(), fw.FP8_TENSOR, static=0.25, exact=True),
        [WHOLE_X, WHOLE_W, Data((1,), F32, plant={0: 0.25})],
        [None],
    ),
    Case(
        "gemm-then-centred-pairs",
        centred_pairs,
        centred_pairs_exactly,
        [WHOLE_X, Data((384, K), whole=True)],
        [None, F32],
        kernels=2,
    ),
    swiglu("", COLUMNS, 384, pinned=COOPERATIVE, sizes=MANY_TILES),
    swiglu("-short-block", ROWS, 192, pinned=COOPERATIVE),
    swiglu("-swapped", ROWS, 256, pinned={**SWAPPED, "tile": (32, 256)}, sizes=(70, 1)),
    Case(
        "gemm-then-norm-of-heads",
        head_norm,
        head_norm_exactly,
        [X, Data((320, K)), Data((64,))],
        [BF16, BF16],
        also=[Data((M, K + 3), view=lambda t: t[:, 1:-2]), Data((320, K)), Data((64,))],
    ),
]
