"""The ops that only change which element of their one operand an index means."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.builder import Builder, broadcast_shape
from fusewright.ir.definitions.base import View, defines, is_tuple_of
from fusewright.ir.graph import Node, reshape_groups
from fusewright.ir.invalid import require
from fusewright.ir.sizes import Poly, Size


def check_strides(node: Node, strides: Any) -> None:
    valid = is_tuple_of(int | Poly, strides) and len(strides) == len(node.shape)
    require(valid, "needs strides", node)


def _fold_repeated(node: Node) -> Node | None:
    """For a view that its shape describes completely: two in a row are one."""
    x = node.operand
    if x.shape == node.shape:
        return x
    return replace(node, operands=x.operands) if x.op == node.op else None


@defines("reshape")
class Reshape(View):
    """The same elements in row-major order, under another shape."""

    def check(self, node: Node, x: Node) -> None:
        same = sizes.product(node.shape) == sizes.product(x.shape)
        require(same, "must keep the number of elements", node)

    def fold(self, node: Node) -> Node | None:
        return _fold_repeated(node)

    def of_broadcast(self, node: Node, x: Node) -> Node:
        source, target = list(x.shape), list(node.shape)
        for old_axes, new_axes in reshape_groups(node.operand.shape, node.shape):
            if all(x.shape[axis] == 1 for axis in old_axes):
                for axis in new_axes:
                    target[axis] = 1
            else:
                for axis in old_axes:
                    source[axis] = node.operand.shape[axis]
        build = Builder(node.origin)
        return build.reshape(build.broadcast(x, tuple(source)), tuple(target))


@defines("permute")
class Permute(View):
    """Axis i of the result is axis `order[i]` of the operand."""

    def check(self, node: Node, x: Node, *, order: Any) -> None:
        valid = is_tuple_of(int, order) and sorted(order) == list(range(len(x.shape)))
        require(valid, "`order` must name each axis once", node)
        require(node.shape == tuple(x.shape[axis] for axis in order), "has the wrong shape", node)

    def fold(self, node: Node) -> Node | None:
        x, order = node.operand, node.attrs["order"]
        if list(order) == sorted(order):
            return x
        if x.op != "permute":
            return None
        composed = tuple(x.attrs["order"][axis] for axis in order)
        return replace(node, operands=x.operands, attrs={"order": composed})

    def of_broadcast(self, node: Node, x: Node) -> Node:
        return Builder(node.origin).permute(x, node.attrs["order"])


@defines("slice")
class Slice(View):
    """Element i is the operand's element start + step * i. Guards keep symbolic ones in range."""

    def check(self, node: Node, x: Node, *, starts: Any, steps: Any) -> None:
        valid = is_tuple_of(int | Poly, starts) and is_tuple_of(int, steps)
        valid = valid and len(starts) == len(steps) == len(x.shape) == len(node.shape)
        require(valid, "needs a start and a step for each axis", node)
        for start, step, count, size in zip(starts, steps, node.shape, x.shape, strict=True):
            require(step > 0 and not sizes.at_most(start, -1), "must run forwards from 0 on", node)
            beyond = count != 0 and sizes.at_most(size, start + step * (count - 1))
            require(not beyond, "must stay inside its operand", node)

    def fold(self, node: Node) -> Node | None:
        x, starts, steps = node.operand, node.attrs["starts"], node.attrs["steps"]
        if x.shape == node.shape and set(starts) <= {0} and set(steps) <= {1}:
            return x
        if x.op == "slice":
            both = list(zip(x.attrs["starts"], x.attrs["steps"], starts, steps, strict=True))
            attrs = {
                "starts": tuple(first + stride * start for first, stride, start, _ in both),
                "steps": tuple(stride * step for _, stride, _, step in both),
            }
            return replace(node, operands=x.operands, attrs=attrs)
        return self._of_one_part(node, x) if x.op == "concat" else None

    def _of_one_part(self, node: Node, concat: Node) -> Node | None:
        axis, starts, steps = concat.attrs["axis"], node.attrs["starts"], node.attrs["steps"]
        first: Size = starts[axis]
        for part in concat.operands:
            last = first + steps[axis] * (node.shape[axis] - 1)
            if sizes.at_most(0, first) and sizes.at_most(last + 1, part.shape[axis]):
                moved = (*starts[:axis], first, *starts[axis + 1 :])
                return replace(node, operands=(part,), attrs={"starts": moved, "steps": steps})
            first = first - part.shape[axis]
        return None

    def of_broadcast(self, node: Node, x: Node) -> Node:
        ranges = zip(node.attrs["starts"], node.attrs["steps"], node.shape, strict=True)
        kept = [(0, 1, 1) if size == 1 else own for size, own in zip(x.shape, ranges, strict=True)]
        starts, steps, shape = (tuple(own[field] for own in kept) for field in range(3))
        return Builder(node.origin).node("slice", [x], x.dtype, shape, starts=starts, steps=steps)


@defines("broadcast")
class Broadcast(View):
    """The operand, repeated along its axes of size 1 and along new leading axes."""

    def check(self, node: Node, x: Node) -> None:
        fits = broadcast_shape([x.shape, node.shape]) == node.shape
        require(fits, "only stretches axes of 1", node)

    def fold(self, node: Node) -> Node | None:
        return _fold_repeated(node)

    def of_broadcast(self, node: Node, x: Node) -> Node:
        return x


@defines("strided")
class Strided(View):
    """The operand itself. As a result, it is allocated with these strides."""

    def check(self, node: Node, x: Node, *, strides: Any) -> None:
        require(node.shape == x.shape, "must keep the shape", node)
        check_strides(node, strides)

    def of_broadcast(self, node: Node, x: Node) -> Node:
        return x
