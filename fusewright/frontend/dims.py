"""Symbolic sizes while tracing.

Axes start as symbols and become equal through operations, never because their sizes happen to
match. Whatever the function learns about a size becomes a condition for reusing its graph.
"""

from __future__ import annotations

import enum
import itertools
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.sizes import Size


class Wish(enum.IntEnum):
    """How much a symbol wants to stay symbolic. When two unify, the keener one stands for both."""

    FOLLOW = 0
    """A last axis: symbolic only if it turns out to be another argument's symbolic axis."""
    DEFAULT = 1
    NAMED = 2
    """Listed in `dynamic=`."""


class Solver:
    """What is known about the symbols of one trace."""

    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self.wishes: dict[str, Wish] = {}
        self.bindings: dict[str, Size] = {}
        self.guards: list[Size] = []
        self.values = itertools.count()
        """Counts the tensors of the trace."""

    def fresh(self, hint: int, wish: Wish) -> Size:
        name = f"S{len(self.hints)}"
        self.hints[name], self.wishes[name] = hint, wish
        return sizes.symbol(name)

    def resolve(self, size: Size) -> Size:
        return sizes.substitute(size, self.bindings)

    def hint(self, size: Size) -> int:
        """The size in the call being traced."""
        return sizes.evaluate(size, self.hints)

    def _bind(self, name: str, value: Size) -> None:
        self.bindings = {k: sizes.substitute(v, {name: value}) for k, v in self.bindings.items()}
        self.bindings[name] = value

    def _free(self, size: Size) -> list[str]:
        """Its symbols, those to give up first."""
        names = sizes.symbols(self.resolve(size))
        return sorted(names, key=lambda name: (self.wishes[name], -int(name[1:])))

    def specialise(self, size: Size, up_to: Wish = Wish.NAMED) -> int:
        for name in self._free(size):
            if self.wishes[name] <= up_to:
                self._bind(name, self.hints[name])
        return self.hint(size)

    def counts_rows(self, size: Size) -> None:
        """A vector of indices stands for rows, so its length is as free as a leading axis."""
        for name in self._free(size):
            self.wishes[name] = max(self.wishes[name], Wish.DEFAULT)

    def unify(self, a: Size, b: Size) -> bool:
        """Make two sizes equal from now on, if they are in this call."""
        if self.hint(a) != self.hint(b):
            return False
        while (gap := self.resolve(a - b)) != 0:
            names = self._free(gap)
            for name in names:
                rest = sizes.substitute(gap, {name: 0})
                scale = sizes.divide(gap - rest, sizes.symbol(name))
                value = sizes.divide(-rest, scale) if isinstance(scale, int) else None
                if value is not None and (sizes.at_most(0, value) or len(names) > 1):
                    self._bind(name, value)
                    break
            else:
                self._bind(names[0], self.hints[names[0]])
        return True

    def at_most(self, small: Size, large: Size) -> bool:
        """Whether `small <= large` in this call. The graph keeps to calls that answer alike."""
        holds = self.hint(small) <= self.hint(large)
        self.guards.append(large - small if holds else small - large - 1)
        return holds

    def divmod(self, size: Size, by: Size) -> tuple[Size, int]:
        """The graph keeps to calls with the same remainder."""
        if sizes.divide(self.resolve(size), self.resolve(by)) is None:
            self.specialise(size, up_to=Wish.FOLLOW)
        if (exact := sizes.divide(self.resolve(size), self.resolve(by))) is not None:
            return exact, 0
        divisor = self.specialise(by)
        for name in self._free(size)[-1:]:
            quotient, remainder = divmod(self.hints[name], divisor)
            self._bind(name, self.fresh(quotient, self.wishes[name]) * divisor + remainder)
        remainder = self.hint(size) % divisor
        exact = sizes.divide(self.resolve(size) - remainder, divisor)
        return (self.specialise(size) // divisor if exact is None else exact), remainder


class Dim:
    """A size that is not known until the call. Using it as a Python number specialises it."""

    def __init__(self, solver: Solver, size: Size) -> None:
        self.solver = solver
        self.size = size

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

    def _combine(self, other: object, on_sizes: Any, on_numbers: Any) -> Any:
        if isinstance(other, int | Dim):
            result = on_sizes(self.size, size_of(other))
            return result if isinstance(result, bool) else dim(self.solver, result)
        return on_numbers(int(self), other) if isinstance(other, float) else NotImplemented

    def __add__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: a + b, lambda a, b: a + b)

    def __mul__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: a * b, lambda a, b: a * b)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: a - b, lambda a, b: a - b)

    def __rsub__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: b - a, lambda a, b: b - a)

    def __floordiv__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: self.solver.divmod(a, b)[0], lambda a, b: a // b)

    def __mod__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: self.solver.divmod(a, b)[1], lambda a, b: a % b)

    def __rfloordiv__(self, other: float) -> float:
        return other // int(self)

    def __rmod__(self, other: float) -> float:
        return other % int(self)

    def __truediv__(self, other: object) -> Any:
        return int(self) / float(other) if isinstance(other, int | float | Dim) else NotImplemented

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __pow__(self, exponent: float) -> Any:
        return int(self) ** exponent

    def __le__(self, other: object) -> Any:
        return self._combine(other, self.solver.at_most, lambda a, b: a <= b)

    def __lt__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: self.solver.at_most(a + 1, b), lambda a, b: a < b)

    def __ge__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: self.solver.at_most(b, a), lambda a, b: a >= b)

    def __gt__(self, other: object) -> Any:
        return self._combine(other, lambda a, b: self.solver.at_most(b + 1, a), lambda a, b: a > b)

    def __eq__(self, other: object) -> Any:
        def equal(a: Size, b: Size) -> bool:
            return self.solver.unify(a, b) or self.solver.at_most((a - b) * (a - b), 0)

        return self._combine(other, equal, lambda a, b: a == b)


def dim(solver: Solver, size: Size) -> int | Dim:
    size = solver.resolve(size)
    return size if isinstance(size, int) else Dim(solver, size)


def size_of(value: int | Dim) -> Size:
    return value.solver.resolve(value.size) if isinstance(value, Dim) else int(value)
