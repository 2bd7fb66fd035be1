"""Graph nodes with PyTorch's rules for broadcasting, our rules for types, and users' errors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import BOOL, F32, I32, I64, DType
from fusewright.ir.errors import FusewrightError, user_origin
from fusewright.ir.graph import Node
from fusewright.ir.ops import ELEMENTWISE
from fusewright.ir.sizes import Shape, Size

_LADDER = (BOOL, I32, I64, F32)
_LONG_SHAPE = 16


def node(
    op: str, operands: Sequence[Node], dtype: DType, shape: Sequence[Size], **attrs: Any
) -> Node:
    return Node(op, tuple(operands), dtype, tuple(shape), attrs, user_origin())


def builder() -> Builder:
    """For arithmetic that the IR defines, attributed to the user's line."""
    return Builder(user_origin())


def describe(solver: Solver, shape: Shape) -> str:
    return str(tuple(solver.hint(size) for size in shape))


def constant(value: bool | int | float) -> Node:
    if isinstance(value, bool):
        return node("const", (), BOOL, (), value=value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return node("const", (), I32 if -(2**31) <= value < 2**31 else I64, (), value=int(value))
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise FusewrightError("This integer is too large for any type. Use a smaller one.")
    with np.errstate(over="ignore"):
        return node("const", (), F32, (), value=float(np.float32(value)))


def zeros(dtype: DType, shape: Sequence[Size]) -> Node:
    return node("broadcast", [cast(constant(0), dtype)], dtype, shape)


def size_node(value: Size) -> Node:
    """A size as a number to compute with."""
    return node("size", (), I64, (), value=value)


def _check_numeric(*types: DType) -> None:
    for dtype in types:
        if dtype.kind == "bits":
            raise FusewrightError(
                f"{dtype.torch_name} only holds parts of quantised tensors. Make it with "
                "`fw.quantize`, read it with `.dequantize()`, or see its bits with "
                "`.view(torch.uint8)`."
            )


def bitcast(x: Node, dtype: DType) -> Node:
    if x.dtype.size != dtype.size or BOOL in (x.dtype, dtype):
        raise FusewrightError(
            f"{x.dtype.torch_name} cannot be viewed as {dtype.torch_name}. Choose a number type of "
            "the same size, or convert with `.to`."
        )
    return node("bitcast", [x], dtype, x.shape)


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype != dtype:
        _check_numeric(x.dtype, dtype)
    return x if x.dtype == dtype else node("cast", [x], dtype, x.shape)


def common_type(types: Sequence[DType]) -> DType:
    _check_numeric(*types)
    return max((dtype.wide for dtype in types), key=_LADDER.index)


def broadcast_shape(solver: Solver, shapes: Sequence[Shape]) -> Shape:
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        size: Size = 1
        for other in (solver.resolve(shape[axis]) for shape in shapes if len(shape) >= -axis):
            if size == 1 or other == 1:
                size = size * other
            elif solver.unify(size, other):
                size = solver.resolve(size)
            elif solver.unify(size, 1):
                size = other
            elif not solver.unify(other, 1):
                raise FusewrightError(
                    f"Shapes {' and '.join(describe(solver, s) for s in shapes)} do not broadcast: "
                    f"axis {axis} is {solver.hint(size)} in one and {solver.hint(other)} in "
                    "another. Make them equal, or add an axis of size 1, as in `v[:, None]`."
                )
        result.append(size)
    return tuple(result)


def stretch(solver: Solver, x: Node, shape: Shape) -> Node:
    joint = broadcast_shape(solver, [x.shape, shape])
    if len(joint) != len(shape) or not all(map(solver.unify, joint, shape)):
        raise FusewrightError(
            f"A value of shape {describe(solver, x.shape)} does not fit {describe(solver, shape)}. "
            "Reshape, slice or reduce it first."
        )
    return node("broadcast", [x], x.dtype, shape)


def elementwise(solver: Solver, op: str, operands: Sequence[Node]) -> Node:
    rule, have = ELEMENTWISE[op], common_type([x.dtype for x in operands])
    dtype = next((t for t in _LADDER[_LADDER.index(have) :] if t in rule.types), None)
    if dtype is None:
        raise FusewrightError(
            f"`{op}` takes integers, and got a float. Cast it first, with `.to(torch.int32)`."
        )
    shape = broadcast_shape(solver, [x.shape for x in operands])
    return node(op, [cast(x, dtype) for x in operands], rule.result or dtype, shape)


def select(solver: Solver, condition: Node, a: Node, b: Node) -> Node:
    dtype = common_type([a.dtype, b.dtype])
    shape = broadcast_shape(solver, [condition.shape, a.shape, b.shape])
    return node("select", [cast(condition, BOOL), cast(a, dtype), cast(b, dtype)], dtype, shape)


def axis_of(axis: object, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        allowed = f"Use an integer from {-rank} to {rank - 1}." if rank else "Leave it out."
        raise FusewrightError(f"A tensor with {rank} axes has no axis {axis!r}. {allowed}")
    return int(axis) % rank


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    exact = x.dtype.kind != "float" and kind == "sum"
    terms = cast(x, I64 if exact else common_type([x.dtype, I32]))
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    result = node("reduce", [terms], terms.dtype, kept, kind=kind, axes=tuple(sorted(axes)))
    if x.dtype == BOOL and not exact:
        return node("lt", [constant(0), result], BOOL, kept)
    return result


def reshape(solver: Solver, x: Node, shape: Sequence[Size]) -> Node:
    """A reshape, in which one size may be -1."""
    count, asked = solver.resolve(sizes.product(x.shape)), list(shape)
    # A loop may make shapes ever longer, so a long one counts as several values.
    solver.count((len(shape) + sum(len(names) for names, _ in sizes.terms(count))) // _LONG_SHAPE)
    if solver.hint(count) >= 2**63:
        raise FusewrightError("This tensor has 2^63 elements or more. Make it smaller.")
    known = sizes.product(size for size in asked if size != -1)
    if asked.count(-1) == 1 and (solver.hint(known) > 0 or sizes.divide(count, known) is not None):
        at = asked.index(-1)
        asked[at] = solver.solve_reshape(
            x.shape, *map(sizes.product, (shape[:at], shape[at + 1 :]))
        )
    if min(map(solver.hint, asked), default=0) < 0 or not solver.unify(sizes.product(asked), count):
        raise FusewrightError(
            f"Shape {describe(solver, x.shape)} cannot become {describe(solver, tuple(shape))}. "
            f"Give sizes that multiply to {solver.hint(count)}, with at most one -1."
        )
    return node("reshape", [x], x.dtype, asked)


def reduce_keeping(solver: Solver, kind: str, x: Node, axes: Sequence[int]) -> Node:
    """A reduction whose axes stay, with a size of 1, so that it broadcasts against `x`."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reshape(solver, reduce(kind, x, axes), kept)


def positions(solver: Solver, x: Node, axes: Sequence[int]) -> Node:
    """Each element's place along `axes` in row-major order. It broadcasts against `x`."""
    result = None
    for axis in axes:
        size, after = x.shape[axis], [1] * (len(x.shape) - 1 - axis)
        own = reshape(solver, node("iota", (), I64, [size]), [size, *after])
        if result is not None:
            start = elementwise(solver, "mul", [result, size_node(size)])
            own = elementwise(solver, "add", [start, own])
        result = own
    return cast(constant(0), I64) if result is None else result


def permute(x: Node, order: Sequence[int]) -> Node:
    return node("permute", [x], x.dtype, [x.shape[axis] for axis in order], order=tuple(order))


def moved(x: Node, axes: Sequence[int], to: int) -> Node:
    """`x` with `axes` side by side, the first of them at `to`."""
    order = [axis for axis in range(len(x.shape)) if axis not in axes]
    order[to:to] = axes
    return x if order == sorted(order) else permute(x, order)


def narrow(x: Node, axis: int, start: Size, count: Size, step: int = 1) -> Node:
    def replaced(values: Sequence[Size], value: Size) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    rank = len(x.shape)
    starts, steps = replaced([0] * rank, start), replaced([1] * rank, step)
    return node("slice", [x], x.dtype, replaced(x.shape, count), starts=starts, steps=steps)


def concat(solver: Solver, parts: Sequence[Node], axis: int) -> Node:
    first = parts[0].shape
    for part in parts:
        pairs = enumerate(zip(first, part.shape, strict=False))
        if len(part.shape) != len(first) or not all(
            i == axis or solver.unify(*p) for i, p in pairs
        ):
            raise FusewrightError(
                f"Shapes {describe(solver, first)} and {describe(solver, part.shape)} cannot be "
                f"joined along axis {axis}. Make every other axis equal."
            )
    types = [part.dtype for part in parts]
    dtype = types[0] if len(set(types)) == 1 else common_type(types)
    shape = (*first[:axis], sizes.total(part.shape[axis] for part in parts), *first[axis + 1 :])
    return node("concat", [cast(part, dtype) for part in parts], dtype, shape, axis=axis)


def gather(table: Node, index: Node) -> Node:
    """`table[index]`, for an index that is in range."""
    return node("gather", [table, index], table.dtype, (*index.shape, *table.shape[1:]))


def row_index(index: Node, what: str) -> Node:
    if index.dtype.kind != "int":
        raise FusewrightError(
            f"{what} is {index.dtype.torch_name}, and rows are chosen by integers. "
            "For a mask, use `fw.where`."
        )
    return cast(index, index.dtype.wide)
