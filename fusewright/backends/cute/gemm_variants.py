"""The GEMM variants that the skeleton can run: what fits a block's registers and shared memory."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.backends.cute.gemm_edges import (
    expected_alignment,
    scale_grain,
    tile_columns,
    tile_packing,
)
from fusewright.backends.tiles import largest_block, operand_packing, reduces_over_rows
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    GemmSchedule,
    Kernel,
    Packing,
    Variant,
    access_of,
    extent_of,
    in_role,
)
from fusewright.ir.sizes import ceil_div, round_up
from fusewright.ir.target import Target

_COOPERATIVE_TILES = ((128, 256), (256, 128), (256, 192), (128, 192), (128, 128), (128, 64))
_PINGPONG_TILES = ((128, 192), (128, 128), (64, 256), (64, 192), (64, 128), (64, 64))
_SWAPPED_TILES = tuple(itertools.product((16, 32, 64, 128), (128, 256)))
_CLUSTERS = ((2, 1), (1, 2), (1, 1))
"""Two at most: clusters of four cannot use all of an H100's SMs."""
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGES = 8
_ENOUGH_STAGES = 5
"""Any more may go to an epilogue that would have only one narrow buffer for each tile."""
_BAND_ROWS = 2048
"""With these, a wave of tiles is about square."""

_EPILOGUE_WARPS, _STRIP_ROWS, _NARROWEST_SWIZZLE = 8, 16, 32
STAGE_ROW_BYTES = 128
_BLOCK_SCRATCH = 256
_SPARE_REGISTERS = 208
"""Of 240, for accumulators and for what else lives through the mainloop."""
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
        self.scales = functools.cache(self._scales)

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

    def _scales(self, tile: tuple[int, int]) -> list[int]:
        """In a stage, for A and for B."""
        dot = self.kernel.find("dot")[0]
        return [
            extent // scale_grain(self.kernel, role, tile)
            if self.promotes and in_role(dot, role)
            else 0
            for role, extent in zip("ab", tile, strict=True)
        ]

    def shapes(self) -> Iterator[GemmSchedule]:
        """Schedules whose stages and buffers are still open."""
        tall = largest_block(self.kernel)[0] > 1
        for pingpong, tiles in ((False, _COOPERATIVE_TILES), (True, _PINGPONG_TILES)):
            for tile, cluster in itertools.product(tiles, _CLUSTERS):
                # A lone warpgroup would leave the tensor cores idle while it promotes.
                if not (pingpong and (self.promotes or tall)) and (tile[0] == 128 or not tall):
                    yield open_schedule(tile, cluster, pingpong=pingpong)
        yield from swapped_shapes(self.kernel)

    def operand_bytes(self, schedule: GemmSchedule) -> int:
        """In one stage."""
        return sum(schedule.tile) * STAGE_ROW_BYTES

    def most_stages(self, schedule: GemmSchedule) -> int:
        return _MOST_STAGES

    def stage_bytes(self, schedule: GemmSchedule, stages: int) -> int:
        small = (8, 8, *(4 * count for count in self.scales(schedule.tile)))
        return stages * self.operand_bytes(schedule) + sum(
            round_up(stages * n, ALIGNMENT) for n in small
        )

    def epilogue_bytes(
        self, schedule: GemmSchedule, packings: Sequence[Packing | None], subtile: int, buffers: int
    ) -> int:
        used = _BLOCK_SCRATCH + self.column_partials * _EPILOGUE_WARPS * subtile * 8
        rows = schedule.tile[0] if schedule.swapped else _EPILOGUE_WARPS * _STRIP_ROWS
        for number, each in self.staged.items() if buffers else ():
            used += round_up(
                int(rows * subtile * each) * (buffers if packings[number] else 1), 1024
            )
            used += 8 * _EPILOGUE_WARPS * buffers * (self.kernel.edges[number].op == "load")
        return used

    def beside_sums(self, schedule: GemmSchedule, strips: int) -> int:
        """Registers for the vectors that are loaded ahead of the mainloop."""
        by_row = self.by_row + self.folds * (_PARTIALS_IN_FLIGHT - 1) * (not schedule.pingpong)
        return strips * 2 * by_row + self.by_col * schedule.tile[1] // self.parts // 32

    def for_body(self) -> int:
        """A body with many tiles or outputs needs registers for a subtile of each."""
        return 4 * min(self.full, 8) + _GROUP_REGISTERS * bool(self.kernel.offsets)

    def registers(self, schedule: GemmSchedule) -> tuple[int, int]:
        """A thread's accumulators, and what else lives through the mainloop."""
        height, width = schedule.tile[::-1] if schedule.swapped else schedule.tile
        strips = height // (64 if schedule.pingpong else 128)
        others = self.beside_sums(schedule, strips)
        if self.promotes:
            piece = width if (strips + 1) * width <= 384 else width // 2
            others += piece // 2 + min(self.scales(schedule.tile)[not schedule.swapped], piece // 4)
        else:
            others += self.for_body()
        return strips * width // 2, others

    def rules_out(self, schedule: GemmSchedule, *, may_spill: bool) -> bool:
        sums, others = self.registers(schedule)
        others += _THREADED_REGISTERS * (bool(schedule.threaded) and not schedule.swapped)
        return sums + others > _SPARE_REGISTERS and sums > (128 if may_spill else 64)

    def shared_bytes(self, variant: Variant) -> int:
        schedule = variant.schedule
        assert isinstance(schedule, GemmSchedule)
        epilogue = self.epilogue_bytes(
            schedule, variant.packings, schedule.subtile, schedule.buffers
        )
        return self.stage_bytes(schedule, schedule.stages) + epilogue

    def depths(
        self, shape: GemmSchedule, packings: Sequence[Packing | None], subtile: int, room: int
    ) -> tuple[int, int] | None:
        """Stages of the mainloop come first, and the epilogue's buffers get what is left."""
        (height, width), each = shape.tile, self.operand_bytes(shape)
        strips = 1 if shape.swapped else height // (64 if shape.pingpong else 128)
        subtiles = strips * width // (self.parts * subtile)
        # A swapped tile's sums, in rows with 16 bytes of padding, take the place of the stages.
        fewest = max(2, ceil_div(shape.swapped * height * (4 * width + 16), each))
        for choices in ([n for n in (4, 3, 2, 1) if subtiles % n == 0], [0]):
            for stages in range(min(self.most_stages(shape), room // each), fewest - 1, -1):
                left = room - self.stage_bytes(shape, stages)
                for buffers in choices:
                    if self.epilogue_bytes(shape, packings, subtile, buffers) <= left:
                        return stages, buffers
        return None


def open_schedule(
    tile: tuple[int, int], cluster: tuple[int, int], *, pingpong: bool = False
) -> GemmSchedule:
    return GemmSchedule(
        tile, cluster, pingpong, 0, ceil_div(_BAND_ROWS, tile[0] * cluster[0]), 0, 0
    )


def swapped_shapes(kernel: Kernel) -> Iterator[GemmSchedule]:
    depth = extent_of(kernel.depth) * next(iter(kernel.operands)).dtype.size
    steps = ceil_div(depth, STAGE_ROW_BYTES) if isinstance(depth, int) else 1
    lowest, tall = 64 if reduces_over_rows(kernel) else 0, largest_block(kernel)[0] > 1
    for tile, split in itertools.product(_SWAPPED_TILES, _SPLITS):
        if not tall and split <= steps and tile[0] >= lowest:
            yield replace(open_schedule(tile, (1, 1)), swapped=True, split=split)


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
        shape = replace(tiled, threaded=threaded)
        if needs.rules_out(shape, may_spill=may_spill) or (threaded and shape.cluster != (1, 1)):
            continue
        fitting = (
            (depths, subtile)
            for subtile in subtiles
            if shape.tile[1] % (needs.parts * subtile) == 0
            and (depths := needs.depths(shape, packings, subtile, target.shared_memory))
        )
        # The widest subtile, unless a narrower one leaves more stages.
        best = max(fitting, key=lambda fit: (fit[0][1] > 0, fit[0][0], fit[1]), default=None)
        if best is None:
            continue
        (stages, buffers), subtile = best
        kept = tuple(p if buffers or n not in needs.tiles else None for n, p in enumerate(packings))
        deepest = replace(shape, stages=stages, subtile=subtile, buffers=buffers)
        yield Variant(deepest, kept)
        if deepest.pingpong and (subtile, buffers) == (32, 1) and stages > _ENOUGH_STAGES:
            doubled = Variant(replace(deepest, stages=stages - 1, buffers=2), kept)
            even = shape.tile[1] % (2 * needs.parts * subtile) == 0
            if even and needs.shared_bytes(doubled) <= target.shared_memory:
                yield doubled


def gemm_variants(needs: Needs, target: Target) -> list[Variant]:
    roomy = list(_variants(needs, target, may_spill=False))
    return roomy or list(_variants(needs, target, may_spill=True))
