"""Write a region as the text that `Region` reads, with each of eager PyTorch's roundings."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fusewright.frontend.strides import axis_order
from fusewright.integrations.inductor import attention
from fusewright.integrations.inductor.masks import KeyRange
from fusewright.integrations.inductor.nodes import (
    CONVERT,
    HALVES,
    Role,
    aten,
    device_of,
    role,
    value,
)
from fusewright.runtime.custom_op import meta_example

_Test: TypeAlias = Callable[[Node], bool]

_RESHAPES = aten.view.default, aten.reshape.default


def _is(node: Any, op: Any) -> bool:
    return isinstance(node, Node) and node.target is op and not node.kwargs


def _logit_of(node: Any) -> Any:
    """The x of `exp(-x) + 1` in fp32, or None."""
    for op, others in [(aten.add.Tensor, (1,)), (aten.exp.default, ()), (aten.neg.default, ())]:
        if not _is(node, op) or node.args[1:] != others:
            return None
        node = node.args[0]
    return node if value(node).dtype == torch.float32 else None


def _as_activation(node: Node) -> tuple[Any, Any] | None:
    """Inductor spells SiLU and the sigmoid in its gradient with exact divisions, which are slow."""
    if _is(node, aten.div.Tensor) and (x := _logit_of(node.args[1])) is node.args[0]:
        return aten.silu.default, x
    if _is(node, aten.reciprocal.default) and (x := _logit_of(node.args[0])):
        return aten.sigmoid.default, x
    return None


def _is_between_products(node: Node) -> bool:
    source: Any = node.args[0] if node.target is CONVERT else node
    return all(_is(x, aten.mul.Tensor) for x in (source, *node.users))


def _leaves_region(node: Node, members: set[Node], is_free: _Test) -> bool:
    return any(
        _leaves_region(user, members, is_free) if is_free(user) else user not in members
        for user in node.users
    )


def _with_sources(members: Sequence[Node], is_free: _Test) -> list[Node]:
    """The members, each after the views, constants and inputs that it is the first to use.

    So the order does not depend on the graph around them, and equal layers get equal texts.
    """
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for source in node.all_input_nodes:
            if source not in found and is_free(source):
                visit(source)
            found.setdefault(source)
        found[node] = None

    for member in members:
        visit(member)
    return list(found)


def _order(node: Node) -> Sequence[int] | None:
    example = meta_example(value(node))
    return axis_order(example.shape, example.stride())


def _permuted(shape: Sequence[Any], order: Sequence[int] | None) -> Sequence[Any]:
    return [shape[axis] for axis in order] if order else shape


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


class Encoded:
    """A region's text, the nodes that its operator takes, and those that it stands for."""

    def __init__(
        self,
        members: Sequence[Node],
        is_free: _Test,
        ranges: Mapping[Node, KeyRange],
        reassociate: bool,
    ) -> None:
        self.members, self.attends = members, attention.is_among(members)
        self._reassociate, self.device = reassociate, device_of(members[-1])
        inside, nodes = set(members), _with_sources(members, is_free)
        inputs = [x for x in nodes if x not in inside and not is_free(x)]
        inputs += [x for member in members for x in ranges.get(member, ())]
        self._ranges = ranges
        self.tensors = {x: _order(x) for x in inputs if isinstance(value(x), torch.Tensor)}
        """Each input, and the order of its axes in memory, in which the region takes it."""
        self._shapes = [_permuted(value(x).shape, order) for x, order in self.tensors.items()]
        self.sizes: list[Node] = []
        self._references: dict[Node, Any] = {x: {"value": i} for i, x in enumerate(self.tensors)}
        self._dynamic = [
            [axis for axis, size in enumerate(shape) if not is_concrete_int(size)]
            for shape in self._shapes
        ]
        self._equal: list[Any] = []
        self._add_sizes([x for x in inputs if x not in self._references])

        self._steps: list[Any] = []
        for x, order in self.tensors.items():
            if order:
                self._references[x] = self._step(aten.permute.default, x, inverse(order))
        for node in nodes:
            if node not in self._references:
                self._references[node] = self._computed(node)

        self.outputs = {x: _order(x) for x in members if _leaves_region(x, inside, is_free)}
        """Likewise for each output."""
        results = [
            self._step(aten.permute.default, x, order) if order else self._encoded(x)
            for x, order in self.outputs.items()
        ]
        parts = {"dynamic": self._dynamic, "equal": self._equal, "steps": self._steps}
        self.text = json.dumps(
            {**parts, "results": results, "reassociate": reassociate}, separators=(",", ":")
        )

    def examples(self) -> list[torch.Tensor]:
        """The tensors as the operator gets them, on the meta device."""
        given = ((meta_example(value(x)), order) for x, order in self.tensors.items())
        return [x.permute(*order) if order else x for x, order in given]

    def _add_sizes(self, sizes: Sequence[Node]) -> None:
        """A symbolic size is read from an input that has it, or else becomes an input."""
        places: dict[str, list[int]] = {}
        for number, shape in enumerate(self._shapes):
            for axis in self._dynamic[number]:
                first = places.setdefault(str(shape[axis]), [number, axis])
                self._equal.append([{"size": first}, {"size": [number, axis]}])
        for node in sizes:
            size = value(node)
            if not is_concrete_int(size) and str(size) not in places:
                places[str(size)] = [len(self._dynamic), 0]
                self._dynamic.append([0])
                self.sizes.append(node)
            self._references[node] = (
                int(size) if is_concrete_int(size) else {"size": places[str(size)]}
            )

    def _encoded(self, argument: Any) -> Any:
        match argument:
            case Node():
                return self._references[argument]
            case list() | tuple():
                return [self._encoded(item) for item in argument]
            case torch.device():
                return {"torch": "device"}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(argument).removeprefix("torch.")}
        return argument

    def _step(self, op: Any, /, *args: Any, **kwargs: Any) -> dict[str, int]:
        name = "getitem" if op is operator.getitem else str(op)
        self._steps.append(
            [name, self._encoded(args), {k: self._encoded(kwargs[k]) for k in kwargs}]
        )
        return {"value": len(self._dynamic) + len(self._steps) - 1}

    def _promoted(self, node: Any) -> list[Any]:
        """The arguments, where PyTorch rounds two operands to 16 bits before it combines them."""
        is_binary = any(each.name == "other" for each in node.target._schema.arguments[1:2])
        common = torch.result_type(*map(value, node.args[:2])) if is_binary else None
        if common not in HALVES:
            return list(node.args)

        def promoted(x: Any) -> Any:
            if isinstance(value(x), torch.Tensor):
                return x if value(x).dtype == common else self._step(aten.to.dtype, x, common)
            # Only a comparison rounds a Python number.
            compared = value(node).dtype == torch.bool and not isinstance(x, Node)
            return torch.tensor(x, dtype=common, device="cpu").item() if compared else x

        return [*map(promoted, node.args[:2]), *node.args[2:]]

    def _within_range(self, call: attention.Call, keys: KeyRange) -> Any:
        """The mask, spelled so that the compiler finds the range in it."""
        step, count = self._step, {"size": [self._references[call.key]["value"], 2]}
        key = step(aten.arange.default, count, device=self.device)
        bounds = step(aten.le.Tensor, keys.first, key), step(aten.lt.Tensor, key, keys.end)
        added = step(aten.where.ScalarSelf, keys.is_plain, 0.0, call.mask)
        return step(
            aten.where.ScalarOther, step(aten.logical_and.default, *bounds), added, -math.inf
        )

    def _attention(self, node: Node) -> Any:
        call, keys = attention.Call.of(node), self._ranges.get(node)
        if keys:
            call = call._replace(mask=self._within_range(call, keys))
        op = aten.scaled_dot_product_attention.default
        return self._step(op, *call[:-1], scale=call.scale, enable_gqa=call.shares_heads)

    def _computed(self, node: Node) -> Any:
        if activation := _as_activation(node):
            return self._step(*activation)
        if node.target in _RESHAPES:
            # Solving for a -1 may fix symbolic sizes, so each static size is spelled out.
            given: Any = node.args[1]
            pairs = zip(given, value(node).shape, strict=True)
            shape = [int(size) if is_concrete_int(size) else asked for asked, size in pairs]
            return self._step(aten.reshape.default, node.args[0], shape)
        if node.target in attention.KERNELS:
            return self._attention(node)
        if node.target is operator.getitem and node.all_input_nodes[0].target in attention.KERNELS:
            result = self._encoded(node.args[0])
        elif node.target is operator.getitem or role(node) is Role.FREE:
            result = self._step(node.target, *node.args, **node.kwargs)
        elif node.target is CONVERT:
            result = self._encoded(node.args[0])
        else:
            result = self._step(node.target, *self._promoted(node), **node.kwargs)
        if role(node) is Role.FREE or not isinstance(value(node), torch.Tensor):
            return result
        dtype = value(node).dtype
        if dtype in HALVES and self._reassociate and _is_between_products(node):
            return result
        exact = dtype in (torch.float32, torch.bool) and node.target is not CONVERT
        return result if exact else self._step(aten.to.dtype, result, dtype)
