"""Views into index maps: ask a value for its element at a symbolic index, down to memory.

Indices stay affine. Where a reshape would need a division, the axis is factored; where a
concatenation would need a branch, the axis is split and each range becomes a piece of its own.
An axis that does not factor evenly, as with a short last block, is rounded up and overshoots.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, F32, I64
from fusewright.ir.graph import Node, elements_of, merges_axes, postorder, rebuild, reshape_groups
from fusewright.ir.ops import POINTWISE, identity
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.partition import matmuls
from fusewright.passes.partition.homes import Cut
from fusewright.passes.partition.ranges import Renaming, bounds, steps
from fusewright.passes.partition.untyped import (
    AT,
    DEPTH_AT,
    GROUP,
    Access,
    Axes,
    Axis,
    Buffer,
    access_of,
    argument_buffer,
    extent_of,
    load,
    position,
    reduction,
    reindex,
    store,
)

Element: TypeAlias = tuple[Node, Shape]
"""A value of the graph at an index."""

_Refinements: TypeAlias = Mapping[str, tuple[Size, Axes]]
"""For an axis, where it starts and the axes that count on from there."""


@dataclass(frozen=True)
class Root:
    """A value to compute, and the buffer or the view of an input that receives it."""

    value: Node
    place: Buffer | Node
    gemm: int | None
    memory: Callable[[Node], Buffer | None]
    """Where a value is, if it is to be read and not computed."""
    heads: Container[Node] = ()
    """The reductions that an epilogue may use as it goes."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A box of a root's elements and the scalar code for one of them."""

    root: Root
    store: Node
    axes: Axes
    loops: Mapping[Element, Axes]
    """Each reduction that the code uses, with the axes that it runs over."""
    products: tuple[Element, ...]
    """Each matmul element that the code uses."""
    gathers: tuple[Node, ...]
    depth: Axes
    overshoots: bool
    """Whether some of its loads may fall outside their buffers."""

    @property
    def heads(self) -> dict[Element, Axes]:
        return {
            element: loop for element, loop in self.loops.items() if element[0] in self.root.heads
        }


def within(limits: Iterable[Size], value: Node, otherwise: float) -> Node:
    """`value` where no limit is negative."""
    zero = Node("const", (), I64, attrs={"value": 0})
    fill = Node("const", (), value.dtype, attrs={"value": otherwise})
    for limit in limits:
        inside = Node("le", (zero, Node("index", (), I64, attrs={"value": limit})), BOOL)
        value = Node("select", (inside, value, fill), value.dtype)
    return value


def renamed(value: Node, renaming: Renaming) -> Node:
    """A body over new axes."""
    values = {name: position(axes) for name, axes in renaming.items()}

    def rule(node: Node) -> Node:
        if node.op == "unpair":
            (axis,) = renaming.get(node.attrs["axis"].name, (node.attrs["axis"],))
            return replace(node, attrs={**node.attrs, "axis": axis})
        if node.op not in ("reduce", "block_reduce"):
            return reindex(node, values)
        over = tuple(new for old in node.attrs["over"] for new in renaming.get(old.name, (old,)))
        return replace(node, attrs={**node.attrs, "over": over})

    return rebuild([value], rule)[0]


class _Refine(Exception):
    """Start again, once for each of these readings of `axis`."""

    def __init__(self, axis: Axis, *readings: tuple[Size, Axes]) -> None:
        super().__init__()
        self.readings = [{axis.name: reading} for reading in readings]


def _split(axis: Axis, lengths: list[Size]) -> _Refine:
    ranges = [
        (sizes.total(lengths[:i]), (Axis(axis.name + "s", n),)) for i, n in enumerate(lengths)
    ]
    return _Refine(axis, *ranges)


def _stretched(index: Shape, shape: Shape) -> Shape:
    """`index` as seen by an operand of this shape that is broadcast against it."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(trailing, shape, strict=True))


def _access(buffer: Buffer, shape: Shape, index: Shape) -> Access:
    return Access(buffer, index if buffer.shape == shape else (sizes.ravel(index, shape),))


class _Reader:
    """One attempt to turn a root, or one pair of a scatter's operands, into one piece."""

    def __init__(self, root: Root, refinements: _Refinements, pair: int) -> None:
        self.root = root
        self.pair = pair
        self.limits: dict[Size, None] = {}
        self.overshoots = False
        self.refinements = refinements
        self.known: dict[Axis, None] = {}
        self.free: Axes = ()
        self.depth: Axes = ()
        self.loops: dict[Element, Axes] = {}
        self.numbers: dict[Hashable, int] = {}
        self.needs: dict[Element, list[Element]] = {}

    def open(self, axis: Axis) -> tuple[Size, Axes]:
        """An index that runs over `axis`, and the axes that it is made of."""
        if axis.extent == 1:
            return 0, ()
        if axis.name not in self.refinements:
            self.known[axis] = None
            return axis.symbol, (axis,)
        start, digits = self.refinements[axis.name]
        index, axes = self.open_all(digits)
        at = start + sizes.ravel(index, [digit.extent for digit in digits])
        if len(digits) > 1 and extent_of(digits) != axis.extent:
            self.limits[axis.extent - 1 - at], self.overshoots = None, True
        return at, axes

    def limits_on(self, axes: Axes) -> tuple[Size, ...]:
        names = {axis.name for axis in axes}
        return tuple(limit for limit in self.limits if sizes.symbols(limit) & names)

    def open_all(self, axes: Axes) -> tuple[Shape, Axes]:
        opened = [self.open(axis) for axis in axes]
        return tuple(i for i, _ in opened), tuple(axis for _, made in opened for axis in made)

    def open_axis(self, name: str, extent: Size) -> Size:
        """One that the kernel does not loop over, and which therefore cannot be refined."""
        self.known = {axis: None for axis in self.known if axis.name != name}
        self.known[Axis(name, extent)] = None
        return sizes.symbol(name)

    def open_at(self, table: Node) -> Size:
        return self.open_axis(AT.name, table.shape[0])

    def divmod(self, view: Node, index: Size, size: Size) -> tuple[Size, Size]:
        known = tuple(self.known)
        start = bounds(index, known)[0]
        if isinstance(start, int) and isinstance(size, int):
            high: Size = start // size
        else:
            high = sizes.divide(start, size) or 0
        for axis, step in steps(index, known).items():
            if (quotient := sizes.divide(step, size)) is not None:
                high = high + axis.symbol * quotient
            elif (inner := sizes.divide(size, step)) is not None and inner != axis.extent:
                outer = sizes.divide(axis.extent, inner)
                may_overshoot = self.root.gemm is None and sizes.divide(start, size) is not None
                if outer is None and may_overshoot and isinstance(inner, int):
                    short = sizes.at_most(axis.extent, inner)
                    outer = None if short else sizes.blocks(axis.extent, inner)
                if outer is not None and axis.name not in (AT.name, DEPTH_AT.name, GROUP):
                    digits = Axis(axis.name + "h", outer), Axis(axis.name + "l", inner)
                    raise _Refine(axis, (0, digits))
        low = index - high * size
        if not sizes.at_most(bounds(low, known)[1] + 1, size):
            raise Cut("its user walks this reshape across the seams of the joined axes", view)
        return high, low

    def through_reshape(self, node: Node, index: Shape) -> Shape:
        shape = node.operand.shape
        source: list[Size] = [0] * len(shape)
        for ours, theirs in reshape_groups(shape, node.shape):
            flat = sizes.ravel([index[a] for a in theirs], [node.shape[a] for a in theirs])
            for axis in reversed(ours[1:]):
                flat, source[axis] = self.divmod(node, flat, shape[axis])
            source[ours[0]] = flat
        return tuple(source)

    def through_concat(self, node: Node, index: Shape) -> Element:
        axis = node.attrs["axis"]
        lengths = [part.shape[axis] for part in node.operands]
        ends = [sizes.total(lengths[: i + 1]) for i in range(len(lengths))]
        first, last = bounds(index[axis], tuple(self.known))
        for part, length, end in zip(node.operands, lengths, ends, strict=True):
            inside = sizes.at_most(last + 1, end) or end == node.shape[axis]
            if sizes.at_most(end - length, first) and inside:
                return part, (*index[:axis], index[axis] - (end - length), *index[axis + 1 :])
        mover, step = next(iter(steps(index[axis], self.known).items()), (None, 0))
        if mover is not None and mover in self.free:
            if index[axis] == mover.symbol and mover.extent == node.shape[axis]:
                raise _split(mover, lengths)
            if not sizes.symbols(first, last, *ends):
                start, count = sizes.estimate(first), sizes.estimate(mover.extent)
                seam = min(end for end in map(sizes.estimate, ends) if end > start)
                before = min(sizes.ceil_div(seam - start, sizes.estimate(step)), count - 1)
                raise _split(mover, [before, count - before])
        raise Cut("its user runs over several parts of this concatenation", node)

    def through_scaled(self, node: Node, index: Shape) -> list[Element]:
        (x, scales), at = node.operands, list(index)
        for axis, length in zip((-2, -1), node.attrs["block"], strict=True):
            if scales.shape[axis] != 1 and length != 1:
                at[axis] = self.divmod(x, index[axis], length)[0]
        return [(x, index), (scales, _stretched(tuple(at), scales.shape))]

    def through_strides(self, place: Node, index: Shape) -> Access:
        buffer = argument_buffer(place.operand)
        moves = (i * stride for i, stride in zip(index, place.attrs["strides"], strict=True))
        unravelled = sizes.unravel(place.attrs["offset"] + sizes.total(moves), buffer.strides)
        assert unravelled is not None
        return Access(buffer, unravelled)

    def is_group(self, node: Node) -> bool:
        """In an epilogue, the group of a row is taken to be the tile's. `piece` checks that."""
        in_epilogue = self.root.gemm is not None and not self.root.memory(node)
        return node.op == "group_of_row" and in_epilogue

    def open_group(self, offsets: Node) -> Size:
        return self.open_axis(GROUP, offsets.shape[0] - 1)

    def through_matmul(self, node: Node, index: Shape) -> list[Element]:
        """Both operands' elements, then any scales, then any offsets."""
        a, b, *offsets = node.operands
        k, self.depth = self.open(Axis("d", a.shape[-1]))
        group = tuple(map(self.open_group, offsets))
        spans = (*index[:-1], k), (*index[:-2], *group, k, index[-1])
        needed = [(elements_of(x), i) for x, i in zip((a, b), spans, strict=True)]
        for x, i, order in zip((a, b), spans, (1, -1), strict=True):
            if elements_of(x) is not x:
                blocks = [self.open_axis(axis.name, axis.extent) for axis in (AT, DEPTH_AT)]
                needed.append((x.operands[1], (*i[:-2], *blocks[::order])))
        needed += [(x, group) for x in offsets]
        return [(x, _stretched(i, x.shape)) for x, i in needed]

    def operands(self, node: Node, index: Shape) -> list[Element]:
        if self.root.memory(node) or not node.operands:
            return []
        if node.op in POINTWISE or node.op == "broadcast":
            return [(x, _stretched(index, x.shape)) for x in node.operands]
        if node.op == "concat":
            return [self.through_concat(node, index)]
        if node.op == "scaled":
            return self.through_scaled(node, index)
        if self.is_group(node):
            return []
        if node.op == "group_of_row":
            if node is not self.root.value:
                raise Cut("only a grouped GEMM knows a row's group without a search", node)
            return [(matmuls.group_by_counting(node), index)]
        x = node.operands[0]
        if node.op == "gather" and self.is_group(rows := node.operands[1]):
            return [(x, (self.open_group(rows.operand), *index[1:])), (rows, index[:1])]
        if node.op in ("pad", "scatter") and self.root.gemm is not None:
            raise Cut(f"an epilogue cannot {node.op}", node)
        if node.op in ("pad", "strided"):
            return [(x, index)]
        if node.op == "gather":
            rank = len(node.operands[1].shape)
            return [(x, (self.open_at(x), *index[rank:])), (node.operands[1], index[:rank])]
        if node.op == "matmul":
            return self.through_matmul(node, index)
        if node.op == "reshape":
            return [(x, self.through_reshape(node, index))]
        if node.op == "permute":
            return [(x, tuple(index[node.attrs["order"].index(a)] for a in range(len(index))))]
        if node.op == "slice":
            spec = zip(index, node.attrs["starts"], node.attrs["steps"], strict=True)
            return [(x, tuple(start + step * i for i, start, step in spec))]
        if (
            self.root.gemm is not None
            and node is not self.root.value
            and node not in self.root.heads
        ):
            raise Cut(
                "an epilogue cannot run a reduction over another tensor", node, readers="gemms"
            )
        # Like reductions share their loop, or each in a chain would read all before it again.
        number = self.numbers.setdefault((index, x.shape, node.attrs["axes"]), len(self.numbers))
        folded = tuple(Axis(f"r{number}_{a}", x.shape[a]) for a in node.attrs["axes"])
        inner, self.loops[node, index] = self.open_all(folded)
        kept, lost = iter(index), iter(inner)
        return [
            (x, tuple(next(lost if a in node.attrs["axes"] else kept) for a in range(len(x.shape))))
        ]

    def scalar(self, node: Node, index: Shape, operands: list[Node]) -> Node:
        if buffer := self.root.memory(node):
            return load(_access(buffer, node.shape, index))
        if node.op in ("iota", "size"):
            return Node(
                "index", (), I64, attrs={"value": node.attrs["value"] if not index else index[0]}
            )
        if node.op == "matmul":
            return matmuls.dot(node, index, operands)
        if node.op == "scaled":
            product = Node("mul", (Node("cast", (operands[0],), F32), operands[1]), F32)
            return Node("cast", (product,), node.dtype)
        if self.is_group(node):
            return Node("index", (), I64, attrs={"value": sizes.symbol(GROUP)})
        if node.op == "reduce" and self.loops[node, index]:
            kind, over = node.attrs["kind"], self.loops[node, index]
            term = within(self.limits_on(over), operands[0], identity(kind, node.dtype))
            return reduction(kind, over, term)
        if node.op == "gather" and not self.is_group(node.operands[1]):
            return load(access_of(operands[0]), operands[1])
        if node.op == "pad":
            ends = zip(index, node.operand.shape, node.shape, strict=True)
            limits = [size - 1 - i for i, size, padded in ends if size != padded]
            self.overshoots = True
            return within(
                limits, operands[0], False if node.dtype == BOOL else identity("sum", node.dtype)
            )
        if node.op in POINTWISE or node.op == "const":
            return replace(node, operands=tuple(operands), shape=())
        return operands[0]

    def read(self, node: Node, index: Shape) -> Node:
        def needs(element: Element) -> list[Element]:
            return self.needs.setdefault(element, self.operands(*element))

        values: dict[Element, Node] = {}
        for element in postorder([(node, index)], needs):
            values[element] = self.scalar(*element, [values[e] for e in self.needs[element]])
        return values[node, index]

    def piece(self) -> Piece | None:
        value, place = self.root.value, self.root.place
        flat = isinstance(place, Buffer) and len(place.shape) == 1
        if flat and merges_axes(value) and not self.root.memory(value):
            # Reading through joined axes can fail. Writing through them to a flat buffer cannot.
            value = value.operand
        positions: list[Node] = []
        if value.op == "scatter" and not self.root.memory(value):
            *positions, value = value.operands[2 * self.pair : 2 * self.pair + 2]
        index, self.free = self.open_all(tuple(Axis(f"i{a}", n) for a, n in enumerate(value.shape)))
        if any(axis.extent == 0 for axis in self.free):
            return None
        target, shape, at = index, value.shape, []
        for rows in positions:
            rank, shape = len(rows.shape), self.root.value.shape
            at.append(self.read(rows, index[:rank]))
            target = (self.open_at(self.root.value), *index[rank:])
        if isinstance(place, Buffer):
            access = _access(place, shape, target)
        elif place.op == "as_strided":
            access = self.through_strides(place, target)
        else:
            access = access_of(self.read(place, target))
        code = store(
            replace(access, limits=self.limits_on(self.free)), self.read(value, index), *at
        )
        computed = [element for element in self.needs if not self.root.memory(element[0])]
        products = tuple(element for element in computed if element[0].op == "matmul")
        gathers = tuple(
            x for x, _ in computed if x.op == "gather" and not self.is_group(x.operands[1])
        )
        own = {(matmul.operands[2:], i[-2:-1]) for matmul, i in products}
        for node, row in self.needs:
            if self.is_group(node) and own != {(node.operands, row)}:
                raise Cut("these are not the groups of the rows of this GEMM", node)
        return Piece(
            self.root, code, self.free, self.loops, products, gathers, self.depth, self.overshoots
        )


def pieces_of(root: Root) -> list[Piece]:
    pieces: list[Piece] = []
    scatters = root.value.op == "scatter" and not root.memory(root.value)
    pairs = range(len(root.value.operands) // 2 if scatters else 1)
    pending: list[tuple[int, _Refinements]] = [(pair, {}) for pair in reversed(pairs)]
    while pending:
        pair, refinements = pending.pop()
        try:
            if piece := _Reader(root, refinements, pair).piece():
                pieces.append(piece)
        except _Refine as refine:
            pending += [(pair, {**refinements, **new}) for new in reversed(refine.readings)]
    return pieces
