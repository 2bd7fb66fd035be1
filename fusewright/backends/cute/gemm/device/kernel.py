"""What the GEMM kernels of all GPUs share: their roles, the walk over tiles, and the launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.experimental.cuda.tensor_map import TensorMap as EncodedTensorMap

from fusewright.backends.cute.device.barriers import OrderedBarrier, Pipeline, PipelineState
from fusewright.backends.cute.device.control import WARP, Value, when
from fusewright.backends.cute.gemm.device.epilogue import Epilogue, FusedGemm
from fusewright.backends.cute.gemm.device.fragment import THIN_FRAGMENT, Fragment
from fusewright.backends.cute.gemm.device.mainloop import Mainloop
from fusewright.backends.cute.gemm.device.producer import Producer
from fusewright.backends.cute.gemm.device.scheduler import (
    GroupScheduler,
    Scheduler,
    Tile,
    fitted_rows,
)
from fusewright.backends.cute.gemm.device.swap_ab import Exchange, PipelinedExchange
from fusewright.backends.cute.gemm.schedule import WarpGrid


class GemmKernel:
    """The epilogue's `warps` are a CTA's first warps, and the producer's follow."""

    threads: int

    def __init__(
        self, gemm: FusedGemm, fragment: Fragment, warps: int, strips: int, *, persistent: bool
    ) -> None:
        self.gemm, self.schedule, self.persistent = gemm, gemm.schedule, persistent
        self.warps, self.strips = warps, strips
        self.scheduler = (GroupScheduler if gemm.offsets else Scheduler)(gemm)
        self.producer = Producer(gemm)
        self.operands, self.lent = self.producer.operands, 0
        if self.schedule.swap_ab:
            together = max(output.together for output in gemm.outputs)
            reduces = any(output.reduces for output in gemm.outputs)
            grid = WarpGrid.of(self.schedule, warps, gemm.parts, together, reduces=reduces)
            fragment = THIN_FRAGMENT if self.schedule.is_thin else fragment
            self.epilogue = Epilogue(gemm, fragment, warps, grid.strips, grid.cols, grid.busy_warps)
            kind = PipelinedExchange if persistent else Exchange
            self.exchange = kind(self.epilogue, grid, self.producer)
            self.lent = self.exchange.stages if persistent else 0
        else:
            self.epilogue = Epilogue(gemm, fragment, warps, strips, gemm.tile_n, warps)
        self.maps = [*self.producer.maps, *self.epilogue.maps]

    def run(self) -> None:
        raise NotImplementedError

    def warm_up(self, warp: Value) -> None:
        with when(warp == self.warps), cute.arch.elect_one():
            for tensor_map in self.maps:
                tensor_map.warm()

    def load(self, warp: Value, pipeline: Pipeline, *, drains: bool) -> None:
        """The producer's role, for the warps after the epilogue's."""
        with when(warp < self.warps + self.producer.threads // WARP):
            thread = cute.arch.thread_idx()[0] - self.warps * WARP
            self.producer.run(pipeline, self.scheduler, thread, lent=self.lent, drains=drains)

    def finish_tile(
        self,
        tile: Tile,
        pipeline: Pipeline,
        state: PipelineState,
        mainloop: Mainloop,
        order: OrderedBarrier | None = None,
    ) -> None:
        """With `order`, the warpgroup has the tensor cores to itself for the mainloop."""
        self.epilogue.begin_tile(tile, list(map(mainloop.strip_row, range(self.strips))))
        if order:
            order.wait()
        mainloop.run(pipeline, state, tile, order.arrive if order else lambda: None)
        self.epilogue.run(mainloop.read)
        mainloop.end_tile()

    def cooperate(self, pipeline: Pipeline, mainloop: Mainloop) -> None:
        state = PipelineState(pipeline.stages)
        for tile in self.scheduler.tiles():
            self.finish_tile(tile, pipeline, state, mainloop)

    def swap(self, pipeline: Pipeline, mainloop: Mainloop) -> None:
        state, exchange = PipelineState(pipeline.stages), self.exchange
        for tile in self.scheduler.tiles():
            exchange.begin_tile(tile, self.scheduler.rank())
            mainloop.run(pipeline, state, tile, lambda: None)
            exchange.gather(pipeline, state, mainloop, tile)
            self.epilogue.run(exchange.read, exchange.end_strip)


def launcher(kind: Callable[[FusedGemm], GemmKernel]) -> Callable[..., None]:
    """The function that an emitted module calls to launch that kind of kernel."""

    def kernel_for(gemm: FusedGemm, tile_m: Value) -> GemmKernel:
        if tile_m is not None:
            gemm.tile_m = tile_m
        return kind(gemm)

    @cute.kernel(preprocess=False)
    def fused_gemm(
        describe: cutlass.Constexpr,
        arguments: Sequence[Value],
        tile_m: Value,
        maps: list[cutlass.GridConstant[EncodedTensorMap]],
    ) -> None:
        kernel = kernel_for(describe(*arguments), tile_m)
        for tensor_map, encoded in zip(kernel.maps, maps, strict=True):
            tensor_map.bind(encoded)
        kernel.run()

    def launch(
        describe: Callable[..., FusedGemm], arguments: Sequence[Value], sm_count: Value, stream: Any
    ) -> None:
        """`describe(*arguments)` is recorded twice: here for the host, and again for the device."""
        gemm = describe(*arguments)
        tile_m = fitted_rows(gemm, sm_count)
        kernel = kernel_for(gemm, tile_m)
        maps = [tensor_map.encode() for tensor_map in kernel.maps]
        fused_gemm(describe, arguments, tile_m, maps).launch(
            grid=(kernel.scheduler.grid(Int32(sm_count), persistent=kernel.persistent), 1, 1),
            block=(kernel.threads, 1, 1),
            cluster=(kernel.scheduler.ctas, 1, 1) if kernel.scheduler.ctas > 1 else None,
            smem=kernel.gemm.shared_bytes,
            min_blocks_per_mp=gemm.schedule.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    return launch
