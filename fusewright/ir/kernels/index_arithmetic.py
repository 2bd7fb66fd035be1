"""The numbers that a body computes from positions alone, for models of what a kernel will do."""

from __future__ import annotations

import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.kernels.access import Axes
from fusewright.ir.kernels.values import Const, Index, Value, reachable

_SAMPLES = 1024
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le")},
    "min": min,
    "max": max,
    "abs": abs,
    "cast": int,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "select": lambda condition, a, b: a if condition else b,
}


def sampled(roots: Sequence[Value], axes: Axes, symbols: Mapping[str, int]) -> Iterator[list[int]]:
    """Their values at random points of `axes`. There are none if they need any other op."""
    body, source = reachable(roots), random.Random(0)
    extents = {axis.name: sizes.evaluate(axis.extent, symbols) for axis in axes}
    is_known = (x.op in (*_FUNCTIONS, "const", "index") and x.dtype.kind != "float" for x in body)
    if not all(is_known) or not all(extents.values()):
        return
    for _ in range(_SAMPLES):
        at = {**symbols, **{name: source.randrange(extent) for name, extent in extents.items()}}
        values: dict[Value, Any] = {}
        for x in body:
            if isinstance(x, Index):
                values[x] = sizes.evaluate(x.value, at)
            elif isinstance(x, Const):
                values[x] = x.value
            else:
                values[x] = _FUNCTIONS[x.op](*(values[operand] for operand in x.operands))
        yield [values[root] for root in roots]
