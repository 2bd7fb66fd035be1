"""What makes a Graph or a Program well formed. The rules here are the ops' definitions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.chunks import chunk_sizes
from fusewright.ir.dtypes import BF16, BOOL, F16, F32, I8, I32, I64
from fusewright.ir.graph import SCALE_DEPTH, Graph, Node, elements_of, merges_axes, multipliable
from fusewright.ir.ops import ELEMENTWISE, POINTWISE, REDUCTIONS, VIEWS
from fusewright.ir.program import GROUP, PAIR, Kernel, Program, access_of, buffers_of, free_symbols
from fusewright.ir.regions import EVERYWHERE
from fusewright.ir.sizes import Poly, Shape


class InvalidIR(Exception):
    """A broken rule. In parsed text that is the author's mistake, after a pass it is ours."""

    def __init__(self, rule: str, node: Node | None = None) -> None:
        super().__init__(rule if node is None else f"{node.op}: {rule}")
        self.node = node


def _require(holds: bool, rule: str, node: Node | None = None) -> None:
    if not holds:
        raise InvalidIR(rule, node)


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
    _require(major in range(-1, len(node.shape)), "`major` must be an axis", node)
    if strides is not None:
        _strided(node, node, strides)


def _scalar(node: Node) -> None:
    """A Python float, passed by value at each call."""
    _require(node.dtype == F32 and not node.shape, "must be f32", node)


def _const(node: Node, value: Any) -> None:
    _require(node.dtype.kind != "bits", "must be a number", node)
    expected = {"bool": bool, "int": int, "float": float}[node.dtype.kind]
    _require(type(value) is expected, f"the value must be written as a {expected.__name__}", node)
    _require(not node.shape and node.dtype == node.dtype.wide, "must be a wide scalar", node)
    fits = expected is not int or value.bit_length() - (value < 0) <= 8 * node.dtype.size - 1
    _require(fits, f"the value must fit {node.dtype}", node)


def _iota(node: Node) -> None:
    """0, 1, 2, ..."""
    _require(node.dtype == I64 and len(node.shape) == 1, "must be an i64 vector", node)


def _size(node: Node, value: Any) -> None:
    """A run-time size, as a number to compute with."""
    _require(isinstance(value, int | Poly), "the value must be a size", node)
    _require(node.dtype == I64 and not node.shape, "must be i64", node)


def _pointwise(node: Node) -> None:
    types = [operand.dtype for operand in node.operands]
    if node.op in ("cast", "bitcast"):
        _require(len(types) == 1, "takes one operand", node)
        barred = "bits" if node.op == "cast" else "bool"
        _require(barred not in (types[0].kind, node.dtype.kind), f"cannot convert {barred}", node)
        _require(node.op == "cast" or types[0].size == node.dtype.size, "must keep the size", node)
    elif node.op == "select":
        _require(types == [BOOL, node.dtype, node.dtype], "takes a bool and two results", node)
    else:
        rule = ELEMENTWISE[node.op]
        _require(len(types) == rule.arity, f"takes {rule.arity} operand(s)", node)
        _require(len(set(types)) == 1, "the operands must have one type", node)
        _require(types[0] in rule.types, f"takes {list(rule.types)}: cast first", node)
        result = rule.result or types[0]
        _require(node.dtype == result, f"gives {result}", node)
    shape = _broadcast([operand.shape for operand in node.operands])
    _require(node.shape == shape, "the shape must be that of the broadcast operands", node)


def _reduce(node: Node, x: Node, kind: Any, axes: Any) -> None:
    """Folds `axes` away. NaN propagates."""
    _require(kind in REDUCTIONS, f"`kind` must be one of {list(REDUCTIONS)}", node)
    _require(x.dtype in (F32, I32, I64), "takes f32, i32 or i64", node)
    _require(_tuple_of(int, axes), "`axes` must be a tuple of integers", node)
    known = tuple(axis for axis in range(len(x.shape)) if axis in axes)
    _require(axes == known, "`axes` must be rising axes of the operand", node)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    _require(node.shape == kept, f"the shape must be {list(kept)}", node)


def _reshape(node: Node, x: Node) -> None:
    same = sizes.product(node.shape) == sizes.product(x.shape)
    _require(same, "must keep the number of elements", node)


def _permute(node: Node, x: Node, order: Any) -> None:
    valid = _tuple_of(int, order) and sorted(order) == list(range(len(x.shape)))
    _require(valid, "`order` must name each axis once", node)
    _require(node.shape == tuple(x.shape[axis] for axis in order), "has the wrong shape", node)


def _slice(node: Node, x: Node, starts: Any, steps: Any) -> None:
    """Element i is the operand's element start + step * i. Guards keep symbolic ones in range."""
    valid = _tuple_of(int | Poly, starts) and _tuple_of(int, steps)
    valid = valid and len(starts) == len(steps) == len(x.shape) == len(node.shape)
    _require(valid, "needs a start and a step for each axis", node)
    for start, step, count, size in zip(starts, steps, node.shape, x.shape, strict=True):
        _require(step > 0 and not sizes.at_most(start, -1), "must run forwards from 0 on", node)
        beyond = count != 0 and sizes.at_most(size, start + step * (count - 1))
        _require(not beyond, "must stay inside its operand", node)


def _stretch(node: Node, x: Node) -> None:
    _require(_broadcast([x.shape, node.shape]) == node.shape, "only stretches axes of 1", node)


def _concat(node: Node, *parts: Node, axis: Any) -> None:
    _require(bool(parts) and axis in range(len(node.shape)), "needs operands and an axis", node)
    others = {(p.shape[:axis], p.shape[axis + 1 :], len(p.shape)) for p in (node, *parts)}
    _require(len(others) == 1, "the other axes must match", node)
    length = sizes.total(part.shape[axis] for part in parts)
    _require(node.shape[axis] == length, f"the joined axis must be {length}", node)


def _pad(node: Node, x: Node) -> None:
    """Zeros after the end of each axis."""
    valid = len(node.shape) == len(x.shape) and x.dtype == x.dtype.wide and x.dtype.kind != "bits"
    _require(valid, "keeps the rank, and takes a type to compute in", node)
    shrinks = any(sizes.at_most(new + 1, old) for new, old in zip(node.shape, x.shape, strict=True))
    _require(not shrinks, "cannot shorten an axis", node)


def _strided(node: Node, x: Node, strides: Any) -> None:
    """The operand itself. As a result, it is allocated with these strides."""
    _require(node.shape == x.shape, "must keep the shape", node)
    _require(_tuple_of(int | Poly, strides) and len(strides) == len(x.shape), "needs strides", node)


def _as_strided(node: Node, x: Node, offset: Any, strides: Any) -> None:
    """Elements of an input's memory, as in PyTorch. It is only the place of a scatter."""
    _require(x.op == "input" and "strides" in x.attrs, "takes an input that has `strides`", node)
    _require(isinstance(offset, int | Poly) and node.dtype == x.dtype, "needs an offset", node)
    _strided(node, node, strides)
    steps = (offset, *strides)
    whole = all(sizes.unravel(step, x.attrs["strides"]) is not None for step in steps)
    _require(whole, "must step by multiples of the input's strides", node)


def _rows_at(node: Node, table: Node, index: Node, rows: Node) -> None:
    _require(index.dtype in (I32, I64) and bool(table.shape), "indexes rows by i32 or i64", node)
    shaped = rows.dtype == table.dtype and rows.shape == (*index.shape, *table.shape[1:])
    _require(shaped, "needs one row for each index", node)


def _gather(node: Node, table: Node, index: Node) -> None:
    """table[index], where each index is in range."""
    _rows_at(node, table, index, node)


def _scatter(node: Node, *operands: Node) -> None:
    """Operands are (index, rows) pairs. Each index is in range, or negative to skip its row.

    Rows that no index names are undefined. Where this is a write's value, they are left alone.
    """
    _require(bool(operands) and len(operands) % 2 == 0, "takes pairs of index and rows", node)
    for index, rows in zip(operands[::2], operands[1::2], strict=True):
        _rows_at(node, node, index, rows)


def _coded(node: Node, x: Node, scales: Node, codes: Any) -> None:
    known = _tuple_of(str, codes) and len(codes) == 2
    known = known and codes[0] in ("e2m1x2", "e4m3", "e5m2") and codes[1] in ("e4m3", "e8m0")
    _require(known, "`codes` must name the types of the elements and of the scales", node)
    _require(node.dtype == F32 and x.dtype.size == scales.dtype.size == 1, "takes bytes", node)


def _scaled(
    node: Node, x: Node, scales: Node, block: Any, codes: Any = None, swizzled: Any = False
) -> None:
    """x times a scale for each `block` of its last two axes. A scale axis of 1 covers all.

    In f32 this is only an operand of a matmul. In a 16-bit type it is rounded, like any value.
    With `codes`, both are bytes that stand for those types, and `swizzled` scales have a row for
    each block's rows of the swizzled layout.
    """
    valid = _tuple_of(int, block) and len(block) == 2 and min(block) > 0
    _require(valid, "`block` must be two positive integers", node)
    _require(
        node.shape == x.shape and len(x.shape) == len(scales.shape) >= 2, "keeps a shape", node
    )
    if codes or swizzled:
        return _coded(node, x, scales, codes)
    _require(node.dtype in (F32, BF16, F16) and scales.dtype == F32, "takes f32 scales", node)
    _require(x.dtype.kind in ("int", "float"), "takes numbers", node)
    lengths = (*[1] * (len(x.shape) - 2), *block)
    for size, count, length in zip(x.shape, scales.shape, lengths, strict=True):
        _require(count in (1, sizes.blocks(size, length)), "needs a scale for each block", node)


def _offsets(node: Node, offsets: Node) -> None:
    valid = offsets.dtype == I32 and len(offsets.shape) == 1
    _require(valid and not sizes.at_most(offsets.shape[0], 1), "takes i32[G + 1] offsets", node)


def _matmul(node: Node, a: Node, b: Node, offsets: Node | None = None) -> None:
    """(..., M, K) by (..., K, N), summed in f32, or for plain i8 in i32. Leading axes broadcast.

    With offsets it is (M, K) by (G, K, N): rows from offsets[g] up to offsets[g + 1] meet b[g],
    and all others give zeros.
    """
    types = elements_of(a).dtype, elements_of(b).dtype
    coded = {x.attrs["codes"][0] == "e2m1x2" if "codes" in x.attrs else None for x in (a, b)}
    fit = multipliable(*types) if coded == {None} else len(coded) == 1
    _require(fit, "takes two f16, two bf16, two i8 or two 8-bit floats", node)
    _require(min(len(a.shape), len(b.shape)) >= 2, "takes matrices", node)
    _require(a.shape[-1] == b.shape[-2], "the inner sizes must match", node)
    for x, depth in ((a, -1), (b, -2)):
        if elements_of(x) is not x and x.operands[1].shape[depth] != 1 and None in coded:
            coarse = x.attrs["block"][depth] % SCALE_DEPTH == 0
            _require(coarse, f"takes f32 scales for multiples of {SCALE_DEPTH} of K", node)
    batch = _broadcast([a.shape[:-2], b.shape[:-2]])
    if offsets is not None:
        _offsets(node, offsets)
        grouped = len(a.shape) == 2 and b.shape[:-2] == (offsets.shape[0] - 1,)
        _require(grouped, "with G + 1 offsets takes (M, K) and (G, K, N)", node)
        batch = ()
    dtype = I32 if a.dtype == b.dtype == I8 else F32
    shaped = batch is not None and node.shape == (*batch, a.shape[-2], b.shape[-1])
    _require(shaped and node.dtype == dtype, f"gives {dtype}[..., M, N]", node)


def _group_of_row(node: Node, offsets: Node) -> None:
    """For rows 0, 1, 2, ...: how many offsets, leaving out the first and last, are at most it."""
    _offsets(node, offsets)
    _require(node.dtype == I64 and len(node.shape) == 1, "must be an i64 vector", node)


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


def _verify_node(node: Node) -> None:
    if node.op in POINTWISE:
        _require(not node.attrs, "takes no attributes", node)
        return _pointwise(node)
    _require(node.op in _RULES, "there is no such op", node)
    if node.op in VIEWS or node.op in ("reduce", "concat", "pad"):
        _require(all(x.dtype == node.dtype for x in node.operands), "must keep the type", node)
    attrs = dict(node.attrs)
    if node.op in ("input", "scalar"):
        del attrs["name"]
    try:
        _RULES[node.op](node, *node.operands, **attrs)
    except TypeError:
        raise InvalidIR("has the wrong operands or attributes", node) from None


def verify_graph(graph: Graph) -> None:
    known = sizes.symbols(*(size for node in graph.inputs for size in node.shape))
    for name in known:
        _require(bool(re.fullmatch(r"[A-Z]\d*", name)), f"`{name}`: name symbols like M or S0")
    names = {node.attrs["name"] for node in graph.inputs}
    _require(len(names) == len(graph.inputs), "inputs must have distinct names")
    _require(sizes.symbols(*graph.guards) <= known, "guards may only use the inputs' symbols")
    roots = set(graph.roots)
    for node in graph.nodes:
        _verify_node(node)
        for operand in (*node.operands[2 * (node.op == "matmul") :], *[node] * (node in roots)):
            _require(elements_of(operand) is operand, "in f32 is only for a matmul", operand)
        _require(all(x.op != "as_strided" for x in node.operands), "cannot read as_strided", node)
        declared = node.op not in ("input", "scalar") or node in graph.inputs
        _require(declared, "is not among the graph's inputs", node)
        mentioned = (
            *node.shape,
            *node.attrs.get("starts", ()),
            *node.attrs.get("strides", ()),
            node.attrs.get("value", 0),
            node.attrs.get("offset", 0),
        )
        used = sizes.symbols(*(size for size in mentioned if isinstance(size, Poly)))
        _require(used <= known, "uses a symbol that no input has", node)
        _require(not any(sizes.at_most(size, -1) for size in node.shape), "is negative", node)
    for value in (*graph.results, *(value for _, value in graph.writes)):
        _require(value.op != "as_strided", "cannot be read", value)
    for place, value in graph.writes:
        _require(place.type == value.type, f"cannot write {value.type} to {place.type}", value)
        if place.op == "as_strided" and value.op == "scatter":
            continue
        while place.op != "input":
            plain = place.op in VIEWS and place.op != "broadcast" and not merges_axes(place)
            _require(plain, "only slices, permutes and splits of an input can be written", place)
            place = place.operand


def _verify_gemm(kernel: Kernel) -> None:
    dots = kernel.find("dot")
    _require(len({dot.operands[0] for dot in dots}) == 1, "a GEMM has exactly one A operand")
    depth = {axis.name for axis in kernel.depth}
    for node in kernel.body:
        if node.op == "dot":
            a, b = node.operands[:2]
            in_memory = all(operand.op == "load" for operand in node.operands)
            _require(in_memory, "reads its operands from memory", node)
            _require(not access_of(a).among(kernel.cols), "A must not vary by column", node)
            _require(not access_of(b).among(kernel.rows), "B must not vary by row", node)
        else:
            leaks = any(kernel.varies[operand] & depth for operand in node.operands)
            _require(not leaks, "only a dot may use values that vary with depth", node)
        if any(operand.op == "reduce" for operand in node.operands):
            _require(node.op == "store", "a GEMM cannot use its own reduction", node)
    _require(not (kernel.seams and kernel.find("reduce")), "ranges of columns cannot be reduced")

    for node in kernel.find("block_reduce"):
        for group in (kernel.rows, kernel.cols):
            folded = tuple(axis for axis in group if axis in node.attrs["over"])
            _require(group[len(group) - len(folded) :] == folded, "must fold trailing axes", node)
    for node in kernel.find("reduce"):
        for group in (kernel.rows, kernel.cols):
            whole = len({axis in node.attrs["over"] for axis in group}) <= 1
            _require(whole, "must cover all rows or none, and all columns or none", node)


def _verify_row(kernel: Kernel) -> None:
    _require(not (kernel.find("dot") or kernel.batch or kernel.depth), "a row kernel has no GEMM")
    _require(bool(chunk_sizes(kernel)), "a row kernel's blocks must fit a warp")
    for node in kernel.find("reduce"):
        over = node.attrs["over"]
        start = kernel.cols.index(over[0]) if over[0] in kernel.cols else None
        if start is not None:
            _require(
                kernel.cols[start : start + len(over)] == over, "must fold adjacent axes", node
            )
        outside = {axis.name for axis in (*kernel.rows, *kernel.cols[: start or 0])}
        _require(kernel.varies[node] <= outside, "must give one value a row or a block", node)


def _verify_kernel(kernel: Kernel, known: set[str]) -> None:
    names = [axis.name for axis in kernel.axes]
    _require(len(set(names)) == len(names), "a kernel's axes must have distinct names")
    for node, used in free_symbols(kernel.body).items():
        _require(used <= known | set(names), f"uses unknown symbols among {sorted(used)}", node)
        if node.op in POINTWISE:
            _pointwise(node)
    for edge in kernel.edges:
        access = access_of(edge)
        _require(len(access.index) == len(access.buffer.shape), "needs an index an axis", edge)
        _require(edge.dtype == access.buffer.dtype, "must have its buffer's type", edge)
    for edge in kernel.stores:
        placed = {axis.name for axis in kernel.strided(edge)}
        placed.update(*(kernel.varies[position] for position in edge.operands[1:]))
        placed.update([GROUP] if kernel.offsets else [])
        _require(kernel.varies[edge] <= placed, "writes several values to one element", edge)
        paired = PAIR.name not in placed or edge.operands[0].op == "pair"
        _require(paired, "needs a pair of values", edge)
    (_verify_gemm if kernel.skeleton == "gemm" else _verify_row)(kernel)
    if kernel.variants:
        _require(
            kernel.variants[-1].regions == EVERYWHERE and kernel.variants[-1].general,
            "the last variant must take any call",
        )
    for variant in kernel.variants:
        _require(len(variant.packings) == len(kernel.edges), "a variant has a packing an edge")


def verify_program(program: Program) -> None:
    known = sizes.symbols(*(size for buffer in program.arguments for size in buffer.shape))
    ready = set(program.arguments)
    for kernel in program.kernels:
        known |= sizes.symbols(*(axis.extent for axis in kernel.tiles))
        _verify_kernel(kernel, known)
        for node in kernel.find("load"):
            buffer = access_of(node).buffer
            _require(buffer in ready or 0 in buffer.shape, f"nothing wrote {buffer.name}", node)
        ready |= buffers_of(kernel.stores)
    for buffer in program.results:
        _require(buffer in ready or 0 in buffer.shape, f"nothing writes {buffer.name}")


def verify(ir: Graph | Program) -> None:
    if isinstance(ir, Graph):
        verify_graph(ir)
    else:
        verify_program(ir)
