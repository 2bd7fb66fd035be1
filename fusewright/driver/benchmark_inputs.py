"""Timing versions of a function on copies of one call's arguments."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright.ir.kernels import ALIGNMENT
from fusewright.pytrees import leaves, map_leaves
from fusewright.runtime.timing import race, sets_to_exceed_cache

_MOST_COPIES = 32
_MICROSECONDS_PER_GRAPH = 1000
"""The least work in one CUDA graph. With much less, its own launch would dominate the time."""


def _length(tensor: torch.Tensor) -> int:
    """Bytes from the start of its first element to the end of its last."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def same_layout_copy(value: Any) -> Any:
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


class BenchmarkInputs:
    """A `Timer` that rotates through copies of the arguments, so that none stays in the L2."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given = list(args), dict(kwargs)
        length = sum(_length(leaf) for leaf in leaves(given) if isinstance(leaf, torch.Tensor))
        count = min(sets_to_exceed_cache(length), _MOST_COPIES)
        self.sets = [map_leaves(given, same_layout_copy) for _ in range(count)]

    def _medians(self, ops: Sequence[Callable[..., Any]], passes: int, repeats: int) -> list[float]:
        def run(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            op(*args, **kwargs)

        runs = {number: functools.partial(run, op) for number, op in enumerate(ops)}
        return list(map(statistics.median, race(runs, self.sets * passes, repeats).values()))

    def __call__(self, ops: Sequence[Callable[..., Any]], repeats: int) -> list[float]:
        (each,) = self._medians(ops[:1], 1, 1)
        passes = round(_MICROSECONDS_PER_GRAPH / max(each, 5) / len(self.sets))
        return self._medians(ops, max(passes, 1), repeats)
