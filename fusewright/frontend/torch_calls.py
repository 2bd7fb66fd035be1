"""Calls of PyTorch's own functions during a trace, on traced values or on their sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusewright.frontend import misuse
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.dims import Dim, TracedShape
from fusewright.frontend.proxy import DEVICE
from fusewright.frontend.tensor import Tensor
from fusewright.pytrees import leaves

_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray


def _as_numbers(value: Any, constructs: bool) -> Any:
    """`value` with its symbolic sizes fixed. A constructor cannot read a traced tensor's data."""
    if isinstance(value, Dim):
        return int(value)
    if isinstance(value, Tensor) and constructs:
        raise misuse.no_data()
    if isinstance(value, slice):
        return slice(*_as_numbers((value.start, value.stop, value.step), constructs))
    if type(value) in (list, tuple, TracedShape, torch.Size):
        items = [_as_numbers(item, constructs) for item in value]
        return items if type(value) is list else tuple(items)
    return value


class TorchCalls(TorchFunctionMode):
    """Traces the calls that have traced values. The others get `int(size)` for a symbolic size."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch._C._set_grad_enabled and (active := ACTIVE.get()):
            active.records_gradients = bool(args[0])
        # `as_tensor` of a tensor is that tensor.
        passes_through = (
            func is not torch.tensor and bool(args) and isinstance(args[0], torch.Tensor)
        )
        constructs = func in _CONSTRUCTORS and not passes_through
        if constructs:
            args = _as_numbers(tuple(args), constructs)
        if any(isinstance(x, Tensor) or x is DEVICE for x in leaves((args, kwargs))):
            # The import is deferred because it pulls in Dynamo, which takes seconds.
            from fusewright.frontend.aten.dispatch import call

            return call(func, args, kwargs or {})
        named = {name: _as_numbers(value, constructs) for name, value in (kwargs or {}).items()}
        return func(*_as_numbers(tuple(args), constructs), **named)
