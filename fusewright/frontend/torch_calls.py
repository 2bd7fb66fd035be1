"""Calls of PyTorch's own functions during a trace, such as `torch.tensor(x.shape[0])`."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusewright.frontend import misuse
from fusewright.frontend.dims import Dim, TracedShape
from fusewright.frontend.tensor import Tensor
from fusewright.ir.errors import FusewrightError, Origin

_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray


def _as_numbers(value: Any, constructs: bool) -> Any:
    """`value` with its symbolic sizes fixed. A constructor cannot read a traced tensor's data."""
    if isinstance(value, Dim):
        return int(value)
    if isinstance(value, Tensor) and constructs:
        raise misuse.no_data()
    if type(value) in (list, tuple, TracedShape):
        items = [_as_numbers(item, constructs) for item in value]
        return items if type(value) is list else tuple(items)
    return value


class _SizesAsNumbers(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # `as_tensor` of a tensor is that tensor.
        passes_through = (
            func is not torch.tensor and bool(args) and isinstance(args[0], torch.Tensor)
        )
        constructs = func in _CONSTRUCTORS and not passes_through
        named = {name: _as_numbers(value, constructs) for name, value in (kwargs or {}).items()}
        return func(*_as_numbers(tuple(args), constructs), **named)


@contextlib.contextmanager
def sizes_as_numbers() -> Iterator[None]:
    """Give PyTorch the integers that symbolic sizes stand for, as `int(size)` would.

    Some functions check their arguments' types before we see the call. Their error becomes ours.
    """
    try:
        with _SizesAsNumbers():
            yield
    except TypeError as problem:
        if isinstance(problem, FusewrightError) or not re.search(r"\bDim\b", str(problem)):
            raise
        call = traceback.extract_tb(problem.__traceback__)[-1]
        raise misuse.size_refused(problem, Origin(call.filename, call.lineno or 0)) from None
