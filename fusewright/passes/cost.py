"""How long a variant should take. Only the ranking of one kernel's variants matters."""

from __future__ import annotations

from fusewright.ir.ops import POINTWISE
from fusewright.ir.program import GemmSchedule, Kernel, RowSchedule, Variant, access_of, extent_of
from fusewright.ir.sizes import ceil_div, estimate
from fusewright.ir.target import Target

_MACS_PER_CYCLE = 2048
"""Of one SM's tensor cores, on 16-bit operands."""
_L2_BYTES_PER_CYCLE = 52
"""What one SM can pull while all the others do too."""
_CYCLES_PER_L2_BYTE = 0.001
"""A large GEMM runs at the power limit, where every byte moved lowers the clock."""
_TILE_OVERHEAD = 1500
"""Cycles to drain the MMAs and start the next tile."""
_THREADS_PER_SM = 2048


def _gemm_cycles(kernel: Kernel, schedule: GemmSchedule, rows: int, target: Target) -> float:
    (tile_m, tile_n), (cluster_m, cluster_n) = schedule.tile, schedule.cluster
    batch, cols, depth = (estimate(extent_of(g)) for g in (kernel.batch, kernel.cols, kernel.depth))
    clusters = ceil_div(rows, tile_m * cluster_m) * ceil_div(
        cols * kernel.parts, tile_n * cluster_n
    )
    waves = ceil_div(batch * clusters, target.sm_count // (cluster_m * cluster_n))

    loaded = 2 * depth * (tile_m / cluster_n + tile_n / cluster_m)
    mainloop = max(tile_m * tile_n * depth / _MACS_PER_CYCLE, loaded / _L2_BYTES_PER_CYCLE)
    mainloop += loaded * _CYCLES_PER_L2_BYTE
    mainloop *= 1 + 0.05 * max(0, 4 - schedule.stages)

    instructions = sum(node.op in POINTWISE for node in kernel.body) + len(kernel.edges)
    epilogue = _TILE_OVERHEAD + tile_m * tile_n / kernel.parts * instructions / 96
    if schedule.pingpong:
        # One warpgroup's epilogue hides behind the other's mainloop, but has half the threads.
        return mainloop + (waves - 1) * max(mainloop, epilogue) + 2 * epilogue
    return waves * (mainloop + epilogue)


def _row_cycles(kernel: Kernel, schedule: RowSchedule, rows: int, target: Target) -> float:
    reductions = kernel.find("reduce")
    loops = [node.attrs["over"] for node in reductions] + [kernel.cols]
    threads = schedule.threads_per_row
    cycles = 20.0 * threads.bit_length() * len(reductions)
    for loop in dict.fromkeys(loops):
        along = kernel.rows if schedule.transposed else loop
        edges = [access_of(edge) for edge in kernel.edges if access_of(edge).among(loop)]
        scattered = sum(edge.stride(along[-1:]) not in (0, 1) for edge in edges)
        trips = ceil_div(estimate(extent_of(loop), 64 if loop != kernel.cols else 4096), threads)
        cycles += trips * 50 * (len(edges) + 7 * scattered)
    return (cycles + 200) * ceil_div(rows * threads, target.sm_count * _THREADS_PER_SM)


def cycles(kernel: Kernel, variant: Variant, rows: int, target: Target) -> float:
    if isinstance(variant.schedule, GemmSchedule):
        return _gemm_cycles(kernel, variant.schedule, rows, target)
    return _row_cycles(kernel, variant.schedule, rows, target)
