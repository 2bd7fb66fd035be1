"""Timing contenders against each other on a GPU whose clock drifts with its power draw."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

ROUNDS = 21
_CACHES_TO_EXCEED = 3
_CALLS_PER_GRAPH = 8
_CALLS_PER_LATENCY_GRAPH = 200


@dataclass(frozen=True)
class Timing:
    rounds: list[float]
    """Microseconds a call, in each round."""

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def rotating(make: Callable[[], Sequence[Any]], exceed_cache: bool = True) -> list[Sequence[Any]]:
    """Enough sets of inputs that none is still in the L2 when its turn comes again."""
    sets = [make()]
    size = sum(value.nbytes for value in sets[0] if isinstance(value, torch.Tensor))
    cache = torch.cuda.get_device_properties(0).L2_cache_size
    while exceed_cache and (len(sets) < 2 or len(sets) * size < _CACHES_TO_EXCEED * cache):
        sets.append(make())
    return sets


def race(
    contenders: Mapping[str, Callable[..., object]],
    inputs: Sequence[Sequence[Any]],
    rounds: int = ROUNDS,
) -> dict[str, Timing]:
    """Replay each contender's CUDA graph once a round, in shuffled order."""
    least = _CALLS_PER_GRAPH if len(inputs) > 1 else _CALLS_PER_LATENCY_GRAPH
    calls = list(inputs) * -(-least // len(inputs))
    graphs = {}
    for name, run in contenders.items():
        run(*calls[0])
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for args in calls:
                run(*args)

    order, shuffler = list(graphs), random.Random(0)
    marks: dict[str, list[tuple[Any, Any]]] = {name: [] for name in graphs}
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graphs[name].replay()
            end.record()
            marks[name].append((start, end))
    torch.cuda.synchronize()
    # The first two rounds only bring the card to its working temperature.
    return {
        name: Timing([start.elapsed_time(end) * 1e3 / len(calls) for start, end in pairs[2:]])
        for name, pairs in marks.items()
    }
