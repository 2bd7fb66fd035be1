"""The rows of whole graphs: a transformer block after its attention, and the part before it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.gemm import quack_swiglu, torch_interleaved_swiglu, torch_swiglu
from benchmarks.rows import quack_rms_norm
from benchmarks.workload import Function, Peer, Workload, inductor, normal, weight

BLOCKS = ((4096, 4096, 14336), (8192, 1024, 3072), (16, 4096, 14336))
"""Tokens, hidden size and FFN size."""
HIDDEN, HEAD, WIDTHS, PLACES = 4096, 128, (4096, 1024, 1024), 8192
"""Of Qwen3-8B."""
EPS = 1e-6
PAGES, PAGE = 1024, 16
_BARE = "cuBLAS, GEMM alone"


def block(attended: Any, x: Any, out: Any, gain: Any, gate_up: Any, down: Any) -> Any:
    h = (attended @ out.T + x).to(x.dtype)
    gate, up = (fw.rms_norm(h, gain, EPS).to(x.dtype) @ gate_up.T).chunk(2, dim=-1)
    return ((fw.silu(gate) * up).to(x.dtype) @ down.T + h).to(x.dtype)


def _in_pytorch(swiglu: Function) -> Function:
    def run(attended: Any, x: Any, out: Any, gain: Any, gate_up: Any, down: Any) -> Any:
        h = attended @ out.T + x
        return swiglu(functional.rms_norm(h, gain.shape, gain, EPS), gate_up) @ down.T + h

    return run


def quack_block() -> Function:
    from quack.gemm_interface import gemm_add

    swiglu, norm = quack_swiglu(), quack_rms_norm()

    def run(attended: Any, x: Any, out: Any, gain: Any, gate_up: Any, down: Any) -> Any:
        h = gemm_add(attended, out.T, x, tuned=True)
        return gemm_add(swiglu(norm(h, gain), gate_up), down.T, h, tuned=True)

    return run


def _block(shape: tuple[int, int, int]) -> Workload:
    tokens, hidden, ffn = shape

    def inputs(device: str) -> list[torch.Tensor]:
        rows = [normal(device, tokens, hidden) for _ in range(2)]
        mlp = weight(device, 2 * ffn, hidden), weight(device, hidden, ffn)
        return [*rows, weight(device, hidden, hidden), normal(device, hidden), *mlp]

    peers = {
        "QuACK": Peer(quack_block, _in_pytorch(torch_interleaved_swiglu), warm=False),
        "Inductor": inductor(_in_pytorch(torch_swiglu)),
    }
    label = ", ".join(map(str, shape))
    return Workload("block", label, inputs, fw.fuse(block), _in_pytorch(torch_swiglu), peers)


@fw.fuse
def qkv(x: Any, w: Any, gains: Any, table: Any, positions: Any) -> Any:
    *turning, v = (x @ w.T).split(WIDTHS, dim=-1)
    cos, sin = table[positions][:, None].chunk(2, dim=-1)
    q, k = (
        fw.rope(fw.rms_norm(y.unflatten(-1, (-1, HEAD)), gains[i], EPS), cos, sin)
        for i, y in enumerate(turning)
    )
    return q.to(x.dtype), k.to(x.dtype), v.to(x.dtype)


@fw.fuse
def qkv_into_cache(x: Any, w: Any, gains: Any, table: Any, positions: Any, *paging: Any) -> Any:
    slots, *caches = paging
    q, k, v = qkv(x, w, gains, table, positions)
    for cache, rows in zip(caches, (k, v.unflatten(-1, (-1, HEAD))), strict=True):
        fw.scatter_rows(cache.flatten(0, 1), slots, rows)
    return q


def torch_qkv(x: Any, w: Any, gains: Any, table: Any, positions: Any) -> Any:
    *turning, v = (x @ w.T).split(WIDTHS, dim=-1)
    cos, sin = table[positions][:, None].chunk(2, dim=-1)

    def turned(y: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        a, b = functional.rms_norm(y.unflatten(-1, (-1, HEAD)), [HEAD], gain, EPS).chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    return *map(turned, turning, gains), v


def _joined(results: Any) -> torch.Tensor:
    parts = [results] if torch.is_tensor(results) else results
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _qkv(tokens: int) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        return [
            normal(device, tokens, HIDDEN),
            weight(device, sum(WIDTHS), HIDDEN),
            normal(device, 2, HEAD),
            torch.randn(PLACES, HEAD, device=device),
            torch.randint(PLACES, (tokens,), device=device),
        ]

    def bare(x: torch.Tensor, w: torch.Tensor, *_: Any) -> torch.Tensor:
        return x @ w.T

    peers = {
        "Inductor": inductor(torch_qkv),
        _BARE: Peer(lambda: bare, bare, warm=False),
    }
    label = f"{tokens}x{sum(WIDTHS)}x{HIDDEN}"
    return Workload(
        "qkv", label, inputs, qkv, lambda *args: _joined(torch_qkv(*args)), peers, view=_joined
    )


def _qkv_into_cache(tokens: int) -> Workload:
    """Only q is checked here. The conformance cases check the cache."""
    plain = _qkv(tokens)

    def inputs(device: str) -> list[torch.Tensor]:
        slots = torch.randperm(PAGES * PAGE, device=device)[:tokens]
        caches = (normal(device, PAGES, PAGE, width // HEAD, HEAD) for width in WIDTHS[1:])
        return [*plain.inputs(device), slots, *caches]

    def q_of(*args: torch.Tensor) -> torch.Tensor:
        return _joined(torch_qkv(*args[:5])[0])

    peers = {_BARE: plain.peers[_BARE]}
    return replace(
        plain, row="qkv-cache", inputs=inputs, ours=qkv_into_cache, oracle=q_of, peers=peers
    )


_STRICT = list(map(_block, BLOCKS))
WORKLOADS = [
    *_STRICT,
    *(replace(w, row="block-reassociated", ours=fw.fuse(block, reassociate=True)) for w in _STRICT),
    *map(_qkv, (4096, 16)),
    *map(_qkv_into_cache, (4096, 16)),
]
