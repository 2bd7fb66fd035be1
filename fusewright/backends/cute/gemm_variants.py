"""The GEMM variants that the skeleton can run: what fits a block's registers and shared memory."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.backends.cute.gemm_edges import (
    expected_alignment,
    scale_grain,
    tile_columns,
    tile_packing,
)
from fusewright.backends.cute.gemm_schedule import (
    STAGE_ROW_BYTES,
    STRIP_ROWS,
    WGMMA_M,
    Schedule,
    WarpGrid,
)
from fusewright.backends.tiles import largest_block, operand_packing, reduces_over_rows
from fusewright.ir.dtypes import I8
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    Kernel,
    Packing,
    Variant,
    access_of,
    extent_of,
    in_role,
)
from fusewright.ir.sizes import ceil_div, estimate, round_up
from fusewright.ir.target import Target

_COOPERATIVE_TILES = (
    (256, 128),
    (256, 192),
    *((128, n) for n in (256, 224, 192, 160, 128, 96, 64)),
)
_PINGPONG_TILES = ((128, 192), (128, 128), (64, 256), (64, 192), (64, 128), (64, 64))
_SWAPPED_TILES = (
    *((m, 32) for m in (32, 64)),
    *((m, 64) for m in (16, 32, 64, 128)),
    *((m, 128) for m in (16, 32, 64, 128, 160, 192, 256)),
    *((m, 192) for m in (64, 128, 160, 192)),
    *((m, 256) for m in (16, 32, 64, 96, 128, 160)),
)
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
_WIDE_CLUSTERS = ((4, 1), (1, 4))
"""These cannot use all of an H100's SMs, so they only pay where the L2 is the limit."""
_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_MOST_STAGES, _MOST_SMALL_STAGES = 8, 16
_RESERVED_FOR_A_CTA = 1024
"""Bytes of an SM's shared memory."""
_ENOUGH_STAGES = 5
"""Any more may go to an epilogue that would have only one narrow buffer for each tile."""
_WIDTH_BUDGET = 1200
"""Each width of MMA is a copy of the mainloop, whose time to build grows with its columns."""
_NARROW = 640
"""With no more columns than these, neighbouring CTAs do better to share A."""
_BAND_ROWS = 2048
"""With these, a wave of tiles is about square."""

_NARROWEST_SWIZZLE = 32
_SCRATCH_FOR_A_WARP = 32
_WARPS_IN_A_GROUP = 4
_REGISTERS = {(1, 1): 208, (2, 1): 208, (3, 1): 128, (1, 2): 128, (2, 2): 64}
"""For accumulators and what else lives through the mainloop, by warpgroups and by CTAs on an SM."""
_GROUP_REGISTERS = 16
"""For counting the tiles of groups."""
_PARTIALS_IN_FLIGHT = 4
"""For each of a thread's rows, where it folds another GEMM's."""
_THREADED_REGISTERS = 40
"""What each of those threads gives up to a loader that moves operands itself."""


class Needs:
    """What a kernel's edges take of a block's shared memory and registers, on Hopper."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.parts, self.promotes = kernel, kernel.parts, kernel.promotes
        self.column_partials = len(reduces_over_rows(kernel))
        self.tiles: dict[int, float] = {}
        """For the number of each edge that is a tile, its bytes for each column."""
        for number, edge in enumerate(kernel.edges):
            if cols := tile_columns(kernel, edge):
                each = 2 if PAIR in cols[0] else 1 if cols[0] == kernel.cols else 0.5
                self.tiles[number] = each * edge.dtype.size
        self.staged = self._with_own_buffers()
        loads = [access_of(n) for n in kernel.find("load") if n not in kernel.mainloop_loads]
        self.by_col = sum(bool(a.among(kernel.cols)) and not a.among(kernel.rows) for a in loads)
        self.by_row = sum(not a.among(kernel.cols) for a in loads)
        self.full = len(loads) - self.by_col - self.by_row + len(kernel.stores)
        self.folds = sum("over" in node.attrs for node in kernel.find("load"))
        self._scales: dict[tuple[int, ...], list[int]] = {}

    def _with_own_buffers(self) -> dict[int, float]:
        """Of `tiles`. Stores of different ranges of columns never run together, and so share."""
        kernel, taken, owners = self.kernel, Counter[object](), dict[object, int]()
        for number, each in self.tiles.items():
            edge = kernel.edges[number]
            span = kernel.span(edge) if edge.op == "store" else None
            kind = (each, bool(tile_packing(kernel, edge))) if span else number
            taken[kind, span] += 1
            owners.setdefault((kind, taken[kind, span]), number)
        return {number: self.tiles[number] for number in owners.values()}

    def scales(self, schedule: Schedule) -> list[int]:
        """In a stage, for A and for B."""
        if (key := (*schedule.tile, schedule.row_grain)) not in self._scales:
            dot = self.kernel.find("dot")[0]
            self._scales[key] = [
                extent // scale_grain(self.kernel, role, schedule)
                if self.promotes and in_role(dot, role)
                else 0
                for role, extent in zip("ab", schedule.tile, strict=True)
            ]
        return self._scales[key]

    def shapes(self) -> Iterator[Schedule]:
        """Schedules whose stages and buffers are still open."""
        tall = largest_block(self.kernel)[0] > 1
        for pingpong, tiles in ((False, _COOPERATIVE_TILES), (True, _PINGPONG_TILES)):
            for tile, cluster in itertools.product(tiles, _CLUSTERS):
                # A lone warpgroup would leave the tensor cores idle while it promotes.
                if not (pingpong and (self.promotes or tall)) and (tile[0] == 128 or not tall):
                    yield open_schedule(tile, cluster, pingpong=pingpong)
        for n, cluster in itertools.product((64, 96, 128), _WIDE_CLUSTERS):
            yield open_schedule((128, n), cluster)
        for shape in swapped_shapes(self.kernel, _SWAPPED_TILES):
            if self.promotes and shape.tile[1] < WGMMA_M:
                continue  # The MMA's idle rows would read scales that do not exist.
            yield shape
            if shape.tile[0] <= 64 and shape.tile[1] <= 128:
                yield replace(shape, ctas_per_sm=2)
            if shape.tile[0] >= 64 and shape.split == 1:
                wide = _WIDE_CLUSTERS if 64 < shape.tile[0] <= 192 and shape.tile[1] <= 128 else ()
                yield from (with_cluster(shape, cluster) for cluster in (*_CLUSTERS[:2], *wide))

    def warps(self, schedule: Schedule) -> int:
        """Of the epilogue."""
        return schedule.warpgroups * _WARPS_IN_A_GROUP

    def grid(self, schedule: Schedule) -> WarpGrid:
        """For swap-AB."""
        team = _WARPS_IN_A_GROUP if self.column_partials else 1
        reduces = bool(self.kernel.find("reduce"))
        return WarpGrid.of(schedule, self.warps(schedule), self.parts, team, reduces=reduces)

    def share_of_a_warp(self, schedule: Schedule) -> tuple[int, int]:
        """The strips, and the columns of each, that one warp of the epilogue takes of a tile."""
        if schedule.swapped:
            return (grid := self.grid(schedule)).strips, grid.cols
        return schedule.tile[0] // (64 if schedule.pingpong else 128), schedule.tile[
            1
        ] // self.parts

    def operand_bytes(self, schedule: Schedule) -> int:
        """In one stage."""
        return sum(schedule.tile) * STAGE_ROW_BYTES

    def most_stages(self, schedule: Schedule) -> int:
        return _MOST_SMALL_STAGES if schedule.swapped else _MOST_STAGES

    def stage_bytes(self, schedule: Schedule, stages: int) -> int:
        small = (8, 8, *(4 * count for count in self.scales(schedule)))
        return stages * self.operand_bytes(schedule) + sum(
            round_up(stages * n, ALIGNMENT) for n in small
        )

    def epilogue_bytes(self, schedule: Schedule, packings: Sequence[Packing | None]) -> int:
        warps, subtile, buffers = self.warps(schedule), schedule.subtile, schedule.buffers
        used = warps * (_SCRATCH_FOR_A_WARP + self.column_partials * subtile * 8)
        rows = STRIP_ROWS * (self.grid(schedule).busy_warps if schedule.swapped else warps)
        for number, each in self.staged.items() if buffers else ():
            used += round_up(
                int(rows * subtile * each) * (buffers if packings[number] else 1), 1024
            )
            used += 8 * warps * buffers * (self.kernel.edges[number].op == "load")
        return used

    def beside_sums(self, schedule: Schedule) -> int:
        """Registers for the vectors that are loaded ahead of the mainloop."""
        strips, cols = self.share_of_a_warp(schedule)
        by_row = self.by_row + self.folds * (_PARTIALS_IN_FLIGHT - 1) * (not schedule.pingpong)
        return strips * 2 * by_row + self.by_col * cols // 32

    def for_body(self) -> int:
        """A body with many tiles or outputs needs registers for a subtile of each."""
        return 4 * min(self.full, 8) + _GROUP_REGISTERS * bool(self.kernel.offsets)

    def registers(self, schedule: Schedule) -> tuple[int, int]:
        """A thread's accumulators, and what else lives through the mainloop."""
        width, strips = schedule.tile[not schedule.swapped], schedule.wgmma_strips
        others = self.beside_sums(schedule)
        if self.promotes:
            piece = width // schedule.pieces
            scales = min(self.scales(schedule)[not schedule.swapped], piece // 4)
            others += piece // 2 + scales
        else:
            others += self.for_body()
        return strips * width // 2, others

    def in_registers(self, shape: Schedule, *, may_spill: bool) -> Schedule | None:
        """If its registers fit: with the widest pieces that allow it, where it promotes."""
        options = [shape]
        if self.promotes and not shape.swapped:
            options.append(replace(shape, pieces=2))
        if roomy := next((s for s in options if self._spare_registers(s) >= 0), None):
            return roomy
        sums, tolerated = self.registers(options[-1])[0], 128 if may_spill else 64
        # Every kernel needs some schedule, so a small tile may spill if it has the most registers.
        has_most = _REGISTERS[shape.warpgroups, shape.ctas_per_sm] == max(_REGISTERS.values())
        return options[-1] if sums <= tolerated and has_most else None

    def _spare_registers(self, schedule: Schedule) -> int:
        needed = sum(self.registers(schedule)) + _THREADED_REGISTERS * bool(schedule.threaded)
        in_epilogue = self.parts * schedule.subtile // 2 + self.for_body()
        if schedule.ctas_per_sm > 1:
            needed = max(needed, in_epilogue)
        return _REGISTERS[schedule.warpgroups, schedule.ctas_per_sm] - needed

    def shared_bytes(self, variant: Variant) -> int:
        schedule = variant.schedule
        assert isinstance(schedule, Schedule)
        epilogue = self.epilogue_bytes(schedule, variant.packings)
        return self.stage_bytes(schedule, schedule.stages) + epilogue

    def deepest(
        self, shape: Schedule, packings: Sequence[Packing | None], target: Target
    ) -> Schedule | None:
        """With its stages, which come first, and the epilogue's buffers, which get what is left."""
        room = (
            target.shared_memory + _RESERVED_FOR_A_CTA
        ) // shape.ctas_per_sm - _RESERVED_FOR_A_CTA
        (strips, cols), each = self.share_of_a_warp(shape), self.operand_bytes(shape)
        subtiles, fewest = strips * cols // shape.subtile, 2
        if shape.swapped:
            # The sums are transposed through the stages, in whole strips.
            in_a_stage = each // (STRIP_ROWS * shape.tile[1] * 4)
            fewest = max(fewest, ceil_div(shape.tile[0] // STRIP_ROWS, in_a_stage))
        counts = [
            n for n in (4, 3, 2, 1) if (n <= subtiles if shape.swapped else subtiles % n == 0)
        ]
        for choices in (counts, [0]):
            options = [replace(shape, buffers=buffers) for buffers in choices]
            needed = [self.epilogue_bytes(option, packings) for option in options]
            for stages in range(min(self.most_stages(shape), room // each), fewest - 1, -1):
                left = room - self.stage_bytes(shape, stages)
                for option, length in zip(options, needed, strict=True):
                    if length <= left:
                        return replace(option, stages=stages)
        return None

    def rounds(self, schedule: Schedule) -> int:
        """Columns that the busiest warp of the epilogue takes, over all its strips."""
        return math.prod(self.share_of_a_warp(schedule))


def with_cluster(schedule: Schedule, cluster: tuple[int, int]) -> Schedule:
    band = ceil_div(_BAND_ROWS, schedule.tile[0] * cluster[0])
    return replace(schedule, cluster=cluster, band=band)


def open_schedule(
    tile: tuple[int, int], cluster: tuple[int, int], *, pingpong: bool = False
) -> Schedule:
    """Its stages, subtile and buffers are still to be chosen."""
    return with_cluster(Schedule(tile, cluster, pingpong, 0, 0, 0, 0), cluster)


def _row_step(kernel: Kernel, most_rows: int) -> int:
    """Each step is a copy of the mainloop, so those that are long or many take coarser ones."""
    # Where M is the dense axis, a tile that starts within a cache line loads at half the speed.
    m_major = operand_packing(kernel, kernel.sides["a"][0]).groups[0] != kernel.depth
    if m_major or reduces_over_rows(kernel):
        return 64
    if kernel.offsets and most_rows > 128:
        return 32
    coarse = most_rows > (32 if kernel.promotes else 64 if kernel.offsets else 192)
    # An int8 MMA's N is a multiple of 16.
    return 16 if coarse or kernel.sides["a"][0].dtype == I8 else 8


def _fewest_rows(kernel: Kernel, tile: tuple[int, int], step: int) -> int:
    """A group may have any number of rows. Otherwise a smaller tile serves below half of this."""
    if kernel.offsets or tile[0] <= 64:
        return step
    widths = range(tile[0], tile[0] // 2, -step)
    costs = itertools.accumulate(width * (2 if tile[1] > 192 else 1) for width in widths)
    return min(width for width, cost in zip(widths, costs, strict=True) if cost <= _WIDTH_BUDGET)


def swapped_shapes(kernel: Kernel, tiles: Sequence[tuple[int, int]]) -> Iterator[Schedule]:
    if largest_block(kernel)[0] > 1:
        return
    depth = extent_of(kernel.depth) * next(iter(kernel.operands)).dtype.size
    for tile, split in itertools.product(tiles, _SPLITS):
        step = _row_step(kernel, tile[0])
        too_short = isinstance(depth, int) and split > ceil_div(depth, STAGE_ROW_BYTES)
        if tile[0] % step == 0 and not too_short:
            shape = replace(open_schedule(tile, (1, 1)), swapped=True, split=split)
            yield replace(shape, row_step=step, fewest_rows=_fewest_rows(kernel, tile, step))


def _loaders(kernel: Kernel) -> dict[str, tuple[Packing | None, ...]]:
    """The edges' packings, for each choice of the operands that threads load."""
    usual = {
        edge: operand_packing(kernel, edge)
        if edge in kernel.operands
        else tile_packing(kernel, edge)
        for edge in kernel.edges
    }
    loose: dict[str, dict[object, Packing]] = {}
    for role, edges in kernel.sides.items():
        packings = [operand_packing(kernel, edge) for edge in edges]
        least = min(expected_alignment(*pair) or 0 for pair in zip(packings, edges, strict=True))
        # Where a pitch is only known at launch, it is hoped to be aligned.
        known = all(isinstance(access_of(edges[0]).stride(g), int) for g in packings[0].groups[:2])
        if 0 < least < ALIGNMENT and known:
            unit = least if least >= 4 else edges[0].dtype.size
            loose[role] = {
                e: replace(p, alignment=unit) for e, p in zip(edges, packings, strict=True)
            }
    choices = (roles for count in range(3) for roles in itertools.combinations(loose, count))
    return {
        "".join(roles): tuple(
            next((loose[role][edge] for role in roles if edge in loose[role]), usual[edge])
            for edge in kernel.edges
        )
        for roles in choices
    }


def _variants(needs: Needs, target: Target, *, may_spill: bool) -> Iterator[Variant]:
    kernel, widest = needs.kernel, largest_block(needs.kernel)[1]
    narrowest = _NARROWEST_SWIZZLE / min(needs.tiles.values(), default=1)
    subtiles = [n for n in (64, 32) if n >= max(widest, narrowest)] or [widest]
    subtiles = [n for n in subtiles if not any(seam % n for seam in kernel.seams)]
    for tiled, (threaded, packings) in itertools.product(needs.shapes(), _loaders(kernel).items()):
        if estimate(kernel.width) * needs.parts <= _NARROW:
            tiled = replace(tiled, band=1)
        if threaded and (tiled.cluster != (1, 1) or tiled.ctas_per_sm > 1 or tiled.warpgroups > 2):
            continue
        shapes = (
            replace(tiled, threaded=threaded, subtile=subtile)
            for subtile in subtiles
            if tiled.tile[1] % (needs.parts * subtile) == 0
        )
        in_registers = (needs.in_registers(shape, may_spill=may_spill) for shape in shapes)
        fitting = (needs.deepest(shape, packings, target) for shape in filter(None, in_registers))
        # The widest subtile, unless a narrower one leaves more stages or fewer warps idle.
        deepest = max(
            filter(None, fitting),
            key=lambda s: (s.buffers > 0, s.stages, -needs.rounds(s), s.subtile),
            default=None,
        )
        if deepest is None:
            continue
        stages, subtile, buffers = deepest.stages, deepest.subtile, deepest.buffers
        kept = tuple(p if buffers or n not in needs.tiles else None for n, p in enumerate(packings))
        yield Variant(deepest, kept)
        if deepest.pingpong and (subtile, buffers) == (32, 1) and stages > _ENOUGH_STAGES:
            doubled = Variant(replace(deepest, stages=stages - 1, buffers=2), kept)
            even = deepest.tile[1] % (2 * needs.parts * subtile) == 0
            if even and needs.shared_bytes(doubled) <= target.shared_memory:
                yield doubled


def gemm_variants(needs: Needs, target: Target) -> list[Variant]:
    roomy = list(_variants(needs, target, may_spill=False))
    return roomy or list(_variants(needs, target, may_spill=True))
