"""What one trace knows about its symbolic sizes.

Axes start as symbols and become equal through operations, never because their sizes happen to
match. Whatever the function learns about a size becomes a condition for reusing its graph.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence

from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.limits import MOST_TRACED_VALUES
from fusewright.ir.sizes import Size


class Priority(enum.IntEnum):
    """How strongly a symbol is kept symbolic. Of two that unify, the higher stands for both."""

    LAST_AXIS = 0
    """It stays symbolic only if it turns out to equal another argument's symbolic axis."""
    DEFAULT = 1
    NAMED = 2
    """The user listed it in `dynamic=`."""


class Solver:
    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self.priorities: dict[str, Priority] = {}
        self.bindings: dict[str, Size] = {}
        self.guards: list[Size] = []
        self.changed: list[Size] = []
        """Axes of arguments that an earlier trace fixed at another size."""
        self.widths: list[Size] = []
        """Last axes of arguments along which kernels are faster for a fixed size."""
        self._dependents: dict[str, set[str]] = {}
        """For each free symbol, the bound ones whose values mention it."""
        self._values = 0

    def count(self, values: int = 1) -> None:
        """Note that the function has made more values, so that an endless loop is stopped."""
        self._values += values
        if self._values > MOST_TRACED_VALUES:
            raise FusewrightError(
                f"This function makes more than {MOST_TRACED_VALUES:,} values. Loops are unrolled, "
                "so fuse the body of a long one, and call that in a loop."
            )

    def fresh(self, hint: int, priority: Priority) -> Size:
        name = f"S{len(self.hints)}"
        self.hints[name], self.priorities[name] = hint, priority
        return sizes.symbol(name)

    def resolve(self, size: Size) -> Size:
        return sizes.substitute(size, self.bindings)

    def hint(self, size: Size) -> int:
        """The size in the call being traced."""
        return sizes.evaluate(size, self.hints)

    def _bind(self, name: str, value: Size) -> None:
        dependents = self._dependents.pop(name, set())
        self.count(len(dependents))
        for bound in dependents:
            self.bindings[bound] = sizes.substitute(self.bindings[bound], {name: value})
        self.bindings[name] = value
        for symbol in sizes.symbols(value):
            self._dependents.setdefault(symbol, set()).update(dependents, [name])

    def _free(self, size: Size) -> list[str]:
        """The symbols of `size`, starting with the one to specialise first."""
        names = sizes.symbols(self.resolve(size))
        return sorted(names, key=lambda name: (self.priorities[name], -int(name[1:])))

    def specialise(self, size: Size, up_to: Priority = Priority.NAMED) -> int:
        for name in self._free(size):
            if self.priorities[name] <= up_to:
                self._bind(name, self.hints[name])
        return self.hint(size)

    def prefer_fixed(self, size: Size, up_to: Priority = Priority.LAST_AXIS) -> None:
        """Specialise `size`, except for symbols that changed between calls and are no width."""

        def among(name: str, axes: list[Size]) -> bool:
            return name in sizes.symbols(*map(self.resolve, axes))

        for name in self._free(size):
            if self.priorities[name] > up_to:
                break
            if not among(name, self.changed) or among(name, self.widths):
                self._bind(name, self.hints[name])

    def counts_rows(self, size: Size) -> None:
        """A vector of indices stands for rows, so its length is as free as a leading axis."""
        for name in self._free(size):
            self.priorities[name] = max(self.priorities[name], Priority.DEFAULT)

    def keep_symbolic(self, size: Size) -> None:
        """As if the user had named it in `dynamic=`."""
        self.priorities.update(dict.fromkeys(self._free(size), Priority.NAMED))

    def unify(self, a: Size, b: Size) -> bool:
        """Make two sizes equal from now on, if they are in this call."""
        if self.hint(a) != self.hint(b):
            return False
        while a != b and (gap := self.resolve(a - b)) != 0:
            if self.hint(common := sizes.common_factor(gap)):
                gap = sizes.divide(gap, common) or gap
            names = self._free(gap)
            for name in names:
                rest = sizes.substitute(gap, {name: 0})
                scale = sizes.divide(gap - rest, sizes.symbol(name))
                value = sizes.divide(-rest, scale) if isinstance(scale, int) else None
                if value is not None and (sizes.at_most(0, value) or len(names) > 1):
                    self._bind(name, value)
                    break
            else:
                self._bind(*self._counterparts(gap) or (names[0], self.hints[names[0]]))
        return True

    def _counterparts(self, gap: Size) -> tuple[str, Size] | None:
        """In `B * T - b * t`, a symbol of each product that may stand for the other."""
        if len(terms := sizes.terms(gap)) != 2:
            return None
        for left, right in itertools.product(terms[0][0], terms[1][0]):
            alike = (self.hints[left], self.priorities[left]) == (
                self.hints[right],
                self.priorities[right],
            )
            if alike and left != right:
                return right, sizes.symbol(left)
        return None

    def at_most(self, small: Size, large: Size) -> bool:
        """Whether `small <= large` in this call. The graph keeps to calls that answer alike."""
        holds = self.hint(small) <= self.hint(large)
        if not isinstance(guard := large - small if holds else small - large - 1, int):
            self.count()
            self.guards.append(guard)
        return holds

    def make_evident(self, size: Size) -> None:
        """Shift a symbol so that `size`, which is not negative, has no negative term either.

        Passes only know that symbols are not negative, and do not read guards.
        """
        match sizes.terms(self.resolve(size)):
            case [((name,), scale), ((), offset)] if scale > 0 > offset:
                least = sizes.ceil_div(-offset, scale)
                self._bind(
                    name, self.fresh(self.hints[name] - least, self.priorities[name]) + least
                )

    def _exact(self, size: Size, by: Size) -> Size | None:
        return sizes.divide(self.resolve(size), self.resolve(by))

    def _with_period(self, name: str, period: int) -> None:
        """Keep to calls in which a symbol has the same remainder by `period`."""
        if period > 1:
            quotient, remainder = divmod(self.hints[name], period)
            self._bind(name, self.fresh(quotient, self.priorities[name]) * period + remainder)

    def divmod(self, size: Size, by: Size) -> tuple[Size, int]:
        """Python's `divmod`. The graph keeps to calls with the same remainder."""
        if self._exact(size, by) is None:
            self.prefer_fixed(size)
        if (exact := self._exact(size, by)) is not None:
            return exact, 0
        size, by = self.resolve(size), self.resolve(by)
        remainder = self.hint(size) % self.hint(by)
        if not remainder:
            common = sizes.common_factor(size, by)
            size, by = sizes.divide(size, common) or size, sizes.divide(by, common) or by
        divisor = self.specialise(by)

        def missing() -> int:
            """The factor of the divisor that the symbolic terms lack."""
            terms = sizes.terms(self.resolve(size))
            return abs(divisor) // math.gcd(divisor, *(factor for names, factor in terms if names))

        names = self._free(size)
        if not remainder and len(sizes.terms(self.resolve(size))) == 1:
            for name in names:
                self._with_period(name, math.gcd(self.hints[name], missing()))
        else:
            for name in reversed(names):
                self._with_period(name, missing())
        exact = self._exact(size - remainder, divisor)
        return (self.specialise(size) // divisor if exact is None else exact), remainder

    def solve_reshape(self, source: Sequence[Size], before: Size, after: Size) -> Size:
        """What -1 stands for between sizes whose products are `before` and `after`.

        The axes of `source` that those take up whole are fixed, so that the others stay symbolic.
        """
        count, known = sizes.product(source), before * after
        if self._exact(count, known) is None:
            self._fix_axes_within(reversed(source[1:]), after)
        if self._exact(count, known) is None:
            self._fix_axes_within(source[:-1], before)
        return self.divmod(count, known)[0]

    def _fix_axes_within(self, axes: Iterable[Size], size: Size) -> None:
        for axis in axes:
            if (rest := self._exact(size, axis)) is None:
                if not self.hint(axis) or self.hint(size) % self.hint(axis):
                    return
                if self.hint(axis) > 1:
                    self.specialise(axis, up_to=Priority.DEFAULT)
                rest = self.hint(size) // self.hint(axis)
            size = rest
