"""What the GEMM kernels of all GPUs share: their parts, the walk over tiles, and the launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import Cursor, Ring, Turns
from fusewright.backends.cute.device.control import WARP, Value, when
from fusewright.backends.cute.device.epilogue import Epilogue, Fragment
from fusewright.backends.cute.device.loader import Loader
from fusewright.backends.cute.device.mainloop import Mainloop
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.scheduler import GroupScheduler, Scheduler, Tile
from fusewright.backends.cute.device.swapped import Exchange

EPILOGUE_WARPS = 8
"""They are a block's first, and the loader's follow."""


class GemmKernel:
    threads: int

    def __init__(self, gemm: Gemm, fragment: Fragment, strips: int) -> None:
        self.gemm, self.schedule, self.strips = gemm, gemm.schedule, strips
        self.scheduler = (GroupScheduler if gemm.offsets else Scheduler)(gemm)
        self.loader = loader = Loader(gemm)
        swapped = self.schedule.swapped
        self.sides = (loader.b, loader.a) if swapped else (loader.a, loader.b)
        """The MMA's rows, and its columns."""
        self.epilogue = Epilogue(gemm, fragment, EPILOGUE_WARPS, 1 if swapped else strips)
        self.boxes = [*loader.boxes, *self.epilogue.boxes]

    def run(self) -> None:
        raise NotImplementedError

    def warm_up(self, warp: Value) -> None:
        with when(warp == EPILOGUE_WARPS):
            for boxes in self.boxes:
                boxes.warm()
            if self.schedule.swapped and not self.gemm.offsets:
                self.loader.prefetch(self.scheduler)

    def load(self, warp: Value, ring: Ring, *, drains: bool) -> None:
        """The warps after the epilogue's call this."""
        with when(warp < EPILOGUE_WARPS + self.loader.threads // WARP):
            thread = cute.arch.thread_idx()[0] - EPILOGUE_WARPS * WARP
            self.loader.run(ring, self.scheduler, thread, drains=drains)

    def finish_tile(
        self, tile: Tile, ring: Ring, cursor: Cursor, mainloop: Mainloop, turns: Turns | None = None
    ) -> None:
        """With `turns`, the warpgroup has the tensor cores to itself for the mainloop."""
        self.epilogue.begin_tile(tile, list(map(mainloop.strip_row, range(self.strips))))
        if turns:
            turns.take()
        mainloop.run(ring, cursor, tile.steps, turns.give if turns else lambda: None)
        self.epilogue.run(mainloop.read)
        mainloop.end_tile()

    def cooperate(self, ring: Ring, mainloop: Mainloop) -> None:
        cursor = Cursor(ring.stages)
        for tile in self.scheduler.tiles():
            self.finish_tile(tile, ring, cursor, mainloop)

    def swap(self, ring: Ring, mainloop: Mainloop) -> None:
        cursor, epilogue = Cursor(ring.stages), self.epilogue
        exchange = Exchange(epilogue, self.loader.address, self.scheduler.rank())
        for tile in self.scheduler.tiles():
            owned = exchange.owns(tile, epilogue.number)
            epilogue.begin_tile(tile, [epilogue.number * epilogue.fragment.height], only_if=owned)
            mainloop.run(ring, cursor, tile.steps, lambda: None)
            exchange.gather(mainloop, tile)
            with when(owned):
                epilogue.run(exchange.read)
            exchange.finish()


def launcher(kind: Callable[[Gemm], GemmKernel]) -> Callable[..., None]:
    """What an emitted module calls to launch that kind of kernel."""

    @cute.kernel(preprocess=False)
    def fused_gemm(
        describe: cutlass.Constexpr, arguments: Sequence[Value], descriptors: Sequence[Any]
    ) -> None:
        kernel = kind(describe(*arguments))
        for boxes, descriptor in zip(kernel.boxes, descriptors, strict=True):
            boxes.descriptor = descriptor
        kernel.run()

    def launch(
        describe: Callable[..., Gemm], arguments: Sequence[Value], sm_count: Value, stream: Any
    ) -> None:
        """`describe(*arguments)` is recorded twice: here for the host, and again for the device."""
        kernel = kind(describe(*arguments))
        fused_gemm(describe, arguments, [boxes.encode() for boxes in kernel.boxes]).launch(
            grid=(kernel.scheduler.grid(Int32(sm_count)), 1, 1),
            block=(kernel.threads, 1, 1),
            cluster=(kernel.scheduler.blocks, 1, 1) if kernel.scheduler.blocks > 1 else None,
            smem=kernel.gemm.shared_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    return launch
