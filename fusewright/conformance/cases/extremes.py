"""Quantising blocks that are zero, tiny, huge or infinite."""

import math

import torch

import fusewright as fw
from fusewright.conformance.case import Case, Data, M
from fusewright.conformance.cases.common import F32
from fusewright.conformance.quantization import Quantization

NO_FLOOR = fw.Format(torch.float8_e4m3fn, 32, amax_floor=0)


def every_magnitude(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Each row has its own power of two. The first are zeros, and the last holds infinity."""
    powers = 2.0 ** torch.linspace(-160, 127, shape[0], dtype=torch.float64).round()
    values = (torch.rand(shape, generator=generator) * 3.99 - 1.995) * powers[:, None]
    values[-1, 0] = math.inf
    return values


def without_global_scale() -> Case:
    formats = NO_FLOOR, fw.MXFP8, fw.MXFP4, fw.NVFP4
    return Case(
        "extreme-blocks",
        lambda x: [fw.quantize(x, fmt) for fmt in formats],
        lambda x: [Quantization(x, fmt, exact=True) for fmt in formats],
        [Data((M, 64), F32, fill=every_magnitude)],
        [None] * len(formats),
        sizes=(288,),
    )


def with_infinite_global_scale() -> Case:
    def tiny(shape: list[int], generator: torch.Generator) -> torch.Tensor:
        return every_magnitude([288, shape[1]], generator)[: shape[0]]

    return Case(
        "extreme-global-scale",
        lambda x, scale: fw.quantize(x, fw.NVFP4, global_scale=scale),
        lambda x, scale: Quantization(x, fw.NVFP4, global_scale=scale, exact=True),
        [Data((M, 64), F32, fill=tiny), Data((1,), F32, plant={0: math.inf})],
        [None],
        sizes=(48,),
    )


CASES = [without_global_scale(), with_infinite_global_scale()]
