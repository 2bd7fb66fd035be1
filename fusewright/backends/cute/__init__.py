"""The CuTe DSL backend. Importing it imports no compiler: only `build` does."""

from __future__ import annotations

from pathlib import Path

from fusewright.backends.cute import toolchain
from fusewright.backends.cute.attention.template import Sm90Attention
from fusewright.backends.cute.gemm.templates import Sm90Gemm, Sm100Gemm
from fusewright.backends.cute.row.template import RowTemplate
from fusewright.backends.tiles import has_scaled_mma
from fusewright.ir.backend import Templates
from fusewright.ir.kernels import AttentionKernel, GemmKernel, RowKernel
from fusewright.ir.ops import OPTIONAL
from fusewright.ir.target import Target

_GEMMS = {"sm90": Sm90Gemm, "sm100": Sm100Gemm, "sm103": Sm100Gemm}


class CuteBackend:
    name = "cute"
    source_suffix = ".py"
    optional_ops = OPTIONAL
    builds_in_pool = True

    def serves(self, target: Target) -> bool:
        return target.name in _GEMMS

    def scales_in_mma(
        self, target: Target, elements: tuple[str, str], scale: str, block: int
    ) -> bool:
        return _GEMMS[target.name] is Sm100Gemm and has_scaled_mma(elements, scale, block)

    def templates(self, target: Target) -> Templates:
        everywhere: Templates = {RowKernel: RowTemplate, GemmKernel: _GEMMS[target.name]}
        if target.name != "sm90":
            return everywhere
        return {**everywhere, AttentionKernel: Sm90Attention}

    def fingerprint(self, target: Target) -> str:
        return toolchain.fingerprint(target)

    def toolchain(self) -> str | None:
        return toolchain.version()

    def preload(self, folder: Path, cores: int) -> None:
        toolchain.preload(folder, cores)

    def build(self, source: Path, library: Path, target: Target) -> None:
        toolchain.build(source, library, target)
