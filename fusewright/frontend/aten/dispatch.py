"""Calls of PyTorch's functions on traced values.

PyTorch parses the call and runs its own Python and C++ on stand-ins, until it reaches ATen
operators. Each of those is a rule of the table, or is decomposed by PyTorch into others.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.frontend import build, misuse
from fusewright.frontend.aten import structured, table
from fusewright.frontend.aten.numbers import from_symbolic, to_symbolic
from fusewright.frontend.dims import Dim
from fusewright.frontend.proxy import DEVICE
from fusewright.frontend.tensor import Number, Tensor, is_real
from fusewright.ir.errors import FusewrightError
from fusewright.pytrees import leaves, map_leaves
from fusewright.torch_types import TO_TORCH, from_torch

_CPU = torch.device("cpu")
_ABOUT_MEMORY = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
_IGNORED = (*_ABOUT_MEMORY, "requires_grad", "implicit")
_CONVERSIONS = ("to", "type", "type_as", "half", "bfloat16")
_MOST_RECURSION = 3
"""How often an operator may recur in its own decomposition before that counts as a loop."""


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, Number)


class _StandIn(torch.Tensor):
    """A traced tensor as PyTorch would have it: contiguous, and of its own type, not ours."""

    traced: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise misuse.no_primitive(op.name(), is_random=False)


def _to_pytorch(value: Any) -> Any:
    if not _is_tensor(value):
        return to_symbolic(value)
    shape, dtype = [*map(to_symbolic, value.shape)], TO_TORCH[value.place.eager_dtype]
    stand_in: Any = _StandIn._make_wrapper_subclass(_StandIn, shape, dtype=dtype, device=_CPU)
    stand_in.traced = value
    return stand_in


def _from_pytorch(value: Any) -> Any:
    if isinstance(value, _StandIn):
        return value.traced
    return structured.literal(value) if is_real(value) else from_symbolic(value)


def _example(value: Any) -> Any:
    """What PyTorch can check a call on, and find the types of its results."""
    if isinstance(value, Dim):
        return value.solver.hint(value.size)
    if isinstance(value, Number):
        return value.__class__(1)
    if isinstance(value, Tensor):
        dtype = TO_TORCH[value.place.eager_dtype]
        return torch.empty(value.place.hints, dtype=dtype, device="meta")
    return value


def _typed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x`, noted to be `dtype` in PyTorch. It is widened if need be, and never rounded."""
    ours, eager = x.place.dtype, from_torch(dtype, "The result")
    if x.place.eager_dtype == eager and not isinstance(x, Number):
        return x
    holds = ours == eager or (ours.kind == eager.kind and ours.size > eager.size)
    return x._copy(x.node if holds else build.cast(x.node, eager.wide), x.place.order, eager)


def _by_rule(
    rule: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    examples, named = map_leaves((args, kwargs), _example)
    if any(parameter.name == "device" for parameter in op._schema.arguments):
        named["device"] = torch.device("meta")
    types = [x.dtype for x in leaves(op(*examples, **named))]
    kwargs = {name: value for name, value in kwargs.items() if name not in _IGNORED}
    if table.find(op, table.FACTORIES):
        kwargs.pop("dtype", None)
        return rule(*args, **kwargs).to(*types)
    results = [*map(_typed, leaves(rule(*args, **kwargs)), types)]
    returns = op._schema.returns
    return results if isinstance(returns[0].type, torch.ListType) else _one_or_tuple(results)


def _one_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _without_aliases(op: Any, result: Any, args: Sequence[Any]) -> Any:
    """A rule or a decomposition may give an operand, or a view, where the operator copies."""
    if any(returned.alias_info for returned in op._schema.returns):
        return result
    given = {x.contents for x in leaves(args) if isinstance(x, Tensor)}

    def fresh(x: Any) -> Any:
        shared = _is_tensor(x) and (x.contents in given or x.place.parent)
        return x.clone() if shared else x

    return map_leaves(result, fresh)


def _store(destination: Tensor, value: Tensor) -> Tensor:
    theirs, ours = (TO_TORCH[x.place.eager_dtype] for x in (value, destination))
    if destination.shape != value.shape or not torch.can_cast(theirs, ours):
        raise FusewrightError(
            f"A result of {theirs} {tuple(value.place.hints)} cannot be written to a tensor of "
            f"{ours} {tuple(destination.place.hints)}. Use the form that returns a new tensor."
        )
    return destination.copy_(value)


def _functional(op: Any) -> Any:
    """The overload that returns what `op` writes to its first argument, if there is one."""

    def parameters(overload: Any) -> list[str]:
        return [str(parameter.type) for parameter in overload._schema.arguments]

    name = op.overloadpacket.__name__
    if not name.endswith("_") or torch.Tag.inplace_view in op.tags:
        return None
    packet = getattr(torch.ops.aten, name[:-1], None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((each for each in overloads if parameters(each) == parameters(op)), None)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.decomposing: list[Any] = []

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_leaves((args, kwargs or {}), _from_pytorch)
        return map_leaves(self.evaluate(op, args, kwargs), _to_pytorch)

    def evaluate(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in table.QUERIES:
            return table.QUERIES[op](*args)
        if functional := _functional(op):
            value = self.evaluate(functional, args, kwargs)
            updates = any(x.overloadpacket in table.UPDATE_STATISTICS for x in self.decomposing)
            return _store(args[0], value.detach() if updates else value)
        table.check_range(op, args, kwargs.get("dtype"))
        writes_out = any(parameter.is_out for parameter in op._schema.arguments)
        if not writes_out and (rule := table.find(op)):
            return _without_aliases(op, _by_rule(rule, op, args, kwargs), args)
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return self._decomposed(op, op.decompose, args, kwargs)
        # A primitive of PyTorch's reference implementations is itself written in ATen.
        decomposition = decomposition_table.get(op, getattr(op, "impl_aten", None))
        if decomposition is None or self.decomposing.count(op) >= _MOST_RECURSION:
            raise misuse.no_primitive(op.name(), torch.Tag.nondeterministic_seeded in op.tags)
        result = self._decomposed(op, decomposition, table.for_decomposition(op, args), kwargs)
        return _without_aliases(op, result, args)

    def _decomposed(
        self, op: Any, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        self.decomposing.append(op)
        result = self.run(fn, args, kwargs)
        self.decomposing.pop()
        return result

    def run(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = map_leaves((args, kwargs), _to_pytorch)
        with self:
            result = fn(*args, **kwargs)
        return map_leaves(result, _from_pytorch)


def _checked(value: Any) -> Any:
    """An argument of the user's. The stand-ins are on the CPU, wherever the kernels will run."""
    if is_real(value):
        raise misuse.not_an_operand(value)
    return _CPU if value is DEVICE else value


def call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A function of PyTorch's, a method of its tensors or an ATen operator, on traced values."""
    name = getattr(fn, "__name__", str(fn))
    devices = [kwargs.get("device"), *(args if name == "to" else ())]
    if any(isinstance(x, str | torch.device) and x is not DEVICE for x in devices):
        raise FusewrightError("A fused function runs on one device. Write `device=x.device`.")
    args, kwargs = map_leaves((args, dict(kwargs)), _checked)
    if fn in table.FUNCTIONS:
        return table.FUNCTIONS[fn](*args, **kwargs)
    out = kwargs.pop("out", None)
    try:
        # In inference mode, composite operators arrive whole and views need no bookkeeping.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            result = _Operators().run(fn, args, kwargs)
    except FusewrightError:
        raise
    except Exception as problem:
        raise misuse.refused(name, problem) from problem
    if name in _CONVERSIONS or any(isinstance(x, torch.dtype) for x in leaves((args, kwargs))):
        result = map_leaves(result, lambda x: structured.as_in_pytorch(x) if _is_tensor(x) else x)
    if out is None:
        return result
    return _one_or_tuple([*map(_store, leaves(out), leaves(result))])
