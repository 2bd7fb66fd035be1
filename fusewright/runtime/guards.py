"""Checking a call against the interface of a trace, and solving for the trace's symbols."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Buffer
from fusewright.runtime.call import Call
from fusewright.torch_types import TO_TORCH


class Mismatch(Exception):
    """The reason why a call does not fit an interface."""


def _constant_text(constant: object) -> str:
    """A text that tells 1 from True. A `torch.Size` counts as a tuple, as it does in a bundle."""
    return repr(tuple(constant) if isinstance(constant, torch.Size) else constant)


def _check_constants(call: Call, interface: Interface) -> None:
    expected = {*interface.constants, *(buffer.name for buffer in interface.arguments)}
    if expected != call.values.keys():
        raise Mismatch(f"it was built with the arguments {sorted(expected)}")
    for name, constant in interface.constants.items():
        if name in call.tensors or _constant_text(call.values[name]) != _constant_text(constant):
            raise Mismatch(f"`{name}` was fixed at {constant!r}")


def _check_type(buffer: Buffer, value: object) -> None:
    if buffer.role == "scalar":
        if not isinstance(value, float):
            raise Mismatch(f"`{buffer.name}` must be a Python float")
    elif not isinstance(value, torch.Tensor) or value.ndim != len(buffer.shape):
        raise Mismatch(f"`{buffer.name}` must be a tensor with {len(buffer.shape)} axes")
    elif value.dtype != TO_TORCH[buffer.dtype]:
        raise Mismatch(f"`{buffer.name}` is {value.dtype}, and must be {TO_TORCH[buffer.dtype]}")


def _solve_symbols(tensors: Mapping[Buffer, torch.Tensor]) -> dict[str, int]:
    """Read each symbol from the first axis whose size is linear in that symbol alone."""
    symbols: dict[str, int] = {}
    for buffer, tensor in tensors.items():
        for size, actual in zip(buffer.shape, tensor.shape, strict=True):
            match sizes.terms(size):
                case [((sizes.Ceiling(),), _), *_]:
                    pass
                case [((name,), scale)]:
                    symbols.setdefault(name, actual // scale)
                case [((name,), scale), ((), offset)]:
                    symbols.setdefault(name, max(0, (actual - offset) // scale))
    return symbols


def _check_shape(buffer: Buffer, tensor: torch.Tensor, symbols: Mapping[str, int]) -> None:
    wanted = tuple(sizes.evaluate(size, symbols) for size in buffer.shape)
    if wanted != tuple(tensor.shape):
        raise Mismatch(f"`{buffer.name}` has shape {tuple(tensor.shape)}, and must have {wanted}")


def _check_strides(buffer: Buffer, tensor: torch.Tensor, symbols: Mapping[str, int]) -> None:
    if buffer.pitches is not None and tensor.numel():
        wanted = tuple(sizes.evaluate(pitch, symbols) for pitch in buffer.pitches)
        axes = zip(tensor.shape, tensor.stride(), wanted, strict=True)
        if any(size > 1 and stride != pitch for size, stride, pitch in axes):
            raise Mismatch(f"`{buffer.name}` must have the strides {wanted}")


def match(call: Call, interface: Interface) -> dict[str, int]:
    """Return the value of each symbol in this call, or raise `Mismatch`."""
    _check_constants(call, interface)
    for buffer in interface.arguments:
        _check_type(buffer, call.values[buffer.name])
    tensors = {b: call.tensors[b.name] for b in interface.arguments if b.role != "scalar"}
    symbols = _solve_symbols(tensors)
    for check in (_check_shape, _check_strides):
        for buffer, tensor in tensors.items():
            check(buffer, tensor, symbols)
    for guard in interface.guards:
        if sizes.evaluate(guard, symbols) < 0:
            raise Mismatch(f"it needs {guard} >= 0, and this call has {symbols}")
    return symbols


def require_match(call: Call, interface: Interface) -> dict[str, int]:
    """Like `match`, where a mismatch is the user's error because no other trace can be made."""
    try:
        return match(call, interface)
    except Mismatch as reason:
        raise FusewrightError(
            f"This call does not fit the compiled `{interface.name}`: {reason}. Pass such "
            "arguments, or compile the function for these."
        ) from None
