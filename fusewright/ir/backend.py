"""What the passes and the driver ask of a backend. Each is a `NativeBackend` or a `JitBackend`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from fusewright.ir.program import Kernel, Variant
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

Function: TypeAlias = Callable[..., object]
"""One variant of a kernel, which is called as `Kernel` says."""


class Backend(Protocol):
    """All that lowering needs. None of it may need a compiler."""

    name: str
    source_suffix: str

    def serves(self, target: Target) -> bool: ...

    def declines(self, kernel: Kernel) -> str | None:
        """Why this GEMM's epilogue cannot be fused, or None if it can."""

    def candidates(self, kernel: Kernel, target: Target) -> Sequence[Variant]:
        """The ways to run `kernel` that fit the target. The cost model chooses among them."""

    def emit(self, kernel: Kernel, variant: Variant, target: Target) -> str: ...


@runtime_checkable
class NativeBackend(Backend, Protocol):
    """Makes shared libraries, which are cached, can be bundled, and run without a compiler."""

    def fingerprint(self, target: Target) -> str:
        """Everything besides the source that shapes a library: skeletons, flags, architecture."""

    def toolchain(self) -> str | None:
        """The installed compiler's version, or None if there is none."""

    def build(self, source: Path, library: Path, target: Target) -> None:
        """Make a shared library whose TVM FFI function `launch` is called as `Kernel` says."""


@runtime_checkable
class JitBackend(Backend, Protocol):
    """Makes functions that live in this process. Any caching on disk is its own."""

    def device(self) -> str:
        """Where its functions take their tensors: "cuda", or "cpu" if it interprets."""

    def load(self, source: str, target: Target) -> Function:
        """Compile now, so that no call has to."""


class Cell(NamedTuple):
    """A range of one size, which starts after the cell before it."""

    last: int | None
    typical: int


class CostModel(Protocol):
    """How long the variants of one kernel take. Only their ranking matters."""

    least_gain: tuple[float, float]
    """The share and the cycles that a variant must save somewhere, since it adds a build."""

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        """For each of those `Extents`, the ranges to choose a variant for. The last is open."""

    def cycles(self, variant: Variant, at: Extents) -> Any:
        """The extents are numbers, or NumPy arrays that broadcast together."""

    def order_of_sums(self, variant: Variant) -> Hashable:
        """Variants that have the same give the same bits."""


@runtime_checkable
class HasCostModel(Protocol):
    """A backend with schedules of its own. For others, `backends/costs` has the models."""

    def cost_model(self, kernel: Kernel, target: Target) -> CostModel: ...


@runtime_checkable
class TakesConstants(Protocol):
    """A backend that leaves some facts to the launch, so that one build serves several kernels."""

    def constants(self, kernel: Kernel, target: Target) -> dict[str, int]:
        """By name, the numbers that follow the kernel's symbols among its arguments."""
