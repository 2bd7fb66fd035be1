"""The row `decoder`: a step of four whole Llama layers, by the functions of the decoder example."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from benchmarks.programs import Program
from benchmarks.workload import Function, Peer, Workload, normal, weight, wide

ROW = "decoder"
_MODELS = {"Llama-3.2-1B": (2048, 8192, 32, 8, 64), "Llama-3-8B": (4096, 14336, 32, 8, 128)}
"""The hidden and FFN sizes, the heads of queries and of keys, and the size of a head."""
_LAYERS, _KEYS, _PAGE, _EPS = 4, 1024, 64, 1e-5
_FOR_A_LAYER = 8
_ERROR = 2.0**-5


def _layers(tensors: Sequence[Any]) -> list[Sequence[Any]]:
    return [tensors[at : at + _FOR_A_LAYER] for at in range(0, len(tensors), _FOR_A_LAYER)]


def _ours() -> Function:
    example = importlib.import_module("examples.decoder")

    def step(x: Any, cos: Any, sin: Any, pages: Any, lengths: Any, *tensors: Any) -> Any:
        for gain, qkv, keys, values, *rest in _layers(tensors):
            cache = keys, values, pages, lengths
            q = example.project(x, gain, qkv, False, (cos, sin), *cache, _EPS)
            x = example.feed_forward(example.attend(q, *cache), x, *rest, None, _EPS)
        return x

    return step


def _pytorch(x: Any, cos: Any, sin: Any, pages: Any, lengths: Any, *tensors: Any) -> Any:
    """The pages are in order and the step fills the last, so this needs no table and no mask."""
    cos, sin = (table[lengths][:, None, None] for table in (cos, sin))

    def rotated(heads: Any) -> Any:
        low, high = wide(heads).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

    for gain, qkv, *paged, out, second_gain, gate_up, down in _layers(tensors):
        shared, width = paged[0].shape[2:]
        y = (functional.rms_norm(x, gain.shape, gain, _EPS) @ qkv.T).unflatten(-1, (-1, width))
        q, k, v = y.split([y.shape[2] - 2 * shared, shared, shared], 2)
        for cache, new in zip(paged, (rotated(k), v), strict=True):
            cache[pages[:, -1], lengths % _PAGE] = new[:, 0]
        keys, values = (cache.view(len(x), -1, shared, width) for cache in paged)
        q, k, v = (t.transpose(1, 2) for t in (rotated(q), keys, values))
        y = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        x = x + y.transpose(1, 2).flatten(2) @ out.T
        gate, up = (functional.rms_norm(x, gain.shape, second_gain, _EPS) @ gate_up.T).chunk(2, -1)
        x = x + (functional.silu(gate) * up) @ down.T
    return x


def _inductor(batch: int) -> Function:
    """With that tuning, it makes reductions of the matmuls of one row."""
    torch.compiler.reset()
    return torch.compile(_pytorch, dynamic=False, options={"coordinate_descent_tuning": batch == 1})


def workload(name: str, shape: Sequence[int], batch: int, keys: int = _KEYS) -> Workload:
    hidden, ffn, heads, shared, width = shape

    def inputs(device: str) -> list[torch.Tensor]:
        pages = torch.arange(batch * keys // _PAGE, device=device).view(batch, -1)
        frequencies = 1e4 ** -(torch.arange(0, width, 2, device=device) / width)
        angles = torch.arange(keys, device=device)[:, None] * frequencies
        found = [normal(device, batch, 1, hidden), angles.cos(), angles.sin()]
        found += [pages, torch.full([batch], keys - 1, device=device)]
        for _ in range(_LAYERS):
            found += [normal(device, hidden), weight(device, (heads + 2 * shared) * width, hidden)]
            found += [normal(device, pages.numel(), _PAGE, shared, width) for _ in range(2)]
            found += [weight(device, hidden, heads * width), normal(device, hidden)]
            found += [weight(device, 2 * ffn, hidden), weight(device, hidden, ffn)]
        return found

    case, peers = (
        Program(name, (batch, keys)),
        {"Inductor": Peer(functools.partial(_inductor, batch))},
    )
    return Workload(ROW, str(case), inputs, Peer(_ours), _pytorch, peers, _ERROR, case=case)


WORKLOADS = [workload(*model, batch) for model in _MODELS.items() for batch in (1, 32)]
