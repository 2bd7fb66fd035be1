"""Train a small Llama eagerly, under Inductor and under our backend, and compare the losses.

`python -m benchmarks.loss_curves FILE` trains on the GPU and writes the losses as JSON.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.models import Architecture, decoder
from fusewright.integrations import inductor

STEPS, _BATCH, _TOKENS, _VOCABULARY = 100, 16, 256, 512
MODEL = Architecture(
    "Llama", "LlamaForCausalLM", decoder(2, 256, 768, 4, 2, vocab_size=_VOCABULARY)
)
BACKENDS: dict[str, Any] = {"eager": None, "Inductor": "inductor", "Fusewright": inductor.backend}


def text(steps: int, batch: int, tokens: int) -> torch.Tensor:
    """A Markov chain, in which each token has four successors. The least loss is about ln 4."""
    source = torch.Generator().manual_seed(0)
    successors = torch.randint(_VOCABULARY, (_VOCABULARY, 4), generator=source)
    drawn = [torch.randint(_VOCABULARY, (steps, batch), generator=source)]
    while len(drawn) < tokens:
        drawn.append(successors[drawn[-1], torch.randint(4, (steps, batch), generator=source)])
    return torch.stack(drawn, -1)


def losses(backend: Any, batches: torch.Tensor) -> list[float]:
    """With AdamW on float32 weights, under bfloat16 autocast."""
    model, found = MODEL.built(str(batches.device)).float().train(), []
    forward = torch.compile(model, backend=backend) if backend else model
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in batches:
        with torch.autocast(batches.device.type, torch.bfloat16):
            loss = forward(batch, labels=batch, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(round(loss.item(), 6))
    return found


if __name__ == "__main__":
    data = text(STEPS, _BATCH, _TOKENS).cuda()
    curves = {name: losses(backend, data) for name, backend in BACKENDS.items()}
    Path(sys.argv[1]).write_text(json.dumps({"card": torch.cuda.get_device_name(), **curves}))
