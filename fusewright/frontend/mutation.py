"""Writes without mutation: a tensor's contents become a new value, which all its views then see."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusewright.frontend import build, strides
from fusewright.frontend.solver import Solver
from fusewright.frontend.strides import Strides
from fusewright.ir import sizes
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node, merges_axes
from fusewright.ir.sizes import Shape

Views: TypeAlias = tuple[Node, ...]
"""A chain of views, each of the one before. Only the shapes of their operands matter."""

_WRITES_SEARCHED = 16
"""How many of the latest writes a read may skip, when they are to other elements."""


def viewed(x: Node, views: Sequence[Node]) -> Node:
    """`x` through the same views that `views` took of something else."""
    for view in views:
        x = replace(view, operands=(x,), dtype=view.dtype if view.op == "bitcast" else x.dtype)
    return x


def _spliced(solver: Solver, old: Node, axis: int, view: Node, new: Node) -> Node:
    """`old` with `new` in the place that `view` selects along `axis`."""
    start, step, count = view.attrs["starts"][axis], view.attrs["steps"][axis], view.shape[axis]
    if solver.resolve(count) == 0 or (step > 1 and not solver.at_most(1, count)):
        return old
    if step > 1:
        # Each new element but the last is followed by the old ones that the step passes over.
        def in_runs(x: Node, length: int) -> Node:
            shape = (*x.shape[:axis], count - 1, length, *x.shape[axis + 1 :])
            return build.node("reshape", [x], x.dtype, shape)

        solver.make_evident(count - 1)
        runs = build.narrow(old, axis, start, (count - 1) * step)
        passed = build.narrow(in_runs(runs, step), axis + 1, 1, step - 1)
        mixed = build.concat(
            solver, [in_runs(build.narrow(new, axis, 0, count - 1), 1), passed], axis + 1
        )
        last = build.narrow(new, axis, count - 1, 1)
        new = build.concat(
            solver, [build.node("reshape", [mixed], old.dtype, runs.shape), last], axis
        )
    end = start + new.shape[axis]
    around = build.narrow(old, axis, 0, start), build.narrow(old, axis, end, old.shape[axis] - end)
    return build.concat(solver, [around[0], new, around[1]], axis)


def _cut_axis(solver: Solver, view: Node) -> int | None:
    """The one axis that a traced slice cuts, unless it takes everything."""
    for axis, (start, step) in enumerate(
        zip(view.attrs["starts"], view.attrs["steps"], strict=True)
    ):
        lost = view.operand.shape[axis] - view.shape[axis]
        if (solver.resolve(start), step, solver.resolve(lost)) != (0, 1, 0):
            return axis
    return None


def _updated(solver: Solver, old: Node, view: Node, new: Node) -> Node:
    """`old` after `new` was written to that view of it."""
    if view.op in ("reshape", "bitcast"):
        return build.node(view.op, [new], old.dtype, old.shape)
    if view.op == "permute":
        return build.permute(new, [view.attrs["order"].index(a) for a in range(len(old.shape))])
    axis = _cut_axis(solver, view)
    return new if axis is None else _spliced(solver, old, axis, view, new)


def joins_axes(solver: Solver, view: Node) -> bool:
    source, target = (tuple(map(solver.resolve, x.shape)) for x in (view.operand, view))
    return merges_axes(replace(view, operands=(replace(view.operand, shape=source),), shape=target))


def _key(solver: Solver, view: Node) -> Hashable:
    """Equal for views that take the same elements of one tensor."""
    starts = tuple(map(solver.resolve, view.attrs.get("starts", ())))
    shape = tuple(map(solver.resolve, view.shape))
    return view.op, view.dtype, shape, starts, view.attrs.get("steps"), view.attrs.get("order")


def _disjoint(solver: Solver, a: Node, b: Node) -> bool:
    """Whether two views of one tensor certainly share no element."""
    if not a.op == b.op == "slice":
        return False
    for axis, (x, y) in enumerate(zip(a.attrs["starts"], b.attrs["starts"], strict=True)):
        gap, step, other = solver.resolve(y - x), a.attrs["steps"][axis], b.attrs["steps"][axis]
        reach_a = solver.resolve(step * (a.shape[axis] - 1) + 1)
        reach_b = solver.resolve(other * (b.shape[axis] - 1) + 1)
        interleaved = step == other and isinstance(gap, int) and gap % step != 0
        if interleaved or sizes.at_most(reach_a, gap) or sizes.at_most(reach_b, -gap):
            return True
    return False


def check_writable(views: Sequence[Node]) -> None:
    if any(view.op == "broadcast" for view in views):
        raise FusewrightError("An expanded view repeats elements. Write to the tensor itself.")


@dataclass(frozen=True)
class _Write:
    views: Views
    value: Node
    whole: Node
    """All of the contents just after this write."""


class Contents:
    """The memory that a tensor has in PyTorch, as the traced function has left it so far."""

    def __init__(
        self,
        solver: Solver,
        initial: Node,
        eager_dtype: DType,
        order: tuple[int, ...] = (),
        is_argument: bool = False,
    ) -> None:
        self.solver, self.initial, self.current = solver, initial, initial
        self.eager_dtype = eager_dtype
        """The type that PyTorch would have given it. Ours is wider after arithmetic."""
        self.order = order
        """The order of its axes in PyTorch's memory, outermost first. Empty if row-major."""
        self.is_argument = is_argument
        self.scatters: list[tuple[Node, Node]] = []
        self.sparse_write: tuple[Node, Node] | None = None
        """A place and a scatter that do all that the only write so far does, and move less."""
        self.pinned_strides: Shape | None = None
        """The strides that a scatter needs this argument to have."""
        self.version = 0
        """How many writes it has had."""
        self.unread = False
        """True until something reads the latest write."""
        self._writes: dict[tuple[Hashable, ...], _Write] = {}

    def read(self, views: Views) -> Node:
        """The value of a view, taken from the write that made it so that no concat is needed."""
        self.solver.count(len(views))
        keys = tuple(_key(self.solver, view) for view in views)
        for age, (written, write) in enumerate(reversed(self._writes.items())):
            pairs = zip(keys, written, strict=False)
            depth = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            if depth == len(written):
                return viewed(write.value, views[depth:])
            apart = depth < len(views) and _disjoint(self.solver, views[depth], write.views[depth])
            if not apart or age == _WRITES_SEARCHED:
                return viewed(write.whole, views)
        return viewed(self.initial, views)

    def write(self, views: Views, value: Node) -> None:
        check_writable(views)
        solver = self.solver
        solver.count(2 + len(views) * len(views))
        values = [value]
        for depth in reversed(range(len(views))):
            values.insert(0, _updated(solver, self.read(views[:depth]), views[depth], values[0]))
        self.current, self.unread, self.sparse_write = values[0], True, None

        # Kernels write through affine views only, so the rest of the chain moves to the value.
        def is_affine(view: Node) -> bool:
            return not self.is_argument or not (view.op == "bitcast" or joins_axes(solver, view))

        views = tuple(itertools.takewhile(is_affine, views))
        key = tuple(_key(solver, view) for view in views)
        self._writes.pop(key, None)
        self._writes[key] = _Write(views, values[len(views)], self.current)
        self.version += 1

    def scatter(self, place: Node, rows: Node) -> None:
        if self._writes:
            raise FusewrightError(
                "`scatter_rows` cannot write to an argument that was already written in place. "
                "Pass the destination as an argument of its own."
            )
        self.scatters.append((place, rows))
        self.version += 1

    def writes(self) -> list[tuple[Node, Node]]:
        """The graph's writes. Each place gets its final contents, so overlapping ones agree."""
        if self.scatters:
            return self.scatters
        if self.sparse_write:
            return [self.sparse_write]
        if () in self._writes:
            return [(self.initial, self.current)]
        return [(viewed(self.initial, w.views), self.read(w.views)) for w in self._writes.values()]


@dataclass(eq=False)
class Place:
    """The elements of some contents that one tensor stands for."""

    contents: Contents
    node: Node
    """The value of those elements before any write."""
    parent: Place | None = None
    known_strides: Strides | None = None
    viewed_as: DType | None = None
    """The type of the latest `.view(dtype)` on the way here."""
    _cached: tuple[Node, Node] | None = field(default=None, init=False)

    @property
    def dtype(self) -> DType:
        return self.viewed_as or self.contents.current.dtype

    @property
    def eager_dtype(self) -> DType:
        return self.viewed_as or self.contents.eager_dtype

    @property
    def hints(self) -> list[int]:
        return list(map(self.contents.solver.hint, self.node.shape))

    @property
    def strides(self) -> Strides:
        """The strides that PyTorch would give it in the call being traced."""
        if self.known_strides is None:
            self.known_strides = strides.dense(self.hints, self.contents.order)
        return self.known_strides

    @property
    def order(self) -> tuple[int, ...]:
        """The order of axes that PyTorch hands on to an elementwise result."""
        return strides.axis_order(self.hints, self.strides) if self.parent else self.contents.order

    @property
    def views(self) -> Views:
        """The views from the contents to here, without slices that take everything."""
        found, place = [], self
        while place.parent:
            if place.node.op != "slice" or _cut_axis(self.contents.solver, place.node) is not None:
                found.append(place.node)
            place = place.parent
            self.contents.solver.count()
        return tuple(reversed(found))

    def through(self, view: Node) -> Place:
        """The place of a view of this one, even if PyTorch would refuse it for these strides."""
        found = strides.through(view, self.strides, self.contents.solver.hint)
        if found is None:
            found = strides.dense([*map(self.contents.solver.hint, view.shape)])
        dtype = view.dtype if view.op == "bitcast" else self.viewed_as
        return Place(self.contents, view, self, found, dtype)

    def read(self) -> Node:
        contents = self.contents
        if contents.current is contents.initial:
            return self.node
        if self._cached is None or self._cached[0] is not contents.current:
            self._cached = contents.current, contents.read(self.views)
        contents.unread = False
        return self._cached[1]
