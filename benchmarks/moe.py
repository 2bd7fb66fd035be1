"""The rows of a whole layer of SwiGLU experts, from the router's GEMM to the weighted sum."""

from __future__ import annotations

import importlib
import inspect
import random
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from benchmarks.programs import Program
from benchmarks.shapes import MODELS, Model, log_uniform
from benchmarks.workload import (
    Function,
    Peer,
    Workload,
    dequantized,
    inductor,
    normal,
    repacking,
    weight,
)

ROW, MXFP4_ROW = "moe", "moe-mxfp4"
CHOSEN = {"Qwen3-30B-A3B": 8, "Mixtral-8x7B": 2, "gpt-oss-20b": 4}
"""The experts of each token."""
_TURNS, _MOST_TOKENS, _MOST_MXFP4_TOKENS = 6, 8192, 64
_CLEAR_LEAD = 1e-4
"""Far more than the error of a router's logit that is summed in fp32."""


def _without_ties(x: torch.Tensor, router: torch.Tensor, chosen: int) -> torch.Tensor:
    """Replaces each token whose last expert barely leads the next one.

    For such a token fp32 and the oracle's float64 may choose different experts, and both are right.
    """
    last, following = (x.double() @ router.double().T).topk(chosen + 1).values[:, -2:].chunk(2, -1)
    lead = last - following
    return torch.where(lead < _CLEAR_LEAD, x[lead.argmax(0)], x)


def workload(model: Model, chosen: int, tokens: int) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        count, hidden, ffn = model.experts, model.hidden, model.ffn
        shapes = (count, hidden), (count, 2 * ffn, hidden), (count, hidden, ffn)
        router, *experts = (weight(device, *shape) for shape in shapes)
        return [_without_ties(normal(device, tokens, hidden), router, chosen), router, *experts]

    def layer(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
        best, ids = (x @ router.T).topk(chosen)
        order, place, offsets = fw.sort_by_group(ids, model.experts)
        gate, up = fw.grouped_matmul(x[order // chosen], gate_up.mT, offsets).chunk(2, dim=-1)
        y = fw.grouped_matmul((fw.silu(gate) * up).to(x.dtype), down.mT, offsets).to(x.dtype)
        return (y[place] * fw.softmax(best)[..., None]).sum(1).to(x.dtype)

    def route(x: Any, router: Any) -> Any:
        # Logits in bfloat16 would choose other experts.
        best, ids = (x.float() @ router.float().T).topk(chosen)
        return ids.int(), best.softmax(-1)

    def liger() -> Function:
        module = importlib.import_module("liger_kernel.ops.fused_moe")
        # It tunes among a hundred kernels. In orders of their own, processes share the builds.
        for kernel in vars(module).values():
            random.shuffle(getattr(kernel, "configs", []))
        experts = module.LigerFusedMoEFunction
        routed = torch.compile(route, dynamic=False)
        return lambda x, router, *weights: experts.apply(x, *weights, *routed(x, router))

    def in_pytorch(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
        ids, shares = route(x, router)
        experts, order = ids.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device) + 1).int()
        gate, up = torch._grouped_mm(x[order // chosen], gate_up.mT, offs=ends).chunk(2, dim=-1)
        y = torch._grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
        place = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
        return (y[place.view_as(ids)] * shares[..., None]).sum(1).to(x.dtype)

    def exactly(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
        (best, ids), result = (x @ router.T).topk(chosen), torch.zeros_like(x)
        for expert in range(model.experts):
            rows, ranks = (ids == expert).nonzero().T
            gate, up = (x[rows] @ gate_up[expert].T).chunk(2, dim=-1)
            share = best.softmax(-1)[rows, ranks, None]
            result[rows] += share * ((functional.silu(gate) * up) @ down[expert].T)
        return result

    case, peers = Program(model.name, (tokens, model.hidden)), {"Inductor": inductor(in_pytorch)}
    peers["Liger"] = Peer(liger, synchronises=True)
    return Workload(ROW, str(case), inputs, fw.fuse(layer), exactly, peers, case=case)


def in_mxfp4(model: Model, chosen: int, tokens: int) -> Workload:
    """The peer is our own layer, on weights that were widened beforehand."""
    plain = workload(model, chosen, tokens)

    def inputs(device: str) -> list[torch.Tensor]:
        x, router, *experts = plain.inputs("meta")
        router = weight(device, *router.shape)
        tensors = [_without_ties(normal(device, *x.shape), router, chosen), router]
        for *lines, k in (w.shape for w in experts):
            tensors.append(torch.randint(256, (*lines, k // 2), dtype=torch.uint8, device=device))
            scales = torch.empty(*lines, k // 32, device=device).uniform_(1 / 256, 1 / 64)
            tensors.append(scales.to(torch.float8_e8m0fnu))
        return tensors

    def layer(x: Any, router: Any, *parts: Any) -> Any:
        experts = (fw.Quantized(parts[at], parts[at + 1], fw.MXFP4) for at in (0, 2))
        return inspect.unwrap(plain.ours)(x, router, *experts)

    def widened(x: Any, router: Any, *parts: Any) -> Any:
        return x, router, *(dequantized(parts[at : at + 2], fw.MXFP4).to(x.dtype) for at in (0, 2))

    def exactly(*args: Any) -> Any:
        return plain.oracle(*widened(*args))

    ours, peers = fw.fuse(layer), {"our layer in BF16": repacking(widened, plain.ours)}
    return replace(plain, row=MXFP4_ROW, inputs=inputs, ours=ours, oracle=exactly, peers=peers)


def drawn_in_mxfp4(seed: int) -> list[Workload]:
    generator = random.Random(f"{MXFP4_ROW} {seed}")
    (model,) = (model for model in MODELS if model.name == "gpt-oss-20b")
    sizes = (log_uniform(generator, 1, _MOST_MXFP4_TOKENS) for _ in range(_TURNS))
    return [in_mxfp4(model, CHOSEN[model.name], tokens) for tokens in sizes]


def drawn(seed: int) -> list[Workload]:
    generator = random.Random(f"{ROW} {seed}")
    models = [model for model in MODELS if model.name in CHOSEN] * _TURNS
    return [workload(x, CHOSEN[x.name], log_uniform(generator, 1, _MOST_TOKENS)) for x in models]
