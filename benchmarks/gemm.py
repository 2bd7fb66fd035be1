"""The rows of 16-bit GEMMs. Shapes are M, N, K; weights are (N, K), as in a checkpoint."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.workload import Function, Peer, Workload, inductor, normal, weight

DENSE = ((4096, 4096, 4096), (8192, 8192, 8192), (4096, 28672, 4096), (4096, 4096, 14336))
GATED = ((4096, 28672, 4096), (8192, 4096, 1024))
DECODE = ((16, 4096, 4096), (16, 28672, 4096), (128, 4096, 14336))
UNALIGNED = ((4096, 50257, 768), (4096, 4098, 4098), (4095, 4097, 4099))


@fw.fuse
def linear(x: Any, w: Any) -> Any:
    return (x @ w.T).to(x.dtype)


@fw.fuse
def swiglu(x: Any, w: Any) -> Any:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return (fw.silu(gate) * up).to(x.dtype)


def torch_linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.T


def torch_swiglu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return functional.silu(gate) * up


def torch_interleaved_swiglu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    y = x @ w.T
    return functional.silu(y[:, 0::2]) * y[:, 1::2]


def quack_linear() -> Function:
    from quack.gemm_interface import gemm

    return lambda x, w: gemm(x, w.T, tuned=True)


def quack_swiglu() -> Function:
    from quack.gemm_interface import gemm_act

    return lambda x, w: gemm_act(x, w.T, activation="swiglu", store_preact=False, tuned=True)[1]


def workload(
    row: str, shape: tuple[int, int, int], ours: Any, oracle: Function, peers: dict[str, Peer]
) -> Workload:
    m, n, k = shape

    def inputs(device: str) -> list[torch.Tensor]:
        return [normal(device, m, k), weight(device, n, k)]

    return Workload(row, f"{m}x{n}x{k}", inputs, ours, oracle, peers)


CUBLAS = {"cuBLAS": Peer(lambda: torch_linear, warm=False)}
_DENSE_PEERS = {**CUBLAS, "QuACK": Peer(quack_linear, warm=False)}
_UNALIGNED_PEERS = {"Inductor, which pads": inductor(torch_linear), **CUBLAS}
_GATED_PEERS = {
    # QuACK reads the weights as interleaved, which is its native arrangement.
    "QuACK": Peer(quack_swiglu, torch_interleaved_swiglu, warm=False),
    "Inductor": inductor(torch_swiglu),
    "cuBLAS, GEMM alone": Peer(lambda: torch_linear, torch_linear, warm=False),
}

WORKLOADS = [
    *(workload("dense", shape, linear, torch_linear, _DENSE_PEERS) for shape in DENSE),
    *(workload("gated", shape, swiglu, torch_swiglu, _GATED_PEERS) for shape in GATED),
    *(workload("unaligned", shape, linear, torch_linear, _UNALIGNED_PEERS) for shape in UNALIGNED),
    *(workload("decode-gemm", shape, linear, torch_linear, CUBLAS) for shape in DECODE),
]
