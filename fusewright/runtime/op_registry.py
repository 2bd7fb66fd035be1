"""The functions that can become custom ops, under handles that a Dynamo graph can hold."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Buffer
from fusewright.runtime.gradients import Passes


@dataclass(frozen=True)
class OpMetadata:
    """What `torch.compile` must know about one kind of call."""

    interface: Interface
    results: Sequence[Buffer]
    fingerprint: str
    """A text that is equal for two calls only if they compute the same thing."""
    passes: Passes | None = None
    """If the call has a backward pass, it runs as these. Each of them becomes an op."""


class OpFunction(Protocol):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def _op_metadata(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpMetadata: ...


_FUNCTIONS: WeakValueDictionary[str, OpFunction] = WeakValueDictionary()
_NUMBERS = itertools.count()


def register(function: OpFunction) -> str:
    """Return a handle, which does not keep `function` alive."""
    handle = f"function {next(_NUMBERS)}"
    _FUNCTIONS[handle] = function
    return handle


def lookup(handle: str) -> OpFunction:
    return _FUNCTIONS[handle]
