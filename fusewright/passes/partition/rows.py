"""Gather pieces that use no matmul into row kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.ir import sizes
from fusewright.ir.graph import rebuild
from fusewright.ir.program import Axes, Axis, Kernel, extent_of
from fusewright.passes.partition.homes import Cut
from fusewright.passes.partition.pieces import Piece, renamed
from fusewright.passes.partition.ranges import unify


@dataclass(frozen=True)
class _Member:
    piece: Piece
    split: int
    """How many of its axes are rows."""


def _splits(piece: Piece) -> list[int]:
    """Where the piece's axes can divide into rows and columns, the best first."""
    count = len(piece.axes)
    if not piece.loops:
        return list(dict.fromkeys([max(count - 1, 0), *range(count, 0, -1)]))
    names = [axis.name for axis in piece.axes]
    every = {*names, *(axis.name for loop in piece.loops.values() for axis in loop)}
    uses = {(node, index): sizes.symbols(*index) & every for node, index in piece.loops}
    # A whole-tensor reduction would leave one block to do all the work that follows it.
    leading = [len(u) for u in uses.values() if u == set(names[: len(u)]) and (u or count <= 1)]
    split = max(leading, default=None)
    strays = [node for (node, _), u in uses.items() if split is None or u != set(names[:split])]
    if strays or split is None:
        raise Cut("its user's rows are not the rows that it reduces", *strays)
    return [split]


def _kernel(members: Sequence[_Member]) -> Kernel | None:
    rows = unify([member.piece.axes[: member.split] for member in members], "m")
    if rows is None:
        return None
    renamings = [dict(renaming) for renaming in rows[1]]
    spans = [(i, m.piece.axes[m.split :]) for i, m in enumerate(members) if m.piece.axes[m.split :]]
    loops = [(i, loop) for i, m in enumerate(members) for loop in m.piece.loops.values() if loop]

    # A reduction that walks the same range as the columns shares their values.
    apart: dict[tuple[int, Axes], None] = {}
    for loop in loops:
        if unify([axes for _, axes in (*spans, loop)], "n"):
            spans.append(loop)
        else:
            apart[loop] = None
    cols = unify([axes for _, axes in spans], "n")
    if cols is None:
        return None
    for (owner, _), renaming in zip(spans, cols[1], strict=True):
        renamings[owner].update(renaming)
    for number, (owner, axes) in enumerate(apart):
        renamings[owner].update(
            {axis.name: (Axis(f"r{number}_{i}", axis.extent),) for i, axis in enumerate(axes)}
        )
    stores = [renamed(m.piece.store, r) for m, r in zip(members, renamings, strict=True)]
    return Kernel("row", rebuild(stores), rows[0], cols[0])


def row_kernels(pieces: Sequence[Piece]) -> list[Kernel]:
    """As few kernels as will hold `pieces`, none of which may need another."""
    kernels: list[tuple[list[_Member], Kernel]] = []

    def join(piece: Piece, split: int) -> bool:
        for number, (members, kernel) in enumerate(kernels):
            lone_scalar = not piece.axes and not piece.loops and kernel.cols
            if extent_of(kernel.rows) == extent_of(piece.axes[:split]) and not lone_scalar:
                grown = [*members, _Member(piece, split)]
                if merged := _kernel(grown):
                    kernels[number] = grown, merged
                    return True
        return False

    # Reductions fix what a row is, so they go first and the rest adapts.
    for piece in sorted(pieces, key=lambda piece: (not piece.loops, -len(piece.axes))):
        splits = _splits(piece)
        if not any(join(piece, split) for split in splits):
            alone = [_Member(piece, splits[0])]
            kernel = _kernel(alone)
            assert kernel is not None
            kernels.append((alone, kernel))
    return [kernel for _, kernel in kernels]
