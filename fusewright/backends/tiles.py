"""What one tile of a GEMM can hold, where the copy engine brings its operands."""

from __future__ import annotations

from fusewright.ir import sizes
from fusewright.ir.chunks import BLOCK_SIDES
from fusewright.ir.graph import Node
from fusewright.ir.program import PAIR, Axes, Kernel, Packing, access_of, extent_of
from fusewright.ir.sizes import Size

_MOST_PARTS = 4
_WIDEST_TILE = 256
_NARROWEST_SUBTILE = 32
QUAD_COLUMNS = 8
"""Four lanes hold these between them. They share a scale only if it covers all."""


def block_shape(kernel: Kernel, node: Node) -> tuple[int, int]:
    """The rows and columns of a `block_reduce`. A side that no tile holds is 0."""

    def side(group: Axes) -> int:
        folded = tuple(axis for axis in group if axis in node.attrs["over"])
        extent, trails = extent_of(folded), group[len(group) - len(folded) :] == folded
        return extent if trails and isinstance(extent, int) and extent in (1, *BLOCK_SIDES) else 0

    return side(kernel.rows), side(kernel.cols)


def _pair_widths(kernel: Kernel) -> list[Size]:
    """For each `unpair` along the columns, those from the start of one part to the other's end."""
    axes = {node.attrs["axis"] for node in kernel.find("unpair")} - {PAIR}
    return [extent_of(kernel.cols[kernel.cols.index(a) :]) if a in kernel.cols else 0 for a in axes]


def largest_block(kernel: Kernel) -> tuple[int, int]:
    shapes = [(1, 1), *(block_shape(kernel, node) for node in kernel.find("block_reduce"))]
    shapes += [(1, sizes.estimate(width)) for width in _pair_widths(kernel)]
    return max(rows for rows, _ in shapes), max(cols for _, cols in shapes)


def reduces_over_rows(kernel: Kernel) -> list[Node]:
    return [n for n in kernel.find("reduce") if set(n.attrs["over"]) & set(kernel.rows)]


def declines(kernel: Kernel) -> str | None:
    weights = [access_of(dot.operands[1]) for dot in kernel.find("dot")]
    if len(weights) > _MOST_PARTS:
        return f"its user combines {len(weights)} ranges of columns, and a tile holds {_MOST_PARTS}"
    if len(weights) > 1 and any(b.stride(kernel.cols) is None for b in weights):
        return (
            "its user combines columns within blocks, which the loader cannot bring into one tile"
        )
    height, width = largest_block(kernel)
    odd = any(0 in block_shape(kernel, node) for node in kernel.find("block_reduce"))
    # One thread must hold both parts of a pair.
    apart = set(_pair_widths(kernel)) - {n for n in BLOCK_SIDES if n == 2 or n > QUAD_COLUMNS}
    if odd or apart or width * kernel.parts > _WIDEST_TILE:
        return "its user's blocks do not each lie in one tile"
    if height > 1 and (kernel.offsets or reduces_over_rows(kernel)):
        return "its user's blocks span rows, which this GEMM divides in another way"
    spans = set(filter(None, map(kernel.span, kernel.stores)))
    narrowest = max(_NARROWEST_SUBTILE, width)
    if any(seam % narrowest or any(seam in s[1:] for s in spans) for seam in kernel.seams):
        return "its users' ranges of columns overlap, or do not start where a subtile does"
    return None


def has_scaled_mma(elements: tuple[str, str], scale: str, block: int) -> bool:
    """Whether Blackwell's tensor cores take those types of A and B, with such scales."""
    if elements == ("e2m1x2", "e2m1x2"):
        return (scale, block) in (("e4m3", 16), ("e8m0", 32))
    return "e2m1x2" not in elements and (scale, block) == ("e8m0", 32)


def batch_groups(kernel: Kernel, edge: Node) -> tuple[Axes, ...]:
    return (kernel.batch,) if set(kernel.batch) & set(kernel.strided(edge)) else ()


def operand_packing(kernel: Kernel, edge: Node) -> Packing:
    """As the copy engine needs it. Parts share one MMA, and so one major order."""
    own, ((a,), weights) = kernel.operands[edge], kernel.sides.values()
    across = all(access_of(x).stride(own) == 1 for x in ([a] if edge is a else weights))
    # The tensor cores transpose only 16-bit elements, and a group's rows may start unaligned.
    across = across and edge.dtype.size == 2 and not (edge is a and kernel.offsets)
    return Packing(
        (*((own, kernel.depth) if across else (kernel.depth, own)), *batch_groups(kernel, edge))
    )
