"""Under `torch.compile`, a function becomes one custom op for each kind of call.

Dynamo traces `call`, which only converts the arguments and rebuilds the return value. It does not
look into `_in_graph`, which runs on fake tensors, registers the op for those, and calls it.
"""

from __future__ import annotations

import functools
import re
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.ir import sizes
from fusewright.ir.interface import Slot
from fusewright.pytrees import PytreeNode, leaves, map_leaves
from fusewright.runtime import op_registry
from fusewright.runtime.cache import digest
from fusewright.runtime.call import Call
from fusewright.runtime.gradients import forbid_backward, lacks_backward
from fusewright.runtime.guards import require_match
from fusewright.runtime.op_registry import OpFunction, OpMetadata

_VERSION = 4
"""Part of every op's name. Raise it when graphs in Inductor's cache must not be used again."""
_OPS: dict[str, Callable[..., Any]] = {}
_CLASS = "<class>"
"""The key that marks a dict as the parts of a `PytreeNode`. No keyword can have this name."""
_RECIPES = types.SimpleNamespace()
"""Recipes for return values. Dynamo can only guard on a value that it reaches through a variable,
and they are attributes because it would also guard on the length of a list, which grows."""
_LATEST = threading.local()
"""`recipe` names the recipe for this thread's latest `_in_graph`."""


def _is_node(value: object) -> bool:
    return isinstance(value, PytreeNode)


def _is_node_as_dict(value: object) -> bool:
    return isinstance(value, dict) and _CLASS in value


def _nodes_to_dicts(tree: Any) -> Any:
    """A node of Dynamo's graph can take Python's own containers, but not our classes."""

    def to_dict(leaf: Any) -> Any:
        if not _is_node(leaf):
            return leaf
        parts = _nodes_to_dicts(leaf.parts())
        return {_CLASS: type(leaf).__name__, "parts": parts, "shared": leaf.shared_parts}

    return pytree.tree_map(to_dict, tree, is_leaf=_is_node)


def _filled(template: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """Rebuild arguments from a template, where tensors are slots and `PytreeNode`s are dicts."""

    def fill(leaf: Any) -> Any:
        if _is_node_as_dict(leaf):
            node = PytreeNode.classes[leaf[_CLASS]].from_parts(_filled(leaf["parts"], tensors))
            if leaf["shared"]:
                node.shared_parts = leaf["shared"]
            return node
        return tensors[leaf.key] if isinstance(leaf, Slot) else leaf

    return pytree.tree_map(fill, template, is_leaf=_is_node_as_dict)


def _specialised(value: Any) -> Any:
    """Turn a number that Dynamo made symbolic into its value, which adds a guard."""
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value


def size_hint(size: Any) -> int:
    """A size in the call that is being compiled. This adds no guard."""
    known = size if isinstance(size, int) else size.node.hint
    return 2 if known is None else int(known)


def meta_example(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor with the sizes of the call that is being compiled."""
    shape, strides = (list(map(size_hint, each)) for each in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _register(
    name: str,
    function: OpFunction,
    template: Any,
    metadata: OpMetadata,
    mutated: Sequence[bool],
) -> Callable[..., Any]:
    """Define an op that takes the call's tensors and returns the tensors that it allocates."""
    interface = metadata.interface
    leaf_of_result = {
        slot.key: position
        for position, slot in enumerate(leaves(interface.returns))
        if isinstance(slot, Slot) and slot.kind == "result"
    }
    count = len(leaf_of_result)

    def returned(results: list[torch.Tensor]) -> Any:
        """An op returns None, one tensor, or a tuple of several."""
        return tuple(results) if count > 1 else next(iter(results), None)

    def real(*tensors: torch.Tensor) -> Any:
        args, kwargs = _filled(template, tensors)
        with torch.no_grad():
            found = leaves(function(*args, **kwargs))
        return returned([found[leaf_of_result[number]] for number in range(count)])

    def fake(*tensors: torch.Tensor) -> Any:
        call = Call(interface.name, interface.signature, *_filled(template, tensors))
        return returned(metadata.empty_results(call))

    parameters = (
        f"Tensor(a{i}!) x{i}" if written else f"Tensor x{i}" for i, written in enumerate(mutated)
    )
    op = torch.library.custom_op(
        f"fusewright::{name}",
        real,
        mutates_args=[f"x{i}" for i, written in enumerate(mutated) if written],
        schema=f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * count)})",
    )
    op.register_fake(fake)
    return op


@functools.cache
def _keep_offsets_in_inductor() -> None:
    """Inductor rebuilds a written view from its storage offset, and reads a symbolic one as 0.

    It has no lowering for that operator (pytorch#198068), so we add one like its lowering of sizes.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def traced_offset(tensor: object) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, traced_offset)


def _op_name(metadata: OpMetadata, template: Any) -> str:
    """Inductor's cache on disk knows an op by its name alone, so the name hashes all it does."""
    facts = _VERSION, metadata.fingerprint, template, _nodes_to_dicts(metadata.interface.returns)
    readable = re.sub("[^A-Za-z]+", "_", metadata.interface.name)
    return f"{readable}_{digest(repr(facts).encode())[:12]}"


def _publish(sources: Sequence[tuple[str, Any]], spec: pytree.TreeSpec) -> None:
    """Tell `call` how to build the return value: the source of each leaf, and the structure."""
    # The hash tells apart named tuples that have the same name.
    _LATEST.recipe = f"recipe_{digest(repr((sources, spec, hash(spec))).encode())[:16]}"
    vars(_RECIPES).setdefault(_LATEST.recipe, (sources, spec))


def _call_op(
    function: OpFunction,
    template: Any,
    metadata: OpMetadata,
    call: Call,
    tensors: Sequence[torch.Tensor],
) -> list[Any]:
    """Run a call that has no backward pass as one op, and return its results."""
    written = [call.tensors[name] for name in sorted(metadata.interface.written)]
    if any(isinstance(tensor.storage_offset(), torch.SymInt) for tensor in written):
        _keep_offsets_in_inductor()
    export = metadata.export if torch.compiler.is_exporting() else None
    if not export and (name := _op_name(metadata, template)) not in _OPS:
        mutated = [any(tensor is other for other in written) for tensor in tensors]
        _OPS[name] = _register(name, function, template, metadata, mutated)
    with torch.no_grad():
        made = export(metadata, call) if export else _OPS[name](*tensors)
    results = [] if made is None else leaves(made)
    if tracked := [call.tensors[name] for name in sorted(call.needing_gradients())]:
        message = lacks_backward(metadata.interface.name)
        forbid_backward(message, tracked, results)
        forbid_backward(message, tracked, written, is_traced=True)
    return results


@torch.compiler.allow_in_graph
def _in_graph(handle: str, arguments: Any) -> tuple[Any, ...]:
    """Call the op for these arguments. Return its results, then any symbolic sizes."""
    tensors: list[torch.Tensor] = []

    def without_tensor(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return _specialised(leaf)
        tensors.append(leaf)
        return Slot("argument", len(tensors) - 1)

    function, template = op_registry.lookup(handle), map_leaves(arguments, without_tensor)
    # An exported program is for inference, so it does not save anything for a backward pass.
    trains = not torch.compiler.is_exporting()
    with _disable_current_modes():
        examples = [meta_example(t).requires_grad_(trains and t.requires_grad) for t in tensors]
        metadata = function._op_metadata(*_filled(template, examples))
    interface = metadata.interface
    call = Call(interface.name, interface.signature, *_filled(template, tensors))
    symbols = require_match(call, interface)
    if passes := metadata.passes:
        outputs: list[Any] = [
            *passes.apply([call.values[name] for name in passes.arguments], is_traced=True)
        ]
    else:
        outputs = _call_op(function, template, metadata, call, tensors)

    def source(leaf: Any) -> tuple[str, Any]:
        """Where `call` finds a leaf of the return value."""
        match leaf:
            case Slot("result", number):
                return "output", number
            case Slot("argument", name) if name in call.tensors:
                return "input", next(i for i, t in enumerate(tensors) if t is call.tensors[name])
            case Slot("argument", name):
                return "constant", call.values[name]
            case Slot("size", size):
                leaf = sizes.evaluate(size, symbols)
        if not isinstance(leaf, torch.SymInt):
            return "constant", leaf
        outputs.append(leaf)
        return "output", len(outputs) - 1

    slots, spec = pytree.tree_flatten(interface.returns)
    _publish(tuple(map(source, slots)), spec)
    return tuple(outputs)


@torch.compiler.assume_constant_result
def _latest_recipe() -> str:
    return str(_LATEST.recipe)


def call(handle: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    arguments = _nodes_to_dicts((args, dict(kwargs)))
    inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    found = {"input": inputs, "output": _in_graph(handle, arguments)}
    sources, spec = getattr(_RECIPES, _latest_recipe())
    returned = [key if where == "constant" else found[where][key] for where, key in sources]
    return pytree.tree_unflatten(returned, spec)
