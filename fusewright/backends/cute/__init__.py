"""The CuTe DSL backend. Importing it imports no compiler: only `build` does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusewright.backends.costs.rows import RowModel
from fusewright.backends.cute import toolchain
from fusewright.backends.cute.gemm_module import GemmModule
from fusewright.backends.cute.gemm_variants import gemm_variants
from fusewright.backends.cute.row_module import RowModule
from fusewright.backends.cute.row_variants import row_variants
from fusewright.backends.cute.sm100_module import Sm100Module, fp8_formats
from fusewright.backends.tiles import declines, has_scaled_mma
from fusewright.ir.backend import CostModel
from fusewright.ir.dtypes import I8
from fusewright.ir.errors import FusewrightError
from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target

_GEMMS: dict[str, type[GemmModule]] = {
    "sm90": GemmModule,
    "sm100": Sm100Module,
    "sm103": Sm100Module,
}


class CuteBackend:
    name = "cute"
    source_suffix = ".py"
    builds_in_pool = True

    def serves(self, target: Target) -> bool:
        return target.name in _GEMMS

    def scales_in_mma(
        self, target: Target, elements: tuple[str, str], scale: str, block: int
    ) -> bool:
        return _GEMMS[target.name] is Sm100Module and has_scaled_mma(elements, scale, block)

    def constants(self, kernel: Kernel, target: Target) -> dict[str, int]:
        return fp8_formats(kernel) if _GEMMS[target.name] is Sm100Module else {}

    def declines(self, kernel: Kernel) -> str | None:
        return declines(kernel)

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        if kernel.skeleton == "row":
            return list(row_variants(kernel, target))
        if target.name == "sm103" and kernel.sides["a"][0].dtype == I8:
            raise FusewrightError(
                "sm103 has no tcgen05 MMA for int8. Convert both operands to bfloat16, which holds "
                "them exactly."
            )
        return gemm_variants(_GEMMS[target.name].needs_of(kernel), target)

    def cost_model(self, kernel: Kernel, target: Target) -> CostModel:
        if kernel.skeleton == "row":
            return RowModel(kernel, target)
        module = _GEMMS[target.name]
        return module.cost_model(module.needs_of(kernel), target)

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str:
        module = _GEMMS[target.name] if kernel.skeleton == "gemm" else RowModule
        return module(kernel, variant, target).text()

    def fingerprint(self, target: Target) -> str:
        return toolchain.fingerprint(target)

    def toolchain(self) -> str | None:
        return toolchain.version()

    def preload(self, folder: Path, cores: int) -> None:
        toolchain.preload(folder, cores)

    def build(self, source: Path, library: Path, target: Target) -> None:
        toolchain.build(source, library, target)
