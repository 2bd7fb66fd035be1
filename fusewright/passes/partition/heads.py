"""Put an epilogue that works within heads over every column of them, with a single dot.

A norm reads a whole head, and a rotation reads two columns of it, each for half of the results.
Over all columns, the first is a `block_reduce` and the second an `unpair` along a new axis of two.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.graph import Node, reachable, rebuild
from fusewright.ir.sizes import Size
from fusewright.passes.partition.placed import Placed
from fusewright.passes.partition.ranges import steps
from fusewright.passes.partition.untyped import (
    Axis,
    access_of,
    extent_of,
    free_symbols,
    position,
    reindex,
    store,
    unpair,
)

HALF = Axis("half", 2)


def _joint(first: Node, second: Node) -> Node:
    """Of nodes that differ only in their indices: `first` where HALF is 0, and else `second`."""

    def between(a: Size, b: Size) -> Size:
        return a + (b - a) * HALF.symbol

    attrs = dict(first.attrs)
    if first.op == "index":
        attrs["value"] = between(first.attrs["value"], second.attrs["value"])
    elif "access" in attrs:
        index = tuple(map(between, access_of(first).index, access_of(second).index))
        attrs["access"] = replace(access_of(first), index=index)
    return replace(first, operands=tuple(map(_joint, first.operands, second.operands)), attrs=attrs)


def _either(first: Node, second: Node) -> Node:
    """A rounding stays outermost, where a store does it for free."""
    if first.op == second.op == "cast" and first.operand.dtype == second.operand.dtype:
        return replace(first, operands=(_either(first.operand, second.operand),))
    half = Node("index", (), I64, attrs={"value": HALF.symbol})
    lower = Node("eq", (half, Node("const", (), I64, attrs={"value": 0})), BOOL)
    return Node("select", (lower, first, second), first.dtype)


def _distance(placed: Placed) -> Size:
    return extent_of(placed.cols[placed.cols.index(HALF) + 1 :])


def _follows(first: Node, second: Node, distance: Size) -> bool:
    a, b = access_of(first), access_of(second)
    return a.buffer == b.buffer and b.offset - a.offset == distance and a.limits == b.limits


def _over_all_columns(placed: Placed) -> Placed | None:
    """With its reductions over the trailing axes of columns that form one dense run."""
    (matmul, index), piece = placed.products[0], placed.piece
    column, *others = sorted(placed.columns, key=sizes.estimate)
    if others[1:] or any(m is not matmul or i[:-1] != index[:-1] for m, i in piece.products):
        return None
    if others and not isinstance(others[0] - column, int):
        return None
    column = column + sum(other - column for other in others) * HALF.symbol
    cols = tuple(steps(column, (*placed.cols, HALF)))
    if not isinstance(column - position(cols), int):
        return None

    trailing = {extent_of(cols[i:]): cols[i:] for i in range(len(cols))}
    blocks = {loop: trailing.get(extent_of(loop), ()) for loop in piece.heads.values()}
    if not all(len(loop) == 1 and block for loop, block in blocks.items()):
        return None
    values = {loop[0].name: position(block) for loop, block in blocks.items()}
    terms = (i[-1] for _, i in set(piece.products) - set(placed.products))
    if any(sizes.substitute(term, values) != column for term in terms):
        return None

    def rule(node: Node) -> Node:
        if node.op == "reduce" and (block := blocks.get(node.attrs["over"])):
            return replace(node, op="block_reduce", attrs={**node.attrs, "over": block})
        return reindex(node, values)

    (code,) = rebuild([placed.store], rule)
    return replace(placed, store=code, products=((matmul, (*index[:-1], column)),), cols=cols)


def _with_stores_joined(pieces: list[Placed]) -> list[Placed]:
    """Two pieces that each fill half of every head become one."""
    halved = [p for p in pieces if HALF in p.cols and p.store.operand.op != "reduce"]
    for a, b in itertools.permutations(halved, 2):
        alike = (a.products, a.axes) == (b.products, b.axes) and a in pieces and b in pieces
        if alike and _follows(a.store, b.store, _distance(a)):
            places = (replace(piece.store, operands=()) for piece in (a, b))
            code = store(access_of(_joint(*places)), _either(a.store.operand, b.store.operand))
            pieces = [replace(a, store=code) if p is a else p for p in pieces if p is not b]
    return pieces


def _with_reads_joined(placed: Placed) -> Placed:
    """The two dots, and loads as far apart, become the parts of one that covers the head."""
    if HALF not in placed.cols:
        return placed
    (code,) = rebuild([placed.store])
    body = reachable([code])
    halved = [node for node, used in free_symbols(body).items() if HALF.name not in used]
    dots = [node for node in halved if node.op == "dot"]
    dots.sort(key=lambda dot: sizes.estimate(access_of(dot.operands[1]).offset))
    operands = {x for node in body if node.op == "dot" for x in node.operands}
    loads = [n for n in halved if n.op == "load" and not n.operands and n not in operands]
    twins = (
        pair for pair in itertools.permutations(loads, 2) if _follows(*pair, _distance(placed))
    )

    parts: dict[Node, Node] = {}
    for pair in (dots, *twins):
        if not parts.keys() & set(pair):
            whole = _joint(pair[0], pair[-1])
            parts |= {node: unpair(whole, HALF, part) for part, node in enumerate(pair)}
    return replace(placed, store=rebuild([code], lambda node: parts.get(node, node))[0])


def in_heads(pieces: Sequence[Placed]) -> list[Placed] | None:
    """The same work, with each piece reading one dense run of columns, if that is possible."""
    whole = [made for piece in pieces if (made := _over_all_columns(piece))]
    if len(whole) < len(pieces):
        return None
    return list(map(_with_reads_joined, _with_stores_joined(whole)))
