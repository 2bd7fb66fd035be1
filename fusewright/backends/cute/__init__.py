"""The CuTe DSL backend. Importing it imports no compiler: only `build` does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusewright.backends.cute import toolchain
from fusewright.backends.cute.gemm_module import GemmModule
from fusewright.backends.cute.gemm_variants import gemm_variants
from fusewright.backends.cute.row_module import RowModule
from fusewright.backends.cute.row_variants import row_variants
from fusewright.backends.tiles import declines
from fusewright.ir.errors import FusewrightError
from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target


class CuteBackend:
    name = "cute"
    source_suffix = ".py"

    def serves(self, target: Target) -> bool:
        return target.name in ("sm90", "sm100")

    def declines(self, kernel: Kernel) -> str | None:
        return declines(kernel)

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        if kernel.skeleton == "row":
            return list(row_variants(kernel, target))
        if target.name != "sm90":
            raise FusewrightError(
                f"There is no GEMM kernel for {target.name}. Use sm90, or keep `@` outside the "
                "fused function."
            )
        return gemm_variants(kernel, target)

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str:
        return (GemmModule if kernel.skeleton == "gemm" else RowModule)(
            kernel, variant, target
        ).text()

    def fingerprint(self, target: Target) -> str:
        return toolchain.fingerprint(target)

    def toolchain(self) -> str | None:
        return toolchain.version()

    def build(self, source: Path, library: Path, target: Target) -> None:
        toolchain.build(source, library, target)
