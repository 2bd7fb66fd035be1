"""The row `sampling`: ways to choose tokens from bfloat16 logits, as a seed draws them.

Logits in bfloat16 often tie, and PyTorch may break a tie in any way. So a token is judged by its
logit, against a sort of the whole row in float64.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.any_rows import of_function
from benchmarks.programs import Program
from benchmarks.workload import Function, Workload, normal, wide

ROW = "sampling"
CASES = 24
_MOST_ROWS, _VOCABULARIES, _LARGEST_K = 256, (32_000, 262_144), 64
_SLACK = 1e-5
"""How far rounding in fp32 may move a running total of probabilities."""


def _first_logits(logits: torch.Tensor, k: int) -> torch.Tensor:
    return logits.sort(descending=True).values[:, :k]


def _argmax(k: int) -> tuple[Function, Function]:
    def is_right(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return (logits.gather(1, tokens[:, None]) == _first_logits(logits, 1))[:, 0]

    return lambda lib, logits: logits.argmax(-1), is_right


def _top_k(k: int) -> tuple[Function, Function]:
    def is_right(result: Any, logits: torch.Tensor) -> Any:
        (values, tokens), best = result, _first_logits(logits, k)
        distinct = (tokens.sort().values.diff() > 0).all(1)
        return distinct & ((values == best) & (logits.gather(1, tokens) == best)).all(1)

    return lambda lib, logits: tuple(logits.topk(k)), is_right


def _top_p(k: int) -> tuple[Function, Function]:
    def sample(lib: Any, logits: Any, temperature: Any, top_p: Any, uniform: Any) -> Any:
        best, tokens = logits.topk(k)
        scaled = wide(best) / temperature
        probs = lib.softmax(scaled, -1) if lib is torch else lib.softmax(scaled)
        totals = probs.cumsum(-1)
        kept = totals - probs < top_p
        point = uniform * lib.where(kept, totals, 0.0).amax(-1, keepdim=True)
        return tokens.gather(1, (kept & (totals < point)).sum(-1, keepdim=True))[:, 0]

    def is_right(tokens: Any, logits: Any, temperature: Any, top_p: Any, uniform: Any) -> Any:
        best = _first_logits(logits, k)
        totals = (best / temperature).softmax(1).cumsum(1)

        def first_to_reach(total: torch.Tensor) -> torch.Tensor:
            return torch.searchsorted(totals, total).clamp(max=k - 1)

        def logit_drawn(slack: float) -> torch.Tensor:
            nucleus = totals.gather(1, first_to_reach(top_p + slack))
            return best.gather(1, first_to_reach(uniform * nucleus + slack))

        chosen = logits.gather(1, tokens[:, None])
        return ((logit_drawn(_SLACK) <= chosen) & (chosen <= logit_drawn(-_SLACK)))[:, 0]

    return sample, is_right


KINDS: dict[str, Callable[[int], tuple[Function, Function]]] = {
    "argmax": _argmax,
    "top-k": _top_k,
    "top-p": _top_p,
}
"""For a k, the function over `lib`, and what tells the rows of its result that are right."""


def workload(kind: str, rows: int, vocabulary: int, k: int) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        ranges = [(0.5, 1.5), (0.5, 1), (0, 1)] if kind == "top-p" else []
        settings = (torch.empty(rows, 1, device=device).uniform_(*each) for each in ranges)
        return [normal(device, rows, vocabulary, scale=3), *settings]

    function, is_right = KINDS[kind](k)
    program = Program(kind, (rows, vocabulary), "" if kind == "argmax" else f"k = {k}")
    made = of_function(program, function, inputs, 2 * rows * vocabulary)
    return replace(made, row=ROW, is_right=is_right, tolerance=0.5 / rows)


def draw(seed: int) -> list[tuple[str, int, int, int]]:
    """The arguments of `workload`. The kinds take turns, and every fourth round has odd sizes."""
    generator, found = random.Random(f"{ROW} {seed}"), []

    def between(least: int, most: int) -> int:
        return int(least * math.pow((most + 1) / least, generator.random()))

    for turn in range(CASES // len(KINDS)):
        for kind in KINDS:
            vocabulary = between(*_VOCABULARIES) // 64 * 64
            if turn % 4 == 3:
                vocabulary += generator.randrange(1, 64, 2)
            k = between(2 if kind == "top-p" else 1, _LARGEST_K)
            found.append((kind, between(1, _MOST_ROWS), vocabulary, k))
    return found
