"""The rows of groupwise FP8 GEMMs. A's scales are by column, which the peers require."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.workload import E4M3_ERROR, Function, Peer, Workload, dequantized, inductor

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
    blocks = _gate(y.float()).unflatten(-1, (-1, BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (blocks * (1 / scale)).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)


def cublas(a: Any, a_scale: Any, w: Any, w_scale: Any) -> torch.Tensor:
    return torch._scaled_mm(a, w.T, a_scale, w_scale.T, out_dtype=torch.bfloat16)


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


def _workload(row: str, shape: tuple[int, int, int]) -> Workload:
    m, n, k = shape

    def inputs(device: str) -> list[torch.Tensor]:
        def operand(rows: int, blocks: int, size: float) -> list[torch.Tensor]:
            elements = (torch.randn(rows, k, device=device) * 100).clamp(-448, 448)
            scales = (torch.rand(blocks, k // BLOCK, device=device) + 0.5) * size / 100
            return [elements.to(torch.float8_e4m3fn), scales]

        a, a_scale = operand(m, m, 1)
        return [a, a_scale.T.contiguous().T, *operand(n, n // BLOCK, k**-0.5)]

    peers = {"DeepGEMM": Peer(deep_gemm_linear), "cuBLAS": Peer(lambda: cublas)}
    return Workload(row, f"FP8 {m}x{n}x{k}", inputs, linear, exact_linear, peers)


def _gated(shape: tuple[int, int, int]) -> Workload:
    return replace(
        _workload("fp8-gated", shape),
        ours=swiglu,
        oracle=lambda *args: _gate(exact_linear(*args)),
        peers={"DeepGEMM, then Inductor": Peer(deep_gemm_then_inductor)},
        tolerance=E4M3_ERROR,
        view=lambda result: dequantized(result, fw.FP8_1x128),
    )


WORKLOADS = [
    *(_workload("decode-gemm", shape) for shape in DECODE),
    *(_workload("fp8", shape) for shape in PLAIN),
    *map(_gated, GATED),
]
