"""How the columns of a row kernel can be dealt to threads, in chunks of neighbours."""

from __future__ import annotations

import math

from fusewright.ir.graph import Node
from fusewright.ir.program import Axes, Axis, Kernel, extent_of

WARP = 32
MOST_PER_CHUNK = 32
BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128)
"""Of the blocks that a GEMM's epilogue may work on."""


def columns_after(kernel: Kernel, axis: Axis) -> int:
    """Columns for each step along `axis`. An axis that is folded or paired has a fixed number."""
    count = extent_of(kernel.cols[kernel.cols.index(axis) + 1 :])
    assert isinstance(count, int)
    return count


def level(kernel: Kernel, node: Node) -> int:
    """How many neighbouring columns share one value of `node`."""
    count = 1
    for axis in reversed(kernel.cols):
        if axis.name in kernel.varies[node] or not isinstance(axis.extent, int):
            break
        count *= axis.extent
    return count


def block_of(kernel: Kernel, node: Node) -> tuple[int, int] | None:
    """For a reduction within blocks: the columns in a block, and those that share one term."""
    first, last = node.attrs["over"][0], node.attrs["over"][-1]
    if first not in kernel.cols[1:]:
        return None
    before = kernel.cols[kernel.cols.index(first) - 1]
    return columns_after(kernel, before), columns_after(kernel, last)


def row_reductions(kernel: Kernel) -> list[Node]:
    """Those that tie all of a row's columns together."""
    return [node for node in kernel.find("reduce") if node.attrs["over"][:1] == kernel.cols[:1]]


def digits(cols: Axes, chunk: int) -> dict[Axis, int] | None:
    """How far a chunk reaches along each axis, outermost first, if it cuts them evenly.

    It may cut a symbolic axis only if that is the first, whose length a launch then checks.
    """
    found: dict[Axis, int] = {}
    for axis in reversed(cols):
        if chunk == 1:
            break
        if isinstance(axis.extent, int):
            count = math.gcd(axis.extent, chunk)
            if count not in (axis.extent, chunk):
                return None
        elif axis is cols[0]:
            count = chunk
        else:
            return None
        found[axis], chunk = count, chunk // count
    return dict(reversed(found.items())) if chunk == 1 else None


def chunk_sizes(kernel: Kernel) -> list[int]:
    """Those that keep each pair in one thread, and each block in a power of two of lanes."""
    paired = [node.attrs["axis"] for node in kernel.find("unpair")]
    paired += kernel.cols[-1:] if kernel.find("pair") else ()
    least = max((2 * columns_after(kernel, axis) for axis in paired), default=1)
    spans = [span for node in kernel.find("reduce") for span in block_of(kernel, node) or ()]
    return [
        chunk
        for chunk in range(least, MOST_PER_CHUNK + 1)
        if digits(kernel.cols, chunk) is not None
        and all(span <= chunk or WARP % (span // chunk) == 0 for span in spans)
    ]
