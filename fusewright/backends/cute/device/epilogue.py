"""The epilogue of any mainloop: runs the generated body over one warp's accumulators.

A warp owns strips of the tile and walks each in subtiles. It waits for other warps only in
reductions over rows. Each input and output keeps its own state.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.control import (
    EPILOGUE_BARRIER,
    WARP,
    Value,
    Variable,
    first_true,
    least,
    split,
    when,
)
from fusewright.backends.cute.device.elements import Element, Elements
from fusewright.backends.cute.device.memory import Memory, Point, SharedMemory, store_run
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.scheduler import Tile
from fusewright.backends.cute.device.tma import TensorMap
from fusewright.ir.dtypes import DType
from fusewright.ir.sizes import round_up

Function: TypeAlias = Callable[[Element], Value]
Values: TypeAlias = list[list[Value]]
"""A thread's share of a subtile, by its rows and then its columns."""


@dataclass(frozen=True)
class Fragment:
    """How the mainloop spreads a strip over the lanes of a warp."""

    lanes_per_row: int
    rows_per_thread: int
    run: int
    """Neighbouring columns that one thread holds."""

    @property
    def height(self) -> int:
        return WARP // self.lanes_per_row * self.rows_per_thread

    def row(self, lane: Value, number: int) -> Value:
        """Where in the strip a thread's row of that number is."""
        return split(lane, self.lanes_per_row)[0] + number * (WARP // self.lanes_per_row)

    def col(self, lane: Value, number: Value) -> Value:
        runs, within = split(number, self.run)
        start = split(lane, self.lanes_per_row)[1] * self.run
        return start + (runs * self.lanes_per_row * self.run + within)


@dataclass(frozen=True)
class Subtile:
    number: int
    strip: int
    offset: int
    """Of its first column among the warp's."""
    columns: range
    """The numbers of a thread's columns."""
    ends_strip: bool


class Edge:
    """The life cycle of an input or an output. `warp` is set before any other method runs."""

    warp: Epilogue
    tensor_map: TensorMap | None = None

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def attach(self, warp: Epilogue) -> None:
        """On the host and on the device."""
        self.warp = warp

    def allocate(self, shared: SharedMemory) -> None:
        """Once, in each warp of the epilogue."""

    def begin_tile(self) -> None:
        """Before the mainloop, which hides the latency of whatever is loaded here."""

    def request_tile(self) -> None:
        """Likewise, but only in the warps that have a strip, and keeping no values."""

    def end_subtile(self, subtile: Subtile) -> None:
        """The warp is done with the subtile's shared memory, and TMA may have it."""


class Input(Edge):
    def settle(self) -> None:
        """After the mainloop, and before the first subtile."""

    def get(self, subtile: Subtile) -> Values:
        raise NotImplementedError

    def gather(self, subtile: Subtile, positions: Values) -> Values:
        raise NotImplementedError


class Output(Edge):
    together = 1
    """Warps that must all run this if one does."""
    reduces = False
    """Whether it stores one partial for all of a tile's columns or rows."""
    step = 1
    """It takes a value for each so many of a thread's columns."""

    def __init__(self, memory: Memory, value: Function) -> None:
        super().__init__(memory)
        self.value = value

    def put(self, subtile: Subtile, values: Values) -> None:
        raise NotImplementedError


class Epilogue:
    """Each of `warps` takes `strips` of a tile, and of those `warp_cols` columns.

    Only the first `busy_warps` ever have a strip.
    """

    def __init__(
        self,
        gemm: Gemm,
        fragment: Fragment,
        warps: int,
        strips: int,
        warp_cols: int,
        busy_warps: int,
    ) -> None:
        self.gemm, self.fragment, self.warps, self.strips = gemm, fragment, warps, strips
        self.warp_cols, self.busy_warps = warp_cols, busy_warps
        self.edges: list[Edge] = [*gemm.inputs, *gemm.outputs]
        self.width, self.buffers = gemm.schedule.subtile, gemm.schedule.buffers
        across, each = warp_cols // self.width, self.width // fragment.lanes_per_row
        self.subtiles = [
            Subtile(
                s * across + i, s, i * self.width, range(i * each, (i + 1) * each), i == across - 1
            )
            for s in range(strips)
            for i in range(across)
        ]
        for edge in self.edges:
            edge.attach(self)
        self.maps = [edge.tensor_map for edge in self.edges if edge.tensor_map]
        self.stages_stores = any(output.tensor_map for output in gemm.outputs)

    def start(self, shared: SharedMemory, number: Value) -> None:
        """`number` counts the warps of the epilogue."""
        self.number, self.lane = number, cute.arch.lane_idx()
        self._taken, self._buffers = Counter[object](), dict[object, Value]()
        self.tiles_done = Variable(Int32(0))
        self.scratch = shared.take_small(self.warps * self.fragment.lanes_per_row * 8)
        for edge in self.edges:
            edge.allocate(shared)
        for fill in self.gemm.fills:
            fill.run(number * WARP + self.lane, self.warps * WARP)

    def take_buffers(self, shared: SharedMemory, edge: Edge, length: int) -> Value:
        """This warp's. Stores of different ranges of columns never run together, and so share."""
        span = edge.memory.span if isinstance(edge, Output) else None
        kind = (type(edge), length) if span else edge
        self._taken[kind, span] += 1
        if (key := (kind, self._taken[kind, span])) not in self._buffers:
            everyone = round_up(self.busy_warps * length, shared.ALIGNMENT)
            self._buffers[key] = shared.take(everyone, shared.ALIGNMENT)
        return self._buffers[key] + self.number * length

    def synchronise(self) -> None:
        cute.arch.barrier(barrier_id=EPILOGUE_BARRIER, number_of_threads=self.warps * WARP)

    def row(self, strip: int, number: int) -> Value:
        return self.first_rows[strip] + self.fragment.row(self.lane, number)

    def rows(self, strip: int) -> list[Value]:
        return [self.row(strip, number) for number in range(self.fragment.rows_per_thread)]

    def cols(self, subtile: Subtile) -> list[Value]:
        return [self.first_col + self.fragment.col(self.lane, number) for number in subtile.columns]

    def has_row(self, row: Value) -> Value:
        return row < self.tile.row_end

    def has_col(self, col: Value) -> Value:
        """Plain True where the tiles are known to divide the columns."""
        return self.gemm.tiles_divide_cols or col < self.gemm.cols.size

    def row_point(self, row: Value) -> Point:
        """Rows past the edge stand for the last one, so that loads need no predicate."""
        rows = self.gemm.rows
        return {**self.gemm.batch.point(self.tile.batch), **rows.point(least(row, rows.size - 1))}

    def col_point(self, col: Value) -> Point:
        cols = self.gemm.cols
        return cols.point(col if self.has_col(col) is True else least(col, cols.size - 1))

    def known_axes(self) -> dict[str, tuple[int, int]]:
        """The step and extent of column axes along which all lanes agree, in every subtile."""
        fragment, known, step = self.fragment, {}, 1
        for axis, extent in reversed(self.gemm.cols.extents.items()):
            if not isinstance(extent, int) or self.width % (step * extent):
                break
            if step * extent <= fragment.run or step >= fragment.run * fragment.lanes_per_row:
                known[axis] = step, extent
            step *= extent
        return known

    def _forget_addresses(self, occasion: int) -> None:
        """They all follow from the lane, which gains a zero that the compiler does not know."""
        if self.gemm.frugal:
            self._zero = (self.tiles_done.get() + occasion) >> 31
            self.lane = (cute.arch.lane_idx() + self._zero) & (WARP - 1)

    def compute_now(self, dtype: DType, values: Sequence[Value]) -> None:
        """By stores that never happen. Otherwise their terms are held until they are used."""
        for value in values if self.gemm.frugal else ():
            store_run("shared", self.scratch, dtype, [value], self._zero != 0)

    def begin_tile(
        self, tile: Tile, rows: Sequence[Value], col: Value = 0, present: Sequence[Value] = ()
    ) -> None:
        """`rows` and `col` are where this warp's strips start within the tile.

        Strips that are not `present` are skipped, and they must be the last ones.
        """
        self.tile, self.present = tile, present or [True] * self.strips
        self._forget_addresses(0)
        self.first_rows = [tile.first_row + row for row in rows]
        self.first_col = tile.n * self.gemm.tile_cols + col
        for edge in self.edges:
            edge.begin_tile()
        with when(self.present[0]):
            for edge in self.edges:
                edge.request_tile()

    def _put(self, subtile: Subtile, results: dict[Output, Values]) -> None:
        """Threads' own stores go last, or the fence would wait for them."""
        if self.stages_stores:
            cute.arch.cp_async_bulk_wait_group(self.buffers - 1, read=True)
            cute.arch.sync_warp()
        for output in (output for output in results if output.tensor_map):
            output.put(subtile, results[output])
        if self.maps:
            # Orders this thread's accesses to shared memory before TMA's.
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
        for edge in (*self.gemm.inputs, *results):
            edge.end_subtile(subtile)
        if self.stages_stores:
            cute.arch.cp_async_bulk_commit_group()
        for output in (output for output in results if not output.tensor_map):
            output.put(subtile, results[output])

    def _bodies(self, subtile: Subtile) -> Iterator[list[Output]]:
        """The outputs of each range of columns, in a branch for when the subtile lies there."""
        spans = {output: output.memory.span for output in self.gemm.outputs}
        seams = sorted({0, *(end for s in spans.values() if s for end in (s.start, s.stop))})
        starts = [n for n in seams if not n or n < self.gemm.cols.size]
        for number in first_true([self.first_col < n - subtile.offset for n in starts[1:]]):
            yield [output for output, span in spans.items() if not span or starts[number] in span]

    def _run_subtile(
        self, subtile: Subtile, accumulators: Callable[[Subtile, int], Values]
    ) -> None:
        self._forget_addresses(1 + subtile.number)
        for outputs in self._bodies(subtile):
            # Everything is read before anything is written, so a store may replace a load.
            elements = Elements(self, subtile, accumulators)
            self._put(subtile, {out: elements.each(out.value, out.step) for out in outputs})

    def run(
        self,
        accumulators: Callable[[Subtile, int], Values],
        end_strip: Callable[[int], None] = lambda strip: None,
    ) -> None:
        """`accumulators` gives a subtile of one part."""
        for source in self.gemm.inputs:
            source.settle()
        if self.present[0] is not True:
            # Skipped strips break the buffers' rotation. The last tile's stores ended long ago.
            self.finish()
        for strip, subtiles in itertools.groupby(self.subtiles, lambda subtile: subtile.strip):
            with when(self.present[strip]):
                for subtile in subtiles:
                    self._run_subtile(subtile, accumulators)
            end_strip(strip)
        self.tiles_done.set(self.tiles_done.get() + 1)

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self.stages_stores:
            cute.arch.cp_async_bulk_wait_group(0, read=True)
