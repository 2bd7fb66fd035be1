"""The cycles of a GEMM's variants, from their tiles alone."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.hardware import STAGE_K_BYTES
from fusewright.backends.tiles import promotes
from fusewright.ir.backend import Cell
from fusewright.ir.kernels import ALIGNMENT, GemmKernel, Layout, MemoryOp, Operand, Variant
from fusewright.ir.ops import POINTWISE
from fusewright.ir.regions import Extents
from fusewright.ir.sizes import ceil_div, estimate, symbols
from fusewright.ir.target import Target

BYTE_MACS_PER_CYCLE = 4096
"""The rate of one SM's tensor cores on 8-bit operands. On 16-bit ones it is half."""
DRAM_BYTES_PER_CYCLE = 13
"""The bandwidth of DRAM, divided by the number of SMs."""
LAUNCH = 3000

_THREAD_ACCESSES_PER_CYCLE = {1: 3, 2: 3, 4: 3.5, 8: 3.5}
"""The rate of a producer's threads, by the bytes in an access."""
INTAKE_BYTES_PER_CYCLE = 58
_CYCLES_PER_L2_BYTE = 0.001
"""A large GEMM runs at the power limit, where every byte moved lowers the clock."""
_UNSTAGED = 20
"""Instructions for an element that a thread moves itself."""
_TILE_OVERHEAD = 1500
"""Cycles to drain the MMAs and start the next tile."""


def smooth_max(*terms: Any, sharpness: float = 4) -> Any:
    """Near the point where two limits are equal, they hold each other up a little."""
    return sum(term**sharpness for term in terms) ** (1 / sharpness)


class GemmWork:
    """What a GEMM must move and compute under any schedule."""

    def __init__(self, kernel: GemmKernel, target: Target) -> None:
        self.kernel, self.sm_count = kernel, target.sm_count
        self.bandwidth: float = DRAM_BYTES_PER_CYCLE * target.sm_count
        self.parts, self.grouped = kernel.parts, bool(kernel.offsets)
        self.operands = [kernel.products[0].a, kernel.products[0].b]
        self.element = kernel.operand_dtype.size
        self.batched = [
            bool(kernel.offsets or kernel.k_range) or kernel.varies_along(x.body, kernel.batch)
            for x in self.operands
        ]
        self.instructions = sum(node.op in POINTWISE for node in kernel.body) + len(kernel.accesses)
        self._copies: dict[tuple[MemoryOp, int], bool] = {}

    def of_one_matrix(self, at: Extents) -> Extents:
        """A ragged K is taken to spread evenly over its groups. An empty group costs nothing."""
        if self.grouped:
            return at._replace(m=np.maximum(at.m, 1), batch=np.ceil(at.batch * np.minimum(at.m, 1)))
        return at._replace(k=ceil_div(at.k, at.batch)) if self.kernel.k_range else at

    def layouts(self, variant: Variant) -> list[Layout | None]:
        """Those of A and B. A prologue has none, and is priced as threads that load elements."""
        place = self.kernel.accesses.index
        return [variant.layouts[place(x.load)] if x.is_bare else None for x in self.operands]

    def is_copied(self, operand: Operand, layout: Layout | None) -> bool:
        if layout is None:
            return False
        op = operand.load
        if (key := (op, layout.alignment)) not in self._copies:
            hoped = symbols(op.access.stride(layout.groups[1]) or 0)
            self._copies[key] = not (hoped or layout.expected(op.access))
        return self._copies[key]

    def operand_bytes(self, at: Extents) -> list[Any]:
        """The bytes of A and of B."""
        lines = zip((at.m, at.n * self.parts), self.batched, strict=True)
        return [float(self.element) * at.k * n * (at.batch if own else 1) for n, own in lines]

    def padding(self, variant: Variant, at: Extents) -> Any:
        """Cycles to copy the operands that are not expected to fit their layouts."""
        sides = zip(self.operands, self.layouts(variant), self.operand_bytes(at), strict=True)
        copied = [n for x, layout, n in sides if self.is_copied(x, layout)]
        return LAUNCH + 2.2 * sum(copied) / self.bandwidth if copied else 0

    def by_threads(self, variant: Variant, tile: tuple[int, int]) -> float:
        """Cycles in each step for the operands that threads load."""
        units = (p.alignment if p else self.element for p in self.layouts(variant))
        return sum(
            STAGE_K_BYTES * lines / (unit * _THREAD_ACCESSES_PER_CYCLE[unit])
            for lines, unit in zip(tile, units, strict=True)
            if unit < ALIGNMENT
        )

    def tiles_down(self, m: Any, rows: Any) -> Any:
        """Groups vary in size, so on average the last tile of each is half empty."""
        return np.maximum(1, m / rows + 0.5) if self.grouped else ceil_div(m, rows)


class GemmModel(GemmWork):
    """For a schedule that has `tile`, `stages`, `pingpong` and `buffers`, as attributes."""

    least_gain = 0.02, 700.0

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        rows = [*(Cell(m, m) for m in (16, 32, 64, 128, 256, 512)), Cell(None, 16384)]
        sizes = self.kernel.extents._asdict()
        return {
            name: rows if name == "m" else [Cell(None, estimate(sizes[name]))] for name in dynamic
        }

    def order_of_sums(self, variant: Variant) -> Hashable:
        return variant

    def _multiplying(self, tile_m: int, tile_n: int) -> float:
        """The cycles of one stage. Below 64 columns an MMA waits for A from shared memory."""
        cycles = tile_m * max(tile_n, 32 + tile_n / 2) * STAGE_K_BYTES / BYTE_MACS_PER_CYCLE
        return (
            max(cycles + 200, (210 + 3.2 * tile_n) * tile_m / 128)
            if promotes(self.kernel)
            else cycles
        )

    def cycles(self, variant: Variant, at: Extents) -> Any:
        schedule: Any = variant.schedule
        at = self.of_one_matrix(at)
        tile_m, tile_n = schedule.tile
        loaded = STAGE_K_BYTES * (tile_m + tile_n)
        step = max(
            self._multiplying(tile_m, tile_n),
            self.by_threads(variant, schedule.tile),
            loaded / INTAKE_BYTES_PER_CYCLE,
        )
        steps = at.k * self.element / STAGE_K_BYTES * (1 + 0.05 * max(0, 4 - schedule.stages))
        mainloop = steps * (step + loaded * _CYCLES_PER_L2_BYTE)
        instructions = self.instructions + (0 if schedule.buffers else _UNSTAGED)
        work = instructions * tile_n / self.parts
        epilogue = _TILE_OVERHEAD + tile_m * work / 96

        across = at.batch * ceil_div(at.n * self.parts, tile_n)
        waves = np.ceil(self.tiles_down(at.m, tile_m) * across / self.sm_count)
        if schedule.pingpong:
            # An epilogue hides behind the next mainloop, and has half the threads.
            busy, tail = mainloop + (waves - 1) * np.maximum(mainloop, epilogue), 2 * epilogue
        else:
            busy, tail = waves * (mainloop + epilogue) - epilogue, epilogue
        streaming = smooth_max(busy, sum(self.operand_bytes(at)) / self.bandwidth)
        return LAUNCH + self.padding(variant, at) + streaming + tail
