"""The Program: an ordered list of kernels and the buffers between them.

A kernel's body is the scalar computation at one point of the kernel's axes. Besides the Graph's
pointwise ops and `const` it has:

    load(access)           one element of a buffer. An operand gives the position along AT. With a
                           `kind` and axes `over`, it is the fold of another GEMM's partials
    index(value)           a size, which may mention axes
    dot(a, b, ...)         the sum of a * b over the kernel's depth. Its operands are all loads
    reduce(x, kind, over)  x folded over some axes
    block_reduce(...)      the same in a GEMM, over trailing axes whose blocks each lie in one tile
    pair(x, y)             x where the axis PAIR is 0, y where it is 1
    unpair(x, axis, part)  x where an axis of two is `part`
    store(x, access)       a second operand gives the position along AT, or is negative to skip

A row kernel's values each vary along a leading run of its columns' axes. So a quantisation block,
a head or a pair is just a trailing run of them, which a reduction may fold.

Ranges of a GEMM's columns may have bodies of their own, as q, k and v do. Limits then keep each
access to its range: see `Kernel.span`.

Further operands of a dot each have a `role`. "a" and "b" multiply that side by scales, one for
each `block` of (rows or columns, depth): AT is the load's operand over the first of those, and
DEPTH_AT is the depth over the second. With "offsets" the batch is GROUP, and each row is only
computed in the group that the offsets give it. A scale with `codes` says which types the bytes of
its side and its own stand for; if it is `swizzled`, DEPTH_AT is its place in that layout.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import Field, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias

from fusewright.ir import sizes
from fusewright.ir.dtypes import FP8, DType
from fusewright.ir.graph import Node, reachable
from fusewright.ir.regions import EVERYWHERE, Extents, Region, evaluate_extents
from fusewright.ir.sizes import Shape, Size

ALIGNMENT = 16
"""Bytes that the pointer and the pitches of a packed access are multiples of."""


@dataclass(frozen=True)
class Axis:
    name: str
    extent: Size

    def __repr__(self) -> str:
        return f"{self.name}:{self.extent}"

    @property
    def symbol(self) -> Size:
        return sizes.symbol(self.name)


Axes: TypeAlias = tuple[Axis, ...]
"""Outermost first. A skeleton walks a group of axes as one flat range."""

PAIR = Axis("p", 2)
"""Tells apart two neighbouring columns that a GEMM moves together."""

AT = Axis("at", 1 << 62)
"""The axis of a gather or a scatter. The body computes the position along it."""

DEPTH_AT = Axis("depth_at", 1 << 62)
"""Counts a GEMM's scales along its depth."""

GROUP = "g"

ROW_TILE, COL_TILE = "tm", "tn"
"""The axes that number the partials of a reduction across a GEMM's tiles."""


def extent_of(axes: Iterable[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)


def position(axes: Axes) -> Size:
    return sizes.ravel([axis.symbol for axis in axes], [axis.extent for axis in axes])


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: Shape
    role: Literal["argument", "scalar", "result", "temporary"]
    major: int = -1
    """The axis whose elements are adjacent."""
    pitches: Shape | None = None
    """The strides of a result that is not dense, or those that an argument must have."""

    @cached_property
    def strides(self) -> Shape:
        """In elements. An argument's are only expected: the real ones are read at each call."""
        if self.pitches is not None:
            return self.pitches
        order = list(range(len(self.shape)))
        if order:
            order.append(order.pop(self.major))
        strides: list[Size] = [0] * len(order)
        pitch: Size = 1
        for axis in reversed(order):
            strides[axis], pitch = pitch, pitch * self.shape[axis]
            if self.role == "temporary" and axis == order[-1] and isinstance(pitch, int):
                pitch = sizes.round_up(pitch, ALIGNMENT // self.dtype.size) if pitch > 1 else pitch
        return tuple(strides)

    @property
    def footprint(self) -> Size:
        """Bytes, with padding."""
        return self.dtype.size * (self.shape[0] * self.strides[0] if self.shape else 1)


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


class Tiling:
    """What other layers know of a GEMM's schedule. The rest of it is its backend's own."""

    tile: tuple[int, int]
    """M and N of the accumulators. Parts share N."""
    reduced_rows: int
    """Rows that one partial of a reduction over rows covers."""
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    """It is a dataclass, whose fields `explain` prints and tuning records store."""


@dataclass(frozen=True)
class GemmSchedule(Tiling):
    """For a backend that has no schedule and no cost model of its own."""

    tile: tuple[int, int]
    cluster: tuple[int, int]
    pingpong: bool
    stages: int
    band: int
    """Tiles are walked across bands of this many clusters, so that a wave shares operands in L2."""
    subtile: int
    """Columns that the epilogue handles at a time."""
    buffers: int
    """Subtiles that each staged load or store has in flight. With 0, none is staged."""
    reduced_rows: int = 64
    swapped: bool = False
    """B takes the MMA's rows, of which there are at least 64, so that a tile can have few of A."""
    split: int = 1
    """Blocks that share the depth of one tile."""
    threaded: str = ""
    """Which of "a" and "b" threads load, because the copy engine would need a padded copy."""


@dataclass(frozen=True)
class RowSchedule:
    threads_per_row: int
    rows_per_block: int
    chunk: int = 1
    """Neighbouring columns that a thread takes together."""
    unroll: int = 1
    """Chunks that a thread has in hand at a time."""
    hold: Literal["registers", "shared", "global"] = "registers"
    """Where the row stays between passes. "global" streams it again."""
    blocks_per_row: int = 1
    """The size of a cluster. Each of its blocks has `threads_per_row` threads on it."""
    transposed: bool = False
    """Neighbouring threads take neighbouring rows, not neighbouring columns."""


Schedule: TypeAlias = Tiling | RowSchedule


@dataclass(frozen=True)
class Packing:
    """What a variant assumes of one access, in return for moving it in bulk.

    Each group of axes has one even stride. That of the first is 1, and the others' are aligned,
    as is the pointer. A load that turns out otherwise passes through a workspace by `copy`.
    Without one, the call goes to the next variant.
    """

    groups: tuple[Axes, ...]
    copy: Kernel | None = None
    alignment: int = ALIGNMENT
    certain: bool = False
    """It is expected, and of a buffer that we allocate."""

    def expected(self, access: Access) -> bool:
        """Whether this holds if the buffer has its expected strides."""
        inner, *outer = (access.stride(group) for group in self.groups)
        start = sizes.substitute(access.offset, {a.name: 0 for g in self.groups for a in g})
        unit = self.alignment // access.buffer.dtype.size
        aligned = all(s is not None and sizes.divide(s, unit) is not None for s in (start, *outer))
        return aligned and (inner == 1 or not self.groups[0])


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel. A launch takes the first whose conditions it meets."""

    schedule: Schedule
    packings: tuple[Packing | None, ...]
    """One for each of the kernel's edges. None accepts any strides."""
    regions: tuple[Region, ...] = EVERYWHERE
    """The sizes that it is meant for. It gives right results at any."""
    cols_multiple: int = 1
    gpu: str | None = None
    """The card that it was tuned on, and is only used on."""

    @property
    def general(self) -> bool:
        """Whether it takes any strides and any width."""
        return self.cols_multiple == 1 and all(not p or p.copy or p.certain for p in self.packings)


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
    variants: tuple[Variant, ...] = ()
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

    @property
    def promotes(self) -> bool:
        """Whether sums leave the tensor cores every stage: for scales, or as FP8 sums are short."""
        dot = self.find("dot")[0]
        return dot.operands[0].dtype in FP8 or any(in_role(dot, role) for role in "ab")

    @property
    def has_plain_scales(self) -> bool:
        """Whether it has block scales of a kind that no MMA applies."""
        scales = [x for role in "ab" if (x := in_role(self.find("dot")[0], role))]
        return bool(scales) and not any("codes" in scale.attrs for scale in scales)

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

    @property
    def extents(self) -> Extents:
        """As sizes, and with the rows of all groups."""
        return Extents(self.height, *map(extent_of, (self.cols, self.depth, self.batch)))

    def extents_at(self, symbols: Mapping[str, int]) -> Extents:
        return evaluate_extents(self.extents, self.group_count, symbols)

    def untuned(self, extents: Extents) -> Variant:
        """The cost model's choice for those sizes, if all is aligned."""
        meant = (v for v in self.variants if any(region.holds(extents) for region in v.regions))
        return next(variant for variant in meant if not variant.gpu)

    def tile_counts(self, schedule: Schedule) -> list[tuple[Axis, Size, int]]:
        """For each of `tiles`, the extent that it divides up and how much one partial covers."""
        if not self.tiles or not isinstance(schedule, Tiling):
            return []
        return [
            (self.tiles[0], self.height, schedule.reduced_rows),
            (self.tiles[1], self.width, schedule.tile[1] // self.parts),
        ]


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    arguments: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    guards: tuple[Size, ...] = ()
    reasons: Mapping[str, str] = field(default_factory=dict)
    """For each buffer that links kernels, why that edge is not fused."""
    slots: Mapping[str, int] = field(default_factory=dict)
    """The part of the workspace that each temporary lives in."""

    @property
    def temporaries(self) -> list[Buffer]:
        written = buffers_of(store for kernel in self.kernels for store in kernel.stores)
        return [buffer for buffer in written if buffer.role == "temporary"]


def argument_buffer(node: Node) -> Buffer:
    """The buffer of one of a Graph's inputs."""
    role: Literal["scalar", "argument"] = "scalar" if node.op == "scalar" else "argument"
    major, pitches = node.attrs.get("major", -1), node.attrs.get("strides")
    return Buffer(node.attrs["name"], node.dtype, node.shape, role, major, pitches)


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
