"""Put the pieces of one row kernel over the same axes, so that they share their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node, rebuild
from fusewright.ir.ops import identity
from fusewright.ir.sizes import Size
from fusewright.passes.partition.pieces import Element, Piece, renamed, within
from fusewright.passes.partition.ranges import bounds, unify, unify_spans
from fusewright.passes.partition.untyped import (
    AT,
    Axes,
    Axis,
    Kernel,
    access_of,
    chunk_sizes,
    extent_of,
    reindex,
    unpair,
)


@dataclass(frozen=True)
class Member:
    piece: Piece
    rows: Axes
    cols: Axes
    free: Mapping[Element, frozenset[Axis]]
    """For each reduction, the axes that choose among its results."""


@dataclass(frozen=True)
class _Span:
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
    # Whatever stops short of the last axis must stand for a fixed number of columns.
    marks = {mark for span in spans for mark in (span.end, *{span.outside} - {1})}
    return all(isinstance(sizes.divide(extent_of(common[0]), mark), int) for mark in marks)


def _rounded_up(span: _Span, others: Sequence[_Span]) -> _Span | None:
    """A plain run over a row whose last block is short, lengthened to whole blocks."""
    for other in others:
        blocks = other.outside if other.outside != 1 else other.axes[0].extent
        if span.outside == 1 and len(span.axes) == 1 and not sizes.symbols(span.end, other.end):
            count, whole = sizes.estimate(span.end), sizes.estimate(other.end)
            if 0 < whole - count < whole // sizes.estimate(blocks):
                return replace(span, axes=(Axis(span.axes[0].name, whole),))
    return None


def _stopped_at(code: Node, axis: Axis, stores: bool) -> Node:
    """`code` with its store, or else its reduction, stopping at the end of `axis`."""
    limit = axis.extent - 1 - axis.symbol
    if stores:
        access = access_of(code)
        return replace(code, attrs={"access": replace(access, limits=(*access.limits, limit))})

    def rule(node: Node) -> Node:
        if axis not in node.attrs.get("over", ()):
            return node
        term = within([limit], node.operand, identity(node.attrs["kind"], node.dtype))
        return replace(node, operands=(term,))

    return rebuild([code], rule)[0]


def _guard_loads(kernel: Kernel) -> Kernel:
    def rule(node: Node) -> Node:
        if node.op != "load":
            return node
        access = access_of(node)
        limits = tuple(
            size - 1 - index
            for index, size in zip(access.index, access.buffer.shape, strict=True)
            if AT.name not in sizes.symbols(index)
            and not sizes.at_most(bounds(index, kernel.axes)[1] + 1, size)
        )
        return replace(node, attrs={"access": replace(access, limits=limits)})

    return replace(kernel, stores=rebuild(kernel.stores, rule))


def _share_parts(kernel: Kernel) -> Kernel:
    """Where the columns end in an axis of two, `y[0::2]` is just one part of the `y` in hand."""
    if not kernel.cols or kernel.cols[-1].extent != 2:
        return kernel
    axis, wholes = kernel.cols[-1], []
    parts: list[Node] = []
    for part in range(2):
        at: dict[Node, Node] = {}
        for node in kernel.body:
            if axis.name in kernel.varies[node] and node.op != "store":
                operands = tuple(at.get(operand, operand) for operand in node.operands)
                at[node] = reindex(replace(node, operands=operands), {axis.name: part})
        wholes += [(node, part) for node in at]
        parts += at.values()
    merged = rebuild([*kernel.stores, *parts])
    known = {
        value: unpair(whole, axis, part)
        for value, (whole, part) in zip(merged[len(kernel.stores) :], wholes, strict=True)
        if whole.op != "index"
    }
    new: dict[Node, Node] = {}
    for node in kernel.body:
        operands = tuple(new[operand] for operand in node.operands)
        outer = kernel.varies[node] & {other.name for other in kernel.cols[:-1]}
        new[node] = known[node] if node in known and outer else replace(node, operands=operands)
    return replace(kernel, stores=rebuild([new[store] for store in kernel.stores]))


def row_kernel(members: Sequence[Member]) -> Kernel | None:
    """One kernel for all of `members`, if their rows, columns and blocks line up."""
    rows = unify([member.rows for member in members if member.piece.axes], "m")
    if rows is None:
        return None
    given = iter(rows[1])
    renamings = [dict(next(given)) if member.piece.axes else {} for member in members]

    needed: list[_Span] = []
    optional: list[_Span] = []
    apart: list[_Span] = []
    for owner, member in enumerate(members):
        needed += [_Span(owner, 1, member.cols)] if member.cols else []
        for element, free in member.free.items():
            outside = extent_of(axis for axis in member.cols if axis in free)
            span = _Span(owner, outside, member.piece.loops[element])
            (apart if rows[0] and not free else optional if outside == 1 else needed).append(span)

    spans: list[_Span] = []
    stores = [member.piece.store for member in members]
    overshoots = any(member.piece.overshoots for member in members)
    for span in dict.fromkeys([*sorted(needed, key=lambda span: span.outside == 1), *optional]):
        if _line_up([*spans, span]):
            spans.append(span)
        elif overshoots and (longer := _rounded_up(span, spans)) and _line_up([*spans, longer]):
            spans.append(longer)
            own = span.axes == members[span.owner].cols
            stores[span.owner] = _stopped_at(stores[span.owner], span.axes[0], own)
        elif span in needed:
            return None
        else:
            apart.append(span)

    cols = unify_spans([(span.outside, span.axes) for span in spans], "n")
    assert cols is not None
    for span, renaming in zip(spans, cols[1], strict=True):
        renamings[span.owner].update(renaming)
    shapes = list(dict.fromkeys(tuple(axis.extent for axis in span.axes) for span in apart))
    for span in apart:
        number = shapes.index(tuple(axis.extent for axis in span.axes))
        for i, axis in enumerate(span.axes):
            renamings[span.owner][axis.name] = (Axis(f"r{number}_{i}", axis.extent),)

    kernel = Kernel("row", rebuild(list(map(renamed, stores, renamings))), rows[0], cols[0])
    kernel = _share_parts(_guard_loads(kernel) if overshoots else kernel)
    return kernel if chunk_sizes(kernel) else None
