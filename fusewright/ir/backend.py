"""What the passes and the driver ask of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fusewright.ir.program import Kernel, Variant
from fusewright.ir.target import Target


class Backend(Protocol):
    """Only `build` may need a compiler."""

    name: str
    source_suffix: str

    def serves(self, target: Target) -> bool: ...

    def declines(self, kernel: Kernel) -> str | None:
        """Why this GEMM's epilogue cannot be fused, or None if it can."""

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        """The ways to run `kernel` that fit the target. The cost model chooses among them."""

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str: ...

    def fingerprint(self, target: Target) -> str:
        """Everything besides the source that shapes a library: skeletons, flags, architecture."""

    def toolchain(self) -> str | None:
        """The installed compiler's version, or None if there is none."""

    def build(self, source: Path, library: Path, target: Target) -> None:
        """Make a shared library whose TVM FFI function `launch` is called as `Kernel` says."""
