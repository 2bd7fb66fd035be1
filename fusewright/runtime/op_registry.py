"""The functions that can become custom ops, under handles that a Dynamo graph can hold."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from fusewright.ir import sizes
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Buffer
from fusewright.runtime.call import Call
from fusewright.runtime.gradients import Passes
from fusewright.runtime.guards import require_match
from fusewright.torch_types import TO_TORCH


@dataclass(frozen=True)
class OpMetadata:
    """What `torch.compile` must know about one kind of call."""

    interface: Interface
    results: Sequence[Buffer]
    fingerprint: str
    """A text that is equal for two calls only if they compute the same thing."""
    passes: Passes | None = None
    """If the call has a backward pass, it runs as these. Each of them becomes an op."""
    export: Callable[[OpMetadata, Call], list[torch.Tensor]] | None = None
    """Makes the call through an op that other processes have too. A bundle has none."""

    def empty_results(self, call: Call) -> list[torch.Tensor]:
        symbols, results = require_match(call, self.interface), []
        for buffer in self.results:
            shape, strides = (
                [sizes.evaluate(size, symbols) for size in each]
                for each in (buffer.shape, buffer.strides)
            )
            dtype = TO_TORCH[buffer.dtype]
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device=call.device()))
        return results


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
