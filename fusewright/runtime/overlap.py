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
        self.itemsize = tensor.element_size()
        pairs = zip(tensor.stride(), tensor.shape, strict=True)
        self.axes = sorted((stride * self.itemsize, size) for stride, size in pairs if size > 1)
        """The stride in bytes and the size of each axis, innermost first."""
        self.length = self._reach(self.axes) if tensor.numel() else 0

    def _reach(self, axes: Sequence[tuple[int, int]]) -> int:
        """The bytes from the first element to the end of the last, along these axes."""
        return self.itemsize + sum(stride * (size - 1) for stride, size in axes)

    def overlaps_itself(self) -> bool:
        inside = (stride < self._reach(self.axes[:i]) for i, (stride, _) in enumerate(self.axes))
        return self.length > 0 and any(inside)

    def _reach_modulo(self, pitch: int) -> int:
        return self._reach([(stride, size) for stride, size in self.axes if stride % pitch])

    def may_overlap(self, other: _Footprint, distance: int) -> bool:
        """False if the two are disjoint modulo some stride, as column slices of one matrix are."""
        return not any(
            self._reach_modulo(pitch) <= distance % pitch <= pitch - other._reach_modulo(pitch)
            for pitch, _ in self.axes + other.axes
            if pitch
        )


def overlap_check(written: Collection[str], call: Call) -> Callable[[Sequence[Any]], None]:
    """A test of a runner's values, for calls that differ from `call` only in their addresses."""
    footprints = {name: _Footprint(tensor) for name, tensor in call.tensors.items()}
    for name in written:
        if name in call.shared:
            raise FusewrightError(
                f"`{name}` is written in place, but elements outside this slice share it. Pass "
                "whole blocks, or write only `.data`."
            )
        if footprints[name].overlaps_itself():
            raise FusewrightError(
                f"`{name}` is written in place, but its elements share memory, as after `expand`. "
                f"Pass `{name}.contiguous()`."
            )
    pairs = [
        (name, call.positions[name], ours, other, call.positions[other], theirs)
        for name, ours in footprints.items()
        for other, theirs in footprints.items()
        if name in written and other != name and ours.length and theirs.length
    ]

    def check(values: Sequence[Any]) -> None:
        for name, i, ours, other, j, theirs in pairs:
            distance = values[j].data_ptr() - values[i].data_ptr()
            if -theirs.length < distance < ours.length and ours.may_overlap(theirs, distance):
                raise FusewrightError(
                    f"`{name}` is written in place, but overlaps `{other}`. Pass "
                    f"`{other}.clone()`, or read `{name}` itself inside the function."
                )

    return check
