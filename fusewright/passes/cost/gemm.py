"""The cycles of a GEMM's variants."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusewright.ir.graph import Node
from fusewright.ir.ops import POINTWISE
from fusewright.ir.program import (
    ALIGNMENT,
    GemmSchedule,
    Kernel,
    Packing,
    Variant,
    access_of,
    extent_of,
)
from fusewright.ir.sizes import ceil_div, estimate, symbols
from fusewright.ir.target import Target
from fusewright.passes.cost.rows import DRAM_BYTES_PER_CYCLE

_BYTE_MACS_PER_CYCLE = 4096
"""Of one SM's tensor cores, on 8-bit operands. On 16-bit ones it is half."""
_INTAKE_BYTES_PER_CYCLE = 58
"""What one SM can take in, whether or not it is multicast."""
_CYCLES_PER_L2_BYTE = 0.001
"""A large GEMM runs at the power limit, where every byte moved lowers the clock."""
_THREAD_ACCESSES_PER_CYCLE = {1: 3, 2: 3, 4: 3.5, 8: 3.5}
"""Of a loader's threads, by the bytes in an access."""
_MISSING_ROW = 4
"""Cycles that the copy engine takes to fill one row past the matrix's end with zeros."""
_TILE_OVERHEAD = 1500
"""Cycles to drain the MMAs and start the next tile."""
_SUBTILE_WAIT = 600
"""For a subtile of an input, where it has one buffer and so cannot be fetched ahead."""
_LAUNCH = 3000
_PREFETCH_GAIN = 2000
"""A swapped tile's first weights arrive while the kernel before it ends."""
_ABSENT_SWAPPED_ROW = 45
"""Measured on 16 rows, where each 16 more in a swapped tile take 0.3 to 0.5 µs."""
_CLUSTER_OVERHEAD = 600
"""For each block after the first. Ping-pong hides a third of it."""
_LINE = 128
"""Bytes of depth in a stage."""
_SM_GROUPS = 8
"""A cluster lies within one, so each can leave some SMs unused."""


class GemmModel:
    """Works out what it can once for the kernel, and then once for each variant."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.sm_count = target.sm_count
        self.bandwidth = DRAM_BYTES_PER_CYCLE * target.sm_count
        self.parts, self.promotes = kernel.parts, kernel.promotes
        self.grouped = bool(kernel.offsets)
        self.sides = [(edges, kernel.edges.index(edges[0])) for edges in kernel.sides.values()]
        self.batch, self.width = estimate(extent_of(kernel.batch)), estimate(kernel.width)
        self.depth = estimate(extent_of(kernel.depth)) * kernel.sides["a"][0].dtype.size
        self.instructions = sum(node.op in POINTWISE for node in kernel.body) + len(kernel.edges)
        inputs = (access_of(n) for n in kernel.find("load") if n not in kernel.mainloop_loads)
        self.reads_tiles = any(a.among(kernel.rows) and a.among(kernel.cols) for a in inputs)
        self.a_bytes, self.b_bytes = (
            self.depth * (self.batch if self.grouped or access_of(edge).among(kernel.batch) else 1)
            for (edge, *_), _ in self.sides
        )
        """For each row of A, and for each column of B."""
        self._copies: dict[tuple[Node, int], bool] = {}

    def _copied(self, edge: Node, packing: Packing) -> bool:
        if (key := (edge, packing.alignment)) not in self._copies:
            hoped = symbols(access_of(edge).stride(packing.groups[1]) or 0)
            self._copies[key] = not (hoped or packing.expected(access_of(edge)))
        return self._copies[key]

    def _overlaps(self, schedule: GemmSchedule) -> bool:
        """Whether one tile's epilogue runs during the next one's mainloop."""
        return schedule.pingpong

    def _lines(self, schedule: GemmSchedule) -> int:
        """That a block takes in for one stage."""
        return sum(schedule.tile)

    def _multiplying(self, schedule: GemmSchedule) -> float:
        """For one stage."""
        down, across = schedule.tile[::-1] if schedule.swapped else schedule.tile
        # Below 64 columns an MMA waits for its rows to come from shared memory.
        cycles = down * max(across, 32 + across / 2) * _LINE / _BYTE_MACS_PER_CYCLE
        if not self.promotes:
            return cycles
        # A warpgroup multiplies a piece, waits for it and adds it, all in sequence.
        piece = across if across <= 192 else across / 2
        each = 210 + piece * (3.2 + 3 * schedule.swapped) + 40 * (piece < across)
        return max(cycles + 200, each * down / 128 * across / piece)

    def __call__(self, variant: Variant) -> Callable[[int], float]:
        schedule = variant.schedule
        assert isinstance(schedule, GemmSchedule)
        (tile_m, tile_n), (cluster_m, cluster_n) = schedule.tile, schedule.cluster
        swapped, split = schedule.swapped, schedule.split
        steps = self.depth / _LINE / split

        by_threads, copies = 0.0, []
        for extent, (edges, number) in zip(schedule.tile, self.sides, strict=True):
            packing = variant.packings[number]
            copies.append(packing is not None and self._copied(edges[0], packing))
            if (unit := packing.alignment if packing else edges[0].dtype.size) < ALIGNMENT:
                by_threads += _LINE * extent / (unit * _THREAD_ACCESSES_PER_CYCLE[unit])
        least = max(self._multiplying(schedule), by_threads)
        intake = _LINE * self._lines(schedule) / _INTAKE_BYTES_PER_CYCLE
        if schedule.pingpong and cluster_m * cluster_n > 1 and not self.grouped:
            # Measured: its loads never pause for an epilogue, and so come closer to the peak.
            intake *= 0.94
        missing = 0 if self.grouped else _MISSING_ROW / cluster_n
        power = _LINE * (tile_m / cluster_n + tile_n / cluster_m) * _CYCLES_PER_L2_BYTE
        if self.grouped and not schedule.pingpong and cluster_m * cluster_n > 1:
            # Measured: here a cluster costs more than its multicast saves.
            power *= 2
        if schedule.pingpong and tile_m == tile_n and cluster_m > 1:
            # Measured: of two clusters that move as much, the one that shares A is faster.
            power *= 1.1
        steps *= 1 + 0.05 * max(0, 4 - schedule.stages)

        work = (self.instructions + 20 * (not schedule.buffers)) * tile_n / self.parts
        # However few the rows of a swapped tile, one warp takes all their columns.
        finish = _TILE_OVERHEAD / 2 + 2 * work if swapped else _TILE_OVERHEAD + tile_m * work / 96
        if self.reads_tiles and schedule.buffers == 1 and not (swapped or schedule.pingpong):
            finish += _SUBTILE_WAIT * tile_m / 128 * tile_n / self.parts / schedule.subtile
        elif self.reads_tiles and schedule.buffers * schedule.subtile == 32 and not swapped:
            # Ping-pong hides those waits behind a mainloop, unless they are this many.
            finish += _SUBTILE_WAIT
        exchange = swapped * tile_n * (1 + 2 * (split > 1)) / 12

        blocks = cluster_m * cluster_n * split
        resident = (self.sm_count - (_SM_GROUPS * (blocks - 1) if blocks > 2 else 0)) // blocks
        across = self.batch * ceil_div(self.width * self.parts, tile_n * cluster_n)
        start = _LAUNCH + _CLUSTER_OVERHEAD * (blocks - 1) * (1 - schedule.pingpong / 3)
        start -= _PREFETCH_GAIN * swapped
        weights = self.b_bytes * self.width * self.parts

        def cycles(rows: int) -> float:
            down = rows / (tile_m * cluster_m)
            # Groups vary in size, so on average the last tile of each is half empty.
            down = max(1, down + 0.5) if self.grouped else math.ceil(down)
            waves, absent = math.ceil(down * across / resident), max(0, tile_m - rows)
            mainloop = steps * (max(least, intake + missing * absent) + power)
            epilogue = finish + exchange * (tile_m - absent)
            if self._overlaps(schedule):
                # An epilogue hides behind the next mainloop. In ping-pong it has half the threads.
                busy = mainloop + (waves - 1) * max(mainloop, epilogue)
                tail = (1 + schedule.pingpong) * epilogue
            else:
                busy, tail = waves * (mainloop + epilogue) - epilogue, epilogue

            # Swapped tiles of other rows fetch the same weights, not always from the L2.
            read = (self.a_bytes * rows + weights) * (1.2 if swapped and down > 1 else 1)
            # Near the point where they are equal, memory and the SMs hold each other up a little.
            streaming: float = (busy**4 + (read / self.bandwidth) ** 4) ** 0.25
            copied = copies[0] * self.a_bytes * rows + copies[1] * weights
            padding = _LAUNCH + 2.2 * copied / self.bandwidth if copied else 0
            return start + padding + streaming + tail + _ABSENT_SWAPPED_ROW * absent * swapped

        return cycles
