"""A Python call: its arguments by name, checked against an interface, and remembered."""

from __future__ import annotations

import copy
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Interface, Record, Slot, leaves, spread, take_apart
from fusewright.ir.program import ALIGNMENT, Buffer
from fusewright.runtime.gradients import forbid_backward
from fusewright.runtime.transforms import reject_transformed, wants_custom_op
from fusewright.torch_types import TO_TORCH, is_constant

Runner: TypeAlias = Callable[[Sequence[Any]], Any]
"""Takes a call's positional arguments then its keywords' values, then its records' parts."""

_REMEMBERED_CALLS = 4096
_PLAIN_CONSTANTS = frozenset([int, bool, str, type(None), torch.dtype])
"""Types whose values are their own keys."""


class Mismatch(Exception):
    """Why a call does not fit an interface."""


def _slot(given: list[Any], position: int) -> Any:
    """What stands for an argument while it is bound. A record's parts join `given` at its end."""
    value = given[position]
    if not isinstance(value, Record) or value.constant:
        return Slot("argument", position)
    first, parts = len(given), value.parts()
    given += parts.values()
    return value.from_parts({key: Slot("argument", first + i) for i, key in enumerate(parts)})


def _text(constant: object) -> str:
    """Equal for equal constants. A bundle records a `torch.Size` as a tuple."""
    return repr(tuple(constant) if isinstance(constant, torch.Size) else constant)


class Call:
    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        given = [*args, *kwargs.values()]
        slots = [_slot(given, position) for position in range(len(given))]
        try:
            self.bound = signature.bind(
                *slots[: len(args)], **dict(zip(kwargs, slots[len(args) :], strict=True))
            )
        except TypeError as problem:
            raise FusewrightError(f"Bad call of {name}{signature}: {problem}.") from None
        self.bound.apply_defaults()

        self.values: dict[str, Any] = {}
        self.positions: dict[str, int] = {}
        """Where each argument stands among a runner's values, once `defaults` are appended."""
        self.defaults: list[Any] = []

        def record(name: str, value: Any) -> Any:
            if isinstance(value, Slot):
                self.positions[name], value = value.key, given[value.key]
            elif isinstance(value, float | torch.Tensor):
                self.positions[name] = len(given) + len(self.defaults)
                self.defaults.append(value)
            _check_argument(name, value)
            self.values[name] = value
            # A trace keeps its constants, so it must not share a list with the caller.
            return copy.deepcopy(value) if isinstance(value, tuple | list) else value

        spread(self.bound, record)
        self.tensors = {k: v for k, v in self.values.items() if isinstance(v, torch.Tensor)}

    def device(self) -> torch.device:
        devices = {tensor.device: name for name, tensor in self.tensors.items()}
        if len(devices) > 1:
            (here, this), (there, that) = sorted(
                devices.items(), key=lambda d: d[0].type != "cuda"
            )[:2]
            raise FusewrightError(
                f"`{this}` is on {here} and `{that}` is on {there}. Put all tensors on one device, "
                f"as with `{that}.to('{here}')`."
            )
        return next(iter(devices), torch.device("cpu"))

    def require_memory(self) -> None:
        """Kernels take addresses, which a tensor that only wraps others does not have."""
        for name, tensor in self.tensors.items():
            if tensor.numel() and not tensor.data_ptr():
                raise FusewrightError(
                    f"`{name}` is a {type(tensor).__name__} with no memory of its own. Pass the "
                    "plain tensor that holds its data."
                )

    def match(self, interface: Interface) -> dict[str, int]:
        """The value of each symbol in this call."""
        expected = {*interface.constants, *(buffer.name for buffer in interface.arguments)}
        if expected != self.values.keys():
            raise Mismatch(f"it was built with the arguments {sorted(expected)}")
        for name, constant in interface.constants.items():
            if name in self.tensors or _text(self.values[name]) != _text(constant):
                raise Mismatch(f"`{name}` was fixed at {constant!r}")

        extents = []
        for buffer in interface.arguments:
            value = self.values[buffer.name]
            if buffer.role == "scalar":
                if not isinstance(value, float):
                    raise Mismatch(f"`{buffer.name}` must be a Python float")
            elif buffer.name not in self.tensors or value.ndim != len(buffer.shape):
                raise Mismatch(f"`{buffer.name}` must be a tensor with {len(buffer.shape)} axes")
            elif value.dtype != TO_TORCH[buffer.dtype]:
                raise Mismatch(
                    f"`{buffer.name}` is {value.dtype}, and must be {TO_TORCH[buffer.dtype]}"
                )
            else:
                extents += [(buffer, *pair) for pair in zip(buffer.shape, value.shape, strict=True)]

        symbols: dict[str, int] = {}
        for _, size, actual in extents:
            match sizes.terms(size):
                case [((sizes.Ceiling(),), _), *_]:
                    pass
                case [((name,), scale)]:
                    symbols.setdefault(name, actual // scale)
                case [((name,), scale), ((), offset)]:
                    symbols.setdefault(name, max(0, (actual - offset) // scale))
        for buffer, size, actual in extents:
            if sizes.evaluate(size, symbols) != actual:
                wanted = tuple(sizes.evaluate(size, symbols) for size in buffer.shape)
                shape = tuple(self.values[buffer.name].shape)
                raise Mismatch(f"`{buffer.name}` has shape {shape}, and must have {wanted}")
        for buffer in interface.arguments:
            if buffer.pitches is not None and (tensor := self.values[buffer.name]).numel():
                wanted = tuple(sizes.evaluate(pitch, symbols) for pitch in buffer.pitches)
                axes = zip(tensor.shape, tensor.stride(), wanted, strict=True)
                if any(size > 1 and stride != pitch for size, stride, pitch in axes):
                    raise Mismatch(f"`{buffer.name}` must have the strides {wanted}")
        for guard in interface.guards:
            if sizes.evaluate(guard, symbols) < 0:
                raise Mismatch(f"it needs {guard} >= 0, and this call has {symbols}")
        return symbols

    def fit(self, interface: Interface) -> dict[str, int]:
        """`match`, where there is no other interface to try."""
        try:
            return self.match(interface)
        except Mismatch as reason:
            raise FusewrightError(
                f"This call does not fit the compiled `{interface.name}`: {reason}. Pass such "
                "arguments, or compile the function for these."
            ) from None


def _check_argument(name: str, value: object) -> None:
    if isinstance(value, torch.Tensor):
        if hasattr(value, "to_local"):
            raise FusewrightError(
                f"`{name}` is a {type(value).__name__}, and kernels only see one device. Pass "
                f"`{name}.to_local()`, or wrap the function in `local_map`."
            )
        reject_transformed(name, value)
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            raise FusewrightError(
                f"`{name}` is not a plain strided tensor. Pass a dense copy of it."
            )
    elif not all(map(is_constant, leaves(value))) or not is_constant(value):
        raise FusewrightError(
            f"`{name}` is a {type(value).__name__}. Pass each tensor as an argument of its own, "
            "and otherwise floats, ints, bools, strings, None, dtypes, or tuples of those."
        )


def _maker(
    tree: Any, positions: Mapping[str, int], symbols: Mapping[str, int]
) -> Callable[[Sequence[Any], Sequence[torch.Tensor]], Any]:
    if isinstance(tree, Slot) and tree.kind == "result":
        return lambda values, results: results[tree.key]
    if isinstance(tree, Slot) and tree.kind == "argument":
        return lambda values, results: values[positions[tree.key]]
    if (parts := take_apart(tree)) is None:
        value = sizes.evaluate(tree.key, symbols) if isinstance(tree, Slot) else tree
        return lambda values, results: value
    items, assemble = [_maker(part, positions, symbols) for part in parts[0]], parts[1]
    return lambda values, results: assemble([item(values, results) for item in items])


def returner(interface: Interface, call: Call, symbols: Mapping[str, int]) -> Callable[..., Any]:
    """A function from a runner's values and the results to what the user's function returns."""
    positions = call.positions
    make = _maker(interface.returns, positions, symbols)
    written = [positions[name] for name in interface.written]
    tracked = [positions[name] for name, tensor in call.tensors.items() if tensor.requires_grad]

    def tell_autograd(values: Sequence[Any], results: Sequence[torch.Tensor]) -> Any:
        changed = [values[at] for at in written]
        torch.autograd.graph.increment_version(changed)
        if tracked and torch.is_grad_enabled():
            forbid_backward(interface.name, [values[at] for at in tracked], [*results, *changed])
        return make(values, results)

    return tell_autograd if written or tracked else make


@dataclass(frozen=True)
class Outline:
    """What `torch.compile` must know of a kind of call."""

    interface: Interface
    results: Sequence[Buffer]
    content: str
    """Equal only where the computation is."""


def _mutable_defaults(signature: inspect.Signature) -> list[tuple[int, str, Any]]:
    """The position, name and value of each default that may change between calls."""

    def is_mutable(value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(is_mutable, value))
        return isinstance(value, torch.Tensor) or take_apart(value) is not None

    return [
        (sys.maxsize if p.kind is p.KEYWORD_ONLY else position, p.name, p.default)
        for position, p in enumerate(signature.parameters.values())
        if is_mutable(p.default) and p.kind is not p.POSITIONAL_ONLY
    ]


DISPATCHERS: WeakValueDictionary[str, Dispatcher] = WeakValueDictionary()
"""Under names, since Dynamo's graph can hold those."""
_HANDLES = itertools.count()


class Dispatcher:
    """Works out how to run each new kind of call once, and from then on only looks it up."""

    def __init__(self, signature: inspect.Signature | None = None) -> None:
        self._runners: dict[Hashable, Runner] = {}
        self._mutable_defaults = _mutable_defaults(signature) if signature else []
        self._handle = f"function {next(_HANDLES)}"
        DISPATCHERS[self._handle] = self

    def _outline(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outline:
        raise NotImplementedError

    def _inlined(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
        """The Python function, if this call is to become part of another function's graph."""
        return None

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        """The runner must keep no tensor of this call alive, and be in no reference cycle."""
        raise NotImplementedError

    def _call_custom_op(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Importing it imports Dynamo, which takes seconds.
        from fusewright.runtime import custom_op

        return custom_op.call(self._handle, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The key holds all that `_prepare` reads of a call. This is the path of a warm one."""
        for position, name, default in self._mutable_defaults:
            if len(args) <= position:
                kwargs.setdefault(name, default)
        if is_dynamo_compiling() or (_len_torch_dispatch_stack() and wants_custom_op()):
            return self._call_custom_op(args, kwargs)
        if inlined := self._inlined(args, kwargs):
            return inlined(*args, **kwargs)
        values = [*args, *kwargs.values()]
        kinds: list[object] = [*kwargs]
        try:
            for v in values:
                kind = type(v)
                if kind in _PLAIN_CONSTANTS:
                    kinds += kind, v
                elif isinstance(v, Tensor):
                    kinds += kind, v.shape, v.stride(), v.dtype, v.device
                    kinds += v.data_ptr() % ALIGNMENT, v.requires_grad, v.is_neg()
                elif isinstance(v, float):
                    kinds.append(float)
                elif isinstance(v, Record) and not v.constant:
                    kinds.append(kind)
                    values += v.parts().values()
                else:
                    kinds += kind, repr(v)
        except RuntimeError:  # A tensor without strides or storage: `_prepare` says which.
            return self._prepare(args, kwargs)(values)
        if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
            # The key does not show tangents and wrappers, so `_prepare` must see this call.
            return self._prepare(args, kwargs)(values)
        key = tuple(kinds)
        runner = self._runners.get(key)
        if runner is None:
            if len(self._runners) >= _REMEMBERED_CALLS:
                self._runners.clear()
            runner = self._runners[key] = self._prepare(args, kwargs)
        return runner(values)
