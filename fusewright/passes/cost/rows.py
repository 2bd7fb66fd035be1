"""The cycles of a row kernel's variant."""

from __future__ import annotations

import math

from fusewright.ir.chunks import level, row_reductions
from fusewright.ir.program import (
    Axes,
    Kernel,
    RowSchedule,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.sizes import ceil_div, estimate, symbols
from fusewright.ir.target import Target

DRAM_BYTES_PER_CYCLE = 13
"""For each SM."""
_ONE_SM_SHARE = 3
"""How many times that an SM can pull when the others are idle."""
_LATENCY = 700
_IDLE_COST = 0.3
_CLUSTER_COST = {"registers": 0.05, "shared": 0.02, "global": 0.0}
_HOLD_COST = {"registers": 1.0, "shared": 1.05, "global": 1.6}
_BUSY_WORK_PER_BYTE = 3
"""Above this a kernel is short of instruction slots, and gains from fewer, longer threads."""
_BEST_SHARED_TRAFFIC = 1 << 17
"""Bytes in and out of one block. With more, too few blocks fit an SM to hide each other's waits."""
_LONE_ROW_WIDTH = 1 << 22


def _bytes_per_column(kernel: Kernel, variant: Variant, loop: Axes, along: Axes) -> float:
    """Of what varies with both the row and `loop`, marked up where threads take it piecemeal."""
    total = 0.0
    for edge, packing in zip(kernel.edges, variant.packings, strict=True):
        access = access_of(edge)
        if access.among(loop) and (access.among(kernel.rows) or not kernel.rows):
            moved = edge.dtype.size / (level(kernel, edge) if loop == kernel.cols else 1)
            dense = access.stride(access.among(along)[-1:]) in (0, 1)
            total += moved * (1 if packing else 1.5 if dense else 8)
    return total


def row_cycles(kernel: Kernel, variant: Variant, rows: int, target: Target) -> float:
    """The time that the bytes take, plus that of one row from its first load to its last store."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    threads, cluster, reductions = (
        schedule.threads_per_row,
        schedule.blocks_per_row,
        kernel.find("reduce"),
    )
    width, passes = estimate(extent_of(kernel.cols)), len(row_reductions(kernel))
    if not kernel.rows and symbols(extent_of(kernel.cols)):
        width = _LONE_ROW_WIDTH
    in_hand = schedule.chunk * schedule.unroll
    batches = ceil_div(width, in_hand * threads * cluster)
    teams, steps = (cluster, batches) if passes else (batches, 1)

    each = _bytes_per_column(
        kernel, variant, kernel.cols, kernel.rows if schedule.transposed else kernel.cols
    )
    piecemeal = zip(kernel.edges, variant.packings, strict=True)
    work = sum(1 / level(kernel, node) for node in kernel.body)
    work += sum(8 / level(kernel, edge) for edge, packing in piecemeal if not packing)
    idle = teams * steps * in_hand * threads / max(width, 1)
    traffic = width * each * (1 + _IDLE_COST * (idle - 1))
    latency = steps * (
        _LATENCY * (passes + 1 if schedule.hold == "global" else 1)
        + in_hand * work * max(1, threads / 256)
    )
    for loop in dict.fromkeys(
        n.attrs["over"] for n in reductions if n.attrs["over"][0] not in kernel.cols
    ):
        length = estimate(extent_of(loop), 64)
        traffic += length * _bytes_per_column(
            kernel, variant, loop, kernel.rows if schedule.transposed else loop
        )
        latency += _LATENCY * ceil_div(length, 4 * threads)
    latency += len(reductions) * (30 * threads.bit_length() + _LATENCY * (cluster > 1))

    # Measured on long runs of rows: what each departure from the best shape of a block costs.
    traffic *= _HOLD_COST[schedule.hold] if passes else 1
    best_in_hand = 32 if work > _BUSY_WORK_PER_BYTE * each else 16
    staged = schedule.hold == "shared"
    traffic *= 1 + 0.03 * abs(math.log2(in_hand * steps / 64 if staged else in_hand / best_in_hand))
    most_threads = 512 if staged else 256
    traffic *= (
        1
        + 0.08 * max(0, math.log2(threads / most_threads))
        + _CLUSTER_COST[schedule.hold] * math.log2(cluster)
    )
    if staged:
        traffic *= 1 + 0.1 * max(0, math.log2(width * each / cluster / _BEST_SHARED_TRAFFIC))
    if not schedule.transposed and threads * schedule.chunk * each < min(128, width * each):
        traffic *= 2
    traffic += teams * threads * (2 + 2 * len(reductions))

    busy = min(target.sm_count, _ONE_SM_SHARE * teams * ceil_div(rows, schedule.rows_per_block))
    return rows * traffic / (busy * DRAM_BYTES_PER_CYCLE) + latency
