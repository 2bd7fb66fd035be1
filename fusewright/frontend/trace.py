"""Run a function on proxies and collect its Graph."""

from __future__ import annotations

import inspect
import operator
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch

from fusewright.frontend import build, misuse, strides
from fusewright.frontend.active import ActiveTrace
from fusewright.frontend.aliasing import Aliasing, warn_of_lost_writes
from fusewright.frontend.autodiff import differentiate
from fusewright.frontend.autodiff.writes import final_value
from fusewright.frontend.custom_gradients import rule_of
from fusewright.frontend.dims import Dim
from fusewright.frontend.mutation import Contents, Place
from fusewright.frontend.solver import Priority, Solver
from fusewright.frontend.tensor import Number, Tensor
from fusewright.frontend.torch_calls import TorchCalls
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph, Node
from fusewright.ir.interface import Interface, Slot
from fusewright.ir.joint import Joint
from fusewright.ir.kernels import argument_buffer
from fusewright.ir.sizes import Poly, Size
from fusewright.ir.verify_graph import verify_graph
from fusewright.pytrees import flatten, map_arguments, map_leaves, parts_of
from fusewright.torch_types import from_torch, is_constant, major_axis

Axes: TypeAlias = Collection[tuple[str, int]]
"""Pairs of an argument's name and one of its axes."""


class Trace(NamedTuple):
    graph: Graph
    interface: Interface
    aliasing: Aliasing
    as_released: Callable[[], Graph] | None
    """Makes the graph that release 0.1.0 traced, if that differs. See `released_quantizer`."""
    joint: Joint | None
    """The graph with its gradients, if any argument needs one."""


class _Tracer:
    def __init__(self, dynamic: Mapping[str, Sequence[int]], changed: Axes) -> None:
        self.dynamic, self.changed = dynamic, changed
        self.solver = Solver()
        self.inputs: list[Node] = []
        self.contents: list[Contents] = []
        self.constants: dict[str, object] = {}
        self.results: dict[Node, int] = {}
        self.named: dict[str, Size] = {}
        self.returned: set[Contents] = set()
        """The arguments that are returned as they are."""

    def size(self, name: str, tensor: torch.Tensor, axis: int) -> Size:
        hint = tensor.shape[axis]
        if axis in [build.axis_of(listed, tensor.ndim) for listed in self.dynamic.get(name, ())]:
            self.named[f"axis {axis} of `{name}`"] = size = self.solver.fresh(hint, Priority.NAMED)
            return size
        last, changed = axis == tensor.ndim - 1, (name, axis) in self.changed
        # The last axis of a vector, or of a matrix of indices, may well count tokens.
        is_width = last and tensor.ndim > 1 and tensor.dtype not in (torch.int32, torch.int64)
        if last and hint == 1 and tensor.ndim > 1 and (is_width or not changed):
            return 1
        size = self.solver.fresh(hint, Priority.LAST_AXIS if last else Priority.DEFAULT)
        if is_width:
            self.solver.widths.append(size)
        elif changed:
            self.solver.changed.append(size)
        return size

    def proxy(self, name: str, value: object) -> object:
        if isinstance(value, torch.Tensor):
            shape = [self.size(name, value, axis) for axis in range(value.ndim)]
            layout = {} if major_axis(value) == -1 else {"major": major_axis(value)}
            dtype = from_torch(value.dtype, f"`{name}`")
            self.inputs.append(node := build.node("input", (), dtype, shape, name=name, **layout))
            order = strides.axis_order(value.shape, value.stride())
            self.contents.append(Contents(self.solver, node, dtype, order, is_argument=True))
            return Tensor(self.solver, Place(self.contents[-1], node, None, value.stride()))
        if isinstance(value, float):
            self.inputs.append(build.node("scalar", (), F32, (), name=name))
            return Number(self.solver, self.inputs[-1])
        self.constants[name] = value
        return value

    def slot(self, value: object) -> object:
        if isinstance(value, Dim):
            return Slot("size", value.size)
        if not isinstance(value, Tensor):
            if isinstance(value, torch.Tensor):
                raise misuse.not_an_operand(value)
            if not is_constant(value):
                raise FusewrightError(
                    f"A fused function cannot return a {type(value).__name__}. Return tensors and "
                    "plain values, alone or in tuples, lists and dicts."
                )
            return value
        if isinstance(value, Number) and value.node.op == "scalar":
            return Slot("argument", value.node.attrs["name"])
        if value.contents.is_argument and not value.place.parent:
            if value.solver is not self.solver:
                raise misuse.leaked()
            self.returned.add(value.contents)
            return Slot("argument", value.contents.initial.attrs["name"])
        return Slot("result", self.results.setdefault(value.node, len(self.results)))

    def _settled_extents(self) -> list[Size]:
        """The sizes of the arguments, of which those that need not vary are now fixed."""
        extents = [size for node in self.inputs for size in node.shape]
        for size in extents:
            self.solver.prefer_fixed(size)
        return extents

    def differentiated(self, graph: Graph, wanted: Collection[str]) -> Joint:
        """A failure only matters to a backward pass, so it is kept for that."""
        self._settled_extents()
        outputs = {Slot("result", number): node for node, number in self.results.items()}
        written = {Slot("argument", c.initial.attrs["name"]): c for c in self.contents if c.version}
        try:
            outputs |= {slot: final_value(contents) for slot, contents in written.items()}
            return differentiate(self.solver, graph, outputs, wanted)
        except FusewrightError as problem:
            reason = f"deriving it failed: {problem.message.removesuffix('.')}"
            return Joint(graph, {}, {}, dict.fromkeys([*outputs, *written], reason))

    def final_sizes(self) -> Callable[[Size], Size]:
        """Resolve every symbol, and number those that remain in order of appearance."""
        solver, extents = self.solver, self._settled_extents()
        for label, size in self.named.items():
            if isinstance(solver.resolve(size), int) and solver.hint(size) != 1:
                warnings.warn(
                    f"`dynamic=` names {label}, but the function ties it to a fixed size, so a new "
                    "size will compile again. Name the axes that it must equal as well.",
                    stacklevel=2,
                )
        free = dict.fromkeys(
            n for size in extents for n in sorted(sizes.symbols(solver.resolve(size)))
        )
        names = {name: sizes.symbol(f"S{number}") for number, name in enumerate(free)}
        return lambda size: sizes.substitute(solver.resolve(size), names)


def _resized(node: Node, final: Callable[[Size], Size]) -> Node:
    attrs = {
        k: map_leaves(v, lambda x: final(x) if isinstance(x, Poly) else x)
        for k, v in node.attrs.items()
    }
    return replace(node, shape=tuple(map(final, node.shape)), attrs=attrs)


def _check_containers(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> None:
    """The function works on copies of the containers that hold its tensors."""
    if before[1] != after[1] or any(map(operator.is_not, before[0], after[0])):
        raise FusewrightError(
            "This function changes a list or a dict that it was given, and its Python code only "
            "runs when it is traced. Change a copy, and return that."
        )


def trace(
    fn: Callable[..., Any],
    bound: inspect.BoundArguments,
    dynamic: Mapping[str, Sequence[int]],
    changed: Axes = (),
    wanted: Collection[str] = (),
) -> Trace:
    """The `changed` axes stay symbolic where kernels lose little speed by that.

    `wanted` names the arguments that need gradients.
    """
    tracer = _Tracer(dynamic, changed)
    proxies = inspect.BoundArguments(bound.signature, bound.arguments.copy())
    map_arguments(proxies, tracer.proxy)
    containers = [
        value
        for value in proxies.arguments.values()
        if isinstance(value, tuple | list | dict) and parts_of(value) is not None
    ]
    given = flatten(containers) if containers else None
    name = getattr(fn, "__name__", type(fn).__name__)
    with ActiveTrace(tracer.solver, is_training=bool(wanted)) as active, TorchCalls():
        with misuse.naming_untraceable_modules():
            returns = map_leaves(fn(*proxies.args, **proxies.kwargs), tracer.slot)
        writes = tuple(write for contents in tracer.contents for write in contents.writes())
        graph = Graph(name, tuple(tracer.inputs), tuple(tracer.results), writes)
        joint = tracer.differentiated(graph, wanted) if wanted else None
    if given:
        _check_containers(given, flatten(containers))
    warn_of_lost_writes(active.choices)

    final = tracer.final_sizes()
    guards = tuple(
        dict.fromkeys(g for g in map(final, tracer.solver.guards) if not sizes.at_most(0, g))
    )
    graph = replace(graph, guards=guards)
    if {node for node in graph.nodes if node.op in ("input", "scalar")} - set(graph.inputs):
        raise misuse.leaked()
    pinned = {c.initial.attrs["name"]: c.pinned_strides for c in tracer.contents}

    def finished(node: Node) -> Node:
        if node.op == "input" and (needed := pinned.get(node.attrs["name"])):
            node = replace(node, attrs={**node.attrs, "strides": needed})
        return node.operand if rule_of(node) else _resized(node, final)

    def as_released(unfinished: Graph = graph) -> Graph:
        return unfinished.substituted(active.released_values).rewritten(finished)

    joint = joint and replace(joint, forward=graph).rewritten(finished)
    graph = joint.forward if joint else graph.rewritten(finished)
    verify_graph(graph)

    def settled(leaf: object) -> object:
        if isinstance(leaf, Slot) and leaf.kind == "size":
            return Slot("size", final(leaf.key))
        return leaf

    written = frozenset(c.initial.attrs["name"] for c in tracer.contents if c.version)
    arguments = tuple(map(argument_buffer, graph.inputs))
    returns = map_leaves(returns, settled)
    interface = Interface(
        name, bound.signature, tracer.constants, arguments, guards, written, returns
    )
    aliasing = Aliasing(active.choices, tracer.contents, tracer.returned, final)
    return Trace(graph, interface, aliasing, as_released if active.released_values else None, joint)
