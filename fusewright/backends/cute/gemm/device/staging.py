"""A warp's swizzled buffers in shared memory, between its fragment and whole rows of a tile."""

from __future__ import annotations

from collections.abc import Iterator

from cutlass import Int32

from fusewright.backends.cute.conventions import PAIR
from fusewright.backends.cute.device.bits import encode
from fusewright.backends.cute.device.control import Value, ptx, udivmod
from fusewright.backends.cute.device.memory import Memory, SharedMemory, load_run, store_run, unpack
from fusewright.backends.cute.gemm.device.epilogue import Access, Epilogue
from fusewright.backends.cute.gemm.device.fragment import Fragment, Subtile, Values
from fusewright.backends.cute.gemm.device.tma import WIDEST_SWIZZLE, swizzled

_MATRIX_FRAGMENT = Fragment(lanes_per_row=4, rows_per_thread=2, run=2)
"""The layout in which `ldmatrix` and `stmatrix` move 16-bit elements."""
_WIDEST_ACCESS = 16


class Staging:
    """A buffer holds a subtile, as panels that are each one swizzle wide."""

    def __init__(self, warp: Epilogue, memory: Memory, buffers: int) -> None:
        self.warp, self.dtype, self.buffers = warp, memory.dtype, buffers
        self.cols, self.paired = warp.gemm.n_of(memory), PAIR in memory.strides
        self.step = 2 if len(self.cols.extents) < len(warp.gemm.n.extents) else 1
        """The number of columns that share an element."""
        self.row_bytes = self.elements(warp.width) * self.dtype.size
        self.panel_width = min(self.row_bytes, WIDEST_SWIZZLE)
        self.length = warp.fragment.height * self.row_bytes
        plain = self.elements(1) == 1 and warp.fragment == _MATRIX_FRAGMENT
        self.by_matrix = plain and self.dtype.size == 2

    def elements(self, columns: Value) -> Value:
        return 2 * columns if self.paired else udivmod(columns, self.step)[0]

    def allocate(self, shared: SharedMemory, owner: Access) -> None:
        self.address = self.warp.take_buffers(shared, owner, self.buffers * self.length)

    def buffer(self, subtile: Subtile) -> Value:
        return self.address + subtile.number % self.buffers * self.length

    def locate(self, subtile: Subtile, row: Value, element: Value) -> Value:
        panel, within = udivmod(element * self.dtype.size, self.panel_width)
        start = self.buffer(subtile) + panel * (self.warp.fragment.height * self.panel_width)
        return start + swizzled(row, within, self.panel_width)

    def _matrices(self, subtile: Subtile) -> Iterator[tuple[Value, list[tuple[int, slice]]]]:
        """For each 16 columns, this lane's address and the values that its 4 registers hold."""
        half, row = udivmod(self.warp.lane, 16)
        for first in range(0, len(subtile.columns), 4):
            spans = [(r, slice(at, at + 2)) for at in (first, first + 2) for r in range(2)]
            yield self.locate(subtile, row, 4 * first + 8 * half), spans

    def _runs(self, subtile: Subtile, row: int) -> Iterator[tuple[Value, int]]:
        """The address and the element count of each access that covers one of a thread's rows."""
        fragment, lane = self.warp.fragment, self.warp.lane
        run = self.elements(fragment.run)
        count = min(run, _WIDEST_ACCESS // self.dtype.size)
        for first in range(0, len(subtile.columns), fragment.run):
            for skip in range(0, run, count):
                element = self.elements(fragment.col(lane, first)) + skip
                yield self.locate(subtile, fragment.row(lane, row), element), count

    def read(self, subtile: Subtile) -> Values:
        values: Values = [[] for _ in range(self.warp.fragment.rows_per_thread)]
        if self.by_matrix:
            code = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
            for address, spans in self._matrices(subtile):
                words = ptx(code, (Int32,) * 4, address, pure=False)
                for word, (row, _) in zip(words, spans, strict=True):
                    values[row] += unpack([word], self.dtype, 2)
            return values
        for row, line in enumerate(values):
            for address, count in self._runs(subtile, row):
                line += load_run("shared", address, self.dtype, count)
        return [list(zip(v[::2], v[1::2], strict=True)) for v in values] if self.paired else values

    def write(self, subtile: Subtile, values: Values) -> None:
        if self.by_matrix:
            code = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], { %1, %2, %3, %4 };"
            for address, spans in self._matrices(subtile):
                words = (encode(values[row][span], self.dtype)[0] for row, span in spans)
                ptx(code, (), address, *words)
            return
        for row, line in enumerate(values):
            flat = [item for pair in line for item in pair] if self.paired else line
            for number, (address, count) in enumerate(self._runs(subtile, row)):
                run = flat[number * count : (number + 1) * count]
                store_run("shared", address, self.dtype, run)
