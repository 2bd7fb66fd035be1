"""The schedules that fit an attention into a CTA's registers and shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fusewright.backends import tiles
from fusewright.backends.cute.attention.operands import Lines, Operands
from fusewright.backends.cute.attention.schedule import (
    COPIED_QUERIES,
    TILE_NOTE_BYTES,
    WARPS,
    Schedule,
    padded,
)
from fusewright.backends.cute.gemm.accesses import tile_bytes
from fusewright.backends.cute.gemm.resources import SCRATCH_FOR_A_WARP, shared_room
from fusewright.ir.kernels import ALIGNMENT, AttentionKernel, Layout, MemoryOp, Variant
from fusewright.ir.sizes import round_up
from fusewright.ir.target import Target

_MOST_STAGES = 4
_WIDEST_SUBTILE = 64
_REGISTERS = {(3, 1): (32, 160), (2, 1): (56, 224), (1, 2): (64, 192)}
_COMPUTING_REGISTERS = {(3, 1): (80, 144), (2, 1): (88, 208), (1, 2): (88, 168)}
"""A producer's and a consumer's, by warpgroups and CTAs on an SM."""
_MOST_REGISTERS, _REGISTERS_OF_AN_SM = 255, 512
"""The second counts one thread from each warpgroup."""


def _line_bytes(operands: Sequence[Lines]) -> int:
    return sum(lines.line_bytes for lines in operands)


class Resources:
    """For the kernel with a producer and WGMMAs."""

    shapes: Sequence[tuple[int, int, int]] = (
        (192, 128, 1),
        (128, 128, 1),
        (128, 64, 1),
        (64, 128, 2),
        (64, 64, 2),
        (64, 64, 1),
        (64, 32, 1),
    )
    """The queries of a tile, the keys of a step, and the CTAs on an SM."""
    raw_cache = False
    beside_accumulators = 28
    """The registers of a consumer that hold no query, score, weight or sum."""

    def __init__(self, kernel: AttentionKernel) -> None:
        self.kernel, self.operands = kernel, Operands(kernel, raw_cache=self.raw_cache)
        self.tiles = tile_bytes(kernel).values()

    def registers(self, schedule: Schedule) -> tuple[int, int] | None:
        """Those of a producer thread and of a consumer thread. None if each can have the most."""
        copies = all(lines.stored for lines in self.operands.all)
        shares = _REGISTERS if copies else _COMPUTING_REGISTERS
        return shares.get((schedule.warpgroups, schedule.ctas_per_sm))

    def _query_bytes(self, schedule: Schedule) -> int:
        """With the barriers of all pipelines."""
        each = schedule.tile[0] * _line_bytes(self.operands.queries) + TILE_NOTE_BYTES
        depths = schedule.query_stages, schedule.stages, schedule.stages
        return schedule.query_stages * each + sum(2 * round_up(8 * n, ALIGNMENT) for n in depths)

    def shared_bytes(self, schedule: Schedule) -> int:
        used = schedule.cache_bytes(schedule.keys * _line_bytes(self.operands.cache))
        for each in self.tiles if schedule.buffers else ():
            used += round_up(int(schedule.tile[0] * schedule.subtile * each), 1024)
        return used + self._query_bytes(schedule) + schedule.warpgroups * WARPS * SCRATCH_FOR_A_WARP

    def _held(self, keys: int, columns: int) -> int:
        """A consumer's registers, if its warp takes so many keys in a step."""
        scores = keys // 2 * len(self.operands.keys)
        return scores + keys // 4 + columns // 2 + self.beside_accumulators

    def _fits(self, shape: Schedule) -> bool:
        most = (self.registers(shape) or [_MOST_REGISTERS])[-1]
        return self._held(shape.keys, shape.tile[1]) <= most

    def _depths(self, shape: Schedule) -> Iterator[Schedule]:
        """The most wanted first. A CTA with one tile needs one stage of queries."""
        narrowest = max(math.gcd(shape.subtile, 32), tiles.largest_block(self.kernel)[1])
        for subtile, buffers in (shape.subtile, 1), (narrowest, 1), (narrowest, 0):
            for query_stages in (2, 1) if shape.is_persistent else (1,):
                for stages in range(_MOST_STAGES, 1, -1):
                    depths = stages, query_stages, subtile, buffers
                    yield Schedule(shape.tile, shape.keys, *depths, shape.ctas_per_sm)

    def schedules(self, target: Target) -> Iterator[Schedule]:
        columns = padded(self.operands.values.width)
        subtile = max(math.gcd(columns, _WIDEST_SUBTILE), tiles.largest_block(self.kernel)[1])
        for queries, keys, ctas in self.shapes:
            shape = Schedule((queries, columns), keys, 0, 0, subtile, 0, ctas)
            options = self._depths(shape) if self._fits(shape) else ()
            fitting = (x for x in options if self.shared_bytes(x) <= shared_room(target, ctas))
            if schedule := next(fitting, None):
                yield schedule

    def variants(self, target: Target) -> list[Variant]:
        found: dict[MemoryOp, Layout] = {
            load: layout for lines in self.operands.all for load, layout in lines.layouts.items()
        }
        layouts = tuple(map(found.get, self.kernel.accesses))
        return [Variant(schedule, layouts) for schedule in self.schedules(target)]


class FewQueries(Resources):
    """For the kernel whose warps divide the keys. It only takes a cache that it can copy."""

    shapes = (16, 128, 3), (16, 128, 2), (16, 64, 4), (16, 64, 2), (16, 64, 1)
    raw_cache = True
    beside_accumulators = 51

    def registers(self, schedule: Schedule) -> None:
        return None

    def _query_bytes(self, schedule: Schedule) -> int:
        return COPIED_QUERIES * _line_bytes(self.operands.queries)

    def _fits(self, shape: Schedule) -> bool:
        queries = sum(padded(lines.width) for lines in self.operands.queries) // 4
        held = queries + self._held(shape.keys // WARPS, shape.tile[1])
        most = min(_MOST_REGISTERS, _REGISTERS_OF_AN_SM // shape.ctas_per_sm)
        return held <= most and all(lines.stored for lines in self.operands.cache)


def resources_for(kernel: AttentionKernel, schedule: Schedule) -> Resources:
    return (FewQueries if schedule.few_queries else Resources)(kernel)
