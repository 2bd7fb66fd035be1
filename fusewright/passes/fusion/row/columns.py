"""Put the statements of one row kernel over the same axes, so that they share their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Axis,
    Load,
    Reduce,
    RowKernel,
    Store,
    Value,
    extent_of,
    rebuild,
)
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size
from fusewright.passes.fusion.indices import Renaming, bounds, combined, unify, unify_spans
from fusewright.passes.fusion.pairs import with_neighbours_shared
from fusewright.passes.fusion.reader import INDIRECT, Loop
from fusewright.passes.fusion.statements import Masked, renamed


@dataclass(frozen=True, eq=False)
class Nest:
    """Statements that have the same axes and the same loops, and so always share a kernel."""

    stores: tuple[Store, ...]
    axes: Axes
    loops: tuple[Loop, ...]
    overshoots: bool
    """Whether some of its loads may fall outside their buffers."""
    across: Axes
    """The leading axes that its stores reduce over, which must be the kernel's rows."""

    def free(self, loop: Loop) -> frozenset[Axis]:
        """The axes that choose among the results of a reduction."""
        return frozenset(axis for axis in self.axes if axis.name in loop.free)


class Member(NamedTuple):
    """A nest with its axes divided into a kernel's rows and columns."""

    nest: Nest
    rows: Axes
    cols: Axes


class _Span(NamedTuple):
    """Axes of one member that run along the columns, inside `outside` steps of earlier ones."""

    owner: int
    outside: Size
    axes: Axes

    @property
    def end(self) -> Size:
        return self.outside * extent_of(self.axes)


def _line_up(spans: Sequence[_Span]) -> bool:
    common = unify_spans([(span.outside, span.axes) for span in spans], "n")
    if common is None:
        return False
    # A value that stops short of the last axis must stand for a fixed number of columns.
    marks = {mark for span in spans for mark in (span.end, *{span.outside} - {1})}
    return all(isinstance(sizes.divide(extent_of(common[0]), mark), int) for mark in marks)


def _rounded_up(span: _Span, others: Sequence[_Span]) -> _Span | None:
    """A plain run over a row whose last block is short, lengthened to whole blocks."""
    for other in others:
        blocks = other.outside if other.outside != 1 else other.axes[0].extent
        if span.outside == 1 and len(span.axes) == 1 and not sizes.symbols(span.end, other.end):
            count, whole = sizes.estimate(span.end), sizes.estimate(other.end)
            if 0 < whole - count < whole // sizes.estimate(blocks):
                return span._replace(axes=(Axis(span.axes[0].name, whole),))
    return None


def _stopped_at(stores: Sequence[Store], axis: Axis, is_loop: bool) -> tuple[Store, ...]:
    """`stores`, or their reductions over `axis`, masked beyond the end of that axis."""
    bound = axis.extent - 1 - axis.symbol

    def rule(value: Value) -> Value:
        if is_loop and isinstance(value, Reduce) and axis in value.over:
            term = Masked(value.term, (bound,), identity(value.kind, value.dtype))
            return replace(value, term=term)
        if not is_loop and isinstance(value, Store):
            return replace(value, access=replace(value.access, mask=(*value.access.mask, bound)))
        return value

    return rebuild(stores, rule)


def _with_masks(kernel: RowKernel) -> tuple[Store, ...]:
    """The stores, with every load that may overshoot masked to its buffer."""

    def rule(value: Value) -> Value:
        if isinstance(value, Masked):
            return value.as_selects()
        if not isinstance(value, Load):
            return value
        mask = tuple(
            size - 1 - index
            for index, size in zip(value.access.index, value.buffer.shape, strict=True)
            if INDIRECT.name not in sizes.symbols(index)
            and not sizes.at_most(bounds(index, kernel.axes)[1] + 1, size)
        )
        return replace(value, access=replace(value.access, mask=mask))

    return rebuild(kernel.stores, rule)


def row_kernel(members: Sequence[Member]) -> RowKernel | None:
    """One kernel for all of `members`, if their rows, columns and blocks line up.

    Its stores are those of each member in turn.
    """
    with_axes = [number for number, member in enumerate(members) if member.nest.axes]
    if (rows := unify([members[number].rows for number in with_axes], "m")) is None:
        return None
    renamings: list[list[Renaming]] = [[] for _ in members]
    for number, renaming in zip(with_axes, rows[1], strict=True):
        renamings[number].append(renaming)

    # A reduction of a whole row may get a loop of its own. Blocks must lie in the columns.
    needed: list[_Span] = []
    optional: list[_Span] = []
    apart: list[_Span] = []
    for owner, (nest, _, cols) in enumerate(members):
        if cols:
            needed.append(_Span(owner, 1, cols))
        for loop in nest.loops:
            free = nest.free(loop)
            span = _Span(owner, extent_of(axis for axis in cols if axis in free), loop.over)
            if rows[0] and not free:
                apart.append(span)
            else:
                (optional if span.outside == 1 else needed).append(span)

    spans: list[_Span] = []
    stores = [member.nest.stores for member in members]
    overshoots = any(member.nest.overshoots for member in members)
    for span in dict.fromkeys([*sorted(needed, key=lambda span: span.outside == 1), *optional]):
        if _line_up([*spans, span]):
            spans.append(span)
        elif overshoots and (longer := _rounded_up(span, spans)) and _line_up([*spans, longer]):
            spans.append(longer)
            is_loop = span.axes != members[span.owner].cols
            stores[span.owner] = _stopped_at(stores[span.owner], span.axes[0], is_loop)
        elif span in needed:
            return None
        else:
            apart.append(span)

    columns = unify_spans([(span.outside, span.axes) for span in spans], "n")
    assert columns is not None
    for span, renaming in zip(spans, columns[1], strict=True):
        renamings[span.owner].append(renaming)
    shapes: dict[tuple[Size, ...], int] = {}
    for span in apart:
        number = shapes.setdefault(tuple(axis.extent for axis in span.axes), len(shapes))
        own = {
            axis.name: (Axis(f"r{number}_{i}", axis.extent),) for i, axis in enumerate(span.axes)
        }
        renamings[span.owner].append(own)

    body: list[Store] = []
    for code, each in zip(stores, renamings, strict=True):
        if (whole := combined(each)) is None:
            return None
        body += renamed(code, whole)
    kernel = RowKernel(rebuild(body), rows[0], columns[0])
    code = _with_masks(kernel) if overshoots else kernel.stores
    return replace(kernel, stores=with_neighbours_shared(code, kernel.cols))
