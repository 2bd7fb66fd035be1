"""The tokens a second of the decoder example, at the sizes of whole models, in each format."""

from __future__ import annotations

import argparse
import importlib

import torch

from benchmarks import measure
from benchmarks.models import Architecture, decoder

_PROMPT, _LONGEST = 1024, 2048
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = [
    Architecture(
        "Llama-3.2-1B", "LlamaForCausalLM", decoder(16, 2048, 8192, 32, 8, vocab_size=128256)
    ),
    Architecture(
        "Llama-3-8B", "LlamaForCausalLM", decoder(32, 4096, 14336, 32, 8, vocab_size=128256)
    ),
    Architecture(
        "Qwen3-30B-A3B",
        "Qwen3MoeForCausalLM",
        decoder(
            48, 2048, 6144, 32, 4, vocab_size=151936, head_dim=128, norm_topk_prob=True, **_EXPERTS
        ),
    ),
]


def speed(architecture: Architecture, form: str) -> str:
    """One random layer stands for all. The decoder makes a copy of its matrices for each."""
    example, settings = importlib.import_module("examples.decoder"), architecture.settings
    single = architecture._replace(settings={**settings, "num_hidden_layers": 1})
    model = single.built(measure.DEVICE)
    model.model.layers = torch.nn.ModuleList([*model.model.layers] * settings["num_hidden_layers"])
    generator = example.Decoder(model, form, longest=_LONGEST)
    generator.step(torch.randint(settings["vocab_size"], (1, _PROMPT), device=measure.DEVICE))
    return str(example.speed(generator))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for model in MODELS:
        for form in importlib.import_module("examples.decoder").FORMATS:
            print(f"{model.name}, {form}: {speed(model, form)}", flush=True)


if __name__ == "__main__":
    main()
