"""GEMMs whose scales change every 16 or 32 of the depth. Some MMAs apply those themselves.

The counts of kernels are for a backend that first dequantises both operands.
"""

from typing import Any

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import BF16, F32, N
from fusewright.conformance.cases.groups import grouped, offsets
from fusewright.conformance.cases.scaled import E5M2, Side, interleaved, product
from fusewright.conformance.quantization import Quantization

DEPTH = 608
"""Several stages, and a last one with an odd number of blocks."""

MXFP8_E5M2 = fw.Format(E5M2, 32, torch.float8_e8m0fnu, "ceil", 0)


def _both(name: str, fmt: fw.Format, layout: str, *rest: Any, **options: Any) -> Case:
    sides = Side((M, DEPTH), fmt, layout), Side((N, DEPTH), fmt, layout)
    return product(
        f"block-scaled-{name}", *sides, *rest, **{"kernels": 2, "pins_hopper": False, **options}
    )


def _gate(y: Value) -> Any:
    gate, up = y.chunk(2, dim=-1)
    return gate.clamp(min=0) * up


def _experts() -> Case:
    rows, weights = Side((M, DEPTH), fw.MXFP4), Side((5, N, DEPTH), fw.MXFP4)
    return Case(
        "block-scaled-experts",
        lambda x, xs, w, ws, at: fw.grouped_matmul(
            rows.traced(x, xs), weights.traced(w, ws).mT, at
        ),
        lambda x, xs, w, ws, at: grouped(rows.exact(x, xs), weights.exact(w, ws), at)[0],
        [*rows.args(), *weights.args(), offsets(5)],
        kernels=2,
    )


def _quantised_here() -> Case:
    """MXFP8 holds small whole numbers exactly."""
    weights = Side((N, DEPTH), fw.MXFP8, "swizzled")
    return Case(
        "block-scaled-after-quantising",
        lambda x, w, ws: fw.quantize(x, fw.MXFP8, layout="swizzled") @ weights.traced(w, ws).T,
        lambda x, w, ws: x @ weights.exact(w, ws).T,
        [Data((M, DEPTH), whole=True), *weights.args()],
        kernels=3,
    )


CASES = [
    _both("nvfp4", fw.NVFP4, "swizzled", pinned={"pingpong": False}),
    _both("mxfp4", fw.MXFP4, "swizzled", pinned={"pingpong": True}),
    _both("mxfp8", fw.MXFP8, "row", pinned={"pingpong": False}),
    _both("nvfp4-gated", fw.NVFP4, "swizzled", _gate, pinned={"pingpong": True}),
    _both("mxfp4-interleaved-gate", fw.MXFP4, "column", interleaved, pinned={"pingpong": False}),
    _both(
        "mxfp4-to-mxfp4",
        fw.MXFP4,
        "row",
        lambda y: fw.quantize(y, fw.MXFP4),
        lambda y: Quantization(y.float(), fw.MXFP4, exact=True),
        dtypes=[None],
    ),
    product(
        "block-scaled-batch-with-everything",
        Side((2, M, DEPTH), MXFP8_E5M2),
        Side((2, 72, DEPTH), fw.MXFP8, "column"),
        lambda y, bias, residual: (y + bias + residual).to(BF16),
        lambda y, bias, residual: y + bias + residual,
        more=[Data((72,)), Data((M, 72), F32)],
        dtypes=[BF16],
        kernels=2,
    ),
    _experts(),
    _quantised_here(),
]
