"""How a kernel's axes lie on the lanes of a Triton tensor, and which accesses get vectors."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import replace

from fusewright.backends.hardware import VECTOR_BYTES
from fusewright.backends.transposed import padded
from fusewright.backends.vectors import alignments, position_varies
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Kernel,
    Layout,
    MemoryOp,
    Pair,
    Reduction,
    Unpair,
    extent_of,
    names_of,
    position,
)
from fusewright.ir.sizes import Size


def moving(kernel: Kernel, op: MemoryOp) -> frozenset[str]:
    """The axes along which an access changes, with those that it walks on its own."""
    return kernel.varies[op] | names_of(op.binds)


def _ends_between_vectors(bound: Size, dense: Axes, count: int) -> bool:
    """Whether `bound` has one sign in each aligned run of `count` elements."""
    while dense[1:] and sizes.divide(extent_of(dense[1:]), count) is not None:
        dense = dense[1:]
    step = -sizes.coefficient(bound, dense[-1].name)
    end = bound + (1 if sizes.at_most(1, step) else 0) + step * position(dense)
    whole = step == 0 or sizes.divide(end, step * count) is not None
    return whole and not sizes.symbols(end) & names_of(dense)


class Lanes:
    """Each axis of a block or a pair has a dimension of its own. Other axes share flat ranges."""

    program_axes: Axes = ()
    """Axes that only tell programs apart. A store that ignores one happens where it is 0."""
    inner_axes: Axes = ()
    """Axes that lie inside the columns."""

    def __init__(self, kernel: Kernel, blocks: Iterable[Reduction]) -> None:
        self.kernel = kernel
        self.apart: set[Axis] = {v.axis for v in kernel.body if isinstance(v, Pair | Unpair)}
        self.apart.update(axis for node in blocks for axis in node.over)

    def split(self, group: Axes) -> tuple[Axes, Axes]:
        """The axes that a tile takes as one flat range, and then those of blocks and pairs."""
        first = next((i for i, axis in enumerate(group) if axis in self.apart), len(group))
        return group[:first], group[first:]

    def block_lanes(self, group: Axes) -> int:
        return math.prod(padded(axis.extent) for axis in self.split(group)[1])

    def end_bounds(self, names: Container[str], op: MemoryOp | None = None) -> list[Size]:
        """The bounds of padded axes that the mask leaves out, for what varies along `names`."""
        return []

    def bounds(self, op: MemoryOp) -> list[Size]:
        """An element is touched if it is inside for any of the points that share it."""
        names, bounds = moving(self.kernel, op), []
        for bound in self.kernel.mask(op):
            best = {
                axis.name: axis.extent - 1 if sizes.at_most(1, step) else 0
                for axis in self.kernel.axes
                if axis.name not in names and (step := sizes.coefficient(bound, axis.name))
            }
            bounds.append(sizes.substitute(bound, best))
        return list(dict.fromkeys([*bounds, *self.end_bounds(names, op)]))

    def dense_axes(self, op: MemoryOp) -> Axes:
        """The trailing columns along which an access's lanes are adjacent in its buffer."""
        flat, blocks = self.split(self.kernel.columns)
        dense: Axes = ()
        for axis in reversed((*flat, *op.access.among((*blocks, *self.inner_axes)))):
            if op.access.stride((axis, *dense)) != 1:
                break
            dense = (axis, *dense)
            if axis in blocks and padded(axis.extent) != axis.extent:
                break
        return dense

    def with_vectors(self, op: MemoryOp, layout: Layout, hoped: int = 0) -> Layout | None:
        """`layout` with the widest vectors that are expected to be aligned, and are masked whole.

        Vectors of up to `hoped` elements need not be expected, since the launch checks them.
        """
        dense, size = layout.groups[0], op.dtype.size
        if not dense or position_varies(self.kernel, op, dense):
            return None
        expected = set(alignments(op, layout, extent_of(dense)))
        for count in (16, 8, 4, 2):
            aligned = count * size in expected or (count <= hoped and count * size <= VECTOR_BYTES)
            if aligned and all(_ends_between_vectors(n, dense, count) for n in self.bounds(op)):
                return replace(layout, alignment=count * size)
        return None
