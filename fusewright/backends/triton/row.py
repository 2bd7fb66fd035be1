"""The row skeleton. A program takes a few rows: whole if a reduction ties them, or else in part."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends import rows
from fusewright.backends.body import size_text
from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.triton import toolchain
from fusewright.backends.triton.lanes import Lanes, padded
from fusewright.backends.triton.module import module, require_types, store_once
from fusewright.backends.triton.tile import Tile, text
from fusewright.backends.vectors import contiguous_along
from fusewright.ir import sizes
from fusewright.ir.kernels import Layout, MemoryOp, Reduce, Reduction, RowKernel, Variant, extent_of

_LONGEST_HELD_ROW = 1 << 15
_THREADS, _PER_THREAD = 256, 16
_INTERPRETED_TILE = 1 << 18
_WIDTH_MULTIPLE = 8
"""What a variant with vectors asks of a width that is only known at launch."""
_PERSISTENT_PROGRAMS_PER_SM = 8


def _lanes(kernel: RowKernel) -> Lanes:
    return Lanes(kernel, (n for n in kernel.find(Reduce) if n not in kernel.row_reductions))


def _schedule(kernel: RowKernel, plan: Lanes, *, large: bool) -> RowSchedule:
    """One tile. A row that is too long for it is streamed, or shared among programs."""
    flat, tile = extent_of(plan.split(kernel.cols)[0]), _THREADS * _PER_THREAD
    block = plan.block_lanes(kernel.cols)
    width, reduces = padded(flat) * block, bool(kernel.row_reductions)
    streams = reduces and width > _LONGEST_HELD_ROW
    if not isinstance(flat, int) and kernel.rows:
        width = max(block, tile // 4)
    elif streams or not reduces:
        width = min(width, (8 if large else 2) * tile if streams else tile)
    if kernel.inner_loops:
        width = max(width, 128 if kernel.rows else tile)

    threads = min(max(1, width // _PER_THREAD), 1024)
    most = min(_INTERPRETED_TILE // width, 256) if large else _THREADS // threads
    count = padded(extent_of(kernel.rows), max(1, most))
    return RowSchedule(threads, count, width // threads, 1, "global" if streams else "registers")


class _RowTile(Tile):
    def __init__(self, kernel: RowKernel, variant: Variant, width: int) -> None:
        plan = _lanes(kernel)
        self.flat, blocks = plan.split(kernel.cols)
        super().__init__(plan, variant, 2 + len(blocks))
        self.width = width
        self.lanes = padded(extent_of(self.flat), width // plan.block_lanes(kernel.cols))
        self.bind_blocks(blocks, 2)

    def reduce(self, node: Reduction) -> str:
        """A reduction over more than the tile holds is a loop of its own."""
        if all(any(axis in dim.axes for dim in self.dims.values()) for axis in node.over):
            return super().reduce(node)
        total, in_row = self.total(node), node.over[0] in self.flat
        axes, lanes = (self.flat, self.lanes) if in_row else (node.over, self.width)
        with self.walk(axes, lanes, node.operands) as step:
            step.lines.append(f'{total} = ops.combine("{node.kind}", {total}, {step.reduce(node)})')
        return total


class RowTemplate(rows.RowTemplate):
    def candidates(self) -> Sequence[Variant]:
        """One schedule, with vectors and without."""
        kernel, plan = self.kernel, _lanes(self.kernel)
        require_types(kernel, self.target)
        multiple = 1 if isinstance(extent_of(kernel.cols), int) else _WIDTH_MULTIPLE

        def layout(op: MemoryOp) -> Layout | None:
            dense = plan.dense_axes(op)
            hoped = multiple if dense == kernel.cols else 0
            return plan.with_vectors(op, contiguous_along(kernel, op, dense), hoped)

        schedule = _schedule(kernel, plan, large=toolchain.wants_large_tiles())
        layouts = tuple(map(layout, kernel.accesses))
        general = Variant(schedule, (None,) * len(layouts))
        if not any(layouts):
            return [general]
        return [Variant(schedule, layouts, n_multiple=multiple), general]

    def splits(self) -> Sequence[int]:
        return rows.row_splits(self.kernel)

    def emit(self, variant: Variant) -> str:
        kernel, schedule = self.kernel, variant.schedule
        assert isinstance(schedule, RowSchedule)
        launch = _RowTile(kernel, variant, schedule.threads_per_row * schedule.chunk)
        flat, lanes, height = launch.flat, launch.lanes, schedule.rows_per_cta
        # A reduction that all rows share is worth doing once for many of them.
        shared = [launch.value(node) for node in kernel.inner_loops if not kernel.varies[node]]
        stores = store_once(launch)

        count = 1 if kernel.row_reductions else sizes.blocks(extent_of(flat), lanes) or 1
        parts = str(count) if isinstance(count, int) else f"max(1, {size_text(count)})"
        tiles = text(sizes.blocks(extent_of(kernel.rows), height))
        number = "block" if shared else "program"
        down, across = number, ""
        if count != 1:
            tiles, down, across = (
                f"{tiles} * {parts}",
                f"{number} // {parts}",
                f"{number} % {parts}",
            )
        each = f"for block in range(program, {tiles}, programs)"
        with launch.block(each if shared else f"if program < {tiles}") as tile:
            tile.bind("rows", kernel.rows, 0, height, f"{down} * {height}", extent_of(kernel.rows))
            streams = schedule.hold == "global"
            if not streams:
                tile.bind("cols", flat, 1, lanes, across and f"{across} * {lanes}", extent_of(flat))
            wide = [store for store in stores if kernel.varies_along(store, flat)]
            narrow = [store for store in stores if store not in wide]
            for node in (node for store in narrow for node in store.operands):
                tile.value(node)
            if streams and wide:
                with tile.walk(flat, lanes, [x for store in wide for x in store.operands]) as step:
                    step.store(wide)
            else:
                tile.store(wide)
            tile.store(narrow, flat, [f"{across} == 0"] if across else [])

        programs = f"min({tiles}, {_PERSISTENT_PROGRAMS_PER_SM} * sm_count)" if shared else tiles
        return module(launch, programs, sizes.ceil_div(schedule.threads_per_row * height, WARP), 1)
