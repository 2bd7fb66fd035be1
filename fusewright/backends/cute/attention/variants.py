"""The schedules that fit an attention into a CTA's registers and shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fusewright.backends import tiles
from fusewright.backends.cute.attention.operands import Lines, Operands
from fusewright.backends.cute.attention.schedule import (
    ELEMENT_BYTES,
    TILE_NOTE_BYTES,
    Schedule,
    padded,
)
from fusewright.backends.cute.gemm.accesses import tile_bytes
from fusewright.backends.cute.gemm.resources import SCRATCH_FOR_A_WARP, shared_room
from fusewright.backends.cute.gemm.schedule import STRIP_ROWS
from fusewright.ir.kernels import ALIGNMENT, AttentionKernel, Layout, MemoryOp, Variant
from fusewright.ir.sizes import round_up
from fusewright.ir.target import Target

_SHAPES = (
    (192, 128, 1),
    (128, 128, 1),
    (128, 64, 1),
    (64, 128, 2),
    (64, 64, 2),
    (64, 64, 1),
    (64, 32, 1),
)
"""The queries of a tile, the keys of a step, and the CTAs on an SM."""
_MOST_STAGES = 4
_WIDEST_SUBTILE = 64
_BESIDE_ACCUMULATORS = 28
"""The registers of a consumer that hold no score, weight or sum."""
_REGISTERS = {(3, 1): (32, 160), (2, 1): (56, 224), (1, 2): (64, 192)}
_COMPUTING_REGISTERS = {(3, 1): (80, 144), (2, 1): (88, 208), (1, 2): (88, 168)}
"""A producer's and a consumer's, by warpgroups and CTAs on an SM."""
_MOST_REGISTERS = 255


def _line_bytes(operands: Sequence[Lines]) -> int:
    return sum(padded(lines.width) for lines in operands) * ELEMENT_BYTES


class Resources:
    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.operands = kernel, Operands(kernel)
        self.tiles = tile_bytes(kernel).values()

    def registers(self, schedule: Schedule) -> tuple[int, int] | None:
        """Those of a producer thread and of a consumer thread. None if each can have the most."""
        copies = all(lines.stored for lines in self.operands.all)
        shares = _REGISTERS if copies else _COMPUTING_REGISTERS
        return shares.get((schedule.warpgroups, schedule.ctas_per_sm))

    def shared_bytes(self, schedule: Schedule) -> int:
        operands, (rows, _) = self.operands, schedule.tile
        used = schedule.query_stages * (rows * _line_bytes(operands.queries) + TILE_NOTE_BYTES)
        used += schedule.stages * schedule.keys * _line_bytes(operands.cache)
        for stages in schedule.query_stages, schedule.stages, schedule.stages:
            used += 2 * round_up(8 * stages, ALIGNMENT)
        for each in self.tiles if schedule.buffers else ():
            used += round_up(int(rows * schedule.subtile * each), 1024)
        return used + rows // STRIP_ROWS * SCRATCH_FOR_A_WARP

    def _fits_registers(self, shape: Schedule) -> bool:
        operands, most = self.operands, (self.registers(shape) or [_MOST_REGISTERS])[-1]
        held = shape.keys // 2 * len(operands.keys) + shape.keys // 4 + shape.tile[1] // 2
        return held + _BESIDE_ACCUMULATORS <= most

    def _depths(self, shape: Schedule) -> Iterator[Schedule]:
        """The most wanted first. A CTA with one tile needs one stage of queries."""
        narrowest = max(math.gcd(shape.subtile, 32), tiles.largest_block(self.kernel)[1])
        for subtile, buffers in (shape.subtile, 1), (narrowest, 1), (narrowest, 0):
            for query_stages in (2, 1) if shape.ctas_per_sm == 1 else (1,):
                for stages in range(_MOST_STAGES, 1, -1):
                    depths = stages, query_stages, subtile, buffers
                    yield Schedule(shape.tile, shape.keys, *depths, shape.ctas_per_sm)

    def schedules(self, target: Target) -> Iterator[Schedule]:
        columns = padded(self.operands.values.width)
        subtile = max(math.gcd(columns, _WIDEST_SUBTILE), tiles.largest_block(self.kernel)[1])
        for queries, keys, ctas in _SHAPES:
            shape = Schedule((queries, columns), keys, 0, 0, subtile, 0, ctas)
            options = self._depths(shape) if self._fits_registers(shape) else ()
            fitting = (x for x in options if self.shared_bytes(x) <= shared_room(target, ctas))
            if schedule := next(fitting, None):
                yield schedule

    def variants(self, target: Target) -> list[Variant]:
        found: dict[MemoryOp, Layout] = {
            load: layout for lines in self.operands.all for load, layout in lines.layouts.items()
        }
        layouts = tuple(map(found.get, self.kernel.accesses))
        return [Variant(schedule, layouts) for schedule in self.schedules(target)]
