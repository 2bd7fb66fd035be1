"""The first backend protocol, which other packages' backends are written to.

Such a backend has `declines`, `candidates` and `emit` in place of templates, and gets each kernel
in the untyped form below. It imports these names from `fusewright.ir.program`, which forwards
here. Tuning records are keyed by this form too, so nothing here may change.

A body is made of Graph nodes with no shape. Besides pointwise ops and `const` it has:

    load(access)           An operand gives the position along AT. With a `kind` and axes `over`,
                           it is the total of another GEMM's partials.
    index(value)           A size, which may mention axes.
    dot(a, b, ...)         The sum of a * b over the kernel's depth. Its operands are all loads.
    reduce(x, kind, over)  x reduced over some axes.
    block_reduce(...)      The same in a GEMM, over trailing axes whose blocks lie in one tile.
    pair(x, y)             x where the axis PAIR is 0, and y where it is 1.
    unpair(x, axis, part)  x where an axis of two is `part`.
    store(x, access)       A second operand gives the position along AT, or is negative to skip.
                           With axes `over`, it runs over those once a launch.

Further operands of a dot each have a `role`. "a" and "b" multiply that side by scales, one for
each `block` of (rows or columns, depth): AT is the load's operand over the first of those, and
DEPTH_AT is the depth over the second. With "offsets" the batch is GROUP. The `limits` of an access
are its mask, and the bounds of its segment.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, KeysView, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from fusewright.backends import row_schedule, tiles
from fusewright.backends.costs.gemm import GemmModel
from fusewright.backends.costs.rows import RowModel
from fusewright.backends.rows import RowTemplate
from fusewright.ir import kernels as ir
from fusewright.ir import sizes
from fusewright.ir.backend import Backend, CostModel, Template, Templates
from fusewright.ir.dtypes import I64
from fusewright.ir.graph import Node, reachable
from fusewright.ir.kernels import ALIGNMENT, Axes, Axis, Buffer, extent_of
from fusewright.ir.kernels import position as position
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import Shape, Size
from fusewright.ir.target import Target

PAIR = Axis("p", 2)
AT, DEPTH_AT = Axis("at", ir.UNBOUNDED), Axis("depth_at", ir.UNBOUNDED)
GROUP, ROW_TILE, COL_TILE = "g", "tm", "tn"


@dataclass(frozen=True)
class GemmSchedule:
    tile: tuple[int, int]
    cluster: tuple[int, int]
    pingpong: bool
    stages: int
    band: int
    subtile: int
    buffers: int
    reduced_rows: int = 64
    swapped: bool = False
    split: int = 1
    threaded: str = ""


@dataclass(frozen=True)
class RowSchedule:
    threads_per_row: int
    rows_per_block: int
    chunk: int = 1
    unroll: int = 1
    hold: Literal["registers", "shared", "global"] = "registers"
    blocks_per_row: int = 1
    transposed: bool = False


Schedule: TypeAlias = GemmSchedule | RowSchedule
Packing = ir.Layout


@dataclass(frozen=True)
class Variant:
    schedule: Schedule
    packings: tuple[Packing | None, ...]
    max_rows: int | None = None
    cols_multiple: int = 1
    min_rows: int = 0
    gpu: str | None = None

    @property
    def general(self) -> bool:
        return ir.Variant(self.schedule, self.packings, n_multiple=self.cols_multiple).general


@dataclass(frozen=True, repr=False)
class Access(ir.Access):
    @property
    def limits(self) -> tuple[Size, ...]:
        return self.mask


def access_of(edge: Node) -> Access:
    access: Access = edge.attrs["access"]
    return access


def buffers_of(edges: Iterable[Node]) -> KeysView[Buffer]:
    return dict.fromkeys(access_of(edge).buffer for edge in edges).keys()


def in_role(dot: Node, role: str) -> Node | None:
    return next((node for node in dot.operands[2:] if node.attrs["role"] == role), None)


class Kernel:
    """A view of a typed kernel. Its edges are that kernel's accesses, in the same order."""

    def __init__(self, typed: ir.Kernel) -> None:
        self.typed, self.skeleton = typed, typed.skeleton
        self._gemm = gemm = typed if isinstance(typed, ir.GemmKernel) else None
        self._renamed = self._fixed_axes()
        self._values = {old.name: new.symbol for old, new in self._renamed.items() if old != new}
        self._indices: dict[Size, Node] = {}
        self._nodes: dict[ir.Value, Node] = {}
        for value in typed.body:
            self._nodes[value] = self._node(value)
        self._ops = {self._nodes[op]: op for op in typed.accesses}

        groups = {name: self._axes(axes) for name, axes in typed.domain.items()}
        self.rows, self.cols = (groups[name] for name in ("mn" if gemm else ("rows", "cols")))
        self.batch, self.depth, self.tiles = (groups.get(n, ()) for n in ("batch", "k", "tiles"))
        self.ends = gemm.unpadded if gemm else None
        self.height, self.width = self.ends or (extent_of(self.rows), extent_of(self.cols))
        self.stores = tuple(self._nodes[store] for store in typed.stores)
        self.body, self.edges = reachable(self.stores), list(self._ops)
        self.axes = tuple(dict.fromkeys((*self._axes(typed.axes), PAIR, AT, DEPTH_AT)))
        self.symbols = list(typed.signature.symbols)
        self.group_count, self.parts = typed.group_count, typed.parts if gemm else 0
        self.seams = gemm.boundaries if gemm else []
        self.promotes = gemm is not None and tiles.promotes(gemm)
        self.has_plain_scales = gemm is not None and tiles.has_plain_scales(gemm)

    def _fixed_axes(self) -> dict[Axis, Axis]:
        """The axes whose meaning this form gives by their names."""
        fixed = {op.indirect.axis: AT for op in self.typed.accesses if op.indirect}
        fixed |= {pair.axis: PAIR for pair in self.typed.find(ir.Pair)}
        for scales in self.typed.find(ir.Scales):
            fixed |= {scales.mn_block: AT, scales.k_block: DEPTH_AT}
        if gemm := self._gemm:
            fixed |= dict.fromkeys(gemm.pair_axes, PAIR)
            names = [*zip(gemm.partial_axes, (ROW_TILE, COL_TILE), strict=False)]
            names += [(axis, GROUP) for axis in gemm.implicit_axes]
            fixed |= {axis: Axis(name, axis.extent) for axis, name in names}
        return fixed

    def _axes(self, axes: Axes) -> Axes:
        return tuple(self._renamed.get(axis, axis) for axis in axes)

    def _size(self, size: Size) -> Size:
        return sizes.substitute(size, self._values) if self._values else size

    def _index(self, size: Size) -> Node:
        node = Node("index", (), I64, attrs={"value": self._size(size)})
        return self._indices.setdefault(size, node)

    def _node(self, value: ir.Value) -> Node:
        """The order of the attributes is part of `form`."""
        operands = tuple(self._nodes[operand] for operand in value.operands)
        attrs: dict[str, Any] = {}
        if isinstance(value, ir.MemoryOp):
            index, limits = value.access.index, self.typed.mask(value)
            moved = (tuple(map(self._size, each)) for each in (index, limits))
            attrs["access"] = Access(value.buffer, next(moved), next(moved))
        match value:
            case ir.Index():
                return self._index(value.value)
            case ir.Const():
                attrs["value"] = value.value
            case ir.Reduction() | ir.ReducingLoad():
                attrs |= {"kind": value.kind, "over": self._axes(value.over)}
            case ir.Fill():
                attrs["over"] = value.over
            case ir.Unpair():
                attrs |= {"axis": self._axes((value.axis,))[0], "part": value.part}
            case ir.Offsets():
                attrs["role"] = "offsets"
            case ir.Scales():
                operands = () if value.mn is None else (self._index(value.mn),)
                coding = {"codes": value.codes, "swizzled": value.swizzled}
                attrs |= {"block": value.block, **{k: v for k, v in coding.items() if v}}
                attrs["role"] = value.side
        return Node(value.op, operands, value.dtype, (), attrs, value.origin)

    def find(self, op: str) -> list[Node]:
        return [node for node in self.body if node.op == op]

    @cached_property
    def operands(self) -> dict[Node, Axes]:
        own = self._gemm.operand_axes if self._gemm else {}
        return {self._nodes[body]: self._axes(mn) for body, (mn, _) in own.items()}

    @property
    def sides(self) -> dict[str, list[Node]]:
        dots = self.find("dot")
        return {"a": [dots[0].operands[0]], "b": [dot.operands[1] for dot in dots]}

    @cached_property
    def mainloop_loads(self) -> set[Node]:
        return {node for dot in self.find("dot") for node in dot.operands}

    @cached_property
    def offsets(self) -> Node | None:
        return next((in_role(dot, "offsets") for dot in self.find("dot")), None)

    @cached_property
    def varies(self) -> dict[Node, frozenset[str]]:
        names = {old.name: new.name for old, new in self._renamed.items()}
        found = {node: self.typed.varies[value] for value, node in self._nodes.items()}
        axes = ir.names_of(self.typed.axes)
        found |= {node: axes & sizes.symbols(size) for size, node in self._indices.items()}
        return {node: frozenset(names.get(n, n) for n in used) for node, used in found.items()}

    def span(self, edge: Node) -> range | None:
        return self._ops[edge].access.columns

    def strided(self, edge: Node) -> Axes:
        return self._axes(self.typed.strided(self._ops[edge]))

    def copied_extents(self, edge: Node) -> Shape:
        return self.typed.copied_extents(self._ops[edge])

    def for_whole_launch(self, store: Node) -> bool:
        op = self._ops[store]
        return isinstance(op, ir.Store) and self.typed.once_per_launch(op)

    def tile_counts(self, schedule: Schedule) -> list[tuple[Axis, Size, int]]:
        counts = zip(self.tiles, self.typed.counts(ir.Variant(schedule, ())), strict=True)
        return [(axis, count.extent, count.grain) for axis, count in counts]

    def released_variant(self, variant: ir.Variant) -> Variant:
        def moved(layout: ir.Layout) -> Packing:
            return replace(layout, groups=tuple(map(self._axes, layout.groups)))

        packings = tuple(layout and moved(layout) for layout in variant.layouts)
        schedule: Any = variant.schedule
        return Variant(schedule, packings, cols_multiple=variant.n_multiple, gpu=variant.gpu)

    def typed_variant(self, variant: Variant) -> ir.Variant:
        def moved(op: ir.MemoryOp, packing: Packing) -> ir.Layout:
            axes = (*self.typed.axes, *op.computed_axes)
            own = dict(zip(self._axes(axes), axes, strict=True))
            groups = tuple(tuple(own.get(a, a) for a in group) for group in packing.groups)
            return replace(packing, groups=groups)

        pairs = zip(self.typed.accesses, variant.packings, strict=True)
        layouts = tuple(packing and moved(op, packing) for op, packing in pairs)
        return ir.Variant(variant.schedule, layouts, n_multiple=variant.cols_multiple)


def typed(kernel: Any, variant: Any) -> tuple[ir.Kernel, ir.Variant]:
    """A kernel and a variant of either protocol, in their typed forms."""
    if isinstance(kernel, Kernel):
        return kernel.typed, kernel.typed_variant(variant)
    return kernel, variant


@functools.lru_cache(maxsize=1024)
def _view(kernel: ir.Kernel) -> Kernel:
    """A backend may tell kernels apart by their identity, so each has one view."""
    return Kernel(kernel)


class _Adapter(Template[Any]):
    def __init__(self, backend: Any, kernel: ir.Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.backend = backend

    def candidates(self) -> Sequence[ir.Variant]:
        view = _view(self.kernel)
        return list(map(view.typed_variant, self.backend.candidates(view, self.target)))

    def emit(self, variant: ir.Variant) -> str:
        view = _view(self.kernel)
        source: str = self.backend.emit(view, view.released_variant(variant), self.target)
        return source

    def constants(self) -> dict[str, int]:
        if not hasattr(self.backend, "constants"):
            return {}
        return dict(self.backend.constants(_view(self.kernel), self.target))


class _RowModel(RowModel):
    def order_of_sums(self, variant: ir.Variant) -> Hashable:
        return variant

    def cycles(self, variant: ir.Variant, at: Extents) -> Any:
        schedule = row_schedule.RowSchedule(*astuple(variant.schedule))
        return super().cycles(replace(variant, schedule=schedule), at)


class _RowAdapter(_Adapter, RowTemplate):
    def splits(self) -> Sequence[int]:
        return ()

    def cost_model(self) -> CostModel:
        return _RowModel(self.kernel, self.target)


class _GemmAdapter(_Adapter):
    def declines(self) -> str | None:
        kernel = self.kernel
        unknown = tiles.declines_sum_of_products(kernel) or tiles.declines_segmented_b(kernel)
        objection: str | None = unknown or self.backend.declines(Kernel(kernel))
        return objection

    def cost_model(self) -> CostModel:
        return GemmModel(self.kernel, self.target)


def templates_of(backend: Backend, target: Target) -> Templates:
    """The backend's own templates, or adapters if it is written to the first protocol."""
    if hasattr(backend, "templates"):
        return backend.templates(target)
    return {
        ir.RowKernel: functools.partial(_RowAdapter, backend),
        ir.GemmKernel: functools.partial(_GemmAdapter, backend),
    }


def form(typed: ir.Kernel) -> Hashable:
    """What tuning records are filed under, as its `repr`. It leaves out which buffers are used."""
    kernel = Kernel(typed)
    number = {node: place for place, node in enumerate(kernel.body)}

    def anonymous(node: Node) -> Hashable:
        attrs = dict(node.attrs)
        if access := attrs.get("access"):
            # Where an access starts only matters for its alignment.
            buffer, start = access.buffer, sizes.constant_term(access.offset)
            moves = tuple(index - sizes.constant_term(index) for index in access.index)
            layout = buffer.role, buffer.shape[-1:], buffer.strides, start % ALIGNMENT
            attrs["access"] = moves, access.limits, layout
        return node.op, node.dtype, *map(number.get, node.operands), *attrs.items()

    groups = kernel.batch, kernel.rows, kernel.cols, kernel.depth, kernel.ends
    # This form has no way to say where one product's K ends and the next one's starts.
    more = [product.k for dot in typed.find(ir.Dot)[:1] for product in dot.products[1:]]
    return kernel.skeleton, groups, *map(anonymous, kernel.body), *more
