"""Gather pieces that use no matmul into row kernels: what is a row, and who shares a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node, reachable
from fusewright.passes.partition.columns import Member, row_kernel
from fusewright.passes.partition.homes import Cut
from fusewright.passes.partition.pieces import Element, Piece, renamed
from fusewright.passes.partition.untyped import (
    Axes,
    Axis,
    Buffer,
    Kernel,
    access_of,
    buffers_of,
    chunk_sizes,
    extent_of,
)

_LONGEST_BLOCK = 512
_LONGEST_LONE_ROW = 1 << 16


def _small(axes: Axes, most: int) -> bool:
    return sizes.at_most(extent_of(axes), most)


def _free_axes(piece: Piece) -> dict[Element, frozenset[Axis]]:
    """For each reduction, the piece's axes that choose among its results."""
    inside = {axis.name for loop in piece.loops.values() for axis in loop}
    uses = {element: sizes.symbols(*element[1]) for element, loop in piece.loops.items() if loop}
    if nested := [node for (node, _), names in uses.items() if names & inside]:
        raise Cut("another reduction runs over its results", nested[0], readers="outer reductions")
    return {e: frozenset(a for a in piece.axes if a.name in names) for e, names in uses.items()}


def _placings(piece: Piece) -> list[Member]:
    """The ways to divide a piece's axes into rows and columns, the best first."""
    axes, free = piece.axes, _free_axes(piece)
    lone = len(axes) <= 1 or _small(axes, _LONGEST_LONE_ROW)
    # Every block repeats a reduction of everything, so that must be short: a vector at most.
    for (node, index), used in free.items():
        short = node.operand.op == "reduce" or len(piece.loops[node, index]) == 1
        if not (used or lone or short):
            raise Cut("it reduces a whole tensor, which each block would have to repeat", node)

    chain = sorted(dict.fromkeys(used for used in free.values() if used or lone), key=len)
    strays = [small for small, large in itertools.pairwise(chain) if not small < large]
    strays += [used for used in chain if axes and axes[-1] in used and len(used) < len(axes)]
    if strays:
        nodes = [node for (node, _), used in free.items() if used in strays]
        raise Cut("its user's rows are not the rows that it reduces", *nodes)
    axes = tuple(sorted(axes, key=lambda axis: sum(axis not in used for used in chain)))

    if not chain:
        symbolic = [i + 1 for i, axis in enumerate(axes[:-1]) if sizes.symbols(axis.extent)]
        splits = [max(symbolic, default=int(len(axes) > 1)), *range(len(axes), 0, -1)]
    else:
        splits = [len(chain[0])]
        # Short reductions along the last axis are blocks of a longer row, if there is one.
        if splits[0] > 1 and all(
            _small(piece.loops[node, index], _LONGEST_BLOCK)
            and node.attrs["axes"] == (len(node.operand.shape) - 1,)
            for (node, index), used in free.items()
            if used
        ):
            static = isinstance(axes[splits[0] - 1].extent, int)
            splits.insert(0 if static else 1, splits[0] - 1)
    return [Member(piece, axes[:split], axes[split:], free) for split in dict.fromkeys(splits)]


def _read_by(pieces: Sequence[Piece]) -> set[Buffer]:
    body = reachable(piece.store for piece in pieces)
    return {access_of(node).buffer for node in body if node.op == "load"}


def _vector_width(kernel: Kernel) -> int:
    return max(math.gcd(chunk, 8) for chunk in chunk_sizes(kernel))


def is_fill(piece: Piece) -> bool:
    """A scatter of constants, such as the padding of a layout. Any spare threads can do it."""
    return len(piece.store.operands) > 1 and not _read_by([piece])


def _as_fill(piece: Piece, number: int) -> Node:
    over = tuple(Axis(f"f{number}_{i}", axis.extent) for i, axis in enumerate(piece.axes))
    code = renamed(
        piece.store, {old.name: (new,) for old, new in zip(piece.axes, over, strict=True)}
    )
    return replace(code, attrs={**code.attrs, "over": over})


def row_kernels(pieces: Sequence[Piece]) -> list[Kernel]:
    """As few kernels as will hold `pieces`, none of which may need another."""
    kernels: list[tuple[list[Member], Kernel]] = []

    def join(member: Member) -> bool:
        for number, (members, kernel) in enumerate(kernels):
            if member.piece.axes:
                suits = extent_of(kernel.rows) == extent_of(member.rows)
            else:
                # A single value goes where what it reads is read anyway, or with other such values.
                read = _read_by([other.piece for other in members])
                suits = _read_by([member.piece]) <= read or not any(m.piece.axes for m in members)
                done = {element for other in members for element in other.free}
                suits = suits and (not kernel.rows or member.free.keys() <= done)
            merged = row_kernel([*members, member]) if suits else None
            if merged and _vector_width(merged) >= _vector_width(kernel):
                kernels[number] = [*members, member], merged
                return True
        return False

    def add(piece: Piece) -> None:
        placings = _placings(piece)
        if any(join(member) for member in placings):
            return
        for member in placings:
            if kernel := row_kernel([member]):
                return kernels.append(([member], kernel))
        blocks = [
            node
            for (node, _), used in placings[0].free.items()
            if len(used) > len(placings[0].rows)
        ]
        raise Cut("its blocks do not line up with the lanes of a warp", *blocks)

    # Reductions fix what a row is, so they go first and the rest adapts.
    fills = [piece for piece in pieces if is_fill(piece)]
    for piece in sorted(pieces, key=lambda p: (not p.axes, not p.loops, -len(p.axes))):
        if piece not in fills:
            add(piece)
    done = [kernel for _, kernel in kernels]
    for number, piece in enumerate(fills):
        fill, buffer = _as_fill(piece, number), access_of(piece.store).buffer
        writers = [i for i, kernel in enumerate(done) if buffer in buffers_of(kernel.stores)]
        if writers:
            done[writers[0]] = replace(done[writers[0]], stores=(*done[writers[0]].stores, fill))
        else:
            done += filter(None, [row_kernel(_placings(piece)[:1])])
    return done
