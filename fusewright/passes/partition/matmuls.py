"""Scales and groups, from a Graph's terms into a kernel's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.graph import Node, elements_of
from fusewright.ir.sizes import Shape
from fusewright.passes.partition.untyped import AT, access_of


def dot(matmul: Node, index: Shape, loads: Sequence[Node]) -> Node:
    """One element of `matmul`, from loads of both operands, any scales and any offsets."""
    a, b, *rest = loads
    more = []
    for role, x, at, order in zip("ab", matmul.operands, index[-2:], (1, -1), strict=False):
        if elements_of(x) is not x:
            scale = rest.pop(0)
            moves = bool(access_of(scale).among([AT])) or "swizzled" in x.attrs
            position = [Node("index", (), I64, attrs={"value": at})] * moves
            attrs = {**scale.attrs, **x.attrs, "role": role, "block": x.attrs["block"][::order]}
            more.append(replace(scale, operands=tuple(position), attrs=attrs))
    more += [replace(offsets, attrs={**offsets.attrs, "role": "offsets"}) for offsets in rest]
    return Node("dot", (a, b, *more), matmul.dtype, origin=matmul.origin)


def group_by_counting(group: Node) -> Node:
    """`group_of_row` over other primitives."""
    offsets, (rows,) = group.operand, group.shape
    count = offsets.shape[0] - 2
    inner = Node("slice", (offsets,), offsets.dtype, (count,), {"starts": (1,), "steps": (1,)})
    row = Node("reshape", (Node("iota", (), I64, (rows,)),), I64, (rows, 1))
    passed = Node("le", (Node("cast", (inner,), I64, (count,)), row), BOOL, (rows, count))
    terms = Node("cast", (passed,), I64, passed.shape)
    return Node("reduce", (terms,), I64, (rows,), {"kind": "sum", "axes": (1,)})
