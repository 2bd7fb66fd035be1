"""The axes that index propagation runs over, and how it refines them to keep indices affine."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, Axis, extent_of
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.indices import bounds, steps
from fusewright.passes.fusion.memory import Refusal

Refinements: TypeAlias = Mapping[str, tuple[Size, Axes]]
"""For the name of a refined axis: where it starts, and the axes that count on from there."""


class Role(enum.Enum):
    FREE = enum.auto()
    """An axis of a statement, which may be factored, or split into ranges."""
    LOOP = enum.auto()
    """An axis of a reduction or of a matmul's K, which may be factored."""
    FIXED = enum.auto()
    """An axis that must stay whole, such as the computed row of a gather."""


class Refine(Exception):
    """The statement must be read again, once for each of these readings of one axis."""

    def __init__(self, axis: Axis, readings: Iterable[tuple[Size, Axes]]) -> None:
        super().__init__()
        self.axis = axis
        self.readings = [{axis.name: reading} for reading in readings]


class Opened(NamedTuple):
    at: Shape
    axes: Axes
    """The axes that the index `at` is made of, after refinement."""
    mask: tuple[Size, ...]
    """Bounds that are negative where rounded axes overshoot."""


def is_pooled(name: str) -> bool:
    """Whether a symbol is an axis that an `AxisPool` made, and not a size or a kernel's axis."""
    return "#" in name


class AxisPool:
    """Gives each name one extent, so that an index means the same in every statement."""

    def __init__(self) -> None:
        self._axes: dict[tuple[str, Size], Axis] = {}
        self._known: dict[str, tuple[int, Axis, Role]] = {}
        self._loops: dict[Hashable, int] = {}

    def axis(self, stem: str, extent: Size, role: Role) -> Axis:
        if (stem, extent) not in self._axes:
            self._axes[stem, extent] = self.add(Axis(f"{stem}#{len(self._axes)}", extent), role)
        return self._axes[stem, extent]

    def add(self, axis: Axis, role: Role) -> Axis:
        """Make an axis known under its own name."""
        self._known[axis.name] = len(self._known), axis, role
        return axis

    def loop_name(self, key: Hashable) -> str:
        return f"r{self._loops.setdefault(key, len(self._loops))}"

    def role(self, axis: Axis) -> Role:
        return self._known[axis.name][2]

    def among(self, *index: Size) -> Axes:
        """The axes that an index mentions."""
        known = (self._known[name] for name in sizes.symbols(*index) if name in self._known)
        return tuple(axis for _, axis, _ in sorted(known, key=lambda k: (k[0], k[1].name)))

    def open(self, axes: Sequence[Axis], refinements: Refinements) -> Opened:
        """An index that runs over `axes`."""
        opened = [self._open(axis, refinements) for axis in axes]
        return Opened(
            tuple(each.at[0] for each in opened),
            tuple(axis for each in opened for axis in each.axes),
            tuple(bound for each in opened for bound in each.mask),
        )

    def _open(self, axis: Axis, refinements: Refinements) -> Opened:
        if axis.extent == 1:
            return Opened((0,), (), ())
        if axis.name not in refinements:
            return Opened((axis.symbol,), (axis,), ())
        start, factors = refinements[axis.name]
        index, axes, mask = self.open(factors, refinements)
        at = start + sizes.ravel(index, [factor.extent for factor in factors])
        if len(factors) > 1 and extent_of(factors) != axis.extent:
            mask = (*mask, axis.extent - 1 - at)
        return Opened((at,), axes, mask)

    def split(self, axis: Axis, lengths: Sequence[Size]) -> Refine:
        """Asks for a statement for each of these consecutive ranges of `axis`."""
        starts = itertools.accumulate(lengths, initial=0)
        ranges = [(self.axis(f"{axis.name}s", length, Role.FREE),) for length in lengths]
        return Refine(axis, zip(starts, ranges, strict=False))

    def divmod(self, index: Size, size: Size, may_overshoot: bool) -> tuple[Size, Size]:
        """The affine quotient and remainder. Raises `Refine` if an axis must be factored first."""
        axes = self.among(index)
        start = bounds(index, axes)[0]
        if isinstance(start, int) and isinstance(size, int):
            high: Size = start // size
        else:
            high = sizes.divide(start, size) or 0
        may_overshoot = may_overshoot and sizes.divide(start, size) is not None
        for axis, step in steps(index, axes).items():
            if (quotient := sizes.divide(step, size)) is not None:
                high = high + axis.symbol * quotient
            elif (inner := sizes.divide(size, step)) is not None and inner != axis.extent:
                self._factor(axis, inner, may_overshoot)
        low = index - high * size
        if not sizes.at_most(bounds(low, axes)[1] + 1, size):
            raise Refusal("its user's index crosses from one of the joined axes into the next")
        return high, low

    def _factor(self, axis: Axis, inner: Size, may_overshoot: bool) -> None:
        outer, role = sizes.divide(axis.extent, inner), self.role(axis)
        if outer is None and may_overshoot and isinstance(inner, int):
            outer = None if sizes.at_most(axis.extent, inner) else sizes.blocks(axis.extent, inner)
        if outer is not None and role is not Role.FIXED:
            high = self.axis(f"{axis.name}h{inner}", outer, role)
            raise Refine(axis, [(0, (high, self.axis(f"{axis.name}l", inner, role)))])
