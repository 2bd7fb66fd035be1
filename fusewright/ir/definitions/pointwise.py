"""The ops whose result at an index depends only on their broadcast operands at that index."""

from __future__ import annotations

import operator
from dataclasses import replace

import numpy as np

from fusewright.ir.builder import broadcast_shape
from fusewright.ir.definitions.base import Op, constant_like, defines
from fusewright.ir.dtypes import BOOL, E5M2, F32, I32, I64, DType
from fusewright.ir.graph import Node
from fusewright.ir.invalid import require
from fusewright.ir.ops import ELEMENTWISE

_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}
_POWERS_OF_TWO = {2.0**power for power in range(1, 127)}


class Pointwise(Op):
    def check(self, node: Node, *operands: Node) -> None:
        self.check_types(node, [x.dtype for x in operands])
        shape = broadcast_shape([x.shape for x in operands])
        require(node.shape == shape, "the shape must be that of the broadcast operands", node)

    def check_types(self, node: Node, types: list[DType]) -> None:
        raise NotImplementedError


@defines(*ELEMENTWISE.keys() - _ARITHMETIC.keys())
class Elementwise(Pointwise):
    """An op from the table in `ir/ops.py`."""

    def check_types(self, node: Node, types: list[DType]) -> None:
        rule = ELEMENTWISE[node.op]
        require(len(types) == rule.arity, f"takes {rule.arity} operand(s)", node)
        require(len(set(types)) == 1, "the operands must have one type", node)
        require(types[0] in rule.types, f"takes {list(rule.types)}: cast first", node)
        result = rule.result or types[0]
        require(node.dtype == result, f"gives {result}", node)

    def first_version(self, node: Node) -> int:
        return ELEMENTWISE[node.op].first_version


@defines(*_ARITHMETIC)
class Arithmetic(Elementwise):
    """The elementwise ops that are correctly rounded, so that constants fold to the GPU's bits."""

    def fold(self, node: Node) -> Node | None:
        left, right = node.operands
        a, b = (x.attrs["value"] if x.op == "const" else None for x in node.operands)
        if a is not None and b is not None and node.dtype == F32:
            with np.errstate(all="ignore"):
                return constant_like(node, _ARITHMETIC[node.op](np.float32(a), np.float32(b)))
        if node.op == "div" and b in _POWERS_OF_TWO:
            # The reciprocal of a power of two is exact.
            return replace(node, op="mul", operands=(left, constant_like(right, 1 / b)))
        if b == 1 and node.op in ("mul", "div"):
            return left
        return right if a == 1 and node.op == "mul" else None


@defines("select")
class Select(Pointwise):
    """The second operand where the first is true, and the third elsewhere."""

    def check_types(self, node: Node, types: list[DType]) -> None:
        require(types == [BOOL, node.dtype, node.dtype], "takes a bool and two results", node)


@defines("cast")
class Cast(Pointwise):
    """The operand, rounded to another type."""

    def check_types(self, node: Node, types: list[DType]) -> None:
        require(len(types) == 1, "takes one operand", node)
        require("bits" not in (types[0].kind, node.dtype.kind), "cannot convert bits", node)

    def fold(self, node: Node) -> Node | None:
        x = node.operand
        if x.dtype == node.dtype:
            return x
        if x.op == "const" and node.dtype == F32:
            return constant_like(node, float(np.float32(x.attrs["value"])))
        if x.op == "const" and (x.dtype, node.dtype) == (I32, I64):
            return constant_like(node, x.attrs["value"])
        # Widening and narrowing back changes nothing, except that E5M2's infinities saturate.
        widened = x.op == "cast" and x.dtype == node.dtype.wide and x.operand.dtype == node.dtype
        return x.operand if widened and node.dtype != E5M2 else None


@defines("bitcast")
class Bitcast(Pointwise):
    """The operand's bits, read as another type."""

    def check_types(self, node: Node, types: list[DType]) -> None:
        require(len(types) == 1, "takes one operand", node)
        require(BOOL not in (types[0], node.dtype), "cannot convert bool", node)
        require(types[0].size == node.dtype.size, "must keep the size", node)

    def fold(self, node: Node) -> Node | None:
        x = node.operand
        if x.op == "bitcast":
            return replace(node, operands=x.operands)
        if x.op == "scatter" and x.dtype != node.dtype:
            # Convert the rows before the scatter, so that it still writes its destination directly.
            operands = list(x.operands)
            operands[1::2] = (
                replace(node, operands=(rows,), shape=rows.shape) for rows in operands[1::2]
            )
            return replace(x, operands=tuple(operands), dtype=node.dtype)
        return x if x.dtype == node.dtype else None
