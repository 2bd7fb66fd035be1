"""What a GEMM takes of a CTA's registers and shared memory under each schedule."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.backends.cute.gemm.accesses import (
    scale_grain,
    tile_bytes,
    tile_layout,
)
from fusewright.backends.cute.gemm.prologues import decoders
from fusewright.backends.cute.gemm.schedule import STRIP_ROWS, THIN_LANES, Schedule, WarpGrid
from fusewright.backends.cute.gemm.shapes import decoding_shapes, hopper_shapes
from fusewright.backends.hardware import STAGE_K_BYTES, WARP
from fusewright.backends.tiles import promotes, reductions_over_m
from fusewright.ir.kernels import (
    ALIGNMENT,
    SIDES,
    GemmKernel,
    Layout,
    Offsets,
    Reduce,
    ReducingLoad,
    Store,
    Variant,
)
from fusewright.ir.sizes import ceil_div, round_up
from fusewright.ir.target import Target

_MOST_STAGES, _MOST_SWAP_AB_STAGES = 8, 16
_RESERVED_FOR_A_CTA = 1024
"""The bytes of an SM's shared memory that the driver keeps for each CTA."""
SCRATCH_FOR_A_WARP, _SCRATCH_FOR_THIN_STRIPS = 4 * 8, THIN_LANES * 8
"""Eight bytes for each lane of a row."""
_WARPS_IN_A_GROUP = 4
_REGISTERS = {(1, 1): 208, (2, 1): 208, (3, 1): 128, (1, 2): 128, (2, 2): 64}
"""A thread's registers for what lives through the mainloop, by warpgroups and by CTAs on an SM."""
_COLUMNS_AHEAD = 64
_NARROW_SUBTILE = 32
"""On a wider one, a body that loads tiles takes twice the registers."""
_GROUP_REGISTERS = 16
"""The registers that counting the tiles of groups takes."""
_PARTIALS_IN_FLIGHT = 4
"""The partials of another GEMM that a thread loads ahead for each of its rows."""
_FOR_A_DECODED_MMA = 12
"""Four registers each for the MMA that runs, the one being decoded and the one being loaded."""
_SAVED_BY_TMA = 12
"""A consumer has about this many more if no thread moves scales, offsets or tiles itself."""
_THREADED_REGISTERS = 40
"""The registers that each consumer thread gives up to a producer that loads operands itself."""


def shared_room(target: Target, ctas_per_sm: int) -> int:
    """The shared memory that each of so many CTAs can have."""
    return (target.shared_memory + _RESERVED_FOR_A_CTA) // ctas_per_sm - _RESERVED_FOR_A_CTA


class Resources:
    """What a kernel's accesses take of a CTA's shared memory and registers, on Hopper."""

    def __init__(self, kernel: GemmKernel) -> None:
        self.kernel, self.parts, self.promotes = kernel, kernel.parts, promotes(kernel)
        self.column_partials = len(reductions_over_m(kernel))
        self.tiles = tile_bytes(kernel)
        self.decoders = decoders(kernel)
        self.staged = self._with_own_buffers()
        loads = [n.access for n in kernel.loads if n not in kernel.mainloop_loads]
        self.by_col = sum(bool(a.among(kernel.n)) and not a.among(kernel.m) for a in loads)
        self.by_row = sum(not a.among(kernel.n) for a in loads)
        self.loaded_tiles = len(loads) - self.by_col - self.by_row
        self.staged_loads = sum(kernel.accesses[number].op == "load" for number in self.tiles)
        self.full = self.loaded_tiles + len(kernel.stores)
        self.reducing_loads = len(kernel.find(ReducingLoad))
        by_tma = all(tile_layout(kernel, kernel.accesses[number]) for number in self.tiles)
        self._moves_all_by_tma = by_tma and not (self.promotes or kernel.offsets or kernel.k_range)
        self._scales: dict[tuple[int, ...], list[int]] = {}

    def _with_own_buffers(self) -> dict[int, float]:
        """The `tiles` that need buffers. Stores of different segments share theirs."""
        kernel, taken, owners = self.kernel, Counter[object](), dict[object, int]()
        for number, each in self.tiles.items():
            op = kernel.accesses[number]
            columns = op.access.columns if isinstance(op, Store) else None
            kind = (each, bool(tile_layout(kernel, op))) if columns else number
            taken[kind, columns] += 1
            owners.setdefault((kind, taken[kind, columns]), number)
        return {number: self.tiles[number] for number in owners.values()}

    def scales(self, schedule: Schedule) -> list[int]:
        """The number of scales in a stage, for A and for B."""
        if (key := (*schedule.tile, schedule.row_grain)) not in self._scales:
            product = self.kernel.products[0]
            self._scales[key] = [
                extent // scale_grain(self.kernel, side, schedule)
                if self.promotes and product.operand(side).scales
                else 0
                for side, extent in zip(SIDES, schedule.tile, strict=True)
            ]
        return self._scales[key]

    def shapes(self) -> Iterator[Schedule]:
        """Schedules whose stages and buffers are still open."""
        if self.decoders:
            return decoding_shapes(self.kernel, next(iter(self.decoders.values())).panels)
        return hopper_shapes(self.kernel)

    def warps(self, schedule: Schedule) -> int:
        """The number of warps that run the epilogue."""
        return schedule.warpgroups * _WARPS_IN_A_GROUP

    def grid(self, schedule: Schedule) -> WarpGrid:
        """How the epilogue's warps share a swap-AB tile."""
        together = _WARPS_IN_A_GROUP if self.column_partials else 1
        reduces = bool(self.kernel.find(Reduce))
        return WarpGrid.of(schedule, self.warps(schedule), self.parts, together, reduces=reduces)

    def share_of_a_warp(self, schedule: Schedule) -> tuple[int, int]:
        """The strips, and the columns of each, that one warp of the epilogue takes of a tile."""
        if schedule.swap_ab:
            return (grid := self.grid(schedule)).strips, grid.cols
        m, n = schedule.tile
        return m // (64 if schedule.pingpong else 128), n // self.parts

    def operand_bytes(self, schedule: Schedule) -> int:
        """The bytes of A and B in one stage."""
        (m, n), whole = schedule.tile, STAGE_K_BYTES * schedule.panels
        each = (self.decoders.get(number) for number in range(len(self.kernel.products)))
        return m * whole + n * max(x.staged_bytes(schedule.panels) if x else whole for x in each)

    def most_stages(self, schedule: Schedule) -> int:
        return _MOST_SWAP_AB_STAGES if schedule.swap_ab else _MOST_STAGES

    def stage_bytes(self, schedule: Schedule, stages: int) -> int:
        small = (8, 8, *(4 * count for count in self.scales(schedule)))
        return stages * self.operand_bytes(schedule) + sum(
            round_up(stages * n, ALIGNMENT) for n in small
        )

    def epilogue_bytes(self, schedule: Schedule, layouts: Sequence[Layout | None]) -> int:
        warps, subtile = self.warps(schedule), schedule.subtile
        scratch = _SCRATCH_FOR_THIN_STRIPS if schedule.is_thin else SCRATCH_FOR_A_WARP
        used = warps * (scratch + self.column_partials * subtile * 8)
        rows = STRIP_ROWS * (self.grid(schedule).busy_warps if schedule.swap_ab else warps)
        for number, each in self.staged.items() if schedule.buffers else ():
            buffers = schedule.buffers
            if self.kernel.accesses[number].op == "load":
                buffers += schedule.extra_load_buffers
                used += 8 * warps * buffers
            used += round_up(int(rows * subtile * each) * (buffers if layouts[number] else 1), 1024)
        return used

    def beside_sums(self, schedule: Schedule) -> int:
        """Registers for the vectors that are loaded ahead of the mainloop."""
        strips, cols = self.share_of_a_warp(schedule)
        by_row = self.by_row
        if not schedule.pingpong:
            by_row += self.reducing_loads * (_PARTIALS_IN_FLIGHT - 1)
        return strips * 2 * by_row + self.by_col * cols // 32

    def for_body(self) -> int:
        """A body with many tiles or outputs needs registers for a subtile of each."""
        return 4 * min(self.full, 8) + (_GROUP_REGISTERS if self.kernel.find(Offsets) else 0)

    def registers(self, schedule: Schedule) -> tuple[int, int]:
        """A thread's accumulators, and what else lives through the mainloop."""
        width, strips = schedule.tile[schedule.mma_n_side], schedule.wgmma_strips
        others = self.beside_sums(schedule)
        if self.promotes:
            piece = width // schedule.pieces
            scales = min(self.scales(schedule)[schedule.mma_n_side], piece // 4)
            others += piece // 2 + scales
        else:
            others += self.for_body()
        for decoder in self.decoders.values():
            # Each of two lines has an address, and its scales for two steps.
            scales = 2 * (2 + 2 * decoder.group_loads(schedule.panels))
            others += strips * (_FOR_A_DECODED_MMA * schedule.decoded_at_once + scales)
        return strips * width // 2, others

    def in_registers(self, shape: Schedule, *, may_spill: bool) -> Schedule | None:
        """`shape`, if its registers fit. A promoting one gets the widest pieces that do."""
        options = [shape]
        if self.promotes and not shape.swap_ab:
            options.append(replace(shape, pieces=2))
        if roomy := next((s for s in options if self._spare_registers(s) >= 0), None):
            return roomy
        sums, tolerated = self.registers(options[-1])[0], 128 if may_spill else 64
        # Every kernel needs some schedule, so a small tile may spill if it has the most registers.
        has_most = _REGISTERS[shape.warpgroups, shape.ctas_per_sm] == max(_REGISTERS.values())
        return options[-1] if sums <= tolerated and has_most else None

    def _spare_registers(self, schedule: Schedule) -> int:
        needed = sum(self.registers(schedule))
        if schedule.threaded and schedule.warpgroups < 3:
            needed += _THREADED_REGISTERS
        in_epilogue = self.parts * schedule.subtile * schedule.strip_rows // WARP + self.for_body()
        if schedule.ctas_per_sm > 1:
            needed = max(needed, in_epilogue)
        if schedule.subtile > _NARROW_SUBTILE and self.loaded_tiles and not schedule.swap_ab:
            needed += self.for_body()
        if self._moves_all_by_tma and not (schedule.swap_ab or schedule.threaded):
            needed -= _SAVED_BY_TMA
        return _REGISTERS[schedule.warpgroups, schedule.ctas_per_sm] - needed

    def shared_bytes(self, variant: Variant) -> int:
        schedule = variant.schedule
        assert isinstance(schedule, Schedule)
        epilogue = self.epilogue_bytes(schedule, variant.layouts)
        return self.stage_bytes(schedule, schedule.stages) + epilogue

    def _bufferings(self, shape: Schedule, subtiles: int) -> Iterator[list[Schedule]]:
        """Lists of `shape` with ever fewer buffers. The first list of which one fits is taken."""
        counts = [
            n for n in (4, 3, 2, 1) if (n <= subtiles if shape.swap_ab else subtiles % n == 0)
        ]
        staged = [replace(shape, buffers=n) for n in counts]
        # An epilogue that loads several tiles waits for each, unless enough columns are in flight.
        enough = ceil_div(_COLUMNS_AHEAD, shape.subtile)
        if self.staged_loads > 1 and not shape.swap_ab and subtiles % enough == 0:
            yield [replace(s, extra_load_buffers=max(enough - s.buffers, 0)) for s in staged]
        # A thin strip needs no buffers, since neighbouring lanes have neighbouring columns.
        if not shape.is_thin:
            yield staged
        # Without buffers a swap-AB tile takes three times as long to build, and others can serve.
        if shape.is_thin or not shape.swap_ab:
            yield [replace(shape, buffers=0)]

    def deepest(
        self, shape: Schedule, layouts: Sequence[Layout | None], target: Target
    ) -> Schedule | None:
        """`shape` with the most stages that fit, and then the most buffers for the epilogue."""
        room = shared_room(target, shape.ctas_per_sm)
        (strips, cols), each = self.share_of_a_warp(shape), self.operand_bytes(shape)
        subtiles, fewest = strips * cols // shape.subtile, 3 if self.decoders else 2
        if shape.swap_ab:
            # The sums are transposed through the stages, in whole bands of rows.
            in_a_stage = each // (STRIP_ROWS * shape.tile[1] * 4)
            if not in_a_stage:
                return None
            fewest = max(fewest, ceil_div(shape.tile[0] // STRIP_ROWS, in_a_stage))
        for options in self._bufferings(shape, subtiles):
            needed = [self.epilogue_bytes(option, layouts) for option in options]
            for stages in range(min(self.most_stages(shape), room // each), fewest - 1, -1):
                left = room - self.stage_bytes(shape, stages)
                for option, length in zip(options, needed, strict=True):
                    if length <= left:
                        return replace(option, stages=stages)
        return None

    def elements_of_a_thread(self, schedule: Schedule) -> int:
        """For the busiest warp of the epilogue, over all its strips."""
        return math.prod(self.share_of_a_warp(schedule)) * schedule.strip_rows // WARP
