"""The CUTLASS C++ backend, for SM120 and SM121. For sm90 it makes their Hopper twin."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusewright.backends.cutlass_cpp import toolchain
from fusewright.backends.cutlass_cpp.gemm_source import gemm_source
from fusewright.backends.cutlass_cpp.gemm_variants import declines, gemm_variants
from fusewright.backends.cutlass_cpp.row_source import row_source
from fusewright.backends.cutlass_cpp.row_variants import row_variant
from fusewright.backends.tiles import has_scaled_mma
from fusewright.ir.program import GemmSchedule, Kernel, RowSchedule, Variant
from fusewright.ir.target import Target


class CutlassBackend:
    name = "cutlass_cpp"
    source_suffix = ".cu"
    builds_in_pool = True

    def serves(self, target: Target) -> bool:
        return target.name in ("sm120", "sm121", "sm90")

    def scales_in_mma(
        self, target: Target, elements: tuple[str, str], scale: str, block: int
    ) -> bool:
        return has_scaled_mma(elements, scale, block)

    def declines(self, kernel: Kernel) -> str | None:
        return declines(kernel)

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        return gemm_variants(kernel) if kernel.skeleton == "gemm" else [row_variant(kernel)]

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str:
        """The same text for every target: the headers choose the instructions."""
        if isinstance(variant.schedule, GemmSchedule):
            return gemm_source(kernel, variant.schedule)
        assert isinstance(variant.schedule, RowSchedule)
        return row_source(kernel, variant.schedule)

    def fingerprint(self, target: Target) -> str:
        return toolchain.fingerprint(target)

    def toolchain(self) -> str | None:
        return toolchain.version()

    def build(self, source: Path, library: Path, target: Target) -> None:
        toolchain.build(source, library, target)
