"""The rows of norms, quantisation and softmax. Shapes are rows by columns, in bfloat16."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.workload import (
    E2M1_ERROR,
    E4M3_ERROR,
    Function,
    Peer,
    Workload,
    dequantized,
    in_fp8,
    inductor,
    normal,
    wide,
)

NORM_SHAPES = ((16384, 4096), (16384, 7168))
SOFTMAX_SHAPES = ((32768, 2048), (4096, 32768), (1024, 131072))
DECODE_SHAPE = (32, 4096)
QUERIES, HEADS, KEYS, CAP = 2048, 32, 2048, 50.0


@fw.fuse
def rms_norm(x: Any, gain: Any) -> Any:
    return fw.rms_norm(x, gain).to(x.dtype)


@fw.fuse
def softmax(x: Any) -> Any:
    return fw.softmax(x).to(x.dtype)


@fw.fuse
def add_norm_fp8(x: Any, residual: Any, gain: Any) -> Any:
    h = (x + residual).to(x.dtype)
    return h, fw.quantize(fw.rms_norm(h, gain), fw.FP8_1x128)


@fw.fuse
def norm_fp4(x: Any, gain: Any) -> Any:
    return fw.quantize(fw.rms_norm(x, gain), fw.NVFP4)


@fw.fuse
def attention(scores: Any, mask: Any, sinks: Any) -> Any:
    x = fw.softcap(scores * 0.125, CAP) + fw.alibi_slopes(HEADS)[:, None] * fw.arange(KEYS)
    p, top, total = fw.softmax(x, mask[:, :, None], sinks[:, None], return_stats=True)
    return p.to(scores.dtype), top, total


def normed(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(wide(x), gain.shape, wide(gain), eps=1e-6)


def torch_add_norm_fp8(x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor) -> Any:
    h = x + residual
    return h, in_fp8(normed(h, gain))


def torch_norm_fp4(x: torch.Tensor, gain: torch.Tensor) -> Any:
    blocks = normed(x, gain).unflatten(-1, (-1, 16))
    scale = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(max=448).to(torch.float8_e4m3fn)
    y = (blocks * torch.where(scale.float() == 0, 0, 1 / scale.float())).flatten(-2)
    code = (y < 0).to(torch.uint8) * 8
    for number, middle in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        code = code + (y.abs() >= middle if number % 2 else y.abs() > middle)
    return code[:, 0::2] | code[:, 1::2] << 4, scale.squeeze(-1)


def torch_attention(scores: torch.Tensor, mask: torch.Tensor, sinks: torch.Tensor) -> Any:
    heads, keys = (wide(scores).new_ones(n).cumsum(0) for n in (HEADS, KEYS))
    x = CAP * torch.tanh(wide(scores) * 0.125 / CAP) + (2 ** (-8 * heads / HEADS))[:, None] * (
        keys - 1
    )
    x = x.masked_fill(mask[:, :, None] == 0, -math.inf)
    top = x.amax(-1, keepdim=True)
    shift = torch.where(top == -math.inf, 0, top)
    weights = (x - shift).exp()
    total = torch.where(top == -math.inf, 1, weights.sum(-1, keepdim=True))
    return (weights / (total + (sinks[:, None] - shift).exp())).to(scores.dtype), top, total


def quack_rms_norm() -> Function:
    from quack.rmsnorm import rmsnorm_fwd

    return lambda x, gain: rmsnorm_fwd(x, gain, eps=1e-6)[0]


def quack_softmax() -> Function:
    from quack.softmax import softmax_fwd

    return lambda x: softmax_fwd(x)


def _inputs(shape: tuple[int, int], tiles: int, gain: bool = True) -> Callable[[str], list[Any]]:
    return lambda device: [normal(device, *s) for s in [shape] * tiles + [shape[1:]] * gain]


def _label(name: str, shape: tuple[int, int]) -> str:
    return f"{name} {shape[0]}x{shape[1]}"


def _plain_norm(shape: tuple[int, int]) -> Workload:
    peers = {"QuACK": Peer(quack_rms_norm)}
    label, traffic = _label("RMSNorm", shape), 4 * math.prod(shape)
    return Workload(
        "plain-rows", label, _inputs(shape, 1), rms_norm, normed, peers, traffic=traffic
    )


def _plain_softmax(shape: tuple[int, int]) -> Workload:
    return Workload(
        "plain-rows",
        _label("softmax", shape),
        _inputs(shape, 1, gain=False),
        softmax,
        lambda x: x.softmax(-1),
        {"QuACK": Peer(quack_softmax)},
        traffic=4 * math.prod(shape),
    )


def _fp8(shape: tuple[int, int]) -> Workload:
    return Workload(
        "norm-fp8",
        _label("add + RMSNorm to FP8", shape),
        _inputs(shape, 2),
        add_norm_fp8,
        lambda x, residual, gain: normed(x + residual, gain),
        {"Inductor": inductor(torch_add_norm_fp8)},
        E4M3_ERROR,
        view=lambda result: dequantized(result[1], fw.FP8_1x128),
        traffic=int((7 + 4 / 128) * math.prod(shape)),
    )


def _fp4(shape: tuple[int, int]) -> Workload:
    return Workload(
        "norm-fp4",
        _label("RMSNorm to NVFP4", shape),
        _inputs(shape, 1),
        norm_fp4,
        normed,
        {"Inductor": inductor(torch_norm_fp4)},
        E2M1_ERROR,
        view=lambda result: dequantized(result, fw.NVFP4),
        traffic=int((2.5 + 1 / 16) * math.prod(shape)),
    )


def _attention_inputs(device: str) -> list[torch.Tensor]:
    mask = (torch.rand(QUERIES, 1, KEYS, device=device) < 0.8).to(torch.int8)
    return [
        normal(device, QUERIES, 1, HEADS, KEYS, scale=32),
        mask,
        torch.randn(HEADS, device=device),
    ]


def _decode(workload: Workload) -> Workload:
    return replace(workload, row="decode-rows", exceed_cache=False, traffic=None)


WORKLOADS = [
    *map(_plain_norm, NORM_SHAPES),
    *map(_plain_softmax, SOFTMAX_SHAPES),
    *map(_fp8, NORM_SHAPES),
    *map(_fp4, NORM_SHAPES),
    Workload(
        "masked-softmax",
        f"{QUERIES}x1x{HEADS}x{KEYS}",
        _attention_inputs,
        attention,
        lambda *args: torch_attention(*args)[0],
        {"Inductor": inductor(torch_attention)},
        view=lambda result: result[0],
        traffic=QUERIES * (HEADS * (4 * KEYS + 8) + KEYS),
    ),
    replace(
        _decode(_plain_norm(DECODE_SHAPE)),
        peers={"Inductor": inductor(lambda x, gain: normed(x, gain).to(x.dtype))},
    ),
    _decode(_fp8(DECODE_SHAPE)),
    _decode(_fp4(DECODE_SHAPE)),
]
