"""SM100's GEMM schedules, and what they take of shared memory, tensor memory and registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fusewright.backends.cute.gemm.resources import Resources
from fusewright.backends.cute.gemm.schedule import Schedule
from fusewright.backends.cute.gemm.shapes import open_schedule, swap_ab_shapes
from fusewright.backends.hardware import STAGE_K_BYTES
from fusewright.backends.tiles import has_plain_scales
from fusewright.ir.kernels import (
    ALIGNMENT,
    GemmKernel,
    Offsets,
)
from fusewright.ir.sizes import ceil_div, round_up

TENSOR_COLUMNS = 512
TENSOR_LANES = 128
_WIDTHS = (256, 192, 128, 64)
_SWAP_AB_TILES = tuple(itertools.product((16, 32, 64, 128), (128, 256)))
_EPILOGUE_WARPS, _MOST_STAGES = 8, 8
_CLUSTERS = ((2, 1), (1, 1))
"""Two CTAs along M share each MMA."""
_MOST_ACCUMULATORS = 4
_CHUNK_BYTES, _CHUNK_COLUMNS = 512, 4
"""Four block scales for each of 128 lines, in shared and in tensor memory."""
_RESERVED_REGISTERS = 32
"""The epilogue's registers that are kept for what no estimate counts."""


class Sm100Resources(Resources):
    def __init__(self, kernel: GemmKernel) -> None:
        super().__init__(kernel)
        coded = [scales.block[1] for scales in kernel.products[0].scales if scales.codes]
        self.words = STAGE_K_BYTES // (4 * coded[0]) if coded else 0
        """The words of four block scales in each line of a stage."""
        # Tensor memory holds full fp32 sums, so FP8 alone is no reason.
        self.promotes = has_plain_scales(kernel)

    def shapes(self) -> Iterator[Schedule]:
        for width, cluster in itertools.product(_WIDTHS, _CLUSTERS):
            yield open_schedule((TENSOR_LANES, width), cluster)
        yield from swap_ab_shapes(self.kernel, _SWAP_AB_TILES)

    def warps(self, schedule: Schedule) -> int:
        return _EPILOGUE_WARPS

    def _chunks(self, schedule: Schedule) -> int:
        """The chunks of block scales in one stage."""
        return self.words * sum(ceil_div(extent, TENSOR_LANES) for extent in schedule.tile)

    def _sum_columns(self, schedule: Schedule) -> int:
        return schedule.tile[0] * schedule.tile[1] // TENSOR_LANES

    def _scale_columns(self, schedule: Schedule) -> int:
        return schedule.stages * self._chunks(schedule) * _CHUNK_COLUMNS

    def accumulators(self, schedule: Schedule) -> int:
        """A swap-AB CTA has one tile, and so needs more than one only to promote."""
        left = TENSOR_COLUMNS - self._scale_columns(schedule)
        wanted = _MOST_ACCUMULATORS if self.promotes else 1 if schedule.swap_ab else 2
        return min(wanted, left // self._sum_columns(schedule))

    def tensor_columns(self, schedule: Schedule) -> int:
        sums = self.accumulators(schedule) * self._sum_columns(schedule)
        return sums + self._scale_columns(schedule)

    def operand_bytes(self, schedule: Schedule) -> int:
        return (schedule.tile[0] + schedule.tile[1] // schedule.cluster[0]) * STAGE_K_BYTES

    def most_stages(self, schedule: Schedule) -> int:
        most, each = _MOST_STAGES, self._chunks(schedule) * _CHUNK_COLUMNS
        return min(most, (TENSOR_COLUMNS - self._sum_columns(schedule)) // each) if each else most

    def stage_bytes(self, schedule: Schedule, stages: int) -> int:
        """This includes the accumulators' barriers, and the slot for their address."""
        scales = round_up(stages * self._chunks(schedule) * _CHUNK_BYTES, 1024)
        return super().stage_bytes(schedule, stages) + scales + 16 * _MOST_ACCUMULATORS + ALIGNMENT

    def in_registers(self, shape: Schedule, *, may_spill: bool) -> Schedule | None:
        sums, others = self.registers(shape)
        usual = 208 if self.words else 224 if self.kernel.find(Offsets) else 232
        spare = (184 if shape.threaded else usual) - _RESERVED_REGISTERS
        return shape if sums + others <= spare or sums <= (128 if may_spill else 64) else None

    def registers(self, schedule: Schedule) -> tuple[int, int]:
        """Promotion takes a few columns at a time, and not half a tile as on Hopper."""
        sums = self._sum_columns(schedule) // 2
        return sums, self.beside_sums(schedule) + self.for_body() + (16 if self.promotes else 0)
