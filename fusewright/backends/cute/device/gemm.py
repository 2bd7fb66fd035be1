"""What the GEMM kernels of all GPUs share: their parts, the walk over tiles, and the launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.experimental.cuda.tensor_map import TensorMap as EncodedTensorMap

from fusewright.backends.cute.device.barriers import Cursor, Ring, Turns
from fusewright.backends.cute.device.control import WARP, Value, when
from fusewright.backends.cute.device.epilogue import Epilogue, Fragment
from fusewright.backends.cute.device.loader import Loader
from fusewright.backends.cute.device.mainloop import Mainloop
from fusewright.backends.cute.device.problem import Gemm
from fusewright.backends.cute.device.scheduler import GroupScheduler, Scheduler, Tile, fitted_rows
from fusewright.backends.cute.device.swapped import Exchange, PipelinedExchange
from fusewright.backends.cute.gemm_schedule import WarpGrid


class GemmKernel:
    """The epilogue's `warps` are a CTA's first, and the loader's follow."""

    threads: int

    def __init__(
        self, gemm: Gemm, fragment: Fragment, warps: int, strips: int, *, persistent: bool
    ) -> None:
        self.gemm, self.schedule, self.persistent = gemm, gemm.schedule, persistent
        self.warps, self.strips = warps, strips
        self.scheduler = (GroupScheduler if gemm.offsets else Scheduler)(gemm)
        self.loader = Loader(gemm)
        self.sides, self.lent = self.loader.sides, 0
        if self.schedule.swapped:
            team = max(output.together for output in gemm.outputs)
            reduces = any(output.reduces for output in gemm.outputs)
            grid = WarpGrid.of(self.schedule, warps, gemm.parts, team, reduces=reduces)
            self.epilogue = Epilogue(gemm, fragment, warps, grid.strips, grid.cols, grid.busy_warps)
            kind = PipelinedExchange if persistent else Exchange
            self.exchange = kind(self.epilogue, grid, self.loader)
            self.lent = self.exchange.stages if persistent else 0
        else:
            self.epilogue = Epilogue(gemm, fragment, warps, strips, gemm.tile_cols, warps)
        self.maps = [*self.loader.maps, *self.epilogue.maps]

    def run(self) -> None:
        raise NotImplementedError

    def warm_up(self, warp: Value) -> None:
        with when(warp == self.warps), cute.arch.elect_one():
            for tensor_map in self.maps:
                tensor_map.warm()

    def load(self, warp: Value, ring: Ring, *, drains: bool) -> None:
        """The warps after the epilogue's call this."""
        with when(warp < self.warps + self.loader.threads // WARP):
            thread = cute.arch.thread_idx()[0] - self.warps * WARP
            self.loader.run(ring, self.scheduler, thread, lent=self.lent, drains=drains)

    def finish_tile(
        self, tile: Tile, ring: Ring, cursor: Cursor, mainloop: Mainloop, turns: Turns | None = None
    ) -> None:
        """With `turns`, the warpgroup has the tensor cores to itself for the mainloop."""
        self.epilogue.begin_tile(tile, list(map(mainloop.strip_row, range(self.strips))))
        if turns:
            turns.take()
        mainloop.run(ring, cursor, tile, turns.give if turns else lambda: None)
        self.epilogue.run(mainloop.read)
        mainloop.end_tile()

    def cooperate(self, ring: Ring, mainloop: Mainloop) -> None:
        cursor = Cursor(ring.stages)
        for tile in self.scheduler.tiles():
            self.finish_tile(tile, ring, cursor, mainloop)

    def swap(self, ring: Ring, mainloop: Mainloop) -> None:
        cursor, exchange = Cursor(ring.stages), self.exchange
        for tile in self.scheduler.tiles():
            exchange.begin_tile(tile, self.scheduler.rank())
            mainloop.run(ring, cursor, tile, lambda: None)
            exchange.gather(ring, cursor, mainloop, tile)
            self.epilogue.run(exchange.read, exchange.end_strip)


def launcher(kind: Callable[[Gemm], GemmKernel]) -> Callable[..., None]:
    """What an emitted module calls to launch that kind of kernel."""

    def kernel_for(gemm: Gemm, tile_rows: Value) -> GemmKernel:
        if tile_rows is not None:
            gemm.tile_rows = tile_rows
        return kind(gemm)

    @cute.kernel(preprocess=False)
    def fused_gemm(
        describe: cutlass.Constexpr,
        arguments: Sequence[Value],
        tile_rows: Value,
        maps: list[cutlass.GridConstant[EncodedTensorMap]],
    ) -> None:
        kernel = kernel_for(describe(*arguments), tile_rows)
        for tensor_map, encoded in zip(kernel.maps, maps, strict=True):
            tensor_map.bind(encoded)
        kernel.run()

    def launch(
        describe: Callable[..., Gemm], arguments: Sequence[Value], sm_count: Value, stream: Any
    ) -> None:
        """`describe(*arguments)` is recorded twice: here for the host, and again for the device."""
        gemm = describe(*arguments)
        tile_rows = fitted_rows(gemm, sm_count)
        kernel = kernel_for(gemm, tile_rows)
        maps = [tensor_map.encode() for tensor_map in kernel.maps]
        fused_gemm(describe, arguments, tile_rows, maps).launch(
            grid=(kernel.scheduler.grid(Int32(sm_count), persistent=kernel.persistent), 1, 1),
            block=(kernel.threads, 1, 1),
            cluster=(kernel.scheduler.blocks, 1, 1) if kernel.scheduler.blocks > 1 else None,
            smem=kernel.gemm.shared_bytes,
            min_blocks_per_mp=gemm.schedule.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    return launch
