"""The rows that time a forward and a backward pass together. Inductor compiles our function."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable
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
    inductor,
    normal,
    weight,
    wide,
    with_gradients,
)
from fusewright.runtime.timing import race

_EPS = 1e-6
_GRADIENT_ERROR = 2.0**-6
"""A gradient has the roundings of both passes."""


def _mlp(x: Any, gain: Any, gate_up: Any, down: Any) -> Any:
    gate, up = (_rms_norm(x, gain) @ gate_up.T).chunk(2, dim=-1)
    return (x + (functional.silu(gate) * up).to(x.dtype) @ down.T).to(x.dtype)


def _rms_norm(x: Any, gain: Any) -> Any:
    return functional.rms_norm(x, gain.shape, gain, _EPS).to(x.dtype)


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return functional.layer_norm(x, gain.shape, gain, bias, _EPS).to(x.dtype)


def _head(x: Any, w: Any, labels: Any) -> Any:
    return functional.cross_entropy(wide(x @ w.T), labels)


KINDS: dict[str, Function] = {
    "MLP": _mlp,
    "RMSNorm": _rms_norm,
    "LayerNorm": _layer_norm,
    "head": _head,
}


def _timed_briefly(
    gemm: Function, arguments: Any, keywords: Any, extra_kwargs: Any, quantiles: Any
) -> list[float]:
    """Stands in for QuACK's own timer, whose 250 calls of each schedule take minutes for a case."""
    calls = list(zip(arguments, keywords, strict=True))
    (times,) = race({0: lambda args, own: gemm(*args, **own, **extra_kwargs)}, calls, 2).values()
    return [min(times) / 1e3 for _ in quantiles]


def _quack(kind: str, tuned: bool) -> Function:
    from quack import autotuner
    from quack.linear_cross_entropy import chunked_linear_cross_entropy
    from quack.mlp import mlp_func
    from quack.rmsnorm import rmsnorm

    autotuner._bench_cuda_graph_l2_rotate = _timed_briefly

    def mlp(x: Any, gain: Any, *weights: Any) -> Any:
        normed = rmsnorm(x, gain, eps=_EPS)
        return x + mlp_func(normed, *weights, "swiglu", tuned=tuned, concat_layout=True)

    functions: dict[str, Function] = {
        "MLP": mlp,
        "RMSNorm": functools.partial(rmsnorm, eps=_EPS),
        "head": functools.partial(chunked_linear_cross_entropy, tuned=tuned),
    }
    return with_gradients(functions[kind])


def _peers(kind: str) -> dict[str, Peer]:
    """QuACK's LayerNorm is not an autograd function, and its norms have nothing to tune."""
    peers = {"Inductor": Peer(lambda: with_gradients(inductor(KINDS[kind]).load()))}
    if kind != "LayerNorm":
        peers["QuACK, untuned"] = Peer(functools.partial(_quack, kind, False))
    if kind in ("MLP", "head"):
        peers["QuACK"] = Peer(functools.partial(_quack, kind, True), warm=False)
    return peers


def workload(row: str, kind: str, model: Model, tokens: int) -> Workload:
    """The first input is the result's cotangent."""
    hidden, function = model.hidden, KINDS[kind]
    shapes: dict[str, list[tuple[int, ...]]] = {
        "MLP": [(hidden,), (2 * model.ffn, hidden), (hidden, model.ffn)],
        "RMSNorm": [(hidden,)],
        "LayerNorm": [(hidden,), (hidden,)],
        "head": [(model.vocabulary, hidden)],
    }

    def inputs(device: str) -> list[torch.Tensor]:
        x = normal(device, tokens, hidden)
        weights = [weight(device, *n) if n[1:] else normal(device, *n) for n in shapes[kind]]
        if kind != "head":
            return [normal(device, tokens, hidden), x, *weights]
        labels = torch.randint(model.vocabulary, (tokens,), device=device)
        return [torch.ones((), device=device), x, *weights, labels]

    case, oracle = Program(kind, (tokens, hidden), model.name), with_gradients(function)
    ours, peers = fw.fuse(function), _peers(kind)
    return Workload(
        row, str(case), inputs, ours, oracle, peers, _GRADIENT_ERROR, case=case, trains=True
    )


def _drawn(row: str, kinds: list[str], count: int, most_tokens: int, seed: int) -> list[Workload]:
    generator = random.Random(f"{row} {seed}")
    return [
        workload(row, kind, generator.choice(MODELS), log_uniform(generator, 1024, most_tokens))
        for kind in itertools.islice(itertools.cycle(kinds), count)
    ]


ROWS: dict[str, Callable[[int], list[Workload]]] = {
    row: functools.partial(_drawn, row, kinds, count, most_tokens)
    for row, kinds, count, most_tokens in [
        ("train-mlp", ["MLP"], 8, 16384),
        ("train-norm", ["RMSNorm", "LayerNorm"], 8, 65536),
        # The oracle holds several copies of the logits in float64.
        ("train-head", ["head"], 4, 4096),
    ]
}
