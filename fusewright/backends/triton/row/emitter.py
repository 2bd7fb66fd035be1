"""The source of a row kernel.

A tile's dimensions are its rows, its columns and then its blocks. Those of a transposed tile are
its columns, its outer row axes and then the dense one, since Triton puts threads along the last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.backends.body import size_text
from fusewright.backends.hardware import WARP
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.sweeps import swept_with
from fusewright.backends.transposed import Transposed, padded
from fusewright.backends.triton.module import module, store_once
from fusewright.backends.triton.row.schedule import row_lanes
from fusewright.backends.triton.tile import Tile, text
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    MemoryOp,
    Reduce,
    Reduction,
    RowKernel,
    Store,
    Variant,
    extent_of,
)

_PERSISTENT_PROGRAMS_PER_SM = 8
_SHARED_LANES = 1024
"""The terms that a program takes at a time of a reduction that all rows share."""


class _Range(NamedTuple):
    """Axes that programs share, each taking so many `lanes` of them along one dimension."""

    role: str
    axes: Axes
    place: int
    lanes: int

    @property
    def programs(self) -> str:
        """The number of programs along it. A row without columns still has its other stores."""
        count = sizes.blocks(extent_of(self.axes), self.lanes)
        if self.role != "cols":
            return text(count)
        return str(count or 1) if isinstance(count, int) else f"max(1, {size_text(count)})"


class _RowTile(Tile):
    kernel: RowKernel

    def __init__(self, kernel: RowKernel, variant: Variant, schedule: RowSchedule) -> None:
        plan, self.transposed = row_lanes(kernel), Transposed.of(kernel)
        self.flat, blocks = plan.split(kernel.cols)
        super().__init__(plan, variant, 3 if self.transposed else 2 + len(blocks))
        self.width = schedule.threads_per_row * schedule.chunk * schedule.unroll
        self.lanes = padded(extent_of(self.flat), self.width // plan.block_lanes(kernel.cols))
        self.column_place = 0 if self.transposed else 1
        self.bind_blocks(blocks, 2)

    def ranges(self, schedule: RowSchedule) -> list[_Range]:
        """What tells programs apart, with the slowest to change first."""
        kernel = self.kernel
        streams = kernel.row_reductions and schedule.hold == "global"
        cols = [] if streams else [_Range("cols", self.flat, self.column_place, self.lanes)]
        if self.transposed is None:
            return [_Range("rows", kernel.rows, 0, schedule.rows_per_cta), *cols]
        lanes = self.transposed.lanes(schedule)
        outer = _Range("rows", self.transposed.outer, 1, schedule.rows_per_cta // lanes)
        return [
            outer,
            *cols,
            _Range("dense", (self.transposed.axis,), 2, lanes * schedule.row_chunk),
        ]

    def runs_down(self, op: MemoryOp) -> bool:
        return self.transposed is not None and self.transposed.crosses(op)

    def reduce(self, node: Reduction) -> str:
        """Over more than the tile holds, each lane adds its own terms in a loop."""
        if all(any(axis in dim.axes for dim in self.dims.values()) for axis in node.over):
            return super().reduce(node)
        assert isinstance(node, Reduce)
        axes, lanes = node.over, self.width
        if node.over[0] in self.flat:
            axes, lanes = self.flat, self.lanes
        elif not self.kernel.varies[node]:
            lanes = max(lanes, _SHARED_LANES)
        nodes = [other for other in swept_with(self.kernel, node) if other not in self.names]
        with self.walk(axes, lanes, [other.term for other in nodes]) as step:
            partials = [step.accumulate(other, self) for other in nodes]
        for other, partial in zip(nodes, partials, strict=True):
            self.finish(other, step, partial)
        return self.names[node]


def _bind(tile: Tile, ranges: Sequence[_Range], number: str) -> list[str]:
    """Lay out the tile of that `number`. Return the tests for being the first along the columns."""
    leads = []
    for each in reversed(ranges):
        own = number if each.role == "rows" else f"{number} % {each.programs}"
        start = "" if each.programs == "1" else f"{own} * {each.lanes}"
        tile.bind(*each, start, extent_of(each.axes))
        if start:
            number = f"{number} // {each.programs}"
            leads += [f"{own} == 0"] if each.role == "cols" else []
    return leads


def _write(tile: _RowTile, stores: Sequence[Store], leads: Sequence[str]) -> None:
    """Make the stores. The columns are walked, unless the tile holds them."""
    wide = [store for store in stores if tile.kernel.varies_along(store, tile.flat)]
    narrow = [store for store in stores if store not in wide]
    for node in (node for store in narrow for node in store.operands):
        tile.value(node)
    if wide and "cols" not in tile.dims:
        with tile.walk(tile.flat, tile.lanes, [x for op in wide for x in op.operands]) as step:
            step.store(wide)
    else:
        tile.store(wide)
    tile.store(narrow, tile.flat, leads)


def row_source(kernel: RowKernel, variant: Variant) -> str:
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    launch = _RowTile(kernel, variant, schedule)
    ranges = launch.ranges(schedule)
    # A reduction that all rows share is worth doing once for many of them.
    shared = [launch.value(node) for node in kernel.inner_loops if not kernel.varies[node]]
    stores = store_once(launch)
    of_partials = [store for store in stores if store.value in kernel.column_reductions]

    programs = tiles = " * ".join(each.programs for each in ranges if each.programs != "1") or "1"
    header, number = f"if program < {tiles}", "program"
    if shared or of_partials:
        header, number = f"for block in range(program, {tiles}, programs)", "block"
        programs = f"min({tiles}, {_PERSISTENT_PROGRAMS_PER_SM} * sm_count)"
    with launch.block(header) as tile:
        leads = _bind(tile, ranges, number)
        partials = {node: tile.accumulate(node, launch) for node in kernel.column_reductions}
        _write(tile, [store for store in stores if store not in of_partials], leads)

    if kernel.cta:
        # The programs are a multiple of the parts of a row, so each keeps to one part.
        rows, cols = ranges
        programs = f"min({rows.programs}, {schedule.most_ctas}) * {cols.programs}"
        with launch.block(f"if program < {tiles}") as last:
            last.lines.append(f"{kernel.cta.name} = program // {cols.programs}")
            leads = _bind(last, [cols], "program")
            for node, partial in partials.items():
                last.finish(node, tile, partial)
            _write(last, of_partials, leads)

    warps = sizes.ceil_div(schedule.threads_per_row * schedule.rows_per_cta, WARP)
    return module(launch, programs, warps, 1)
