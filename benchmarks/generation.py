"""The tokens a second of the decoder example, at the sizes of whole models, in each format."""

from __future__ import annotations

import argparse
import gc
import importlib

import torch

from benchmarks import measure
from benchmarks.models import Architecture, decoder
from benchmarks.moe import CHOSEN
from benchmarks.shapes import MODELS, Model

_PROMPT, _LONGEST = 1024, 2048
_LAYERS = {"Llama-3.2-1B": 16, "Llama-3-8B": 32, "Qwen3-30B-A3B": 48}


def _one_layer(model: Model) -> Architecture:
    sizes = model.hidden, model.ffn, model.heads, model.kv_heads
    settings = decoder(1, *sizes, vocab_size=model.vocabulary, head_dim=model.head_size)
    if not model.experts:
        return Architecture(model.name, "LlamaForCausalLM", settings)
    routing = {"num_experts_per_tok": CHOSEN[model.name], "norm_topk_prob": True}
    experts = {"num_experts": model.experts, "moe_intermediate_size": model.ffn}
    return Architecture(model.name, "Qwen3MoeForCausalLM", {**settings, **routing, **experts})


def speed(model: Model, form: str) -> str:
    """One random layer stands for all. The decoder makes a copy of its matrices for each."""
    example = importlib.import_module("examples.decoder")
    built = _one_layer(model).built(measure.DEVICE)
    built.model.layers = torch.nn.ModuleList([*built.model.layers] * _LAYERS[model.name])
    generator = example.Decoder(built, form, longest=_LONGEST)
    generator.step(torch.randint(model.vocabulary, (1, _PROMPT), device=measure.DEVICE))
    return str(example.speed(generator))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for model in (x for x in MODELS if x.name in _LAYERS):
        for form in importlib.import_module("examples.decoder").FORMATS:
            print(f"{model.name}, {form}: {speed(model, form)}", flush=True)
            gc.collect()  # Cycles from first calls hold the weights, and two sets may not fit.


if __name__ == "__main__":
    main()
