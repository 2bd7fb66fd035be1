"""The CuTe DSL backend. Importing it imports no compiler: only `build` does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fusewright.backends.cute import candidates, emit, toolchain
from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target


class CuteBackend:
    name = "cute"
    source_suffix = ".py"

    def serves(self, target: Target) -> bool:
        return target.name == "sm90"

    def declines(self, kernel: Kernel) -> str | None:
        return candidates.declines(kernel)

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        if kernel.skeleton == "gemm":
            return list(candidates.gemm_variants(kernel, target))
        return list(candidates.row_variants(kernel))

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str:
        return emit.module(kernel, variant)

    def fingerprint(self, target: Target) -> str:
        return toolchain.fingerprint(target)

    def toolchain(self) -> str | None:
        return toolchain.version()

    def build(self, source: Path, library: Path, target: Target) -> None:
        toolchain.build(source, library, target)
