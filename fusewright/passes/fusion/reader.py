"""Index propagation: ask a value for its element at a symbolic index, all the way down to memory.

Indices stay affine. Where a reshape would need a division, an axis is factored. Where a
concatenation would need a branch, an axis is split, and each range becomes a statement of its own.
An axis that does not factor evenly, as with a short last block, is rounded up and overshoots.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, F32, I64
from fusewright.ir.graph import Node, merges_axes, reshape_groups
from fusewright.ir.kernels import (
    UNBOUNDED,
    Access,
    Axes,
    Axis,
    Buffer,
    Const,
    Index,
    Indirect,
    Load,
    Pointwise,
    Reduce,
    Store,
    Value,
)
from fusewright.ir.ops import POINTWISE, VIEWS, identity
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.axes import AxisPool, Refine, Refinements, Role
from fusewright.passes.fusion.indices import bounds, steps
from fusewright.passes.fusion.memory import Memory, Readers, Refusal
from fusewright.passes.fusion.statements import Masked, Output, Statement

Element: TypeAlias = tuple[Node, Shape]
"""A value of the graph at an index."""

INDIRECT = Axis("at", UNBOUNDED)


class Step(NamedTuple):
    """How to make an element: from which other elements, and by what code."""

    needs: Sequence[Element]
    make: Callable[..., Value] = lambda value: value


@dataclass(frozen=True)
class Loop:
    """What decides where a reduction can go in a row kernel. Like reductions have equal loops."""

    over: Axes
    free: frozenset[str]
    """The symbols that choose among its results."""
    along_last_axis: bool
    over_a_vector: bool
    node: Node = field(compare=False)


class _Box(NamedTuple):
    """A part of an output that one value fills."""

    value: Node
    starts: Shape = ()
    rows: Node | None = None
    """For a scatter, the positions of the value's rows."""


def broadcast_index(index: Shape, shape: Shape) -> Shape:
    """`index` as seen by an operand of this shape that is broadcast against it."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(trailing, shape, strict=True))


def _access(buffer: Buffer, shape: Shape, index: Shape) -> Access:
    return Access(buffer, index if buffer.shape == shape else (sizes.ravel(index, shape),))


def _groups_by_counting(group: Node) -> Node:
    """`group_of_row` in terms of other primitives."""
    offsets, (rows,) = group.operand, group.shape
    count = offsets.shape[0] - 2
    inner = Node("slice", (offsets,), offsets.dtype, (count,), {"starts": (1,), "steps": (1,)})
    row = Node("reshape", (Node("iota", (), I64, (rows,)),), I64, (rows, 1))
    passed = Node("le", (Node("cast", (inner,), I64, (count,)), row), BOOL, (rows, count))
    terms = Node("cast", (passed,), I64, passed.shape)
    return Node("reduce", (terms,), I64, (rows,), {"kind": "sum", "axes": (1,)})


def store_refused(readers: Iterable[Reader], memory: Memory, *, likeliest: bool = False) -> None:
    """Store the values that `readers` could not read.

    A concatenation splits axes, which can make a reshape unreadable. With `likeliest`, reshapes are
    spared if any concatenation is stored, and the code must then be read again.
    """
    refused = {node: why for reader in readers for node, why in reader.refusals.items()}
    concats = [node for node in refused if node.op == "concat"] if likeliest else []
    for node in concats or refused:
        memory.store(node, refused[node])


class Reader:
    """Turns outputs into statements, which share the code for the elements that they share.

    A value that cannot be read at some index is loaded instead, and reading goes on.
    """

    def __init__(self, memory: Memory, pool: AxisPool, loads: Callable[[Node], bool]) -> None:
        self.memory, self.pool = memory, pool
        self.loads = loads
        """Whether a value is loaded here, and not computed."""
        self.refusals: dict[Node, str] = {}
        """The values that the code loads because they could not be read, with the reason."""
        self.loops: dict[Value, Loop] = {}
        self._values: dict[Element, Value] = {}
        self._blocked: dict[Element, Refine] = {}
        self._ends: dict[Node, list[Size]] = {}
        self.refinements: Refinements = {}
        """The refinements of the statement that is being read."""

    # Statements

    def statements(self, output: Output) -> Iterator[Statement]:
        """Raises a `Refusal` if the output's own op cannot be computed from its operands' code."""
        value, place = output
        must_compute = self.memory.buffers.get(value) == place
        if must_compute and merges_axes(value):
            # Reading through joined axes can fail. Writing through them to a flat buffer cannot.
            value, must_compute = value.operand, False
        computes = must_compute or not self.loads(value)
        for box in self._boxes(value) if computes else [_Box(value)]:
            pending: list[Refinements] = [{}]
            while pending:
                self.refinements = pending.pop()
                try:
                    yield from self._statement(output, value, box, must_compute)
                except Refine as refine:
                    pending += [{**self.refinements, **new} for new in reversed(refine.readings)]

    def _boxes(self, value: Node) -> list[_Box]:
        if value.op == "scatter":
            pairs = zip(value.operands[::2], value.operands[1::2], strict=True)
            return [_Box(rows, rows=positions) for positions, rows in pairs]
        if value.op != "concat" or self.selects(value):
            return [_Box(value)]
        along = [axis == value.attrs["axis"] for axis in range(len(value.shape))]
        return [
            _Box(part, tuple(start if moves else 0 for moves in along))
            for part, start in zip(value.operands, [0, *self.ends(value)], strict=False)
        ]

    def _statement(
        self, output: Output, whole: Node, box: _Box, must_compute: bool
    ) -> Iterator[Statement]:
        free = [self.pool.axis(f"i{a}", n, Role.FREE) for a, n in enumerate(box.value.shape)]
        index, axes, mask = self.pool.open(free, self.refinements)
        if any(axis.extent == 0 for axis in axes):
            return
        target, indirect = index, None
        if box.starts:
            target = tuple(start + i for start, i in zip(box.starts, index, strict=True))
        if box.rows:
            rank = len(box.rows.shape)
            indirect = Indirect(INDIRECT, self.read(box.rows, index[:rank]))
            target = (INDIRECT.symbol, *index[rank:])
        if must_compute and box.value is whole:
            needs, make = self.compute(whole, index, is_output=True)
            value = make(*itertools.starmap(self.read, needs))
        else:
            value = self.read(box.value, index)
        access = replace(self._destination(output.place, whole.shape, target), mask=mask)
        yield Statement(output, Store(access, value, indirect=indirect), axes)

    def _destination(self, place: Buffer | Node, shape: Shape, index: Shape) -> Access:
        if isinstance(place, Buffer):
            return _access(place, shape, index)
        if place.op == "as_strided":
            buffer = self.memory.arguments[place.operand]
            moves = (i * stride for i, stride in zip(index, place.attrs["strides"], strict=True))
            unravelled = sizes.unravel(place.attrs["offset"] + sizes.total(moves), buffer.strides)
            assert unravelled is not None
            return Access(buffer, unravelled)
        while place.op in VIEWS:
            place, index = place.operand, self._through_view(place, index)
        return Access(self.memory.arguments[place], index)

    # Elements

    def read(self, node: Node, index: Shape) -> Value:
        """The code for one element. The walk keeps its own stack, as graphs can be very deep."""
        stack: list[tuple[Element, Step | None]] = [((node, index), None)]
        try:
            while stack:
                element, step = stack.pop()
                if step is not None:
                    self._values[element] = step.make(*map(self._values.__getitem__, step.needs))
                elif element not in self._values:
                    step = self._step(element)
                    stack += [(element, step), *((need, None) for need in reversed(step.needs))]
        except Refine as refine:
            self._blocked.update((element, refine) for element, step in stack if step)
            raise
        return self._values[node, index]

    def _step(self, element: Element) -> Step:
        if (refine := self._blocked.get(element)) and refine.axis.name not in self.refinements:
            raise refine
        node, index = element
        if not self.loads(node):
            try:
                return self.compute(node, index)
            except Refusal as refusal:
                self.refused(node, refusal)
        return self.load(node, index)

    def refused(self, node: Node, refusal: Refusal) -> None:
        """Called before `node` is loaded, because it cannot be computed at some index."""
        self.refusals.setdefault(node, refusal.reason)

    def load(self, node: Node, index: Shape) -> Step:
        return Step((), lambda: Load(_access(self.memory.buffer(node), node.shape, index)))

    def compute(self, node: Node, index: Shape, *, is_output: bool = False) -> Step:
        if node.op in POINTWISE:
            needs = [(x, broadcast_index(index, x.shape)) for x in node.operands]
            return Step(needs, lambda *xs: Pointwise(node.op, xs, node.dtype, origin=node.origin))
        if node.op in VIEWS:
            return Step([(node.operand, self._through_view(node, index))])
        match node.op:
            case "const":
                return Step((), lambda: Const(node.attrs["value"], node.dtype, origin=node.origin))
            case "iota" | "size":
                return Step((), lambda: Index(index[0] if index else node.attrs["value"]))
            case "concat":
                return self.concat(node, index)
            case "pad":
                return self.pad(node, index)
            case "gather":
                return self.gather(node, index)
            case "scaled":
                return self.scaled(node, index)
            case "reduce":
                return self.reduce(node, index)
            case "group_of_row" if is_output:
                return Step([(_groups_by_counting(node), index)])
            case "group_of_row":
                raise Refusal("only a grouped GEMM knows a row's group without a search")
        raise AssertionError(f"a {node.op} is neither in memory nor in this kernel")

    # The index rule of each op

    def _through_view(self, node: Node, index: Shape) -> Shape:
        shape = node.operand.shape
        if node.op == "permute":
            return tuple(index[node.attrs["order"].index(axis)] for axis in range(len(index)))
        if node.op == "slice":
            spec = zip(index, node.attrs["starts"], node.attrs["steps"], strict=True)
            return tuple(start + step * i for i, start, step in spec)
        if node.op != "reshape":
            return broadcast_index(index, shape)
        source: list[Size] = [0] * len(shape)
        for ours, theirs in reshape_groups(shape, node.shape):
            flat = sizes.ravel([index[a] for a in theirs], [node.shape[a] for a in theirs])
            for axis in reversed(ours[1:]):
                flat, source[axis] = self.pool.divmod(flat, shape[axis], self.may_overshoot(node))
            source[ours[0]] = flat
        return tuple(source)

    def may_overshoot(self, node: Node) -> bool:
        """Whether an axis may be rounded up to whole blocks in order to read `node`."""
        return True

    def selects(self, concat: Node) -> bool:
        """Whether `concat` becomes a choice among its parts, and not a statement for each."""
        return False

    def ends(self, concat: Node) -> list[Size]:
        if concat not in self._ends:
            lengths = (part.shape[concat.attrs["axis"]] for part in concat.operands)
            self._ends[concat] = list(itertools.accumulate(lengths))
        return self._ends[concat]

    def part_of(self, concat: Node, index: Shape) -> Element | None:
        """The element of the one part in which `index` stays, if there is such a part."""
        axis, ends = concat.attrs["axis"], self.ends(concat)
        first, last = bounds(index[axis], self.pool.among(index[axis]))
        numbers: Sequence[int] = range(len(ends))
        if isinstance(first, int) and isinstance(ends[-1], int):
            numbers = [bisect.bisect_right(ends, first, hi=len(ends) - 1, key=sizes.estimate)]
        for number in numbers:
            start = ends[number - 1] if number else 0
            inside = sizes.at_most(last + 1, ends[number]) or ends[number] == ends[-1]
            if sizes.at_most(start, first) and inside:
                moved = (*index[:axis], index[axis] - start, *index[axis + 1 :])
                return concat.operands[number], moved
        return None

    def concat(self, node: Node, index: Shape) -> Step:
        if part := self.part_of(node, index):
            return Step([part])
        at, ends = index[node.attrs["axis"]], self.ends(node)
        axes = self.pool.among(at)
        mover, step = next(iter(steps(at, axes).items()), (None, 0))
        if mover is not None and self.pool.role(mover) is Role.FREE:
            if at == mover.symbol and mover.extent == ends[-1]:
                raise self.pool.split(mover, [x.shape[node.attrs["axis"]] for x in node.operands])
            first, last = bounds(at, axes)
            if not sizes.symbols(first, last, *ends):
                start, count = sizes.estimate(first), sizes.estimate(mover.extent)
                boundary = min(end for end in map(sizes.estimate, ends) if end > start)
                before = min(sizes.ceil_div(boundary - start, sizes.estimate(step)), count - 1)
                raise self.pool.split(mover, [before, count - before])
        raise Refusal("its user runs over several parts of this concatenation")

    def pad(self, node: Node, index: Shape) -> Step:
        extents = zip(index, node.operand.shape, node.shape, strict=True)
        mask = tuple(size - 1 - i for i, size, padded in extents if size != padded)
        zero = False if node.dtype == BOOL else identity("sum", node.dtype)
        return Step([(node.operand, index)], lambda value: Masked(value, mask, zero))

    def gather(self, node: Node, index: Shape) -> Step:
        table, rows = node.operands
        batch = node.attrs.get("batch", 0)
        rank, row = len(rows.shape), self.pool.axis("at", table.shape[batch], Role.FIXED)

        def make(element: Load, position: Value) -> Value:
            at = self.gathered_axis(row.extent)
            access = element.access.substituted({row.name: at.symbol})
            return Load(access, indirect=Indirect(at, position))

        in_table = (*index[:batch], row.symbol, *index[rank:])
        return Step([(table, in_table), (rows, index[:rank])], make)

    def gathered_axis(self, rows: Size) -> Axis:
        return INDIRECT

    def scaled(self, node: Node, index: Shape) -> Step:
        (x, scales), block = node.operands, list(index)
        for axis, length in zip((-2, -1), node.attrs["block"], strict=True):
            if scales.shape[axis] != 1 and length != 1:
                block[axis] = self.pool.divmod(index[axis], length, self.may_overshoot(node))[0]

        def make(element: Value, scale: Value) -> Value:
            product = Pointwise("mul", (Pointwise("cast", (element,), F32), scale), F32)
            return Pointwise("cast", (product,), node.dtype)

        return Step([(x, index), (scales, broadcast_index(tuple(block), scales.shape))], make)

    def reduce(self, node: Node, index: Shape) -> Step:
        if any(self.pool.role(axis) is Role.LOOP for axis in self.pool.among(*index)):
            self.memory.store(node, "another reduction runs over its results", Readers.UNLIKE_WORK)
            return self.load(node, index)
        return self.loop(node, index)

    def loop(self, node: Node, index: Shape) -> Step:
        x, kind, reduced = node.operand, node.attrs["kind"], node.attrs["axes"]
        # Like reductions share their axes, or each in a chain would read all before it again.
        name = self.pool.loop_name((index, x.shape, reduced))
        axes = [self.pool.axis(f"{name}_{a}", x.shape[a], Role.LOOP) for a in reduced]
        inner, over, mask = self.pool.open(axes, self.refinements)
        kept, lost = iter(index), iter(inner)
        term = tuple(next(lost if axis in reduced else kept) for axis in range(len(x.shape)))

        def make(value: Value) -> Value:
            if not over:
                return value
            if mask:
                value = Masked(value, mask, identity(kind, node.dtype))
            total = Reduce(kind, over, value)
            last, vector = reduced == (len(x.shape) - 1,), x.op == "reduce" or len(over) == 1
            self.loops[total] = Loop(over, frozenset(sizes.symbols(*index)), last, vector, node)
            return total

        return Step([(x, term)], make)
