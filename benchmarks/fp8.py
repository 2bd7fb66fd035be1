"""The rows of groupwise FP8 GEMMs. A's scales are by column, which the peers require."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.workload import (
    E4M3_ERROR,
    Function,
    Peer,
    Workload,
    dequantized,
    in_fp8,
    inductor,
    normal,
)

PLAIN = ((4096, 4096, 7168), (4096, 7168, 2048), (4096, 7168, 16384), (4096, 24576, 1536))
GATED = ((4096, 4096, 7168), (4096, 24576, 1536))
DECODE = ((64, 4096, 7168), (128, 7168, 16384))
BLOCK = 128


def _product(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
    return (
        fw.Quantized(a, a_scale, fw.FP8_1x128, "column")
        @ fw.Quantized(w, w_scale, fw.FP8_128x128).T
    )


@fw.fuse
def linear(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
    return _product(a, a_scale, w, w_scale).to(torch.bfloat16)


@fw.fuse
def swiglu(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
    gate, up = _product(a, a_scale, w, w_scale).chunk(2, dim=-1)
    return fw.quantize(fw.silu(gate) * up, fw.FP8_1x128, layout="column")


def exact_linear(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
    w_scale = w_scale.repeat_interleave(BLOCK, 0)
    return (a * a_scale.repeat_interleave(BLOCK, 1)) @ (w * w_scale.repeat_interleave(BLOCK, 1)).T


def _gate(y: torch.Tensor) -> torch.Tensor:
    gate, up = y.chunk(2, dim=-1)
    return functional.silu(gate) * up


def torch_gate_and_quantize(y: torch.Tensor) -> Any:
    return in_fp8(_gate(y.float()), BLOCK)


def cublas(a: Any, a_scale: Any, w: Any, w_scale: Any, fast: bool = False) -> torch.Tensor:
    return torch._scaled_mm(
        a, w.T, a_scale, w_scale.T, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def deep_gemm_linear() -> Function:
    import deep_gemm

    def run(a: Any, a_scale: Any, w: Any, w_scale: Any) -> Any:
        out = a.new_empty((len(a), len(w)), dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((a, a_scale), (w, w_scale), out, compiled_dims="nk")
        return out

    return run


def deep_gemm_then_inductor() -> Function:
    multiply, finish = deep_gemm_linear(), inductor(torch_gate_and_quantize).load()
    return lambda *args: finish(multiply(*args))


def operand(
    device: str, shape: tuple[int, int], blocks: tuple[int, int], size: float
) -> list[torch.Tensor]:
    """Elements and scales that stand for normal values of about this size."""
    elements = normal(device, *shape, scale=100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return [elements, (torch.rand(blocks, device=device) + 0.5) * size / 100]


def workload(row: str, shape: tuple[int, int, int]) -> Workload:
    m, n, k = shape

    def inputs(device: str) -> list[torch.Tensor]:
        a, a_scale = operand(device, (m, k), (m, k // BLOCK), 1)
        # DeepGEMM would copy scales whose columns do not start on multiples of 16 bytes.
        by_column = a_scale.new_empty_strided(a_scale.shape, (1, -(-m // 4) * 4)).copy_(a_scale)
        return [a, by_column, *operand(device, (n, k), (n // BLOCK, k // BLOCK), k**-0.5)]

    peers = {"DeepGEMM": Peer(deep_gemm_linear), "cuBLAS": Peer(lambda: cublas, warm=False)}
    return Workload(row, f"FP8 {m}x{n}x{k}", inputs, linear, exact_linear, peers)


def _gated(shape: tuple[int, int, int]) -> Workload:
    return replace(
        workload("fp8-gated", shape),
        ours=swiglu,
        oracle=lambda *args: _gate(exact_linear(*args)),
        peers={"DeepGEMM, then Inductor": Peer(deep_gemm_then_inductor)},
        tolerance=E4M3_ERROR,
        view=lambda result: dequantized(result, fw.FP8_1x128),
    )


WORKLOADS = [
    *(workload("decode-gemm", shape) for shape in DECODE),
    *(workload("fp8", shape) for shape in PLAIN),
    *map(_gated, GATED),
]
