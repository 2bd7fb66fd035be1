"""The cycles of a GEMM's variant."""

from __future__ import annotations

import math

from fusewright.ir.ops import POINTWISE
from fusewright.ir.program import ALIGNMENT, GemmSchedule, Kernel, Variant, access_of, extent_of
from fusewright.ir.sizes import ceil_div, estimate, symbols
from fusewright.ir.target import Target
from fusewright.passes.cost.rows import DRAM_BYTES_PER_CYCLE

_BYTE_MACS_PER_CYCLE = 4096
"""Of one SM's tensor cores, on 8-bit operands. On 16-bit ones it is half."""
_INTAKE_BYTES_PER_CYCLE = 62
"""What one SM can take in, whether or not it is multicast."""
_CYCLES_PER_L2_BYTE = 0.001
"""A large GEMM runs at the power limit, where every byte moved lowers the clock."""
_THREAD_ACCESSES_PER_CYCLE = {1: 3, 2: 3, 4: 3.5, 8: 3.5}
"""Of a loader's threads, by the bytes in an access."""
_MISSING_ROW = 4
"""Cycles that the copy engine takes to fill one row past the matrix's end with zeros."""
_TILE_OVERHEAD = 1500
"""Cycles to drain the MMAs and start the next tile."""
_PROMOTION_OVERHEAD = 250
"""Cycles a stage in which neither warpgroup has work for the tensor cores."""
_LAUNCH = 3000
_PREFETCH_GAIN = 2000
"""A swapped tile's first weights arrive while the kernel before it ends."""
_CLUSTER_OVERHEAD = 600
"""For each block after the first."""
_STAGE_ROW_BYTES = 128
_SM_GROUPS = 8
"""A cluster lies within one, so each can leave some SMs unused."""


def _mainloop(kernel: Kernel, variant: Variant, rows: int, depth: float) -> float:
    """Of one block's tile. `depth` is in bytes."""
    schedule = variant.schedule
    assert isinstance(schedule, GemmSchedule)
    (tile_m, tile_n), (cluster_m, cluster_n) = schedule.tile, schedule.cluster
    packings = dict(zip(kernel.edges, variant.packings, strict=True))
    a, b = (packings[edges[0]] for edges in kernel.sides.values())
    assert a is not None and b is not None

    # Below 64 columns an MMA waits for its rows to come from shared memory.
    down, across = (tile_n, tile_m) if schedule.swapped else (tile_m, tile_n)
    multiplying = down * max(across, 32 + across / 2) * depth / _BYTE_MACS_PER_CYCLE
    steps = depth / _STAGE_ROW_BYTES
    if kernel.promotes:
        # A warpgroup multiplies a piece, waits for it and adds it, all in sequence.
        piece = across if across <= 192 else across / 2
        each = 210 + piece * (3.2 + 1.5 * schedule.swapped) + 40 * (piece < across)
        in_sequence = steps * each * down / 128 * across / piece
        multiplying = max(multiplying + steps * _PROMOTION_OVERHEAD, in_sequence)
    intake = depth * (tile_m + tile_n) / _INTAKE_BYTES_PER_CYCLE
    intake += steps * _MISSING_ROW * max(0, tile_m - rows) / cluster_n * (not kernel.offsets)
    loaded = depth * (tile_m / cluster_n + tile_n / cluster_m)
    by_threads = sum(
        depth * extent / (packing.alignment * _THREAD_ACCESSES_PER_CYCLE[packing.alignment])
        for extent, packing in ((tile_m, a), (tile_n, b))
        if packing.alignment < ALIGNMENT
    )
    busy = max(multiplying, intake, by_threads) + loaded * _CYCLES_PER_L2_BYTE
    return busy * (1 + 0.05 * max(0, 4 - schedule.stages))


def _operand_bytes(kernel: Kernel, variant: Variant, rows: int) -> tuple[float, float]:
    """What is read, and how much of that is first copied to pad it."""
    read = copied = 0.0
    batch, depth = (estimate(extent_of(group)) for group in (kernel.batch, kernel.depth))
    for edge, packing in zip(kernel.edges, variant.packings, strict=True):
        if packing and edge in kernel.operands:
            access, own = access_of(edge), kernel.operands[edge]
            count = rows if edge is next(iter(kernel.operands)) else estimate(extent_of(own))
            repeats = batch if kernel.offsets or access.among(kernel.batch) else 1
            length = repeats * count * depth * edge.dtype.size
            hoped = symbols(access.stride(packing.groups[1]) or 0)
            read, copied = (
                read + length,
                copied + length * (not (hoped or packing.expected(access))),
            )
    return read, copied


def gemm_cycles(kernel: Kernel, variant: Variant, rows: int, target: Target) -> float:
    schedule = variant.schedule
    assert isinstance(schedule, GemmSchedule)
    (tile_m, tile_n), (cluster_m, cluster_n) = schedule.tile, schedule.cluster
    batch, width, depth = map(
        estimate, (extent_of(kernel.batch), kernel.width, extent_of(kernel.depth))
    )
    down: float = ceil_div(rows, tile_m * cluster_m)
    if kernel.offsets:
        # Groups vary in size, so on average the last tile of each is half empty.
        down = max(1, rows / (tile_m * cluster_m) + 0.5)
    clusters = math.ceil(batch * down * ceil_div(width * kernel.parts, tile_n * cluster_n))
    blocks = cluster_m * cluster_n * schedule.split
    unused = _SM_GROUPS * (blocks - 1) if blocks > 2 else 0
    waves = ceil_div(clusters, (target.sm_count - unused) // blocks)

    size = next(iter(kernel.operands)).dtype.size
    mainloop = _mainloop(kernel, variant, rows, size * depth / schedule.split)
    instructions = sum(node.op in POINTWISE for node in kernel.body) + len(kernel.edges)
    instructions += 20 * (not schedule.buffers)
    epilogue = _TILE_OVERHEAD + tile_m * tile_n / kernel.parts * instructions / 96
    if schedule.swapped:
        # However few the rows, one warp takes all their columns.
        epilogue = _TILE_OVERHEAD / 2 + 2 * instructions * tile_n / kernel.parts
        epilogue += min(rows, tile_m) * tile_n * (1 + 2 * (schedule.split > 1)) / 12
    if schedule.pingpong:
        # One warpgroup's epilogue hides behind the other's mainloop, but has half the threads.
        busy, tail = mainloop + (waves - 1) * max(mainloop, epilogue), 2 * epilogue
    else:
        busy, tail = waves * (mainloop + epilogue) - epilogue, epilogue

    read, copied = _operand_bytes(kernel, variant, rows)
    bandwidth = DRAM_BYTES_PER_CYCLE * target.sm_count
    # Rows in several tiles each fetch the weights, and the L2 does not always merge the requests.
    read *= 1.1 if schedule.swapped and down > 1 else 1
    # Near the point where they are equal, memory and the SMs each hold the other up a little.
    streaming: float = (busy**4 + (read / bandwidth) ** 4) ** (1 / 4)
    start = _LAUNCH + _CLUSTER_OVERHEAD * (blocks - 1) - _PREFETCH_GAIN * schedule.swapped
    return start + streaming + tail + (_LAUNCH + 2.2 * copied / bandwidth if copied else 0)
