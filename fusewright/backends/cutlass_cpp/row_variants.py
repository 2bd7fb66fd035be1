"""The one variant of a row kernel. It checks strides and alignment as it runs, so it is general."""

from __future__ import annotations

import math

from fusewright.ir import chunks, sizes
from fusewright.ir.chunks import WARP
from fusewright.ir.program import Axes, Kernel, RowSchedule, Variant, access_of, extent_of

_BLOCK_THREADS = 128
"""Short rows share a block until it has this many."""
_USUAL_TEAM, _LARGEST_TEAM = 256, 512
_USUAL_COLUMNS, _MOST_HELD = 16, 32
"""In a thread's hands at a time."""
_MOST_CHUNKS = 8
_TRANSPOSED_TEAM = 8


def _chunk(kernel: Kernel) -> int:
    """Eight columns, or four if those fill a store's 16 bytes."""
    wide = any(edge.dtype.size >= 4 and chunks.level(kernel, edge) == 1 for edge in kernel.stores)
    return max(chunks.chunk_sizes(kernel), key=lambda n: (math.gcd(n, 4 if wide else 8), -n))


def _loops(kernel: Kernel) -> list[Axes]:
    overs = (node.attrs["over"] for node in kernel.find("reduce"))
    return [over for over in overs if over[0] not in kernel.cols]


def _runs_down_the_rows(kernel: Kernel) -> bool:
    """Whether all that a team goes through is dense along the rows."""
    strides = [
        access_of(edge).stride(kernel.rows[-1:])
        for edge in kernel.edges
        if access_of(edge).among(kernel.rows)
        and any(map(access_of(edge).among, (kernel.cols, *_loops(kernel))))
    ]
    return set(strides) == {1}


def _schedule(kernel: Kernel) -> RowSchedule:
    blocks = (chunks.block_of(kernel, node) for node in kernel.find("reduce"))
    widest = max((block[0] for block in blocks if block), default=0)
    tied, width = bool(chunks.row_reductions(kernel)), extent_of(kernel.cols)
    if not widest and _runs_down_the_rows(kernel):
        chunk = chunks.chunk_sizes(kernel)[0]
        unroll = min(4, sizes.ceil_div(sizes.estimate(width), chunk * _TRANSPOSED_TEAM)) or 1
        return RowSchedule(_TRANSPOSED_TEAM, WARP, chunk, unroll, "global", transposed=True)

    chunk = _chunk(kernel)
    count = max(1, sizes.ceil_div(sizes.estimate(width), chunk))
    usual, most = (min(max(1, n // chunk), _MOST_CHUNKS) for n in (_USUAL_COLUMNS, _MOST_HELD))
    longest = max((sizes.estimate(extent_of(loop), WARP) for loop in _loops(kernel)), default=1)
    wanted = max(sizes.ceil_div(count, usual), min(count, 4), widest // chunk, longest)
    team = min(1 << (wanted - 1).bit_length(), _USUAL_TEAM)
    if _loops(kernel) and not kernel.rows:
        team = _USUAL_TEAM
    if tied and count > team * most:
        team = _LARGEST_TEAM
    share = sizes.ceil_div(count, team)
    held = tied and isinstance(width, int) and share <= most
    unroll = share if held else min(share, usual)
    rows = max(1, _BLOCK_THREADS // team)
    return RowSchedule(team, rows, chunk, unroll, "registers" if held else "global")


def row_variant(kernel: Kernel) -> Variant:
    return Variant(_schedule(kernel), (None,) * len(kernel.edges))
