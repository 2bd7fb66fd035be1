"""The epilogue of any mainloop: runs the generated body over one warp's accumulators.

A warp owns strips of the tile and walks each in subtiles. It waits for other warps only in
reductions over rows. Each input and output keeps its own state.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    Variable,
    first_true,
    when,
)
from fusewright.backends.cute.device.memory import Memory, SharedMemory, store_run
from fusewright.backends.cute.gemm.device.elements import Elements, Function
from fusewright.backends.cute.gemm.device.fills import Fill
from fusewright.backends.cute.gemm.device.fragment import Fragment, Subtile, Values
from fusewright.backends.cute.gemm.device.problem import Gemm, Result
from fusewright.backends.cute.gemm.device.scheduler import Tile
from fusewright.backends.cute.gemm.device.tma import TensorMap
from fusewright.backends.cute.gemm.device.warp import Warp
from fusewright.backends.hardware import round_up
from fusewright.ir.dtypes import DType


class Access:
    """The life cycle of a load or a store. `warp` is set before any other method runs."""

    warp: Epilogue
    tensor_map: TensorMap | None = None

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def attach(self, warp: Epilogue) -> None:
        """Called on the host and on the device."""
        self.warp = warp

    def allocate(self, shared: SharedMemory) -> None:
        """Called once in each warp of the epilogue."""

    def begin_tile(self) -> None:
        """Called before the mainloop, which hides the latency of whatever is loaded here."""

    def request_tile(self) -> None:
        """Like `begin_tile`, but only called in warps that have a strip. It keeps no values."""


class Input(Access):
    def settle(self) -> None:
        """Called after the mainloop, and before the first subtile."""

    def get(self, subtile: Subtile) -> Values:
        raise NotImplementedError

    def gather(self, subtile: Subtile, positions: Values) -> Values:
        raise NotImplementedError


class Output(Access):
    together = 1
    """The number of warps that must all run this store if one does."""
    reduces = False
    """Whether it stores one partial for all of a tile's columns or rows."""
    step = 1
    """The store takes one value for this many of a thread's columns."""

    def __init__(self, memory: Memory, value: Function) -> None:
        super().__init__(memory)
        self.value = value

    def put(self, subtile: Subtile, values: Values) -> None:
        raise NotImplementedError

    def end_subtile(self, subtile: Subtile) -> None:
        """The warp is done with the subtile's shared memory, and TMA may have it."""


@dataclass(kw_only=True)
class FusedResult(Result):
    """A result with the accesses of its epilogue."""

    outputs: Sequence[Output]
    inputs: Sequence[Input] = ()
    fills: Sequence[Fill] = ()


@dataclass(kw_only=True)
class FusedGemm(Gemm, FusedResult):
    """A GEMM with its epilogue, which is what an emitted module describes."""


class Epilogue(Warp):
    """Each of `warps` takes `strips` of a tile, and of those `warp_cols` columns.

    Only the first `busy_warps` ever have a strip.
    """

    gemm: FusedResult

    def __init__(
        self,
        gemm: FusedResult,
        fragment: Fragment,
        warps: int,
        strips: int,
        warp_cols: int,
        busy_warps: int,
    ) -> None:
        self.gemm, self.fragment, self.warps, self.strips = gemm, fragment, warps, strips
        self.warp_cols, self.busy_warps = warp_cols, busy_warps
        self.accesses: list[Access] = [*gemm.inputs, *gemm.outputs]
        self.width, self.buffers = gemm.schedule.subtile, gemm.schedule.buffers
        across, each = warp_cols // self.width, self.width // fragment.lanes_per_row
        self.subtiles = [
            Subtile(
                s * across + i, s, i * self.width, range(i * each, (i + 1) * each), i == across - 1
            )
            for s in range(strips)
            for i in range(across)
        ]
        for access in self.accesses:
            access.attach(self)
        self.maps = [access.tensor_map for access in self.accesses if access.tensor_map]
        self.stages_stores = any(output.tensor_map for output in gemm.outputs)

    def start(self, shared: SharedMemory, number: Value) -> None:
        """`number` counts the warps of the epilogue."""
        self.number, self.lane = number, cute.arch.lane_idx()
        self._taken, self._buffers = Counter[object](), dict[object, Value]()
        self.tiles_done = Variable(Int32(0))
        self.scratch = shared.take_small(self.warps * self.fragment.lanes_per_row * 8)
        for access in self.accesses:
            access.allocate(shared)
        for fill in self.gemm.fills:
            fill.run(number * WARP + self.lane, self.warps * WARP)

    def take_buffers(self, shared: SharedMemory, access: Access, length: int) -> Value:
        """This warp's buffers. Stores of different segments never run together, and so share."""
        segment = access.memory.segment if isinstance(access, Output) else None
        kind = (type(access), length) if segment else access
        self._taken[kind, segment] += 1
        if (key := (kind, self._taken[kind, segment])) not in self._buffers:
            everyone = round_up(self.busy_warps * length, shared.ALIGNMENT)
            self._buffers[key] = shared.take(everyone, shared.ALIGNMENT)
        return self._buffers[key] + self.number * length

    def _forget_addresses(self, occasion: int) -> None:
        """Stop the compiler from keeping addresses live, by adding an opaque zero to the lane."""
        if self.gemm.saves_registers:
            self._zero = (self.tiles_done.get() + occasion) >> 31
            self.lane = (cute.arch.lane_idx() + self._zero) & (WARP - 1)

    def compute_now(self, dtype: DType, values: Sequence[Value]) -> None:
        """Force `values` by predicated-off stores, or their terms would stay in registers."""
        for value in values if self.gemm.saves_registers else ():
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
        self.first_col = tile.n * self.gemm.tile_n + col
        for access in self.accesses:
            access.begin_tile()
        with when(self.present[0]):
            for access in self.accesses:
                access.request_tile()

    def hand_to_tma(self) -> None:
        """Order every lane's accesses to shared memory before those of TMA's next requests."""
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()

    def _put(self, subtile: Subtile, results: dict[Output, Values]) -> None:
        """Store a subtile. Threads' own stores go last, or the fence would wait for them."""
        if self.stages_stores:
            staged = [output for output in results if output.tensor_map]
            cute.arch.cp_async_bulk_wait_group(self.buffers - 1, read=True)
            cute.arch.sync_warp()
            for output in staged:
                output.put(subtile, results[output])
            self.hand_to_tma()
            for output in staged:
                output.end_subtile(subtile)
            cute.arch.cp_async_bulk_commit_group()
        for output in (output for output in results if not output.tensor_map):
            output.put(subtile, results[output])

    def _bodies(self, subtile: Subtile) -> Iterator[list[Output]]:
        """The outputs of each segment, each in a branch that is taken if the subtile lies there."""
        segments = {output: output.memory.segment for output in self.gemm.outputs}
        boundaries = sorted(
            {0, *(end for s in segments.values() if s for end in (s.start, s.stop))}
        )
        starts = [n for n in boundaries if not n or n < self.gemm.n.size]
        for number in first_true([self.first_col < n - subtile.offset for n in starts[1:]]):
            yield [
                output
                for output, segment in segments.items()
                if not segment or starts[number] in segment
            ]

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
        """Run the body over the tile. `accumulators` gives one part of a subtile."""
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
