"""The tiles of an epilogue that TMA moves to and from a warp's buffers."""

from __future__ import annotations

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import Barriers
from fusewright.backends.cute.device.control import Value, Variable, when
from fusewright.backends.cute.device.memory import Group, SharedMemory
from fusewright.backends.cute.gemm.device.epilogue import Access, Epilogue, Input, Output
from fusewright.backends.cute.gemm.device.fragment import Subtile, Values
from fusewright.backends.cute.gemm.device.staging import Staging
from fusewright.backends.cute.gemm.device.tma import SWIZZLE_LINES, TensorMap


class _TmaTile(Access):
    tensor_map: TensorMap

    def box_rows(self) -> int:
        return self.warp.fragment.height

    def attach(self, warp: Epilogue) -> None:
        extra = warp.gemm.schedule.extra_load_buffers if isinstance(self, Input) else 0
        self.warp, self.buffers = warp, warp.buffers + extra
        self.staging = Staging(warp, self.memory, self.buffers)
        self.step = self.staging.step
        memory, cols, self.start = self.memory, self.staging.cols, 0
        if segment := memory.segment:
            memory, self.start = memory.at(cols.point(segment.start)), segment.start
            cols = Group(**cols.extents).ending_at(len(segment))
        gemm, width = warp.gemm, self.staging.panel_width
        self.tensor_map = TensorMap(memory, cols, gemm.m, [gemm.batch], width, self.box_rows())

    def allocate(self, shared: SharedMemory) -> None:
        self.staging.allocate(shared, self)

    def transfers(
        self, subtile: Subtile, row: int = 0
    ) -> Iterator[tuple[Value, tuple[Value, ...]]]:
        """The shared address and position of a box in each panel, from that row of the strip."""
        warp, staging, width = self.warp, self.staging, self.staging.panel_width
        first = staging.elements(warp.first_col + (subtile.offset - self.start))
        for panel in range(staging.row_bytes // width):
            address = staging.buffer(subtile) + (panel * warp.fragment.height + row) * width
            col = first + panel * width // self.memory.dtype.size
            yield address, (col, warp.first_rows[subtile.strip] + row, warp.tile.batch)


class TileLoad(_TmaTile, Input):
    def allocate(self, shared: SharedMemory) -> None:
        super().allocate(shared)
        own = 8 * self.buffers
        self.landed = Barriers(shared.take_small(self.warp.warps * own) + self.warp.number * own)
        self.landed.initialise(self.buffers, 1)
        self.warp.hand_to_tma()
        self.parities = Variable(Int32(0))
        """The phase parity of each buffer's barrier, as one bit each."""

    def request(self, subtile: Subtile) -> None:
        buffer = subtile.number % self.buffers
        with when(self.warp.present[subtile.strip]), cute.arch.elect_one():
            self.landed.expect(buffer, self.staging.length)
            for address, box in self.transfers(subtile):
                self.tensor_map.load(address, box, self.landed[buffer])

    def request_tile(self) -> None:
        subtiles, buffers = self.warp.subtiles, self.buffers
        for subtile in subtiles[:buffers]:
            self.request(subtile)
        # The rest can only be requested as buffers free up. A prefetch to L2 makes that quick,
        # but those of several tiles would hold up the mainloop's loads.
        is_alone = sum(isinstance(x, TileLoad) for x in self.warp.accesses) == 1
        for subtile in subtiles[buffers:] if is_alone else ():
            with when(self.warp.present[subtile.strip]), cute.arch.elect_one():
                for _, box in self.transfers(subtile):
                    self.tensor_map.prefetch(box)

    def get(self, subtile: Subtile) -> Values:
        buffer, parities = subtile.number % self.buffers, self.parities.get()
        self.landed.wait(buffer, parities >> buffer & 1)
        self.parities.set(parities ^ 1 << buffer)
        values = self.staging.read(subtile)
        # The buffer is refilled while the body runs: with a later subtile, or at the next tile.
        self.warp.hand_to_tma()
        for later in self.warp.subtiles[subtile.number + self.buffers :][:1]:
            self.request(later)
        return values


class TileStore(_TmaTile, Output):
    def box_rows(self) -> int:
        """A swap-AB tile may end within a strip, where another CTA's rows begin."""
        schedule, height = self.warp.gemm.schedule, self.warp.fragment.height
        return SWIZZLE_LINES if schedule.row_grain % height else height

    def put(self, subtile: Subtile, values: Values) -> None:
        self.staging.write(subtile, values)

    def end_subtile(self, subtile: Subtile) -> None:
        warp = self.warp
        with cute.arch.elect_one():
            for row in range(0, warp.fragment.height, self.box_rows()):
                with when(warp.has_row(warp.first_rows[subtile.strip] + row)):
                    for address, box in self.transfers(subtile, row):
                        self.tensor_map.store(address, box)
