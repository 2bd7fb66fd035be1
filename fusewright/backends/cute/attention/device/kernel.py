"""The launch of an attention kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.experimental.cuda.tensor_map import TensorMap as EncodedTensorMap

from fusewright.backends.cute.attention.device.problem import Attention
from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.gemm.device.tma import TensorMap


class Kernel(Protocol):
    threads: int
    maps: Sequence[TensorMap]

    def grid(self, sm_count: Value) -> Value: ...

    def run(self) -> None: ...


def launcher(kind: Callable[[Attention], Kernel]) -> Callable[..., None]:
    """The function that an emitted module calls to launch that kind of kernel."""

    @cute.kernel(preprocess=False)
    def fused_attention(
        describe: cutlass.Constexpr,
        arguments: Sequence[Value],
        maps: list[cutlass.GridConstant[EncodedTensorMap]],
    ) -> None:
        kernel = kind(describe(*arguments))
        for tensor_map, encoded in zip(kernel.maps, maps, strict=True):
            tensor_map.bind(encoded)
        kernel.run()

    def launch(
        describe: Callable[..., Attention], arguments: Sequence[Value], sm_count: Value, stream: Any
    ) -> None:
        """`describe(*arguments)` is recorded twice: here for the host, and again for the device."""
        kernel = kind(problem := describe(*arguments))
        fused_attention(describe, arguments, [each.encode() for each in kernel.maps]).launch(
            grid=(kernel.grid(Int32(sm_count)), 1, 1),
            block=(kernel.threads, 1, 1),
            smem=problem.shared_bytes,
            min_blocks_per_mp=problem.schedule.ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    return launch
