"""The pieces of an epilogue, with their axes sorted into those of the matmul."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Size
from fusewright.passes.partition.homes import Cut
from fusewright.passes.partition.pieces import Element, Piece
from fusewright.passes.partition.ranges import steps
from fusewright.passes.partition.untyped import Axes


@dataclass(frozen=True, eq=False)
class Placed:
    piece: Piece
    store: Node
    products: tuple[Element, ...]
    """Leaving out those that are terms of a reduction over a head."""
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


def unfused(reason: str, pieces: Iterable[Piece]) -> Cut:
    """Heads go to a row kernel before a matmul goes to memory, as they may be all that is wrong."""
    pieces = list(pieces)
    if heads := [node for piece in pieces for node, _ in piece.heads]:
        return Cut(reason, *heads, readers="none")
    return Cut(reason, *(matmul for piece in pieces for matmul, _ in piece.products))


def place(piece: Piece) -> Placed:
    inner = {axis.name for loop in piece.heads.values() for axis in loop}
    loops = (axis for loop in piece.loops.values() for axis in loop if axis.name not in inner)
    axes = (*piece.axes, *loops)
    products = tuple(p for p in piece.products if not sizes.symbols(*p[1]) & inner)
    sortings = {
        tuple(
            tuple(steps(i, axes)) for i in (sizes.ravel(index[:-2], node.shape[:-2]), *index[-2:])
        )
        for node, index in products
    }
    batch, rows, cols = next(iter(sortings), ((), (), ()))
    every = batch + rows + cols
    if len(sortings) != 1 or len(every) != len(axes) or set(every) != set(axes):
        raise unfused("its user broadcasts it, or mixes elements of different tiles", [piece])
    return Placed(piece, piece.store, products, batch, rows, cols, piece.depth)
