"""What the passes and the driver ask of a backend. Each is a `NativeBackend` or a `JitBackend`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import (
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    runtime_checkable,
)

from fusewright.ir.errors import FusewrightError
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

_Kernel = TypeVar("_Kernel", bound=Kernel)

Function: TypeAlias = Callable[..., object]
"""One built variant of a kernel, which is called as the kernel's `Signature` says."""


class Template(ABC, Generic[_Kernel]):
    """One skeleton of one backend, applied to a kernel. None of it may need a compiler."""

    features: ClassVar[frozenset[str]] = frozenset()
    """It is never given a kernel that needs others."""

    def __init__(self, kernel: _Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target

    def declines(self) -> str | None:
        """Why the skeleton cannot run this kernel, or None if it can."""
        return None

    @abstractmethod
    def candidates(self) -> Sequence[Variant]:
        """The ways to run the kernel that fit the target. Their schedules are its own."""

    def cost_model(self) -> CostModel:
        """The model that chooses among the candidates. Without one, the first is taken."""
        return _Indifferent()

    def estimator(self) -> Estimator | None:
        """The model whose times `explain` prints. Without one, it prints none."""
        return None

    @abstractmethod
    def emit(self, variant: Variant) -> str:
        """The source of one variant. Variants with equal sources are built once."""

    def splits(self) -> Sequence[int]:
        """The numbers of ranges to try `Kernel.split` with, so that more CTAs have work."""
        return ()

    def split_overhead(self, at: Extents) -> Any:
        """The cycles that a split costs at those extents, besides its two kernels."""
        return 0

    def constants(self) -> dict[str, int]:
        """Numbers that the launch passes after the symbols, so one build serves several kernels."""
        return {}


Templates: TypeAlias = Mapping[type[Kernel], Callable[[Any, Target], Template[Any]]]
"""A backend's template for each kind of kernel. It is never given a kind that is missing."""


class UndeclaredOp(FusewrightError):
    """A function needs an op that is not among the backend's `optional_ops`."""


class Backend(Protocol):
    """It may also have `optional_ops`: the names in `ir.ops.OPTIONAL` that it implements."""

    name: str
    source_suffix: str

    def serves(self, target: Target) -> bool: ...

    def templates(self, target: Target) -> Templates: ...


@runtime_checkable
class NativeBackend(Protocol):
    """Makes shared libraries, which are cached, can be bundled, and run without a compiler."""

    name: str
    source_suffix: str

    def fingerprint(self, target: Target) -> str:
        """Everything besides the source that shapes a library: skeletons, flags, architecture."""

    def toolchain(self) -> str | None:
        """The installed compiler's version, or None if there is none."""

    def build(self, source: Path, library: Path, target: Target) -> None:
        """Make a shared library whose TVM FFI function `launch` is a `Function`."""


@runtime_checkable
class JitBackend(Protocol):
    """Makes functions that live in this process. Any caching on disk is its own."""

    name: str

    def device(self) -> str:
        """Where its functions take their tensors: "cuda", or "cpu" if it interprets."""

    def load(self, source: str, target: Target) -> Function:
        """Compile now, so that no call has to."""


class Cell(NamedTuple):
    """A range of one size, which starts after the cell before it."""

    last: int | None
    typical: float


class CostModel(Protocol):
    """How long the variants of one kernel take. Only their ranking matters."""

    least_gain: tuple[float, float]
    """The share and the cycles that a variant must save somewhere, since it adds a build."""

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        """For each of those `Extents`, the ranges to choose a variant for. The last is open."""

    def cycles(self, variant: Variant, at: Extents) -> Any:
        """The time at those extents, which are numbers or NumPy arrays that broadcast."""

    def order_of_sums(self, variant: Variant) -> Hashable:
        """A key of the order of additions. Variants with equal keys give equal bits.

        It is None if the order depends on where a row lies in memory.
        """


class Estimator(Protocol):
    """How long one kernel takes on one card, given the value of each symbol of its sizes."""

    card: str

    def seconds(self, variant: Variant, symbols: Mapping[str, int]) -> float:
        """The time of a variant that is not split, its launch included."""

    def floor(self, symbols: Mapping[str, int]) -> float:
        """The seconds of a launch, and of the kernel's bytes or arithmetic at the card's limit."""


class _Indifferent:
    least_gain = 0.0, 0.0

    def cells(self, dynamic: Sequence[str]) -> Mapping[str, Sequence[Cell]]:
        return {name: [Cell(None, 1)] for name in dynamic}

    def cycles(self, variant: Variant, at: Extents) -> Any:
        return 1.0

    def order_of_sums(self, variant: Variant) -> Hashable:
        return variant
