"""Gather the pieces of one epilogue into GEMM kernels.

Pieces that read a matmul at several columns, as gating does, get a `dot` for each. Those are the
parts of the tile, and each has its own view of the weights.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import networkx as nx

from fusewright.ir import sizes
from fusewright.ir.graph import Node, rebuild
from fusewright.ir.ops import REDUCTIONS
from fusewright.ir.sizes import Size
from fusewright.passes.partition.heads import in_heads
from fusewright.passes.partition.homes import Cut
from fusewright.passes.partition.pieces import Piece, renamed
from fusewright.passes.partition.placed import Placed, place, unfused
from fusewright.passes.partition.ranges import bounds, disjoint, unify
from fusewright.passes.partition.spans import side_by_side
from fusewright.passes.partition.untyped import (
    GROUP,
    Axes,
    Axis,
    Kernel,
    access_of,
    extent_of,
    in_role,
    position,
    reduction,
    reindex,
    store,
)

Declines: TypeAlias = Callable[[Kernel], str | None]


def _overlap(a: Placed, b: Placed) -> bool:
    pairs = itertools.product(a.products, b.products)
    return any(x is y and not disjoint(i, a.axes, j, b.axes) for (x, i), (y, j) in pairs)


def _in_parts(wide: Placed, gated: Placed) -> list[Placed]:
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

    def at(part: Size) -> Placed:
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


def _without_gathers(kernel: Kernel) -> Kernel:
    def rule(node: Node) -> Node:
        gathers = node.op == "load" and node.operands and "role" not in node.attrs
        return Node("const", (), node.dtype, attrs={"value": 0}) if gathers else node

    return replace(kernel, stores=rebuild(kernel.stores, rule))


def _kernel(placed: Sequence[Placed], declines: Declines) -> Kernel:
    gated = max(placed, key=lambda piece: len(piece.columns))
    if len(gated.columns) > 1:
        placed = [part for piece in placed for part in _in_parts(piece, gated)]

    pieces = [each.piece for each in placed]
    groups: dict[str, Axes] = {}
    renamings: list[dict[str, Axes]] = [{} for _ in placed]
    for group, letter in (("batch", "b"), ("rows", "m"), ("cols", "n"), ("depth", "k")):
        common = unify([getattr(piece, group) for piece in placed], letter)
        if common is None:
            raise unfused(f"its users divide its {group} in ways that do not line up", pieces)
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
    # The offsets count the kernel's own rows, so those must be the product's, from its first on.
    if kernel.offsets and any(index[-2] != position(kernel.rows) for _, index in products):
        raise unfused("its user skips rows of a grouped GEMM", pieces)
    for (x, i), (y, j) in itertools.combinations(products, 2):
        if x is y and not disjoint(i, kernel.axes, j, kernel.axes):
            raise unfused("its users read overlapping ranges of it at different places", pieces)
    if len({(dot.operands[0], in_role(dot, "a")) for dot in kernel.find("dot")}) > 1:
        raise unfused("its user mixes different rows of it", pieces)
    for piece, code in zip(pieces, stores, strict=True):
        if code.operand.op == "reduce":
            tiled = set(code.operand.attrs["over"]) - set(kernel.batch)
            if not tiled or not all(
                _all_or_none(g, code.operand) for g in (kernel.rows, kernel.cols)
            ):
                reason = "its reduction is not along whole rows or whole columns of the GEMM"
                raise Cut(reason, piece.root.value.operand)
            if kernel.offsets and tiled & set(kernel.rows):
                reason = "it is reduced across the rows of a grouped GEMM"
                raise Cut(reason, piece.root.value.operand)
    if objection := declines(kernel):
        gathers = [node for piece in pieces for node in piece.gathers]
        if gathers and not declines(_without_gathers(kernel)):
            raise Cut(objection, *gathers)
        raise unfused(objection, pieces)
    return kernel


def _sharing(members: list[Placed], declines: Declines) -> tuple[list[Placed], Kernel]:
    """The kernel of pieces that share accumulators: as parts of a tile, or else within heads."""
    pieces = [member.piece for member in members]
    if any(piece.heads for piece in pieces):
        if not (whole := in_heads(members)):
            raise unfused("its user's heads are not runs of its columns", pieces)
        return whole, _kernel(whole, declines)
    try:
        return members, _kernel(members, declines)
    except Cut:
        with contextlib.suppress(Cut):
            if whole := in_heads(members):
                return whole, _kernel(whole, declines)
        raise


def gemm_kernels(pieces: Sequence[Piece], declines: Declines) -> list[Kernel]:
    """No accumulator is computed twice: pieces that share one share a kernel, or it is cut."""
    placed = list(map(place, pieces))
    sharing: nx.Graph[int] = nx.empty_graph(len(placed))
    pairs = itertools.combinations(range(len(placed)), 2)
    sharing.add_edges_from((i, j) for i, j in pairs if _overlap(placed[i], placed[j]))

    kernels: list[tuple[list[Placed], Kernel]] = []
    for component in sorted(map(sorted, nx.connected_components(sharing))):
        members, alone = _sharing([placed[i] for i in component], declines)
        for number, (others, _) in enumerate(kernels):
            try:
                kernels[number] = others + members, _kernel(others + members, declines)
                break
            except Cut:
                continue
        else:
            kernels.append((members, alone))
    if kernels[1:] and (whole := in_heads(placed)) and (stretched := side_by_side(whole)):
        with contextlib.suppress(Cut):
            return [_kernel(stretched, declines)]
    return [kernel for _, kernel in kernels]
