"""Values that conditions choose from a few constants, as masks of 0 and 1 or of 0 and -inf are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import BF16, BOOL, F16, F32, DType
from fusewright.ir.graph import Node
from fusewright.passes.nodes import peel_views, without_views

_MOST_NODES, _MOST_OUTCOMES = 64, 16
_EXACT_INTEGERS = 2**24
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "log": np.log,
    "cast": np.positive,
}


class Branch(NamedTuple):
    condition: Node
    yes: Choice
    no: Choice


Choice: TypeAlias = float | Branch


class _Unknown(Exception):
    """The value is no choice, or not one that is worked out exactly here."""


def plain(node: Node) -> Node:
    """`node` with its views moved into its operands. Arithmetic broadcasts by itself."""
    node = without_views(node)
    return plain(node.operand) if node.op == "broadcast" else node


def outcomes(choice: Choice) -> Iterator[float]:
    if isinstance(choice, Branch):
        yield from (*outcomes(choice.yes), *outcomes(choice.no))
    else:
        yield choice


def _mapped(function: Callable[..., float], *choices: Choice) -> Choice:
    first, *others = choices
    if isinstance(first, Branch):
        return Branch(first.condition, *(_mapped(function, x, *others) for x in first[1:]))
    return _mapped(functools.partial(function, first), *others) if others else function(first)


def _rounded(value: float, dtype: DType) -> float:
    if dtype == BOOL:
        return float(value != 0)
    if dtype == BF16 and math.isfinite(value):
        fraction, exponent = math.frexp(value)
        value = math.ldexp(round(fraction * 256), exponent - 8)
    if dtype in (F32, BF16, F16):
        return float(np.float16(value) if dtype == F16 else np.float32(value))
    if dtype.kind == "int" and abs(value) <= _EXACT_INTEGERS:
        low, high = dtype.extremes
        if low <= value <= high:
            return float(int(value))
    raise _Unknown


def choice_of(node: Node) -> Choice | None:
    """Its conditions are the bools that `node` is computed from."""
    budget = iter(range(_MOST_NODES))

    def of_operand(x: Node) -> Choice:
        is_condition = x.dtype == BOOL and peel_views(x)[0].op != "const"
        return Branch(x, 1.0, 0.0) if is_condition else of(x)

    def of(x: Node) -> Choice:
        x = plain(x)
        if (source := peel_views(x)[0]).op == "const":
            return _rounded(source.attrs["value"], x.dtype)
        if next(budget, None) is None or x.op not in (*_FUNCTIONS, "select"):
            raise _Unknown
        if x.op == "select":
            found: Choice = Branch(x.operands[0], *map(of_operand, x.operands[1:]))
        else:
            operands, function = map(of_operand, x.operands), _FUNCTIONS[x.op]
            found = _mapped(lambda *values: _rounded(float(function(*values)), x.dtype), *operands)
        if len([*outcomes(found)]) > _MOST_OUTCOMES:
            raise _Unknown
        return found

    try:
        with np.errstate(all="ignore"):
            return of(node)
    except _Unknown:
        return None


def constant(node: Node) -> float | None:
    found = choice_of(node)
    return None if isinstance(found, Branch) else found


def condition_for(build: Builder, choice: Choice, holds: Callable[[float], bool]) -> Node:
    """Where the chosen constant is one of which `holds` is true."""
    op, answers = build.pointwise, {holds(value) for value in outcomes(choice)}
    if not isinstance(choice, Branch) or len(answers) == 1:
        return build.const(answers.pop(), BOOL)
    sides = choice.condition, op("invert", choice.condition)
    parts = [condition_for(build, x, holds) for x in choice[1:]]
    if parts[0].op == parts[1].op == "const":
        return sides[0] if parts[0].attrs["value"] else sides[1]
    # With a constant part this is one `&` or `|`, from which a range of keys is solved exactly.
    for own, other in (0, 1), (1, 0):
        if parts[own].op == "const":
            if parts[own].attrs["value"]:
                return op("bitor", sides[own], parts[other])
            return op("bitand", sides[other], parts[other])
    return op("bitor", *(op("bitand", *each) for each in zip(sides, parts, strict=True)))
