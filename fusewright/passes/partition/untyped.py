"""The untyped kernels that this partitioner works on, and their conversion to typed ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal
from weakref import WeakKeyDictionary

from fusewright.ir import kernels as ir
from fusewright.ir import sizes
from fusewright.ir.graph import Node, reachable
from fusewright.ir.kernels import Axes as Axes
from fusewright.ir.kernels import Axis as Axis
from fusewright.ir.kernels import Buffer as Buffer
from fusewright.ir.kernels import argument_buffer as argument_buffer
from fusewright.ir.kernels import extent_of as extent_of
from fusewright.ir.kernels import position as position
from fusewright.ir.sizes import Shape, Size

PAIR = Axis("p", 2)
"""Tells apart two neighbouring columns that a GEMM moves together."""

AT = Axis("at", 1 << 62)
"""The axis of a gather or a scatter. The body computes the position along it."""

DEPTH_AT = Axis("depth_at", 1 << 62)
"""Counts a GEMM's scales along its depth."""

GROUP = "g"


@dataclass(frozen=True)
class Access:
    """Which element of a buffer a point of the kernel's axes touches. Affine in those axes."""

    buffer: Buffer
    index: Shape
    limits: tuple[Size, ...] = ()
    """Where one of these is negative the axes overshoot: nothing is stored, and junk is loaded."""

    def __repr__(self) -> str:
        limits = "".join(f" if {limit} >= 0" for limit in self.limits)
        return f"{self.buffer.name}{list(self.index) if self.index else ''}{limits}"

    def among(self, axes: Iterable[Axis]) -> Axes:
        """Those of `axes` that move this access."""
        used = sizes.symbols(*self.index)
        return tuple(axis for axis in axes if axis.name in used)

    @cached_property
    def offset(self) -> Size:
        """In elements, under the buffer's expected strides."""
        return sizes.total(i * s for i, s in zip(self.index, self.buffer.strides, strict=True))

    def stride(self, group: Axes) -> Size | None:
        """The expected step for each point of `group`, or None if the steps are uneven."""
        steps = [sizes.coefficient(self.offset, axis.name) for axis in group]
        even = all(steps[i - 1] == steps[i] * group[i].extent for i in range(1, len(group)))
        return (steps[-1] if steps else 0) if even else None


@dataclass(frozen=True, eq=False)
class Kernel:
    """A skeleton and a body.

    Once built, it is called with: for each edge, its address in bytes (a scalar: its value) and
    its stride in elements along each of `strided`; each of `symbols`; the SM count; the stream.
    """

    skeleton: Literal["gemm", "row"]
    stores: tuple[Node, ...]
    rows: Axes
    cols: Axes
    batch: Axes = ()
    depth: Axes = ()
    tiles: Axes = ()
    """Where reductions are split: the row and the column of a partial. See `tile_counts`."""
    ends: tuple[Size, Size] | None = None
    """A GEMM's rows and columns, where its axes count whole blocks and so overshoot them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stores", tuple(dict.fromkeys(self.stores)))

    @property
    def height(self) -> Size:
        return self.ends[0] if self.ends else extent_of(self.rows)

    @property
    def width(self) -> Size:
        return self.ends[1] if self.ends else extent_of(self.cols)

    @cached_property
    def body(self) -> list[Node]:
        return reachable(self.stores)

    @cached_property
    def _by_op(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.body:
            found.setdefault(node.op, []).append(node)
        return found

    def find(self, op: str) -> list[Node]:
        return self._by_op.get(op, [])

    @cached_property
    def edges(self) -> list[Node]:
        return [*self.find("load"), *self.stores]

    @cached_property
    def axes(self) -> Axes:
        loops = (axis for node in self.body for axis in node.attrs.get("over", ()))
        own = (*self.batch, *self.rows, *self.cols, *self.depth, *self.tiles)
        return tuple(dict.fromkeys((*own, *loops, PAIR, AT, DEPTH_AT)))

    @cached_property
    def operands(self) -> dict[Node, Axes]:
        """A GEMM's A, then each B, with the axes that each has besides batch and depth."""
        found = {dot.operands[0]: self.rows for dot in self.find("dot")}
        for b in (dot.operands[1] for dot in self.find("dot")):
            found[b] = (*self.cols, *access_of(b).among([PAIR]))
        return found

    @property
    def sides(self) -> dict[str, list[Node]]:
        """The loads of "a" and of "b". A vector times itself has one load as both."""
        dots = self.find("dot")
        return {"a": [dots[0].operands[0]], "b": [dot.operands[1] for dot in dots]}

    @cached_property
    def mainloop_loads(self) -> set[Node]:
        """The operands, their scales and the offsets of groups."""
        return {node for dot in self.find("dot") for node in dot.operands}

    @cached_property
    def offsets(self) -> Node | None:
        return next((in_role(dot, "offsets") for dot in self.find("dot")), None)

    @property
    def group_count(self) -> Size:
        return extent_of(self.batch) if self.offsets else 1

    def span(self, edge: Node) -> range | None:
        """The columns of a GEMM that the limits of `edge` leave it, unless that is all of them."""
        if not access_of(edge).limits or not isinstance(self.width, int):
            return None
        start, stop = 0, self.width
        for limit, count in itertools.product(access_of(edge).limits, range(len(self.cols))):
            step = position(self.cols[: count + 1])
            each = sizes.estimate(extent_of(self.cols[count + 1 :]))
            if isinstance(first := step - limit, int):
                start = max(start, first * each)
            elif isinstance(last := step + limit, int):
                stop = min(stop, (last + 1) * each)
        return range(start, stop) if stop - start < self.width else None

    @cached_property
    def seams(self) -> list[int]:
        """The columns of a GEMM at which another body starts."""
        spans = filter(None, map(self.span, self.stores))
        return sorted({end for s in spans for end in (s.start, s.stop)} - {0, self.width})

    def copied_extents(self, edge: Node) -> Shape:
        """For each of `strided`, so as to cover what exists. The blocks of `ends` are adjacent."""
        extents = {axis: axis.extent for axis in self.strided(edge)}
        for group, end in zip((self.rows, self.cols), self.ends or (), strict=False):
            if end != extent_of(group) and group[-1] in extents:
                extents |= {**dict.fromkeys(group, 1), group[-1]: end}
        return tuple(extents.values())

    def strided(self, edge: Node) -> Axes:
        """The axes that `edge` has strides for. A GEMM operand has all of each of its groups."""
        if edge not in self.operands:
            return access_of(edge).among(self.axes)
        batch = self.batch if access_of(edge).among(self.batch) else ()
        return (*batch, *self.operands[edge], *self.depth)

    @cached_property
    def symbols(self) -> list[str]:
        """The run-time sizes that the kernel's code needs."""
        extents = (axis.extent for axis in self.axes if axis not in self.tiles)
        limits = (limit for edge in self.edges for limit in access_of(edge).limits)
        indices = (node.attrs["value"] for node in self.find("index"))
        used = sizes.symbols(*extents, *limits, *indices, *self.ends or ())
        return sorted(used - {axis.name for axis in self.axes})

    @cached_property
    def varies(self) -> dict[Node, frozenset[str]]:
        """The axes along which each value of the body changes."""
        names = {axis.name for axis in self.axes}
        return {node: axes & names for node, axes in free_symbols(self.body, self.depth).items()}

    def for_whole_launch(self, store: Node) -> bool:
        """Whether a store belongs to no row, and so happens once however many there are."""
        lone = self.skeleton == "row" and bool(self.rows) and not self.varies[store]
        return lone or "over" in store.attrs

    @property
    def parts(self) -> int:
        """Accumulators for each column of a GEMM: two when it is gated."""
        return sum(1 + (PAIR.name in self.varies[dot]) for dot in self.find("dot"))


def access_of(edge: Node) -> Access:
    access: Access = edge.attrs["access"]
    return access


def buffers_of(edges: Iterable[Node]) -> KeysView[Buffer]:
    """A set that keeps their order."""
    return dict.fromkeys(access_of(edge).buffer for edge in edges).keys()


def in_role(dot: Node, role: str) -> Node | None:
    return next((node for node in dot.operands[2:] if node.attrs["role"] == role), None)


def load(access: Access, *at: Node) -> Node:
    return Node("load", at, access.buffer.dtype, attrs={"access": access})


def store(access: Access, value: Node, *at: Node) -> Node:
    return Node("store", (value, *at), value.dtype, attrs={"access": access})


def unpair(value: Node, axis: Axis, part: int) -> Node:
    return Node("unpair", (value,), value.dtype, attrs={"axis": axis, "part": part})


def reduction(kind: str, over: Axes, value: Node) -> Node:
    return Node("reduce", (value,), value.dtype, attrs={"kind": kind, "over": over})


def reindex(node: Node, values: Mapping[str, Size]) -> Node:
    """`node` with other expressions for the axes that it mentions itself."""
    if node.op == "index":
        return replace(node, attrs={"value": sizes.substitute(node.attrs["value"], values)})
    if "access" in node.attrs:
        access = access_of(node)
        index, limits = (
            tuple(sizes.substitute(size, values) for size in old)
            for old in (access.index, access.limits)
        )
        return replace(node, attrs={**node.attrs, "access": Access(access.buffer, index, limits)})
    return node


def free_symbols(body: Sequence[Node], depth: Axes = ()) -> dict[Node, frozenset[str]]:
    """The symbols that each node of a body depends on, less the axes that it has summed away."""
    free: dict[Node, frozenset[str]] = {}
    for node in body:
        names = {name for operand in node.operands for name in free[operand]}
        if "access" in node.attrs:
            names |= sizes.symbols(*access_of(node).index) - {AT.name, DEPTH_AT.name}
        elif node.op == "index":
            names |= sizes.symbols(node.attrs["value"])
        elif node.op == "pair":
            names.add(PAIR.name)
        bound = depth if node.op == "dot" else node.attrs.get("over", ())
        if node.op == "unpair":
            bound = (node.attrs["axis"],)
        free[node] = frozenset(names - {axis.name for axis in bound})
    return free


WARP = 32
MOST_PER_CHUNK = 32
BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128)
"""Of the blocks that a GEMM's epilogue may work on."""


def columns_after(kernel: Kernel, axis: Axis) -> int:
    """Columns for each step along `axis`. An axis that is folded or paired has a fixed number."""
    count = extent_of(kernel.cols[kernel.cols.index(axis) + 1 :])
    assert isinstance(count, int)
    return count


def level(kernel: Kernel, node: Node) -> int:
    """How many neighbouring columns share one value of `node`."""
    count = 1
    for axis in reversed(kernel.cols):
        if axis.name in kernel.varies[node] or not isinstance(axis.extent, int):
            break
        count *= axis.extent
    return count


def block_of(kernel: Kernel, node: Node) -> tuple[int, int] | None:
    """For a reduction within blocks: the columns in a block, and those that share one term."""
    first, last = node.attrs["over"][0], node.attrs["over"][-1]
    if first not in kernel.cols[1:]:
        return None
    before = kernel.cols[kernel.cols.index(first) - 1]
    return columns_after(kernel, before), columns_after(kernel, last)


def row_reductions(kernel: Kernel) -> list[Node]:
    """Those that tie all of a row's columns together."""
    return [node for node in kernel.find("reduce") if node.attrs["over"][:1] == kernel.cols[:1]]


def digits(cols: Axes, chunk: int) -> dict[Axis, int] | None:
    """How far a chunk reaches along each axis, outermost first, if it cuts them evenly.

    It may cut a symbolic axis only if that is the first, whose length a launch then checks.
    """
    found: dict[Axis, int] = {}
    for axis in reversed(cols):
        if chunk == 1:
            break
        if isinstance(axis.extent, int):
            count = math.gcd(axis.extent, chunk)
            if count not in (axis.extent, chunk):
                return None
        elif axis is cols[0]:
            count = chunk
        else:
            return None
        found[axis], chunk = count, chunk // count
    return dict(reversed(found.items())) if chunk == 1 else None


def chunk_sizes(kernel: Kernel) -> list[int]:
    """Those that keep each pair in one thread, and each block in a power of two of lanes."""
    paired = [node.attrs["axis"] for node in kernel.find("unpair")]
    paired += kernel.cols[-1:] if kernel.find("pair") else ()
    least = max((2 * columns_after(kernel, axis) for axis in paired), default=1)
    spans = [span for node in kernel.find("reduce") for span in block_of(kernel, node) or ()]
    return [
        chunk
        for chunk in range(least, MOST_PER_CHUNK + 1)
        if digits(kernel.cols, chunk) is not None
        and all(span <= chunk or WARP % (span // chunk) == 0 for span in spans)
    ]


_UNTYPED: WeakKeyDictionary[ir.Kernel, Kernel] = WeakKeyDictionary()


def untyped(kernel: ir.Kernel) -> Kernel:
    return _UNTYPED[kernel]


def typed(kernel: Kernel) -> ir.Kernel:
    gemm = kernel.skeleton == "gemm"
    made: dict[Node, Any] = {}

    def memory_op(node: Node) -> ir.Value:
        old, attrs = access_of(node), node.attrs
        columns = kernel.span(node) if gemm else None
        access = ir.Access(old.buffer, old.index, () if columns else old.limits, columns)
        if attrs.get("role") == "offsets":
            return ir.Offsets(access)
        if "role" in attrs:
            mn = node.operand.attrs["value"] if node.operands else None
            coding = attrs.get("codes"), attrs.get("swizzled", False)
            return ir.Scales(access, attrs["role"], attrs["block"], AT, DEPTH_AT, mn, *coding)
        positions = node.operands[node.op == "store" :]
        at = ir.Indirect(AT, made[positions[0]]) if positions else None
        if node.op == "load" and "over" in attrs:
            return ir.ReducingLoad(access, attrs["kind"], attrs["over"])
        if node.op == "load":
            return ir.Load(access, indirect=at)
        if "over" in attrs:
            return ir.Fill(access, made[node.operands[0]], attrs["over"], indirect=at)
        return ir.Store(access, made[node.operands[0]], indirect=at)

    def value(node: Node) -> ir.Value:
        operands, attrs = tuple(made[x] for x in node.operands), node.attrs
        match node.op:
            case "load" | "store":
                return memory_op(node)
            case "const":
                return ir.Const(attrs["value"], node.dtype)
            case "index":
                return ir.Index(attrs["value"])
            case "reduce":
                return ir.Reduce(attrs["kind"], attrs["over"], operands[0])
            case "block_reduce":
                return ir.BlockReduce(attrs["kind"], attrs["over"], operands[0])
            case "pair":
                return ir.Pair(PAIR, *operands)
            case "unpair":
                return ir.Unpair(operands[0], attrs["axis"], attrs["part"])
            case "dot":
                roles = {x.attrs["role"]: made[x] for x in node.operands[2:]}
                a, b = (ir.Operand(x, roles.get(r)) for x, r in zip(operands, "ab", strict=False))
                product = ir.Product(a, b, kernel.depth)
                return ir.Dot((product,), node.dtype, roles.get("offsets"), origin=node.origin)
        return ir.Pointwise(node.op, operands, node.dtype, origin=node.origin)

    for node in kernel.body:
        made[node] = value(node)
    stores = tuple(made[store] for store in kernel.stores)
    result: ir.Kernel = ir.RowKernel(stores, kernel.rows, kernel.cols)
    if gemm:
        paired = any(PAIR.name in names for names in kernel.varies.values())
        pair = PAIR if paired else None
        result = ir.GemmKernel(stores, kernel.rows, kernel.cols, kernel.batch, pair, kernel.ends)
    _UNTYPED[result] = kernel
    return result
