"""Sizes and indices: integer polynomials over named symbols.

Every symbol stands for a non-negative integer. A constant is always a plain `int`, so
`size == 1` and `isinstance(size, int)` ask what they seem to.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


@dataclass(frozen=True)
class Poly:
    """A size that is not a constant. Terms are sorted, the leading one first."""

    terms: Terms

    def __add__(self, other: Size) -> Size:
        return _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        return _collect(
            (tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in self.terms:
            scale = [] if abs(factor) == 1 and monomial else [str(abs(factor))]
            sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
            text += sign + "*".join([*scale, *monomial])
        return text


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]


class Ceiling(str):
    """A quotient that is rounded up. In a polynomial it is one more symbol, named by its text."""

    size: Size
    by: int

    def __new__(cls, size: Size, by: int) -> Ceiling:
        self = super().__new__(cls, f"ceil_div({size}, {by})")
        self.size, self.by = size, by
        return self


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, factor in pairs:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = sorted((t for t in sums.items() if t[1]), key=lambda t: (-len(t[0]), t[0]))
    return Poly(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


def terms(size: Size) -> Terms:
    if isinstance(size, Poly):
        return size.terms
    return (((), size),) if size else ()


def constant_term(size: Size) -> int:
    return dict(terms(size)).get((), 0)


def symbol(name: str) -> Poly:
    return Poly((((name,), 1),))


def symbols(*sizes: Size) -> set[str]:
    names = {name for size in sizes for monomial, _ in terms(size) for name in monomial}
    return {inner for n in names for inner in (symbols(n.size) if isinstance(n, Ceiling) else [n])}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace symbols, all at once. Those that `values` lacks stay."""
    if isinstance(size, int):
        return size
    names = (name for monomial, _ in size.terms for name in monomial)
    if not any(name in values or isinstance(name, Ceiling) for name in names):
        return size

    def value(name: str) -> Size:
        if isinstance(name, Ceiling):
            return blocks(substitute(name.size, values), name.by)
        return values[name] if name in values else symbol(name)

    return total(factor * product(map(value, monomial)) for monomial, factor in size.terms)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    result = 0
    for monomial, factor in size.terms:
        for name in monomial:
            if isinstance(name, Ceiling):
                factor = factor * ceil_div(evaluate(name.size, values), name.by)
            else:
                factor = factor * values[name]
        result = result + factor
    return result


def estimate(size: Size, each: int = 4096) -> int:
    """The value with every symbol at `each`, for ordering sizes and for cost models.

    A difference such as `M - N` would vanish that way, so it counts as the sum `M + N`.
    """
    if isinstance(size, int):
        return size

    def of_symbol(name: str) -> int:
        return ceil_div(estimate(name.size, each), name.by) if isinstance(name, Ceiling) else each

    parts = [factor * math.prod(map(of_symbol, monomial)) for monomial, factor in size.terms]
    return sum(parts) if sum(parts) >= each // 2 else sum(map(abs, parts))


def coefficient(size: Size, name: str) -> Size:
    """What `size` gains when `name` grows by one. It must be linear in `name`."""
    return _collect(
        (tuple(other for other in monomial if other != name), factor)
        for monomial, factor in terms(size)
        if name in monomial
    )


def divide(size: Size, by: Size) -> Size | None:
    """The quotient if the division is exact for all values of the symbols."""
    if by in (0, 1):
        return size if by else None
    if isinstance(size, int) and isinstance(by, int):
        return None if size % by else size // by
    lead, lead_factor = terms(by)[0]
    quotient: Size = 0
    while size != 0:
        monomial, factor = terms(size)[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        rest = tuple((Counter(monomial) - Counter(lead)).elements())
        step = _collect([(rest, factor // lead_factor)])
        quotient, size = quotient + step, size - step * by
    return quotient


def common_factor(*sizes: Size) -> Size:
    """The greatest product of a positive integer and symbols that divides every term."""
    every = [term for size in sizes for term in terms(size)]
    shared = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in every))
    return _collect([(tuple(sorted(shared.elements())), math.gcd(*(f for _, f in every)))])


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` is certain."""
    return all(factor > 0 for _, factor in terms(large - small))


def ravel(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index` in `shape`."""
    position: Size = 0
    for coordinate, extent in zip(index, shape, strict=True):
        position = position * extent + coordinate
    return position


def unravel(offset: Size, strides: Sequence[Size]) -> Shape | None:
    """An index whose offset under `strides` is `offset`, if each term is a multiple of a stride.

    A term goes to the outermost axis that can take it, whose end it may pass.
    """
    index: list[Size] = [0] * len(strides)
    outermost = sorted(range(len(strides)), key=lambda axis: (-estimate(strides[axis]), -axis))
    for term in (_collect([term]) for term in terms(offset)):
        quotients = ((axis, divide(term, strides[axis])) for axis in outermost)
        axis, steps = next(((a, q) for a, q in quotients if q is not None), (0, None))
        if steps is None:
            return None
        index[axis] += steps
    return tuple(index)


def ceil_div(size: int, by: int) -> int:
    return -(-size // by)


def blocks(size: Size, by: int) -> Size:
    """`ceil_div` of a size that may be symbolic."""
    offset = constant_term(size)
    whole = divide(size - offset, by)
    return symbol(Ceiling(size, by)) if whole is None else whole + ceil_div(offset, by)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def from_syntax(tree: ast.expr) -> Size:
    match tree:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.Name(id=name):
            return symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -from_syntax(operand)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return from_syntax(left) + from_syntax(right)
        case ast.BinOp(left=left, op=ast.Sub(), right=right):
            return from_syntax(left) - from_syntax(right)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return from_syntax(left) * from_syntax(right)
        case ast.Call(ast.Name("ceil_div"), [size, ast.Constant(int(by))], []) if by > 0:
            return blocks(from_syntax(size), by)
    raise ValueError(
        f"`{ast.unparse(tree)}` is not a size: use integers, symbols, +, -, * and ceil_div"
    )


def parse(text: str) -> Size:
    """The inverse of `str`."""
    return from_syntax(ast.parse(text, mode="eval").body)
