"""Gather the pieces of one epilogue into GEMM kernels.

Pieces that read a matmul at several columns, as gating does, get a `dot` for each. Those are the
parts of the tile, and each has its own view of the weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import networkx as nx

from fusewright.ir import sizes
from fusewright.ir.graph import Node, rebuild
from fusewright.ir.ops import REDUCTIONS
from fusewright.ir.program import (
    GROUP,
    Axes,
    Axis,
    Kernel,
    access_of,
    extent_of,
    in_role,
    reduction,
    reindex,
    store,
)
from fusewright.ir.sizes import Size
from fusewright.passes.partition.homes import Cut
from fusewright.passes.partition.pieces import Element, Piece, renamed
from fusewright.passes.partition.ranges import bounds, disjoint, position, steps, unify


@dataclass(frozen=True, eq=False)
class _Placed:
    """A piece whose axes are sorted into those of the matmul."""

    value: Node
    store: Node
    products: tuple[Element, ...]
    batch: Axes
    rows: Axes
    cols: Axes
    depth: Axes

    @property
    def axes(self) -> Axes:
        return (*self.batch, *self.rows, *self.cols)

    @property
    def columns(self) -> list[Size]:
        return list(dict.fromkeys(index[-1] for _, index in self.products))


def _unfused(reason: str, pieces: Sequence[Piece | _Placed]) -> Cut:
    return Cut(reason, *(matmul for piece in pieces for matmul, _ in piece.products))


def _place(piece: Piece) -> _Placed:
    axes = (*piece.axes, *(axis for loop in piece.loops.values() for axis in loop))
    sortings = {
        tuple(
            tuple(steps(i, axes)) for i in (sizes.ravel(index[:-2], node.shape[:-2]), *index[-2:])
        )
        for node, index in piece.products
    }
    batch, rows, cols = sortings.pop()
    if sortings or len(batch + rows + cols) != len(axes) or set(batch + rows + cols) != set(axes):
        raise _unfused("its user broadcasts it, or mixes elements of different tiles", [piece])
    return _Placed(piece.root.value, piece.store, piece.products, batch, rows, cols, piece.depth)


def _overlap(a: _Placed, b: _Placed) -> bool:
    pairs = itertools.product(a.products, b.products)
    return any(x is y and not disjoint(i, a.axes, j, b.axes) for (x, i), (y, j) in pairs)


def _in_parts(wide: _Placed, gated: _Placed) -> list[_Placed]:
    """A piece over all columns as one for each part of `gated`, if those parts tile it."""
    if len(wide.cols) != 1 or len(wide.columns) != 1:
        return [wide]
    (axis,), (column,) = wide.cols, wide.columns
    first, last = bounds(column, wide.cols)
    spans = [bounds(part, gated.cols) for part in gated.columns]
    if (
        column != first + axis.symbol
        or extent_of(gated.cols) * len(spans) != axis.extent
        or not all(sizes.at_most(first, a) and sizes.at_most(b, last) for a, b in spans)
    ):
        return [wide]

    fresh = {old.name: Axis("part_" + old.name, old.extent) for old in gated.cols}
    cols = tuple(fresh.values())

    def at(part: Size) -> _Placed:
        values = {
            axis.name: sizes.substitute(part, {k: a.symbol for k, a in fresh.items()}) - first
        }
        (code,) = rebuild([wide.store], lambda node: reindex(node, values))
        reads = [(m, tuple(sizes.substitute(i, values) for i in at)) for m, at in wide.products]
        return replace(wide, store=code, products=tuple(reads), cols=cols)

    parts = [at(part) for part in gated.columns]
    whole = wide.store.operand
    if axis not in whole.attrs.get("over", ()):
        return parts
    kind, over = whole.attrs["kind"], (*(a for a in whole.attrs["over"] if a != axis), *cols)
    terms = [part.store.operand.operand for part in parts]
    folded = reduce(lambda x, y: Node(REDUCTIONS[kind], (x, y), whole.dtype), terms)
    code = store(access_of(wide.store), reduction(kind, over, folded))
    return [replace(parts[0], store=code, products=sum((p.products for p in parts), ()))]


def _fold_batch(kernel: Kernel) -> Kernel:
    """With one B for the whole batch, the batch is just more rows."""
    rows = (*kernel.batch, *kernel.rows)
    dots = [tuple(map(access_of, dot.operands[:2])) for dot in kernel.find("dot")]
    shared = all(a.stride(rows) is not None and not b.among(kernel.batch) for a, b in dots)
    uncut = all(_all_or_none(rows, node) for node in kernel.find("reduce"))
    return replace(kernel, batch=(), rows=rows) if shared and uncut else kernel


def _all_or_none(group: Axes, node: Node) -> bool:
    return len({axis in node.attrs["over"] for axis in group}) <= 1


def _kernel(placed: Sequence[_Placed], declines: Callable[[Kernel], str | None]) -> Kernel:
    gated = max(placed, key=lambda piece: len(piece.columns))
    if len(gated.columns) > 1:
        placed = [part for piece in placed for part in _in_parts(piece, gated)]

    groups: dict[str, Axes] = {}
    renamings: list[dict[str, Axes]] = [{} for _ in placed]
    for group, letter in (("batch", "b"), ("rows", "m"), ("cols", "n"), ("depth", "k")):
        common = unify([getattr(piece, group) for piece in placed], letter)
        if common is None:
            raise _unfused(f"its users divide its {group} in ways that do not line up", placed)
        groups[group] = common[0]
        for renaming, more in zip(renamings, common[1], strict=True):
            renaming.update(more)
    stores = rebuild([renamed(p.store, r) for p, r in zip(placed, renamings, strict=True)])
    kernel = Kernel("gemm", stores, **groups)  # type: ignore[arg-type]
    if offsets := placed[0].products[0][0].operands[2:]:
        kernel = replace(kernel, batch=(Axis(GROUP, offsets[0].shape[0] - 1),))
    else:
        kernel = _fold_batch(kernel)

    products = {
        (
            node,
            tuple(sizes.substitute(i, {k: position(a) for k, a in renaming.items()}) for i in at),
        )
        for piece, renaming in zip(placed, renamings, strict=True)
        for node, at in piece.products
    }
    for (x, i), (y, j) in itertools.combinations(products, 2):
        if x is y and not disjoint(i, kernel.axes, j, kernel.axes):
            raise _unfused("its users read overlapping ranges of it at different places", placed)
    if len({(dot.operands[0], in_role(dot, "a")) for dot in kernel.find("dot")}) > 1:
        raise _unfused("its user mixes different rows of it", placed)
    for piece, code in zip(placed, stores, strict=True):
        if code.operand.op == "reduce":
            tiled = set(code.operand.attrs["over"]) - set(kernel.batch)
            if not tiled or not all(
                _all_or_none(g, code.operand) for g in (kernel.rows, kernel.cols)
            ):
                reason = "its reduction is not along whole rows or whole columns of the GEMM"
                raise Cut(reason, piece.value.operand)
            if kernel.offsets and tiled & set(kernel.rows):
                raise Cut("it is reduced across the rows of a grouped GEMM", piece.value.operand)
    if objection := declines(kernel):
        raise _unfused(objection, placed)
    return kernel


def gemm_kernels(pieces: Sequence[Piece], declines: Callable[[Kernel], str | None]) -> list[Kernel]:
    """No accumulator is computed twice: pieces that share one share a kernel, or it is cut."""
    placed = [_place(piece) for piece in pieces]
    sharing: nx.Graph[int] = nx.empty_graph(len(placed))
    pairs = itertools.combinations(range(len(placed)), 2)
    sharing.add_edges_from((i, j) for i, j in pairs if _overlap(placed[i], placed[j]))

    kernels: list[tuple[list[_Placed], Kernel]] = []
    for component in sorted(map(sorted, nx.connected_components(sharing))):
        members = [placed[i] for i in component]
        alone = _kernel(members, declines)
        for number, (others, _) in enumerate(kernels):
            try:
                kernels[number] = others + members, _kernel(others + members, declines)
                break
            except Cut:
                continue
        else:
            kernels.append((members, alone))
    return [kernel for _, kernel in kernels]
