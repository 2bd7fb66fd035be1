"""The CUTLASS C++ backend, for SM120 and SM121. For sm90 it makes their Hopper twin."""

from __future__ import annotations

from pathlib import Path

from fusewright.backends.cutlass_cpp import toolchain
from fusewright.backends.cutlass_cpp.gemm import GemmTemplate
from fusewright.backends.cutlass_cpp.row import RowTemplate
from fusewright.backends.tiles import has_scaled_mma
from fusewright.ir.backend import Templates
from fusewright.ir.kernels import GemmKernel, RowKernel
from fusewright.ir.ops import OPTIONAL
from fusewright.ir.target import Target


class CutlassBackend:
    name = "cutlass_cpp"
    source_suffix = ".cu"
    optional_ops = OPTIONAL
    builds_in_pool = True

    def serves(self, target: Target) -> bool:
        return target.name in ("sm120", "sm121", "sm90")

    def scales_in_mma(
        self, target: Target, elements: tuple[str, str], scale: str, block: int
    ) -> bool:
        return has_scaled_mma(elements, scale, block)

    def templates(self, target: Target) -> Templates:
        """They emit the same text for every target: the headers choose the instructions."""
        return {RowKernel: RowTemplate, GemmKernel: GemmTemplate}

    def fingerprint(self, target: Target) -> str:
        return toolchain.fingerprint(target)

    def toolchain(self) -> str | None:
        return toolchain.version()

    def build(self, source: Path, library: Path, target: Target) -> None:
        toolchain.build(source, library, target)
