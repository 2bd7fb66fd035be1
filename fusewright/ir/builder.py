"""Makes Graph nodes inside the compiler, where shapes and types are already known to agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.ir.dtypes import F32, I64, DType
from fusewright.ir.errors import Origin
from fusewright.ir.graph import Node
from fusewright.ir.ops import ELEMENTWISE
from fusewright.ir.sizes import Shape, Size


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    """Shapes line up from the right, and only a literal 1 stretches. None if they disagree."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            return None
        result.append(extents.pop() if extents else 1)
    return tuple(result)


@dataclass(frozen=True)
class Builder:
    """Every node that it makes is attributed to the user's line `origin`."""

    origin: Origin | None

    def node(
        self, op: str, operands: Sequence[Node], dtype: DType, shape: Sequence[Size], **attrs: Any
    ) -> Node:
        return Node(op, tuple(operands), dtype, tuple(shape), attrs, self.origin)

    def const(self, value: float, dtype: DType = F32) -> Node:
        python_type = {"bool": bool, "int": int, "float": float}[dtype.kind]
        return self.node("const", (), dtype, (), value=python_type(value))

    def size(self, value: Size) -> Node:
        return self.node("const" if isinstance(value, int) else "size", (), I64, (), value=value)

    def iota(self, count: Size) -> Node:
        return self.node("iota", (), I64, (count,))

    def pointwise(self, op: str, *operands: Node | float) -> Node:
        """An elementwise op or a select. A Python number takes the type of the other values."""
        values = operands[1:] if op == "select" else operands
        dtype = next((x.dtype for x in values if isinstance(x, Node)), F32)
        nodes = [x if isinstance(x, Node) else self.const(x, dtype) for x in operands]
        shape = broadcast_shape([x.shape for x in nodes])
        assert shape is not None
        result = dtype if op == "select" else ELEMENTWISE[op].result or dtype
        return self.node(op, nodes, result, shape)

    def after(self, value: Node, other: Node) -> Node:
        """`value`, made to depend on `other` so that one kernel computes both. It costs nothing."""
        return self.pointwise("select", self.pointwise("eq", other, other), value, value)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.node("cast", [x], dtype, x.shape)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.node("bitcast", [x], dtype, x.shape)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.node("reshape", [x], x.dtype, shape)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.node("broadcast", [x], x.dtype, shape)

    def pad(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.node("pad", [x], x.dtype, shape)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = [x.shape[axis] for axis in order]
        return self.node("permute", [x], x.dtype, shape, order=tuple(order))

    def transpose(self, x: Node) -> Node:
        """Swap the last two axes."""
        rank = len(x.shape)
        return self.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    def unsqueeze(self, x: Node) -> Node:
        """Add a last axis of size 1."""
        return self.reshape(x, (*x.shape, 1))

    def reduce(self, kind: str, x: Node, axes: Sequence[int] = (-1,)) -> Node:
        reduced = tuple(sorted(axis % len(x.shape) for axis in axes))
        kept = [size for axis, size in enumerate(x.shape) if axis not in reduced]
        return self.node("reduce", [x], x.dtype, kept, kind=kind, axes=reduced)
