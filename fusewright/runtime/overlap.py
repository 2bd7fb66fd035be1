"""A destination must not share memory with any other argument, nor with itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fusewright.ir.errors import FusewrightError
from fusewright.runtime.call import Call


class _Footprint:
    """Where a tensor's bytes lie, relative to its pointer."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.item = tensor.element_size()
        pairs = zip(tensor.stride(), tensor.shape, strict=True)
        self.steps = sorted((stride * self.item, size) for stride, size in pairs if size > 1)
        self.length = self.span(self.steps) if tensor.numel() else 0

    def span(self, steps: Sequence[tuple[int, int]]) -> int:
        return self.item + sum(stride * (size - 1) for stride, size in steps)

    def repeats(self) -> bool:
        return self.length > 0 and any(
            s < self.span(self.steps[:i]) for i, (s, _) in enumerate(self.steps)
        )

    def width(self, period: int) -> int:
        """The bytes covered when addresses are taken modulo `period`."""
        return self.span([step for step in self.steps if step[0] % period])

    def meets(self, other: _Footprint, distance: int) -> bool:
        """Column slices of one matrix interleave without meeting, which a common pitch shows."""
        return not any(
            self.width(period) <= distance % period <= period - other.width(period)
            for period, _ in self.steps + other.steps
            if period
        )


def overlap_check(written: Collection[str], call: Call) -> Callable[[Sequence[Any]], None]:
    """A test of a runner's values, for calls that differ from `call` only in their addresses."""
    prints = {name: _Footprint(tensor) for name, tensor in call.tensors.items()}
    for name in written:
        if prints[name].repeats():
            raise FusewrightError(
                f"`{name}` is written in place, but its elements share memory, as after `expand`. "
                f"Pass `{name}.contiguous()`."
            )
    pairs = [
        (name, call.positions[name], ours, other, call.positions[other], theirs)
        for name, ours in prints.items()
        for other, theirs in prints.items()
        if name in written and other != name and ours.length and theirs.length
    ]

    def check(values: Sequence[Any]) -> None:
        for name, i, ours, other, j, theirs in pairs:
            distance = values[j].data_ptr() - values[i].data_ptr()
            if -theirs.length < distance < ours.length and ours.meets(theirs, distance):
                raise FusewrightError(
                    f"`{name}` is written in place, but overlaps `{other}`. Pass "
                    f"`{other}.clone()`, or read `{name}` itself inside the function."
                )

    return check
