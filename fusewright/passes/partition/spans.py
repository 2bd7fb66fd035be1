"""Give neighbouring ranges of a matmul's columns one kernel, although their bodies differ.

Each piece is stretched over all of the columns, with limits that keep it to its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node, reachable, rebuild
from fusewright.ir.sizes import Size
from fusewright.passes.partition.heads import HALF
from fusewright.passes.partition.placed import Placed
from fusewright.passes.partition.untyped import Axis, access_of, extent_of, position, reindex


def _span(placed: Placed) -> range:
    start = sizes.estimate(placed.columns[0] - position(placed.cols))
    return range(start, start + sizes.estimate(extent_of(placed.cols)))


def _stretched(placed: Placed, whole: range) -> Placed | None:
    cols, span, body = placed.cols, _span(placed), reachable([placed.store])
    bound = {HALF, *(axis for node in body for axis in node.attrs.get("over", ()))}
    # A lone head has no axis that counts heads, so it gains one.
    inner = cols if cols[0] in bound else cols[1:]
    each = sizes.estimate(extent_of(inner))
    first, rest = divmod(span.start - whole.start, each)
    mover = next((axis for axis in cols if axis != HALF), None)
    if rest or len(whole) % each or mover is None:
        return None

    outer = Axis("span", len(whole) // each)
    within: Size = outer.symbol - first
    step = sizes.estimate(sizes.coefficient(position(cols), mover.name))
    values = {mover.name: within * (each // step) + mover.symbol * (mover in inner)}
    limits = (within, len(span) // each - 1 - within) if span != whole else ()
    operands = {x for node in body if node.op == "dot" for x in reachable(node.operands)}

    def rule(node: Node) -> Node:
        moved = reindex(node, values)
        if "access" not in node.attrs or node in operands or not access_of(moved).among([outer]):
            return moved
        return replace(moved, attrs={"access": replace(access_of(moved), limits=limits)})

    ((matmul, index),) = placed.products
    product = matmul, (*index[:-1], sizes.substitute(index[-1], values))
    (code,) = rebuild([placed.store], rule)
    return replace(placed, store=code, products=(product,), cols=(outer, *inner))


def _may_stretch(placed: Placed) -> bool:
    """A temporary is left out: `fuse_blocks` may save it altogether, if it has no limits."""
    static = bool(placed.cols) and isinstance(extent_of(placed.cols), int)
    kept = access_of(placed.store).buffer.role != "temporary"
    return static and kept and not placed.store.operands[1:]


def side_by_side(pieces: Sequence[Placed]) -> list[Placed] | None:
    """For pieces that each read a dense run of one matmul, where the runs leave no gap."""
    if len({p.products[0][0] for p in pieces}) > 1 or not all(map(_may_stretch, pieces)):
        return None
    spans = sorted(map(_span, pieces), key=lambda span: span.start)
    whole = spans[0]
    for span in spans:
        if span.start > whole.stop:
            return None
        whole = range(whole.start, max(whole.stop, span.stop))
    stretched = [made for piece in pieces if (made := _stretched(piece, whole))]
    return stretched if len(stretched) == len(pieces) else None
