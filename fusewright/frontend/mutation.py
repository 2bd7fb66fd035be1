"""`copy_` without mutation: an argument's contents become a new value, which later reads see."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fusewright.frontend import build
from fusewright.frontend.dims import Solver
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node, merges_axes


def viewed(x: Node, views: Sequence[Node]) -> Node:
    """`x` through the same views that `views` took of something else."""
    for view in views:
        x = replace(view, operands=(x,))
    return x


def _spliced(solver: Solver, old: Node, axis: int, view: Node, new: Node) -> Node:
    """`old` with `new` in the place that `view` selects along `axis`."""
    start, step, count = view.attrs["starts"][axis], view.attrs["steps"][axis], view.shape[axis]
    if solver.resolve(count) == 0:
        return old
    if step > 1:
        # Each new element but the last is followed by the old ones that the step passes over.
        def in_runs(x: Node, length: int) -> Node:
            shape = (*x.shape[:axis], count - 1, length, *x.shape[axis + 1 :])
            return build.node("reshape", [x], x.dtype, shape)

        solver.at_most(1, count)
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


def _updated(solver: Solver, old: Node, view: Node, new: Node) -> Node:
    """`old` after `new` was written to that view of it. Traced slices cut one axis each."""
    if view.op == "reshape":
        return build.node("reshape", [new], new.dtype, old.shape)
    if view.op == "permute":
        return build.permute(new, [view.attrs["order"].index(a) for a in range(len(old.shape))])
    spec = zip(
        view.attrs["starts"], view.attrs["steps"], view.shape, view.operand.shape, strict=True
    )
    cut = [axis for axis, (start, step, a, b) in enumerate(spec) if (start, step, a) != (0, 1, b)]
    return _spliced(solver, old, cut[0], view, new) if cut else new


def _check_writable(views: Sequence[Node]) -> None:
    if any(view.op == "broadcast" for view in views):
        raise FusewrightError("An expanded view repeats elements. Write to the tensor itself.")


def _joins_axes(solver: Solver, view: Node) -> bool:
    source, target = (tuple(map(solver.resolve, x.shape)) for x in (view.operand, view))
    return merges_axes(replace(view, operands=(replace(view.operand, shape=source),), shape=target))


class Contents:
    """An argument's memory, as the traced function has left it so far."""

    def __init__(self, argument: Node) -> None:
        self.argument = argument
        self.current = argument
        self.scatters: list[tuple[Node, Node]] = []
        self._places: dict[Hashable, tuple[tuple[Node, ...], Node]] = {}

    def write(self, solver: Solver, views: tuple[Node, ...], value: Node) -> None:
        _check_writable(views)
        values = [value]
        for depth in reversed(range(len(views))):
            old = viewed(self.current, views[:depth])
            values.insert(0, _updated(solver, old, views[depth], values[0]))
        self.current = values[0]

        # Kernels write through affine views only, so the rest of the chain moves to the value.
        depth = next((i for i, view in enumerate(views) if _joins_axes(solver, view)), len(views))
        key = tuple(replace(view, operands=()).key() for view in views[:depth])
        self._places.pop(key, None)
        self._places[key] = views[:depth], values[depth]

    def scatter(self, solver: Solver, views: tuple[Node, ...], rows: Node) -> None:
        _check_writable(views)
        if self._places or any(_joins_axes(solver, view) for view in views):
            raise FusewrightError(
                "`scatter_rows` cannot write to an argument that `copy_` wrote, nor through a "
                "flattening of one. Pass the destination as an argument of its own, in that shape."
            )
        self.scatters.append((viewed(self.argument, views), rows))

    def writes(self) -> list[tuple[Node, Node]]:
        """Each place gets its final contents, so places that overlap agree."""
        if self.scatters:
            return self.scatters
        places = list(self._places.values())
        if () in self._places:
            return [(self.argument, self.current)]
        final = [(views, viewed(self.current, views)) for views, _ in places[:-1]] + places[-1:]
        return [(viewed(self.argument, views), value) for views, value in final]
