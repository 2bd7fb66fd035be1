"""Merge equal nodes, drop dead ones, fold constants and shorten chains of views."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fusewright.ir import sizes
from fusewright.ir.dtypes import E5M2, F32, I32, I64
from fusewright.ir.graph import Graph, Node
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size
from fusewright.passes.context import Context

_FOLDABLE = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_POWERS_OF_TWO = {2.0**power for power in range(1, 127)}


def _constant(node: Node, value: float) -> Node:
    """`value` everywhere that `node` has an element."""
    scalar = Node("const", (), node.dtype, (), {"value": value}, node.origin)
    return replace(node, op="broadcast", operands=(scalar,), attrs={}) if node.shape else scalar


def _reshaped(node: Node, source: Node) -> Node:
    return replace(node, op="reshape", operands=(source,), attrs={})


def _reshape(node: Node) -> Node | None:
    x = node.operand
    if x.shape == node.shape:
        return x
    return replace(node, operands=x.operands) if x.op == node.op else None


def _permute(node: Node) -> Node | None:
    x, order = node.operand, node.attrs["order"]
    if list(order) == sorted(order):
        return x
    if x.op != "permute":
        return None
    composed = tuple(x.attrs["order"][axis] for axis in order)
    return replace(node, operands=x.operands, attrs={"order": composed})


def _slice(node: Node) -> Node | None:
    x, starts, steps = node.operand, node.attrs["starts"], node.attrs["steps"]
    if x.shape == node.shape and set(starts) <= {0} and set(steps) <= {1}:
        return x
    if x.op == "slice":
        outer = list(zip(x.attrs["starts"], x.attrs["steps"], starts, steps, strict=True))
        attrs = {
            "starts": tuple(first + stride * start for first, stride, start, _ in outer),
            "steps": tuple(stride * step for _, stride, _, step in outer),
        }
        return replace(node, operands=x.operands, attrs=attrs)
    if x.op == "concat":
        axis = x.attrs["axis"]
        first: Size = starts[axis]
        for part in x.operands:
            last = first + steps[axis] * (node.shape[axis] - 1)
            if sizes.at_most(0, first) and sizes.at_most(last + 1, part.shape[axis]):
                moved = (*starts[:axis], first, *starts[axis + 1 :])
                return replace(node, operands=(part,), attrs={"starts": moved, "steps": steps})
            first = first - part.shape[axis]
    return None


def _concat(node: Node) -> Node | None:
    parts = tuple(part for part in node.operands if part.shape[node.attrs["axis"]] != 0)
    if len(parts) <= 1:
        return (parts or node.operands)[0]
    return replace(node, operands=parts) if parts != node.operands else None


def _cast(node: Node) -> Node | None:
    x = node.operand
    if x.dtype == node.dtype:
        return x
    if x.op == "const" and node.dtype == F32:
        return _constant(node, float(np.float32(x.attrs["value"])))
    if x.op == "const" and (x.dtype, node.dtype) == (I32, I64):
        return _constant(node, x.attrs["value"])
    # Widening and narrowing back changes nothing, but for E5M2's infinities, which saturate.
    widened = x.op == "cast" and x.dtype == node.dtype.wide and x.operand.dtype == node.dtype
    return x.operand if widened and node.dtype != E5M2 else None


def _bitcast(node: Node) -> Node | None:
    x = node.operand
    if x.op == "bitcast":
        return replace(node, operands=x.operands)
    if x.op == "scatter" and x.dtype != node.dtype:
        # Rows are converted on their way in, so that the scatter can still write its place itself.
        operands = list(x.operands)
        operands[1::2] = (
            replace(node, operands=(rows,), shape=rows.shape) for rows in operands[1::2]
        )
        return replace(x, operands=tuple(operands), dtype=node.dtype)
    return x if x.dtype == node.dtype else None


def _pad(node: Node) -> Node | None:
    return node.operand if node.operand.shape == node.shape else None


def _size(node: Node) -> Node | None:
    return replace(node, op="const") if isinstance(node.attrs["value"], int) else None


def _arithmetic(node: Node) -> Node | None:
    a, b = (x.attrs["value"] if x.op == "const" else None for x in node.operands)
    if a is not None and b is not None and node.dtype == F32:
        with np.errstate(all="ignore"):
            return _constant(node, float(_FOLDABLE[node.op](np.float32(a), np.float32(b))))
    if node.op == "div" and b in _POWERS_OF_TWO:
        # The reciprocal of a power of two is exact.
        return replace(
            node, op="mul", operands=(node.operands[0], _constant(node.operands[1], 1 / b))
        )
    if b == 1 and node.op in ("mul", "div"):
        return node.operands[0]
    return node.operands[1] if a == 1 and node.op == "mul" else None


def _reduce(node: Node) -> Node | None:
    count = sizes.product(node.operand.shape[axis] for axis in node.attrs["axes"])
    if count == 0:
        return _constant(node, identity(node.attrs["kind"], node.dtype))
    return _reshaped(node, node.operand) if count == 1 else None


def _matmul(node: Node) -> Node | None:
    return _constant(node, identity("sum", node.dtype)) if node.operands[0].shape[-1] == 0 else None


def _group_of_row(node: Node) -> Node | None:
    return _constant(node, 0) if node.operand.shape == (2,) else None


_RULES: dict[str, Callable[[Node], Node | None]] = {
    "reshape": _reshape,
    "broadcast": _reshape,
    "permute": _permute,
    "slice": _slice,
    "concat": _concat,
    "cast": _cast,
    "bitcast": _bitcast,
    "pad": _pad,
    "size": _size,
    "reduce": _reduce,
    "matmul": _matmul,
    "group_of_row": _group_of_row,
    **dict.fromkeys(_FOLDABLE, _arithmetic),
}
"""Each gives a simpler node with the same bits, or None."""


def _simplest(node: Node) -> Node:
    while node.op in _RULES and (simpler := _RULES[node.op](node)) is not None:
        node = simpler
    return node


def simplify(graph: Graph, context: Context) -> Graph:
    return graph.rewritten(_simplest)
