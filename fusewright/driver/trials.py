"""Timing versions of a function on one call's arguments, without touching those."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright.ir.kernels import ALIGNMENT
from fusewright.pytrees import leaves, map_leaves
from fusewright.runtime.timing import race, sets_to_exceed_cache

_MOST_SETS = 32
_MICROSECONDS_PER_GRAPH = 1000
"""Much less would mostly time the graph's own launch."""


def _length(tensor: torch.Tensor) -> int:
    """Bytes from the start of its first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def twin(value: Any) -> Any:
    """A copy of a tensor with its strides and its alignment, which a launch depends on."""
    if not isinstance(value, torch.Tensor) or not value.numel():
        return value
    size, length, skip = value.element_size(), _length(value), value.data_ptr() % ALIGNMENT
    raw = torch.empty(0, dtype=torch.uint8, device=value.device)
    raw.set_(value.untyped_storage(), value.storage_offset() * size, (length,), (1,))
    copy = raw.new_empty(skip + length)
    copy[skip:] = raw
    empty = torch.empty(0, dtype=value.dtype, device=value.device)
    return empty.set_(copy.untyped_storage(), skip // size, value.shape, value.stride())


class Trials:
    """Copies of the arguments take turns, so that none is found in the L2 just by repeating."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = list(args), dict(kwargs)
        length = sum(_length(leaf) for leaf in leaves(given) if isinstance(leaf, torch.Tensor))
        count = min(sets_to_exceed_cache(length), _MOST_SETS)
        self.sets = [map_leaves(given, twin) for _ in range(count)]

    def _medians(self, ops: Sequence[Callable[..., Any]], laps: int, rounds: int) -> list[float]:
        def run(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            op(*args, **kwargs)

        contenders = {number: functools.partial(run, op) for number, op in enumerate(ops)}
        return list(map(statistics.median, race(contenders, self.sets * laps, rounds).values()))

    def __call__(self, ops: Sequence[Callable[..., Any]], rounds: int) -> list[float]:
        (each,) = self._medians(ops[:1], 1, 1)
        laps = round(_MICROSECONDS_PER_GRAPH / max(each, 5) / len(self.sets))
        return self._medians(ops, max(laps, 1), rounds)
