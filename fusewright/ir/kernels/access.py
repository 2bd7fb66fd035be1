"""Axes, buffers, and the affine maps from a kernel's axes to a buffer's elements."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from fusewright.ir import sizes
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size

ALIGNMENT = 16
"""The bytes to which a temporary's rows are padded, and a layout's default alignment."""

UNBOUNDED = 1 << 62
"""The extent of an axis that no loop walks, because its coordinate is computed."""


@dataclass(frozen=True)
class Axis:
    """A loop variable. Its name carries no meaning: kernels and values say what each axis is."""

    name: str
    extent: Size

    def __repr__(self) -> str:
        return f"{self.name}:{self.extent}"

    @property
    def symbol(self) -> Size:
        return sizes.symbol(self.name)


Axes: TypeAlias = tuple[Axis, ...]
"""A group of axes, outermost first, which a skeleton walks as one flat range."""


def extent_of(axes: Iterable[Axis]) -> Size:
    return sizes.product(axis.extent for axis in axes)


def position(axes: Axes) -> Size:
    """The flat coordinate of a point of `axes`."""
    return sizes.ravel([axis.symbol for axis in axes], [axis.extent for axis in axes])


def names_of(axes: Iterable[Axis]) -> frozenset[str]:
    return frozenset(axis.name for axis in axes)


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: Shape
    role: Literal["argument", "scalar", "result", "temporary"]
    major: int = -1
    """The axis whose elements are adjacent."""
    pitches: Shape | None = None
    """The strides of a result that is not dense, or the strides that an argument must have."""

    @cached_property
    def strides(self) -> Shape:
        """Strides in elements. An argument's are only expected: each call reads the real ones."""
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
        """The size in bytes, padding included."""
        return self.dtype.size * (self.shape[0] * self.strides[0] if self.shape else 1)


def argument_buffer(node: Node) -> Buffer:
    """The buffer of one of a Graph's inputs."""
    role: Literal["scalar", "argument"] = "scalar" if node.op == "scalar" else "argument"
    major, pitches = node.attrs.get("major", -1), node.attrs.get("strides")
    return Buffer(node.attrs["name"], node.dtype, node.shape, role, major, pitches)


@dataclass(frozen=True)
class Access:
    """The element of a buffer that each point of the kernel's axes touches."""

    buffer: Buffer
    index: Shape
    """One coordinate for each dimension of the buffer, affine in the axes."""
    mask: tuple[Size, ...] = ()
    """Bounds checks for padded axes. Where one is negative, nothing is stored or loaded."""
    columns: range | None = None
    """In a GEMM with segments, the range of N in which the access exists. None is all of N."""

    def __repr__(self) -> str:
        text = f"{self.buffer.name}{list(self.index) if self.index else ''}"
        text += "".join(f" if {bound} >= 0" for bound in self.mask)
        if self.columns is not None:
            text += f" in columns {self.columns.start}:{self.columns.stop}"
        return text

    def among(self, axes: Iterable[Axis]) -> Axes:
        """Those of `axes` that the index mentions."""
        used = sizes.symbols(*self.index)
        return tuple(axis for axis in axes if axis.name in used)

    @cached_property
    def offset(self) -> Size:
        """The offset in elements, under the buffer's expected strides."""
        return sizes.total(i * s for i, s in zip(self.index, self.buffer.strides, strict=True))

    def stride(self, group: Axes) -> Size | None:
        """The expected stride of `group` as one flat range, or None if its steps are uneven."""
        steps = [sizes.coefficient(self.offset, axis.name) for axis in group]
        even = all(steps[i - 1] == steps[i] * group[i].extent for i in range(1, len(group)))
        return (steps[-1] if steps else 0) if even else None

    def substituted(self, values: Mapping[str, Size]) -> Access:
        index = tuple(sizes.substitute(size, values) for size in self.index)
        mask = tuple(sizes.substitute(size, values) for size in self.mask)
        return replace(self, index=index, mask=mask)
