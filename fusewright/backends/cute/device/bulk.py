"""Packed tiles of an epilogue, which the copy engine moves to and from a warp's buffers."""

from __future__ import annotations

from collections.abc import Iterator

import cutlass.cute as cute

from fusewright.backends.cute.device.barriers import Barriers
from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.device.epilogue import Edge, Epilogue, Input, Output, Subtile, Values
from fusewright.backends.cute.device.memory import Group, SharedMemory
from fusewright.backends.cute.device.staging import Staging
from fusewright.backends.cute.device.tma import Boxes


class _Bulk(Edge):
    boxes: Boxes

    def attach(self, warp: Epilogue) -> None:
        self.warp, self.staging = warp, Staging(warp, self.memory, warp.buffers)
        self.step = self.staging.step
        memory, cols, self.start = self.memory, self.staging.cols, 0
        if span := memory.span:
            memory, self.start = memory.at(cols.point(span.start)), span.start
            cols = Group(**cols.extents).ending_at(len(span))
        self.boxes = Boxes(
            memory,
            (warp.gemm.rows, cols),
            warp.gemm.batch,
            major=1,
            shape=(warp.fragment.height, self.staging.panel_width // self.memory.dtype.size),
            writes=isinstance(self, Output),
        )

    def allocate(self, shared: SharedMemory) -> None:
        self.staging.allocate(shared, self)

    def transfers(self, subtile: Subtile) -> Iterator[tuple[Value, tuple[Value, Value], Value]]:
        """The shared address, the box and the batch of each panel of the subtile."""
        warp, staging = self.warp, self.staging
        first = staging.elements(warp.first_col + (subtile.offset - self.start))
        for panel in range(staging.length // self.boxes.length):
            box = warp.first_rows[subtile.strip], first + panel * self.boxes.shape[1]
            yield staging.buffer(subtile) + panel * self.boxes.length, box, warp.tile.batch


class TileLoad(_Bulk, Input):
    def allocate(self, shared: SharedMemory) -> None:
        super().allocate(shared)
        own = 8 * self.warp.buffers
        self.landed = Barriers(shared.take_small(self.warp.warps * own) + self.warp.number * own)
        self.landed.initialise(self.warp.buffers, 1)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()

    def request(self, subtile: Subtile) -> None:
        buffer = subtile.number % self.warp.buffers
        self.landed.expect(buffer, self.staging.length)
        for transfer in self.transfers(subtile):
            self.boxes.load(*transfer, self.landed[buffer])

    def request_tile(self) -> None:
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
        self.landed.wait(buffer, laps & 1)
        return self.staging.read(subtile)

    def end_subtile(self, subtile: Subtile) -> None:
        for later in self.warp.subtiles[subtile.number + self.warp.buffers :][:1]:
            self.request(later)


class TileStore(_Bulk, Output):
    def put(self, subtile: Subtile, values: Values) -> None:
        self.staging.write(subtile, values)

    def end_subtile(self, subtile: Subtile) -> None:
        for transfer in self.transfers(subtile):
            self.boxes.store(*transfer)
