"""The GEMMs of real models, and each row's cases as a seed draws them. Nothing here needs torch."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Model(NamedTuple):
    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    """Of one expert, if there are experts."""
    vocabulary: int
    gated: bool = True
    experts: int = 0


MODELS = (
    Model("GPT-2", 768, 12, 12, 64, 3072, 50257, gated=False),
    Model("SmolLM2-135M", 576, 9, 3, 64, 1536, 49152),
    Model("BERT-large", 1024, 16, 16, 64, 4096, 30522, gated=False),
    Model("Qwen2.5-0.5B", 896, 14, 2, 64, 4864, 151936),
    Model("Qwen3-0.6B", 1024, 16, 8, 128, 3072, 151936),
    Model("GPT-2-large", 1280, 20, 20, 64, 5120, 50257, gated=False),
    Model("Gemma-3-1B", 1152, 4, 1, 256, 6912, 262144),
    Model("Llama-3.2-1B", 2048, 32, 8, 64, 8192, 128256),
    Model("Llama-3.2-3B", 3072, 24, 8, 128, 8192, 128256),
    Model("Qwen3-4B", 2560, 32, 8, 128, 9728, 151936),
    Model("OLMoE-1B-7B", 2048, 16, 16, 128, 1024, 50304, experts=64),
    Model("Llama-2-7B", 4096, 32, 32, 128, 11008, 32000),
    Model("Qwen2.5-7B", 3584, 28, 4, 128, 18944, 152064),
    Model("Llama-3-8B", 4096, 32, 8, 128, 14336, 128256),
    Model("Gemma-2-9B", 3584, 16, 8, 256, 14336, 256000),
    Model("Phi-4", 5120, 40, 10, 128, 17920, 100352),
    Model("StarCoder2-15B", 6144, 48, 4, 128, 24576, 49152, gated=False),
    Model("gpt-oss-20b", 2880, 64, 8, 64, 2880, 201088, experts=32),
    Model("Gemma-3-27B", 5376, 32, 16, 128, 21504, 262208),
    Model("Qwen3-30B-A3B", 2048, 32, 4, 128, 768, 151936, experts=128),
    Model("Qwen3-32B", 5120, 64, 8, 128, 25600, 151936),
    Model("Mixtral-8x7B", 4096, 32, 8, 128, 14336, 32000, experts=8),
    Model("Llama-3-70B", 8192, 64, 8, 128, 28672, 128256),
)
_VOCABULARY_PADDING = 64
"""Servers pad a vocabulary to a multiple of this."""

_EPILOGUES = {
    "qkv": ("bias",),
    "output": ("residual", "bias-residual"),
    "gate-up": ("swiglu", "geglu"),
    "up": ("bias-gelu", "squared-relu"),
    "down": ("residual", "bias-residual"),
    "router": ("sigmoid",),
    "head": ("softcap",),
}
"""What models compute after each kind of layer."""


class Layer(NamedTuple):
    """One GPU's part of a weight, which is N by K."""

    model: str
    kind: str
    gpus: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.model} {self.kind}" + (f" on {self.gpus} GPUs" if self.gpus > 1 else "")


def _layers(model: Model, gpus: int) -> Iterator[Layer]:
    """As tensor parallelism cuts them. A router is never cut, and KV heads may be repeated."""
    heads, kv_heads = model.heads // gpus, -(-model.kv_heads // gpus)
    ffn, hidden = model.ffn // gpus, model.hidden
    vocabulary = -(-model.vocabulary // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    shapes = {
        "qkv": ((heads + 2 * kv_heads) * model.head_size, hidden),
        "output": (hidden, heads * model.head_size),
        "down": (hidden, ffn),
        "head": (vocabulary // gpus, hidden),
    }
    if model.gated:
        shapes["gate-up"] = 2 * ffn, hidden
    else:
        shapes["up"] = ffn, hidden
    if model.experts and gpus == 1:
        shapes["router"] = model.experts, hidden
    for kind, (n, k) in shapes.items():
        yield Layer(model.name, kind, gpus, n, k)


def _can_cut(model: Model, gpus: int) -> bool:
    return model.heads % gpus == 0 and (model.kv_heads % gpus == 0 or gpus % model.kv_heads == 0)


LAYERS = [
    layer
    for model in MODELS
    for gpus in (1, 2, 4, 8)
    if _can_cut(model, gpus)
    for layer in _layers(model, gpus)
]


class Case(NamedTuple):
    m: int
    n: int
    k: int
    epilogue: str | None
    layer: Layer


@dataclass(frozen=True)
class Population:
    cases: int
    admits: Callable[[Layer], bool] = lambda layer: True
    tokens: tuple[int, int] = (1, 8192)


def _multiples_of(unit: int) -> Callable[[Layer], bool]:
    return lambda layer: layer.n % unit == 0 and layer.k % unit == 0


POPULATIONS = {
    "any-m": Population(160),
    # Weights come in whole blocks of 128 by 128, and `torch._scaled_mm` needs multiples of 16.
    "any-m-fp8": Population(60, _multiples_of(128)),
    "any-m-fp8-rows": Population(30, _multiples_of(16)),
    # The gradient of 65,536 tokens' logits would take up to 34 GB, so nobody makes it whole.
    "long-k": Population(20, lambda layer: layer.kind != "head", (1024, 65536)),
    "bias-gelu": Population(10, lambda layer: layer.kind == "up" and 512 <= layer.k <= 1280),
    "batch-invariant": Population(10, tokens=(1, 256)),
    # Checkpoints leave their heads and routers in 16 bits.
    "weights": Population(60, lambda x: x.k % 128 == 0 and x.kind not in ("head", "router")),
}


def log_uniform(generator: random.Random, least: int, most: int) -> int:
    return round(least * math.pow(most / least, generator.random()))


def draw(row: str, seed: int) -> list[Case]:
    """Each kind of layer of each model is as likely as any other, however many cuts it has."""
    population, generator = POPULATIONS[row], random.Random(f"{row} {seed}")
    cuts: dict[tuple[str, str], list[Layer]] = {}
    for layer in filter(population.admits, LAYERS):
        cuts.setdefault((layer.model, layer.kind), []).append(layer)

    def case(number: int) -> Case:
        layer = generator.choice(generator.choice(list(cuts.values())))
        tokens = log_uniform(generator, *population.tokens)
        if row == "long-k":
            return Case(layer.n, layer.k, tokens, None, layer)
        epilogue = "bias-gelu" if row == "bias-gelu" else None
        if row == "any-m" and number % 2:
            epilogue = generator.choice(_EPILOGUES[layer.kind])
        return Case(tokens, layer.n, layer.k, epilogue, layer)

    return [case(number) for number in range(population.cases)]
