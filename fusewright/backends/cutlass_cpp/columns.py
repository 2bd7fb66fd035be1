"""How a kernel's columns fall into the chunks that its threads take."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.ir import sizes
from fusewright.ir.kernels import (
    ALIGNMENT,
    Access,
    Axes,
    Axis,
    Kernel,
    MemoryOp,
    extent_of,
)
from fusewright.ir.sizes import Size

_WORD = 4


@dataclass(frozen=True)
class Run:
    """Neighbouring elements of an access that are evenly spaced, whatever its buffer's strides."""

    axes: Axes
    count: int
    every: int
    """Columns that share an element."""

    @property
    def span(self) -> int:
        return self.count * self.every


def _factor(size: Size) -> int:
    """The largest number that always divides `size`."""
    return math.gcd(*(factor for _, factor in sizes.terms(size)))


def _continues(access: Access, outer: Axis, inner: Axis) -> bool:
    """Whether a step along `outer` is as long as all of `inner`."""
    indices = access.index if access.buffer.role == "argument" else (access.offset,)
    return all(
        sizes.coefficient(index, outer.name) == sizes.coefficient(index, inner.name) * inner.extent
        for index in indices
    )


def access_bytes(kernel: Kernel, op: MemoryOp, run: Run) -> int:
    """The bytes to try in each access, or 0 if the expected strides leave nothing to gain."""
    access, size = op.access, op.dtype.size
    if run.count == 1 or size > _WORD or access.stride(run.axes) != 1:
        return 0
    start = sizes.substitute(access.offset, {axis.name: 0 for axis in kernel.strided(op)})
    pitches = (access.stride((axis,)) for axis in kernel.strided(op) if axis not in run.axes)
    # What is only known at launch is hoped to be aligned.
    known = (n * size for n in (run.count, start, *pitches) if isinstance(n, int))
    most = math.gcd(ALIGNMENT, *known)
    return most if most >= _WORD and most > size else 0


@dataclass(frozen=True)
class Columns:
    axes: Axes
    chunk: int

    def after(self, axis: Axis) -> Size:
        """The columns in one step along `axis`."""
        return extent_of(self.axes[self.axes.index(axis) + 1 :])

    def spans(self, axis: Axis, columns: int) -> bool:
        """Whether each run of so many `columns` has all of `axis`."""
        return axis in self.axes and bool(sizes.divide(columns, axis.extent * self.after(axis)))

    def grain(self, columns: Size) -> int:
        """The longest share of a chunk that lies within each run of so many `columns`."""
        return math.gcd(_factor(columns), self.chunk)

    def run(self, kernel: Kernel, op: MemoryOp) -> Run:
        varies, access = kernel.varies[op], op.access
        moving = list(self.axes)
        while moving and moving[-1].name not in varies:
            moving.pop()
        shared = extent_of(self.axes[len(moving) :])
        every = self.grain(shared)
        scattered = {name for x in op.positions for name in kernel.varies[x]}
        axes: Axes = ()
        while moving and shared == every:
            axis = moving[-1]
            even = _continues(access, axis, axes[0]) if axes else True
            if axis.name in scattered or not access.among([axis]) or not even:
                break
            axes = (moving.pop(), *axes)
        span = self.chunk if axes and not moving else self.grain(extent_of(axes) * every)
        return Run(axes, span // every, every)
