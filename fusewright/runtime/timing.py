"""Timing functions in turn, so that a GPU whose clock drifts treats them all alike."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

_Name = TypeVar("_Name", bound=Hashable)

_CACHES_TO_EXCEED = 3
_WARMING_ROUNDS = 2
"""Rounds that only bring the GPU to its working temperature, and are not counted."""


def sets_to_exceed_cache(length: int) -> int:
    """How many copies of `length` bytes of inputs to rotate through so that none stays in L2."""
    cache: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return -(-_CACHES_TO_EXCEED * cache // max(length, 1))


def race(
    contenders: Mapping[_Name, Callable[..., object]], calls: Sequence[Sequence[Any]], rounds: int
) -> dict[_Name, list[float]]:
    """Each function's microseconds for a call, in each round of replaying a graph of `calls`."""
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    for name, run in contenders.items():
        run(*calls[0])
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name], pool=pool):
            for args in calls:
                run(*args)

    order, shuffler = list(graphs), random.Random(0)
    marks: dict[_Name, list[tuple[Any, Any]]] = {name: [] for name in graphs}
    for _ in range(_WARMING_ROUNDS + rounds):
        shuffler.shuffle(order)
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graphs[name].replay()
            end.record()
            marks[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: [start.elapsed_time(end) * 1e3 / len(calls) for start, end in pairs[_WARMING_ROUNDS:]]
        for name, pairs in marks.items()
    }
