"""Under `torch.compile`, a function becomes one custom op for each kind of call.

Dynamo traces `call`, which only packs arguments into tuples and unpacks results. `_in_graph` is
opaque to it, and runs on fake tensors: it registers the op for those, and calls it.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.ir import sizes
from fusewright.ir.interface import Record, Slot, leaves, map_leaves
from fusewright.runtime.cache import digest
from fusewright.runtime.call import DISPATCHERS, Call, Dispatcher, Outline
from fusewright.runtime.gradients import forbid_backward, stays_leaf
from fusewright.torch_types import TO_TORCH

_VERSION = 2
"""Part of every op's name. Raise it when graphs in Inductor's cache must not be used again."""
_OPS: dict[str, Callable[..., Any]] = {}
_NAMED_TUPLES: list[type] = []
_LATEST = threading.local()
"""How to unpack what `_in_graph` has just returned."""


@torch.compiler.assume_constant_result
def _number_of(kind: type) -> int:
    """Dynamo can only call a class that it finds through a variable."""
    if kind not in _NAMED_TUPLES:
        _NAMED_TUPLES.append(kind)
    return _NAMED_TUPLES.index(kind)


def _packed(value: Any, tensors: list[torch.Tensor]) -> Any:
    """As tagged tuples, which can be constants of Dynamo's graph. Tensors join `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "argument", None, len(tensors) - 1
    if isinstance(value, Slot):
        return value.kind, None, value.key
    if isinstance(value, Record):
        return "record", type(value).__name__, _packed(value.parts(), tensors)
    if isinstance(value, dict):
        return "dict", tuple(value), _packed(list(value.values()), tensors)
    if isinstance(value, tuple | list):
        items = tuple([_packed(item, tensors) for item in value])
        if hasattr(value, "_fields"):
            return "named", _number_of(type(value)), items
        return "list" if isinstance(value, list) else "tuple", None, items
    return "value", None, value


def _unpacked(packed: Any, slots: Mapping[str, Sequence[Any]]) -> Any:
    kind, detail, content = packed
    if kind == "record":
        return Record.kinds[detail].from_parts(_unpacked(content, slots))
    if kind == "dict":
        return dict(zip(detail, _unpacked(content, slots), strict=True))
    if kind in ("list", "tuple", "named"):
        items = [_unpacked(item, slots) for item in content]
        if kind == "named":
            return _NAMED_TUPLES[detail](*items)
        return items if kind == "list" else tuple(items)
    return content if kind == "value" else slots[kind][content]


def _fixed(value: Any) -> Any:
    """A number that Dynamo made symbolic is tied to its value, by a guard."""
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value


def _example(tensor: torch.Tensor) -> torch.Tensor:
    """With the sizes of the call that is being compiled, taken without a guard."""

    def hint(size: Any) -> int:
        known = size if isinstance(size, int) else size.node.hint
        return 2 if known is None else int(known)

    shape, strides = (list(map(hint, each)) for each in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _register(
    name: str, function: Dispatcher, packed: Any, outline: Outline, mutated: Sequence[bool]
) -> Callable[..., Any]:
    """The op takes the call's tensors, and returns the new ones."""
    interface = outline.interface
    places = {
        slot.key: place
        for place, slot in enumerate(leaves(interface.returns))
        if isinstance(slot, Slot) and slot.kind == "result"
    }

    def returned(results: list[torch.Tensor]) -> Any:
        return tuple(results) if results[1:] else next(iter(results), None)

    def real(*tensors: torch.Tensor) -> Any:
        args, kwargs = _unpacked(packed, {"argument": tensors})
        with torch.no_grad():
            found = leaves(function(*args, **kwargs))
        return returned([found[places[number]] for number in range(len(places))])

    def fake(*tensors: torch.Tensor) -> Any:
        call = Call(interface.name, interface.signature, *_unpacked(packed, {"argument": tensors}))
        symbols, results = call.fit(interface), []
        for buffer in outline.results:
            shape, strides = (
                [sizes.evaluate(size, symbols) for size in each]
                for each in (buffer.shape, buffer.strides)
            )
            dtype = TO_TORCH[buffer.dtype]
            results.append(torch.empty_strided(shape, strides, dtype=dtype, device=call.device()))
        return returned(results)

    parameters = (f"Tensor{f'(a{i}!)' * changes} x{i}" for i, changes in enumerate(mutated))
    op = torch.library.custom_op(
        f"fusewright::{name}",
        real,
        mutates_args=[f"x{i}" for i, changes in enumerate(mutated) if changes],
        schema=f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(places))})",
    )
    op.register_fake(fake)
    return op


@functools.cache
def _keep_offsets_in_inductor() -> None:
    """Inductor rebuilds a written view from its storage offset, and reads a symbolic one as 0.

    It has no lowering for that operator (pytorch#198068), so it gets one like that for sizes.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(tensor: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, traced_offset)


@torch.compiler.allow_in_graph
def _in_graph(handle: str, packed: Any, *tensors: torch.Tensor) -> tuple[Any, ...]:
    function, packed = DISPATCHERS[handle], map_leaves(packed, _fixed)
    with _disable_current_modes():
        outline = function._outline(*_unpacked(packed, {"argument": [*map(_example, tensors)]}))
    interface = outline.interface
    call = Call(interface.name, interface.signature, *_unpacked(packed, {"argument": tensors}))
    symbols, written = call.fit(interface), [call.tensors[name] for name in interface.written]

    if any(isinstance(tensor.storage_offset(), torch.SymInt) for tensor in written):
        _keep_offsets_in_inductor()

    # Named by its content, since Inductor's cache on disk knows an op by its name alone.
    content = _VERSION, outline.content, packed, _packed(interface.returns, [])
    facts = digest(repr(content).encode())
    name = f"{re.sub('[^A-Za-z]+', '_', interface.name)}_{facts[:12]}"
    if name not in _OPS:
        mutated = [any(tensor is other for other in written) for tensor in tensors]
        _OPS[name] = _register(name, function, packed, outline, mutated)
    with torch.no_grad():
        made = _OPS[name](*tensors)
    results = [] if made is None else leaves(made)
    if torch.is_grad_enabled() and (tracked := [t for t in tensors if t.requires_grad]):
        # A traced graph only sees that an argument joins it if an op of PyTorch's writes there.
        copies = {t: t.detach().clone() for t in written if not stays_leaf(t)}
        forbid_backward(interface.name, tracked, [*results, *copies.values()])
        for tensor, copy in copies.items():
            tensor.copy_(copy)

    def located(leaf: Any) -> Any:
        if not isinstance(leaf, Slot) or leaf.kind == "result":
            return leaf
        if leaf.kind == "argument":
            value = call.values[leaf.key]
            return next((Slot(leaf.kind, i) for i, t in enumerate(tensors) if t is value), value)
        if not isinstance(size := sizes.evaluate(leaf.key, symbols), torch.SymInt):
            return size
        results.append(size)
        return Slot("result", len(results) - 1)

    _LATEST.recipe = _packed(map_leaves(interface.returns, located), [])
    return tuple(results)


@torch.compiler.assume_constant_result
def _recipe() -> Any:
    return _LATEST.recipe


def call(handle: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors: list[torch.Tensor] = []
    packed = _packed((args, dict(kwargs)), tensors)
    results = _in_graph(handle, packed, *tensors)
    return _unpacked(_recipe(), {"argument": tensors, "result": results})
