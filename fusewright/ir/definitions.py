"""The definition of each op of the Graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, BOOL, F16, F32, I8, I32, I64
from fusewright.ir.graph import SCALE_DEPTH, Node, elements_of, multipliable
from fusewright.ir.invalid import InvalidIR, require
from fusewright.ir.ops import ELEMENTWISE, POINTWISE, REDUCTIONS, VIEWS
from fusewright.ir.sizes import Poly, Shape


def _broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """Shapes line up from the right, and only a literal 1 stretches."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            return None
        result.append(extents.pop() if extents else 1)
    return tuple(result)


def _tuple_of(kind: Any, value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, kind) for item in value)


def _input(node: Node, major: Any = -1, strides: Any = None) -> None:
    """A tensor argument. `major` is the axis whose elements are expected to be adjacent.

    With `strides`, the graph is only for calls in which the argument has those.
    """
    require(major in range(-1, len(node.shape)), "`major` must be an axis", node)
    if strides is not None:
        _strided(node, node, strides)


def _scalar(node: Node) -> None:
    """A Python float, passed by value at each call."""
    require(node.dtype == F32 and not node.shape, "must be f32", node)


def _const(node: Node, value: Any) -> None:
    require(node.dtype.kind != "bits", "must be a number", node)
    expected = {"bool": bool, "int": int, "float": float}[node.dtype.kind]
    require(type(value) is expected, f"the value must be written as a {expected.__name__}", node)
    require(not node.shape and node.dtype == node.dtype.wide, "must be a wide scalar", node)
    fits = expected is not int or value.bit_length() - (value < 0) <= 8 * node.dtype.size - 1
    require(fits, f"the value must fit {node.dtype}", node)


def _iota(node: Node) -> None:
    """0, 1, 2, ..."""
    require(node.dtype == I64 and len(node.shape) == 1, "must be an i64 vector", node)


def _size(node: Node, value: Any) -> None:
    """A run-time size, as a number to compute with."""
    require(isinstance(value, int | Poly), "the value must be a size", node)
    require(node.dtype == I64 and not node.shape, "must be i64", node)


def check_pointwise(node: Node) -> None:
    types = [operand.dtype for operand in node.operands]
    if node.op in ("cast", "bitcast"):
        require(len(types) == 1, "takes one operand", node)
        barred = "bits" if node.op == "cast" else "bool"
        require(barred not in (types[0].kind, node.dtype.kind), f"cannot convert {barred}", node)
        require(node.op == "cast" or types[0].size == node.dtype.size, "must keep the size", node)
    elif node.op == "select":
        require(types == [BOOL, node.dtype, node.dtype], "takes a bool and two results", node)
    else:
        rule = ELEMENTWISE[node.op]
        require(len(types) == rule.arity, f"takes {rule.arity} operand(s)", node)
        require(len(set(types)) == 1, "the operands must have one type", node)
        require(types[0] in rule.types, f"takes {list(rule.types)}: cast first", node)
        result = rule.result or types[0]
        require(node.dtype == result, f"gives {result}", node)
    shape = _broadcast([operand.shape for operand in node.operands])
    require(node.shape == shape, "the shape must be that of the broadcast operands", node)


def _reduce(node: Node, x: Node, kind: Any, axes: Any) -> None:
    """Folds `axes` away. NaN propagates."""
    require(kind in REDUCTIONS, f"`kind` must be one of {list(REDUCTIONS)}", node)
    require(x.dtype in (F32, I32, I64), "takes f32, i32 or i64", node)
    require(_tuple_of(int, axes), "`axes` must be a tuple of integers", node)
    known = tuple(axis for axis in range(len(x.shape)) if axis in axes)
    require(axes == known, "`axes` must be rising axes of the operand", node)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    require(node.shape == kept, f"the shape must be {list(kept)}", node)


def _reshape(node: Node, x: Node) -> None:
    same = sizes.product(node.shape) == sizes.product(x.shape)
    require(same, "must keep the number of elements", node)


def _permute(node: Node, x: Node, order: Any) -> None:
    valid = _tuple_of(int, order) and sorted(order) == list(range(len(x.shape)))
    require(valid, "`order` must name each axis once", node)
    require(node.shape == tuple(x.shape[axis] for axis in order), "has the wrong shape", node)


def _slice(node: Node, x: Node, starts: Any, steps: Any) -> None:
    """Element i is the operand's element start + step * i. Guards keep symbolic ones in range."""
    valid = _tuple_of(int | Poly, starts) and _tuple_of(int, steps)
    valid = valid and len(starts) == len(steps) == len(x.shape) == len(node.shape)
    require(valid, "needs a start and a step for each axis", node)
    for start, step, count, size in zip(starts, steps, node.shape, x.shape, strict=True):
        require(step > 0 and not sizes.at_most(start, -1), "must run forwards from 0 on", node)
        beyond = count != 0 and sizes.at_most(size, start + step * (count - 1))
        require(not beyond, "must stay inside its operand", node)


def _stretch(node: Node, x: Node) -> None:
    require(_broadcast([x.shape, node.shape]) == node.shape, "only stretches axes of 1", node)


def _concat(node: Node, *parts: Node, axis: Any) -> None:
    require(bool(parts) and axis in range(len(node.shape)), "needs operands and an axis", node)
    others = {(p.shape[:axis], p.shape[axis + 1 :], len(p.shape)) for p in (node, *parts)}
    require(len(others) == 1, "the other axes must match", node)
    length = sizes.total(part.shape[axis] for part in parts)
    require(node.shape[axis] == length, f"the joined axis must be {length}", node)


def _pad(node: Node, x: Node) -> None:
    """Zeros after the end of each axis."""
    valid = len(node.shape) == len(x.shape) and x.dtype == x.dtype.wide and x.dtype.kind != "bits"
    require(valid, "keeps the rank, and takes a type to compute in", node)
    shrinks = any(sizes.at_most(new + 1, old) for new, old in zip(node.shape, x.shape, strict=True))
    require(not shrinks, "cannot shorten an axis", node)


def _strided(node: Node, x: Node, strides: Any) -> None:
    """The operand itself. As a result, it is allocated with these strides."""
    require(node.shape == x.shape, "must keep the shape", node)
    require(_tuple_of(int | Poly, strides) and len(strides) == len(x.shape), "needs strides", node)


def _as_strided(node: Node, x: Node, offset: Any, strides: Any) -> None:
    """Elements of an input's memory, as in PyTorch. It is only the place of a scatter."""
    require(x.op == "input" and "strides" in x.attrs, "takes an input that has `strides`", node)
    require(isinstance(offset, int | Poly) and node.dtype == x.dtype, "needs an offset", node)
    _strided(node, node, strides)
    steps = (offset, *strides)
    whole = all(sizes.unravel(step, x.attrs["strides"]) is not None for step in steps)
    require(whole, "must step by multiples of the input's strides", node)


def _rows_at(node: Node, table: Node, index: Node, rows: Node) -> None:
    require(index.dtype in (I32, I64) and bool(table.shape), "indexes rows by i32 or i64", node)
    shaped = rows.dtype == table.dtype and rows.shape == (*index.shape, *table.shape[1:])
    require(shaped, "needs one row for each index", node)


def _gather(node: Node, table: Node, index: Node) -> None:
    """table[index], where each index is in range."""
    _rows_at(node, table, index, node)


def _scatter(node: Node, *operands: Node) -> None:
    """Operands are (index, rows) pairs. Each index is in range, or negative to skip its row.

    Rows that no index names are undefined. Where this is a write's value, they are left alone.
    """
    require(bool(operands) and len(operands) % 2 == 0, "takes pairs of index and rows", node)
    for index, rows in zip(operands[::2], operands[1::2], strict=True):
        _rows_at(node, node, index, rows)


def _coded(node: Node, x: Node, scales: Node, codes: Any) -> None:
    known = _tuple_of(str, codes) and len(codes) == 2
    known = known and codes[0] in ("e2m1x2", "e4m3", "e5m2") and codes[1] in ("e4m3", "e8m0")
    require(known, "`codes` must name the types of the elements and of the scales", node)
    require(node.dtype == F32 and x.dtype.size == scales.dtype.size == 1, "takes bytes", node)


def _scaled(
    node: Node, x: Node, scales: Node, block: Any, codes: Any = None, swizzled: Any = False
) -> None:
    """x times a scale for each `block` of its last two axes. A scale axis of 1 covers all.

    In f32 this is only an operand of a matmul. In a 16-bit type it is rounded, like any value.
    With `codes`, both are bytes that stand for those types, and `swizzled` scales have a row for
    each block's rows of the swizzled layout.
    """
    valid = _tuple_of(int, block) and len(block) == 2 and min(block) > 0
    require(valid, "`block` must be two positive integers", node)
    require(node.shape == x.shape and len(x.shape) == len(scales.shape) >= 2, "keeps a shape", node)
    if codes or swizzled:
        return _coded(node, x, scales, codes)
    require(node.dtype in (F32, BF16, F16) and scales.dtype == F32, "takes f32 scales", node)
    require(x.dtype.kind in ("int", "float"), "takes numbers", node)
    lengths = (*[1] * (len(x.shape) - 2), *block)
    for size, count, length in zip(x.shape, scales.shape, lengths, strict=True):
        require(count in (1, sizes.blocks(size, length)), "needs a scale for each block", node)


def _offsets(node: Node, offsets: Node) -> None:
    valid = offsets.dtype == I32 and len(offsets.shape) == 1
    require(valid and not sizes.at_most(offsets.shape[0], 1), "takes i32[G + 1] offsets", node)


def _matmul(node: Node, a: Node, b: Node, offsets: Node | None = None) -> None:
    """(..., M, K) by (..., K, N), summed in f32, or for plain i8 in i32. Leading axes broadcast.

    With offsets it is (M, K) by (G, K, N): rows from offsets[g] up to offsets[g + 1] meet b[g],
    and all others give zeros.
    """
    types = elements_of(a).dtype, elements_of(b).dtype
    coded = {x.attrs["codes"][0] == "e2m1x2" if "codes" in x.attrs else None for x in (a, b)}
    fit = multipliable(*types) if coded == {None} else len(coded) == 1
    require(fit, "takes two f16, two bf16, two i8 or two 8-bit floats", node)
    require(min(len(a.shape), len(b.shape)) >= 2, "takes matrices", node)
    require(a.shape[-1] == b.shape[-2], "the inner sizes must match", node)
    for x, depth in ((a, -1), (b, -2)):
        if elements_of(x) is not x and x.operands[1].shape[depth] != 1 and None in coded:
            coarse = x.attrs["block"][depth] % SCALE_DEPTH == 0
            require(coarse, f"takes f32 scales for multiples of {SCALE_DEPTH} of K", node)
    batch = _broadcast([a.shape[:-2], b.shape[:-2]])
    if offsets is not None:
        _offsets(node, offsets)
        grouped = len(a.shape) == 2 and b.shape[:-2] == (offsets.shape[0] - 1,)
        require(grouped, "with G + 1 offsets takes (M, K) and (G, K, N)", node)
        batch = ()
    dtype = I32 if a.dtype == b.dtype == I8 else F32
    shaped = batch is not None and node.shape == (*batch, a.shape[-2], b.shape[-1])
    require(shaped and node.dtype == dtype, f"gives {dtype}[..., M, N]", node)


def _group_of_row(node: Node, offsets: Node) -> None:
    """For rows 0, 1, 2, ...: how many offsets, leaving out the first and last, are at most it."""
    _offsets(node, offsets)
    require(node.dtype == I64 and len(node.shape) == 1, "must be an i64 vector", node)


_RULES: dict[str, Callable[..., None]] = {
    "input": _input,
    "scalar": _scalar,
    "const": _const,
    "iota": _iota,
    "size": _size,
    "reduce": _reduce,
    "reshape": _reshape,
    "permute": _permute,
    "slice": _slice,
    "broadcast": _stretch,
    "concat": _concat,
    "pad": _pad,
    "strided": _strided,
    "as_strided": _as_strided,
    "gather": _gather,
    "scatter": _scatter,
    "scaled": _scaled,
    "matmul": _matmul,
    "group_of_row": _group_of_row,
}


def check_node(node: Node) -> None:
    if node.op in POINTWISE:
        require(not node.attrs, "takes no attributes", node)
        return check_pointwise(node)
    require(node.op in _RULES, "there is no such op", node)
    if node.op in VIEWS or node.op in ("reduce", "concat", "pad"):
        require(all(x.dtype == node.dtype for x in node.operands), "must keep the type", node)
    attrs = dict(node.attrs)
    if node.op in ("input", "scalar"):
        del attrs["name"]
    try:
        _RULES[node.op](node, *node.operands, **attrs)
    except TypeError:
        raise InvalidIR("has the wrong operands or attributes", node) from None
