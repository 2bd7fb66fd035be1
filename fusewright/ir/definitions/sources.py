"""The ops that have no operands."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusewright.ir.definitions.base import Op, defines
from fusewright.ir.definitions.views import check_strides
from fusewright.ir.dtypes import F32, I64
from fusewright.ir.graph import Node
from fusewright.ir.invalid import require
from fusewright.ir.sizes import Poly


@defines("input")
class Input(Op):
    """A tensor argument. `major` is the axis whose elements are expected to be adjacent.

    With `strides`, the graph is only for calls in which the argument has those.
    """

    def check(self, node: Node, *, name: str, major: Any = -1, strides: Any = None) -> None:
        require(major in range(-1, len(node.shape)), "`major` must be an axis", node)
        if strides is not None:
            check_strides(node, strides)

    def first_version(self, node: Node) -> int:
        return 2 if "strides" in node.attrs else 1


@defines("scalar")
class Scalar(Op):
    """A Python float, passed by value at each call."""

    def check(self, node: Node, *, name: str) -> None:
        require(node.dtype == F32 and not node.shape, "must be f32", node)


@defines("const")
class Const(Op):
    """One number, of a type that arithmetic is done in."""

    def check(self, node: Node, *, value: Any) -> None:
        require(node.dtype.kind != "bits", "must be a number", node)
        kind = {"bool": bool, "int": int, "float": float}[node.dtype.kind]
        require(type(value) is kind, f"the value must be written as a {kind.__name__}", node)
        require(not node.shape and node.dtype == node.dtype.wide, "must be a wide scalar", node)
        if kind is int:
            limit = 1 << (8 * node.dtype.size - 1)
            require(-limit <= value < limit, f"the value must fit {node.dtype}", node)


@defines("iota")
class Iota(Op):
    """0, 1, 2, ..."""

    def check(self, node: Node) -> None:
        require(node.dtype == I64 and len(node.shape) == 1, "must be an i64 vector", node)


@defines("size")
class SizeValue(Op):
    """A run-time size, as a number to compute with."""

    def check(self, node: Node, *, value: Any) -> None:
        require(isinstance(value, int | Poly), "the value must be a size", node)
        require(node.dtype == I64 and not node.shape, "must be i64", node)

    def fold(self, node: Node) -> Node | None:
        return replace(node, op="const") if isinstance(node.attrs["value"], int) else None
