"""The rows of whole `transformers` models with random weights, under `torch.compile`."""

from __future__ import annotations

import functools
import importlib
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from benchmarks.programs import Program
from benchmarks.shapes import log_uniform
from benchmarks.workload import Function, Peer, Workload, normal

ROW, TRAINING_ROW = "models", "train-models"
_ERROR = 2.0**-4
"""Of a whole model in bfloat16, against the same model in float32."""
_SIZES, _KEYS, _PROMPT, _DECODE_BATCHES = 3, 1024, 511, (1, 32)
_FEWEST_TOKENS, _MOST_TOKENS, _MOST_TRAINED = 512, 16384, 8192
"""The oracle of a training step keeps its activations in float32, and must fit the card."""


class Architecture(NamedTuple):
    name: str
    kind: str
    """The class of the model in `transformers`."""
    settings: Mapping[str, Any]
    longest: int = 2048
    """The tokens of a sequence."""

    @property
    def decodes(self) -> bool:
        return self.kind.endswith("ForCausalLM")

    def config(self) -> Any:
        kind = getattr(importlib.import_module("transformers"), self.kind)
        return kind.config_class(**self.settings)

    def built(self, device: str) -> Any:
        """With the same weights each time."""
        torch.manual_seed(0)
        kind = getattr(importlib.import_module("transformers"), self.kind)
        with torch.device(device):
            model = kind._from_config(self.config(), dtype=torch.bfloat16)
        return model.bfloat16().eval()


def decoder(layers: int, hidden: int, ffn: int, heads: int, shared: int, **more: int) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": shared, **more}


ARCHITECTURES = [
    Architecture(
        "Llama-3-8B, 8 layers",
        "LlamaForCausalLM",
        decoder(8, 4096, 14336, 32, 8, vocab_size=128256),
    ),
    Architecture(
        "Qwen3-0.6B", "Qwen3ForCausalLM", decoder(28, 1024, 3072, 16, 8, vocab_size=151936)
    ),
    Architecture(
        "Gemma-3-1B", "Gemma3ForCausalLM", decoder(26, 1152, 6912, 4, 1, vocab_size=262144)
    ),
    Architecture("BERT-base", "BertModel", {}, longest=512),
    Architecture("ViT-B", "ViTModel", {}, longest=197),
]
_TRAINED = ARCHITECTURES[1], *ARCHITECTURES[3:]

Step = Callable[[Any, Function, torch.device], Function]
"""From a model, its forward function and its device to a function of one batch."""


def _encode(model: Any, forward: Function, device: torch.device) -> Function:
    """A language model gives the logits of its last token."""
    options = {"use_cache": False, "logits_to_keep": 1} if hasattr(model, "lm_head") else {}
    return torch.no_grad()(lambda batch: forward(batch, **options)[0])


def _decode(model: Any, forward: Function, device: torch.device) -> Function:
    """One token after a static cache of random keys, which each call rewinds."""
    transformers = importlib.import_module("transformers")

    @functools.cache
    def cache_for(batch: int) -> Any:
        cache = transformers.StaticCache(model.config, max_cache_len=_KEYS)
        source = torch.Generator(device).manual_seed(0)
        shape = batch, _PROMPT
        prompt = torch.randint(model.config.vocab_size, shape, generator=source, device=device)
        model(prompt, past_key_values=cache, logits_to_keep=1)
        return cache

    @torch.no_grad()
    def run(tokens: torch.Tensor) -> Any:
        cache = cache_for(len(tokens))
        for layer in cache.layers:
            layer.cumulative_length.fill_(_PROMPT)
            if layer.is_sliding:  # Dynamo guards on this copy of the length.
                layer.cumulative_length_int = _PROMPT
        return forward(tokens, past_key_values=cache).logits

    return run


def _train(model: Any, forward: Function, device: torch.device) -> Function:
    """Both passes. The result is the gradient of the first matrix after the embeddings."""
    options = {"use_cache": False} if hasattr(model, "lm_head") else {}
    named = dict(model.named_parameters())
    first = next(n for n, x in enumerate(named) if "layer" in x and named[x].ndim == 2)

    def run(batch: torch.Tensor) -> Any:
        if options:
            loss = forward(batch, labels=batch, **options).loss
        else:
            loss = forward(batch)[0].float().logsumexp(-1).mean()
        return torch.autograd.grad(loss, list(named.values()), allow_unused=True)[first]

    return run


STEPS: dict[str, Step] = {"encode": _encode, "decode": _decode, "train": _train}


def workload(row: str, model: Architecture, step: str, batch: int, tokens: int) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        config = model.config()
        if hasattr(config, "image_size"):
            return [normal(device, batch, 3, config.image_size, config.image_size)]
        return [torch.randint(config.vocab_size, (batch, tokens), device=device)]

    shared = functools.cache(model.built)

    def compiled(**options: Any) -> Peer:
        """It compiles once in a process. All contenders have the same weights."""

        @functools.cache
        def on(device: torch.device) -> Function:
            own = shared(str(device))
            return STEPS[step](own, torch.compile(own, dynamic=False, **options), device)

        return Peer(lambda: lambda batch: on(batch.device)(batch))

    @functools.cache
    def ours() -> Function:
        backend = importlib.import_module("fusewright.integrations.inductor").backend
        return compiled(backend=backend).load()

    def exactly(batch: torch.Tensor) -> Any:
        own = model.built(str(batch.device)).float()
        given = batch.float() if batch.is_floating_point() else batch
        return STEPS[step](own, own, batch.device)(given).double()

    tuned = compiled(mode="max-autotune-no-cudagraphs")
    peers = {"Inductor": compiled(), "Inductor, max-autotune": tuned}
    case = Program(model.name, (batch, tokens), step)
    return Workload(row, str(case), inputs, Peer(ours), exactly, peers, _ERROR, case=case)


def _drawn_size(generator: random.Random, model: Architecture, most: int) -> tuple[int, int]:
    """An image has a fixed number of tokens."""
    length = model.longest if "ViT" in model.kind else log_uniform(generator, 128, model.longest)
    return max(1, log_uniform(generator, _FEWEST_TOKENS, most) // length), length


def drawn(seed: int) -> list[Workload]:
    generator, found = random.Random(f"{ROW} {seed}"), []
    for model in ARCHITECTURES:
        sizes = [("encode", *_drawn_size(generator, model, _MOST_TOKENS)) for _ in range(_SIZES)]
        sizes += [("decode", batch, 1) for batch in _DECODE_BATCHES if model.decodes]
        found += [workload(ROW, model, *size) for size in sizes]
    return found


def drawn_for_training(seed: int) -> list[Workload]:
    generator = random.Random(f"{TRAINING_ROW} {seed}")
    sizes = {x.name: _drawn_size(generator, x, _MOST_TRAINED) for x in _TRAINED}
    return [workload(TRAINING_ROW, x, "train", *sizes[x.name]) for x in _TRAINED]
