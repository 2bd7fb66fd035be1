"""The end of a call: telling autograd of its writes and results, and building its return value."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

from fusewright.ir import sizes
from fusewright.ir.interface import Interface, Slot
from fusewright.pytrees import flatten
from fusewright.runtime.call import Call
from fusewright.runtime.gradients import forbid_backward, lacks_backward

Builder: TypeAlias = Callable[[Sequence[Any], Sequence[torch.Tensor]], Any]
"""Makes a return value, or a part of one, from a runner's values and the result tensors."""

_FLATTENED: weakref.WeakKeyDictionary[Interface, tuple[list[Any], pytree.TreeSpec]]
_FLATTENED = weakref.WeakKeyDictionary()
"""PyTorch's flattening leaves a reference cycle behind, so it runs once for each trace."""


def _leaf_builder(leaf: Any, call: Call, symbols: Mapping[str, int]) -> Builder:
    match leaf:
        case Slot("result", number):
            return lambda values, results: results[number]
        case Slot("argument", name):
            position = call.positions[name]
            return lambda values, results: values[position]
        case Slot("size", size):
            leaf = sizes.evaluate(size, symbols)
    return lambda values, results: leaf


def _tree_builder(spec: pytree.TreeSpec, leaves: Iterator[Builder]) -> Builder:
    """`spec.unflatten` as nested closures, since it alone would cost more than a launch."""
    if spec.is_leaf():
        return next(leaves)
    children = [_tree_builder(child, leaves) for child in spec.children()]
    unflatten, context = pytree.SUPPORTED_NODES[spec.type].unflatten_fn, spec.context

    def build(values: Sequence[Any], results: Sequence[torch.Tensor]) -> Any:
        # This is a loop because a comprehension costs a function call before Python 3.12.
        items = []
        for child in children:
            items.append(child(values, results))
        return unflatten(items, context)

    return build


def value_builder(interface: Interface, call: Call, symbols: Mapping[str, int]) -> Builder:
    """Builds the whole return value of calls that differ from `call` only in their addresses."""
    if interface not in _FLATTENED:
        _FLATTENED[interface] = flatten(interface.returns)
    leaves, spec = _FLATTENED[interface]
    return _tree_builder(spec, (_leaf_builder(leaf, call, symbols) for leaf in leaves))


def return_builder(interface: Interface, call: Call, symbols: Mapping[str, int]) -> Builder:
    """A `value_builder` for a call that has no backward pass."""
    build, message = value_builder(interface, call, symbols), lacks_backward(interface.name)
    written = [call.positions[name] for name in interface.written]
    tracked = [call.positions[name] for name in call.needing_gradients()]

    def with_autograd(values: Sequence[Any], results: Sequence[torch.Tensor]) -> Any:
        changed = [values[at] for at in written]
        torch.autograd.graph.increment_version(changed)
        if tracked:
            forbid_backward(message, [values[at] for at in tracked], [*results, *changed])
        return build(values, results)

    return with_autograd if written or tracked else build
