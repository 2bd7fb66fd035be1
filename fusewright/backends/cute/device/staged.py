"""Packed tiles of an epilogue. They pass through a small ring of shared memory that a warp owns."""

from __future__ import annotations

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import Barriers
from fusewright.backends.cute.device.bits import encode
from fusewright.backends.cute.device.control import Value, ptx, split
from fusewright.backends.cute.device.epilogue import (
    Edge,
    Epilogue,
    Fragment,
    Input,
    Output,
    Subtile,
    Values,
)
from fusewright.backends.cute.device.memory import Memory, SharedMemory, load_run, store_run, unpack
from fusewright.backends.cute.device.tma import WIDEST_SWIZZLE, Boxes
from fusewright.ir.program import PAIR

_MATRIX_FRAGMENT = Fragment(lanes_per_row=4, rows_per_thread=2, run=2)
"""The layout in which `ldmatrix` and `stmatrix` move 16-bit elements."""
_WIDEST_ACCESS = 16


class _Staged(Edge):
    boxes: Boxes

    def __init__(self, memory: Memory) -> None:
        self.memory, self.dtype = memory, memory.dtype
        self.each = 2 if PAIR.name in memory.strides else 1
        """Elements for each column."""

    def attach(self, warp: Epilogue) -> None:
        self.warp, gemm, height = warp, warp.gemm, warp.fragment.height
        row_bytes = warp.width * self.each * self.dtype.size
        self.box_width = min(row_bytes, WIDEST_SWIZZLE)
        self.length = height * row_bytes
        self.by_matrix = (
            self.dtype.size == 2 and self.each == 1 and warp.fragment == _MATRIX_FRAGMENT
        )
        self.boxes = Boxes(
            self.memory,
            (gemm.rows, gemm.cols_of(self.memory)),
            gemm.batch,
            major=1,
            shape=(height, self.box_width // self.dtype.size),
            writes=isinstance(self, Output),
        )

    def allocate(self, shared: SharedMemory) -> None:
        own = self.warp.buffers * self.length
        self.address = shared.take(self.warp.warps * own, shared.ALIGNMENT) + self.warp.number * own

    def buffer(self, subtile: Subtile) -> Value:
        return self.address + subtile.number % self.warp.buffers * self.length

    def transfers(self, subtile: Subtile) -> Iterator[tuple[Value, tuple[Value, Value], Value]]:
        """The shared address, the box and the batch of each box that makes up the subtile."""
        warp, (height, width) = self.warp, self.boxes.shape
        down = split(warp.first_rows[subtile.strip], height)[0]
        across = split((warp.first_col + subtile.offset) * self.each, width)[0]
        for box in range(self.length // self.boxes.length):
            yield (
                self.buffer(subtile) + box * self.boxes.length,
                (down, across + box),
                warp.tile.batch,
            )

    def locate(self, subtile: Subtile, row: Value, element: Value) -> Value:
        """The swizzle XORs the number of a 16-byte chunk with that of its 128-byte line."""
        box, within = split(element * self.dtype.size, self.box_width)
        start = row * self.box_width
        twist = (start >> 3) & (self.box_width - 16)
        return self.buffer(subtile) + box * self.boxes.length + start + (within ^ twist)

    def matrices(self, subtile: Subtile) -> Iterator[tuple[Value, list[tuple[int, slice]]]]:
        """For each 16 columns, this lane's address and the values that its 4 registers hold."""
        half, row = split(self.warp.lane, 16)
        for first in range(0, len(subtile.columns), 4):
            spans = [(r, slice(at, at + 2)) for at in (first, first + 2) for r in range(2)]
            yield self.locate(subtile, row, 4 * first + 8 * half), spans

    def runs(self, subtile: Subtile, row: int) -> Iterator[tuple[Value, int]]:
        """The address and the element count of each access that covers one of a thread's rows."""
        fragment, lane = self.warp.fragment, self.warp.lane
        run = fragment.run * self.each
        count = min(run, _WIDEST_ACCESS // self.dtype.size)
        for first in range(0, len(subtile.columns), fragment.run):
            for skip in range(0, run, count):
                element = fragment.col(lane, first) * self.each + skip
                yield self.locate(subtile, fragment.row(lane, row), element), count


class StagedLoad(_Staged, Input):
    def allocate(self, shared: SharedMemory) -> None:
        super().allocate(shared)
        own = 8 * self.warp.buffers
        self.landed = Barriers(shared.take(self.warp.warps * own) + self.warp.number * own)
        self.landed.initialise(self.warp.buffers, 1)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()

    def request(self, subtile: Subtile) -> None:
        buffer = subtile.number % self.warp.buffers
        self.landed.expect(buffer, self.length)
        for transfer in self.transfers(subtile):
            self.boxes.load(*transfer, self.landed[buffer])

    def begin_tile(self) -> None:
        subtiles, buffers = self.warp.subtiles, self.warp.buffers
        for subtile in subtiles[:buffers]:
            self.request(subtile)
        # The rest can only be requested as buffers free up. From L2 they will not be long.
        for subtile in subtiles[buffers:]:
            for transfer in self.transfers(subtile):
                self.boxes.prefetch(*transfer)

    def get(self, subtile: Subtile) -> Values:
        warp = self.warp
        lap, buffer = divmod(subtile.number, warp.buffers)
        laps = warp.tiles_done.get() * (len(warp.subtiles) // warp.buffers) + lap
        cute.arch.mbarrier_wait(self.landed[buffer], laps & 1)
        values: Values = [[] for _ in range(warp.fragment.rows_per_thread)]
        if self.by_matrix:
            code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
            for address, spans in self.matrices(subtile):
                for word, (row, _) in zip(
                    ptx(code, (Int32,) * 4, address, pure=False), spans, strict=True
                ):
                    values[row] += unpack([word], self.dtype, 2)
            return values
        for row, line in enumerate(values):
            for address, count in self.runs(subtile, row):
                line += load_run("shared", address, self.dtype, count)
        return (
            values if self.each == 1 else [list(zip(v[::2], v[1::2], strict=True)) for v in values]
        )

    def end_subtile(self, subtile: Subtile) -> None:
        for later in self.warp.subtiles[subtile.number + self.warp.buffers :][:1]:
            self.request(later)


class StagedStore(_Staged, Output):
    def put(self, subtile: Subtile, values: Values) -> None:
        if self.by_matrix:
            for address, spans in self.matrices(subtile):
                words = (encode(values[row][span], self.dtype)[0] for row, span in spans)
                ptx(
                    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };",
                    (),
                    address,
                    *words,
                )
            return
        for row, line in enumerate(values):
            flat = line if self.each == 1 else [item for pair in line for item in pair]
            for number, (address, count) in enumerate(self.runs(subtile, row)):
                store_run(
                    "shared", address, self.dtype, flat[number * count : (number + 1) * count]
                )

    def end_subtile(self, subtile: Subtile) -> None:
        for transfer in self.transfers(subtile):
            self.boxes.store(*transfer)
