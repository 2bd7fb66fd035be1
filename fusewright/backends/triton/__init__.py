"""The Triton backend, for any NVIDIA GPU. Importing it imports no compiler: only loading does."""

from __future__ import annotations

import os
from collections.abc import Sequence

from fusewright.backends.triton import toolchain
from fusewright.backends.triton.skeletons import gemm_source, row_source
from fusewright.backends.triton.variants import declines, gemm_variants, row_variants
from fusewright.ir.backend import Function
from fusewright.ir.dtypes import FP8
from fusewright.ir.errors import FusewrightError
from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target


class TritonBackend:
    name = "triton"
    source_suffix = ".py"

    def serves(self, target: Target) -> bool:
        return True

    def declines(self, kernel: Kernel) -> str | None:
        return declines(kernel)

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        for node in () if target.has_fp8 else kernel.body:
            if node.dtype in FP8:
                raise FusewrightError(
                    f"This function uses torch.{node.dtype.torch_name}, which {target.name} lacks. "
                    "Use 16-bit floats or int8, or a GPU from sm89 on."
                )
        # The interpreter's time goes by the operation and hardly by the element.
        large = "TRITON_INTERPRET" in os.environ and toolchain.interprets()
        if kernel.skeleton == "gemm":
            return gemm_variants(kernel, target, large)
        return row_variants(kernel, large)

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str:
        return (row_source if kernel.skeleton == "row" else gemm_source)(kernel, variant)

    def device(self) -> str:
        return "cpu" if toolchain.interprets() else "cuda"

    def load(self, source: str, target: Target) -> Function:
        return toolchain.load(source, target)
