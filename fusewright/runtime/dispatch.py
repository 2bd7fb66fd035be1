"""The base of every callable that users hold: a cache from kinds of call to their runners."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fusewright.ir.kernels import ALIGNMENT
from fusewright.pytrees import PytreeNode, parts_of
from fusewright.runtime import op_registry
from fusewright.runtime.op_registry import OpMetadata
from fusewright.runtime.transforms import wants_custom_op

Runner: TypeAlias = Callable[[Sequence[Any]], Any]
"""Runs one kind of call on its values: the positional arguments, then the values of the keywords,
then the parts of each of those that has parts."""

_REMEMBERED_CALLS = 4096
_PLAIN_CONSTANTS = frozenset([int, bool, str, type(None), torch.dtype])
"""Types whose values can go into a key as they are."""


class Stale(Exception):
    """A runner that stood in for another raises this, before it runs, once that one can be made."""


def _mutable_defaults(signature: inspect.Signature) -> list[tuple[int, str, Any]]:
    """The position, name and value of each default that may change between calls."""

    def is_mutable(value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(is_mutable, value))
        if isinstance(value, PytreeNode):
            return not value.constant
        return isinstance(value, Tensor | list | dict)

    return [
        (sys.maxsize if p.kind is p.KEYWORD_ONLY else position, p.name, p.default)
        for position, p in enumerate(signature.parameters.values())
        if is_mutable(p.default) and p.kind is not p.POSITIONAL_ONLY
    ]


class Dispatcher:
    """Prepares a runner for each new kind of call, and looks it up when that kind comes again."""

    def __init__(self, signature: inspect.Signature | None = None) -> None:
        self._runners: dict[Hashable, Runner] = {}
        self._mutable_defaults = _mutable_defaults(signature) if signature else []
        self._handle = op_registry.register(self)

    def _op_metadata(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpMetadata:
        raise NotImplementedError

    def _inlined(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
        """The Python function, if this call is to become part of another function's graph."""
        return None

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        """A new runner, which must keep no tensor of this call and be in no reference cycle."""
        raise NotImplementedError

    def _call_custom_op(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # The import is deferred because it pulls in Dynamo, which takes seconds.
        from fusewright.runtime import custom_op

        return custom_op.call(self._handle, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The hot path. The key must hold every fact about the call that `_prepare` reads."""
        for position, name, default in self._mutable_defaults:
            if len(args) <= position:
                kwargs.setdefault(name, default)
        if is_dynamo_compiling() or (_len_torch_dispatch_stack() and wants_custom_op()):
            return self._call_custom_op(args, kwargs)
        if inlined := self._inlined(args, kwargs):
            return inlined(*args, **kwargs)
        values = [*args, *kwargs.values()]
        facts: list[object] = [is_grad_enabled(), *kwargs]
        try:
            for v in values:
                kind = type(v)
                if kind in _PLAIN_CONSTANTS:
                    facts += kind, v
                elif isinstance(v, Tensor):
                    facts += kind, v.shape, v.stride(), v.dtype, v.device
                    facts += v.data_ptr() % ALIGNMENT, v.requires_grad, v.is_neg()
                elif isinstance(v, float):
                    facts.append(float)
                elif isinstance(v, PytreeNode) and not v.constant:
                    facts += kind, v.shared_parts
                    values += v.parts().values()
                elif (parts := parts_of(v)) is not None:
                    facts += kind, repr([*parts])
                    values += parts.values()
                else:
                    facts += kind, repr(v)
        except RuntimeError:  # A tensor has no strides or no storage, which `_prepare` reports.
            return self._prepare(args, kwargs)(values)
        if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
            # The key does not show tangents and wrappers, so `_prepare` must see this call.
            return self._prepare(args, kwargs)(values)
        key = tuple(facts)
        runner = self._runners.get(key)
        if runner is None:
            if len(self._runners) >= _REMEMBERED_CALLS:
                self._runners.clear()
            runner = self._runners[key] = self._prepare(args, kwargs)
        try:
            return runner(values)
        except Stale:
            self._runners.pop(key, None)
        return self(*args, **kwargs)
