"""The entries of a traced `.shape`, which act as Python's integers do."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import Size

_SYMBOLIC_BITS = 63
"""A size that needs more becomes a Python integer, since kernels hold sizes in int64."""


def _binary(
    on_numbers: Callable[[Any, Any], Any],
    on_sizes: Callable[[Solver, Size, Size], Any] | None = None,
) -> tuple[Callable[[Dim, Any], Any], Callable[[Dim, Any], Any]]:
    """An operator and its reflection. Without `on_sizes`, or with a float, it fixes the size."""

    def combine(solver: Solver, a: Any, b: Any) -> Any:
        # A traced float claims to be one, and has its own reflected operators.
        kinds = type(a), type(b)
        if not all(issubclass(kind, int | float | Dim) for kind in kinds):
            return NotImplemented
        if on_sizes is None or any(issubclass(kind, float) for kind in kinds):
            return on_numbers(*(int(x) if isinstance(x, Dim) else x for x in (a, b)))
        result = on_sizes(solver, size_of(a), size_of(b))
        if isinstance(result, int):
            return result
        solver.count(sum(len(names) for names, _ in sizes.terms(result)))
        if solver.hint(result).bit_length() > _SYMBOLIC_BITS:
            return solver.specialise(result)
        return dim(solver, result)

    return (
        lambda self, other: combine(self.solver, self, other),
        lambda self, other: combine(self.solver, other, self),
    )


def _equal(solver: Solver, a: Size, b: Size) -> bool:
    return solver.unify(a, b) or solver.at_most((a - b) * (a - b), 0)


def _shifted_left(solver: Solver, size: Size, count: Size) -> Size:
    return size * (1 << solver.specialise(count))


def _shifted_right(solver: Solver, size: Size, count: Size) -> Size:
    return solver.divmod(size, 1 << solver.specialise(count))[0]


def _masked(solver: Solver, a: Size, b: Size) -> Size:
    """`a & b`. A mask of the low bits, or of all the others, only needs a remainder."""
    size, mask = (b, a) if isinstance(a, int) else (a, solver.specialise(b))
    low = mask if mask >= 0 else ~mask
    if low & (low + 1):
        return solver.specialise(size) & mask
    remainder = solver.divmod(size, low + 1)[1]
    return remainder if mask >= 0 else size - remainder


class Dim(torch.SymInt):
    """A size that is not known until the call. Using it as a Python number specialises it.

    It is a `SymInt` so that PyTorch's functions accept it without asking for its value.
    """

    def __init__(self, solver: Solver, size: Size) -> None:
        self.solver = solver
        self.size = size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` must take the branch that it takes in PyTorch."""
        return int

    def __repr__(self) -> str:
        return f"{self.solver.hint(self.size)} (symbolic)"

    def __index__(self) -> int:
        return self.solver.specialise(self.size)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return not self.solver.at_most(self.size * self.size, 0)

    def __hash__(self) -> int:
        return hash(int(self))

    def __str__(self) -> str:
        return str(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __getattr__(self, name: str) -> Any:
        """The methods of an integer, such as `bit_length`."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)

    __add__, __radd__ = _binary(operator.add, lambda _, a, b: a + b)
    __sub__, __rsub__ = _binary(operator.sub, lambda _, a, b: a - b)
    __mul__, __rmul__ = _binary(operator.mul, lambda _, a, b: a * b)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, lambda s, a, b: s.divmod(a, b)[0])
    __mod__, __rmod__ = _binary(operator.mod, lambda s, a, b: s.divmod(a, b)[1])
    __lshift__, __rlshift__ = _binary(operator.lshift, _shifted_left)
    __rshift__, __rrshift__ = _binary(operator.rshift, _shifted_right)
    __and__, __rand__ = _binary(operator.and_, _masked)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __pow__, __rpow__ = _binary(operator.pow)
    __le__, __ge__ = _binary(operator.le, Solver.at_most)
    __lt__, __gt__ = _binary(operator.lt, lambda solver, a, b: solver.at_most(a + 1, b))
    __eq__ = _binary(operator.eq, _equal)[0]
    __ne__ = _binary(operator.ne, lambda solver, a, b: not _equal(solver, a, b))[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __pos__(self) -> Dim:
        return self

    __floor__ = __ceil__ = __trunc__ = __copy__ = __pos__

    def __deepcopy__(self, memo: object) -> Dim:
        return self


class TracedShape(tuple[int | Dim, ...]):
    """A `torch.Size` whose entries may be symbolic."""

    _make = tuple
    """What a returned shape is rebuilt as."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = tuple(self)[key]
        return TracedShape(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return TracedShape((*self, *other)) if isinstance(other, tuple) else NotImplemented


def dim(solver: Solver, size: Size) -> int | Dim:
    size = solver.resolve(size)
    return size if isinstance(size, int) else Dim(solver, size)


def size_of(value: int | Dim) -> Size:
    return value.solver.resolve(value.size) if isinstance(value, Dim) else int(value)


def sizes_of(values: Sequence[Any]) -> list[Size]:
    """Sizes given one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], Sequence):
        values = values[0]
    if not all(isinstance(value, int | Dim) for value in values):
        raise FusewrightError(f"Expected integers or entries of a `.shape`, and got {values}.")
    return [size_of(value) for value in values]
