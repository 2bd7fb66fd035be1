"""The memory-bound functions of real models that join `any-rows`, whatever the seed."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.any_rows import compared_in, of_function, quantized, shuffled
from benchmarks.programs import Program, Shape
from benchmarks.workload import Function, Workload, normal, wide


def _of_one_tensor(name: str, shape: Shape, function: Function, bytes_each: float) -> Workload:
    traffic = int(bytes_each * math.prod(shape))
    return of_function(Program(name, shape), function, lambda on: [normal(on, *shape)], traffic)


def _experts_sum(shape: Shape) -> Workload:
    tokens, chosen, width = shape

    def inputs(device: str) -> list[torch.Tensor]:
        y, place = normal(device, tokens * chosen, width), shuffled(device, tokens, chosen)
        return [y, place, normal(device, tokens, chosen, 1)]

    def function(lib: Any, y: Any, place: Any, p: Any) -> Any:
        return (wide(y[place]) * wide(p)).sum(1).to(y.dtype)

    traffic = tokens * (2 * (chosen + 1) * width + 10 * chosen)
    return of_function(Program("experts-sum", shape), function, inputs, traffic)


def _column_sum(shape: Shape) -> Workload:
    return _of_one_tensor("column-sum", shape, lambda lib, x: wide(x).sum(0).to(x.dtype), 2)


def _sum_of_squares(shape: Shape) -> Workload:
    return _of_one_tensor("sum-of-squares", shape, lambda lib, x: wide(x).square().sum(), 2)


def _fp8_tensor(shape: Shape) -> Workload:
    def function(lib: Any, x: Any) -> Any:
        return quantized(lib, wide(x), fw.FP8_TENSOR)

    return compared_in(fw.FP8_TENSOR, _of_one_tensor("fp8-tensor", shape, function, 5))


def _doubled_transpose(shape: Shape) -> Workload:
    def function(lib: Any, x: Any) -> Any:
        return (x.T * 2).to(x.dtype).contiguous()

    return _of_one_tensor("doubled-transpose", shape, function, 4)


def _cross_entropy(shape: Shape) -> Workload:
    tokens, vocabulary = shape

    def inputs(device: str) -> list[torch.Tensor]:
        return [normal(device, *shape), torch.randint(vocabulary, (tokens,), device=device)]

    def function(lib: Any, logits: Any, target: Any) -> Any:
        if lib is torch:
            return functional.cross_entropy(wide(logits), target, reduction="none")
        picked = fw.where(fw.arange(vocabulary) == target[:, None], logits, 0.0)
        return fw.logsumexp(logits) - picked.sum(-1)

    traffic = tokens * (2 * vocabulary + 12)
    return of_function(Program("cross-entropy", shape), function, inputs, traffic)


def _swiglu_fp8(shape: Shape) -> Workload:
    def function(lib: Any, x: Any) -> Any:
        gate, up = wide(x).chunk(2, dim=-1)
        return quantized(lib, gate * lib.sigmoid(gate) * up, fw.FP8_ROW)

    return compared_in(fw.FP8_ROW, _of_one_tensor("swiglu-fp8", shape, function, 2.5))


def _norm_gradients(shape: Shape) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        return [normal(device, *each) for each in (shape, shape, shape[1:])]

    def function(lib: Any, x: Any, dy: Any, gain: Any) -> Any:
        scale = lib.rsqrt(wide(x).square().mean(-1, keepdim=True) + 1e-6)
        normed, d_normed = wide(x) * scale, wide(dy) * wide(gain)
        dx = scale * (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True))
        return dx.to(x.dtype), (wide(dy) * normed).sum(0).to(x.dtype)

    return of_function(Program("norm-gradients", shape), function, inputs, 6 * math.prod(shape))


CASES = [
    (_experts_sum, (4096, 8, 2048)),
    (_column_sum, (262144, 256)),
    (_column_sum, (32768, 4096)),
    (_sum_of_squares, (16384, 4096)),
    (_fp8_tensor, (16384, 4096)),
    (_doubled_transpose, (8192, 8192)),
    (_cross_entropy, (4096, 50257)),
    (_swiglu_fp8, (4096, 28672)),
    (_norm_gradients, (16384, 4096)),
]
"""Each is a function from a shape to a workload, and the shape to measure."""
WORKLOADS = [make(shape) for make, shape in CASES]
