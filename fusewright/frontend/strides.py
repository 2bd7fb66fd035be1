"""The strides that PyTorch would give a view, and whether it could make that view at all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusewright.ir.graph import Node, reshape_groups
from fusewright.ir.sizes import Size

Strides: TypeAlias = tuple[Any, ...]
"""Strides are integers when they describe one call, and symbolic sizes when they describe all."""
Value: TypeAlias = Callable[[Size], Any]
"""Gives a size in the same terms as the strides."""


def dense(shape: Sequence[Any], order: Sequence[int] = ()) -> Strides:
    """Strides with no gaps. `order` lists the axes from the outermost, by default row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def is_contiguous(shape: Sequence[int], strides: Strides) -> bool:
    pairs = zip(shape, strides, dense(shape), strict=True)
    return 0 in shape or all(size == 1 or have == want for size, have, want in pairs)


def axis_order(shape: Sequence[int], strides: Strides) -> tuple[int, ...]:
    """The axes from the outermost in memory, or an empty tuple if they are row-major."""
    moving = [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride]
    if moving == sorted(moving, reverse=True):
        return ()
    return tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))


def reshaped(source: Sequence[Any], target: Sequence[Any], strides: Strides) -> Strides | None:
    """The strides after a reshape. None if it joins unevenly spaced axes, and so has to copy."""
    result = list(dense(target))
    for old_axes, new_axes in () if 0 in source else reshape_groups(tuple(source), tuple(target)):
        if any(strides[a] != strides[b] * source[b] for a, b in itertools.pairwise(old_axes)):
            return None
        step = strides[old_axes[-1]]
        for axis in reversed(new_axes):
            result[axis], step = step, step * target[axis]
    return tuple(result)


def through(view: Node, strides: Strides, value: Value) -> Strides | None:
    """The strides of `view`, given those of its operand."""
    if view.op == "permute":
        return tuple(strides[axis] for axis in view.attrs["order"])
    if view.op == "slice":
        return tuple(a * b for a, b in zip(strides, view.attrs["steps"], strict=True))
    if view.op == "bitcast":
        return strides
    source, target = ([value(size) for size in x.shape] for x in (view.operand, view))
    if view.op == "reshape":
        return reshaped(source, target, strides)
    added = len(target) - len(source)
    kept = zip(strides, source, target[added:], strict=True)
    return (*[0] * added, *(stride if old == new else 0 for stride, old, new in kept))
