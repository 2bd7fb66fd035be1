"""What makes a body of scores cheap: a folded scale, skipped loads and 32-bit positions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, Self, TypeAlias

from fusewright.backends.cute.body import Scope
from fusewright.ir import sizes
from fusewright.ir.dtypes import BOOL, I32, I64
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    AttentionKernel,
    Const,
    Index,
    Load,
    Pointwise,
    Scores,
    Value,
    extent_of,
    position,
)
from fusewright.ir.target import Target

_Bounds: TypeAlias = tuple[int, int]

_LAST_COORDINATE = 2**31 - 512
"""The launcher's limit on an axis, with a tile that overshoots it."""
_SCALES = 2.0**-40, 2.0**40
_MONOTONIC: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "max": max,
    "min": min,
}
_TAKE_32_BITS = frozenset({*_MONOTONIC, "abs", "select", "floordiv", "mod", "cast"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le"})


def without_scale(scores: Value) -> tuple[Value, float]:
    """The scores, and a positive constant that multiplies them. It commutes with their maximum."""
    scale = 1.0
    while scores.op == "mul" and isinstance(factor := scores.operands[1], Const):
        if not _SCALES[0] < scale * factor.value < _SCALES[1]:
            break
        scores, scale = scores.operands[0], scale * factor.value
    return scores, scale


class Shortcut(NamedTuple):
    """A select between a side that loads for each key and one that does not, made by the query."""

    select: Value
    holds: bool
    """The condition of the side that does not load."""

    @property
    def side(self) -> Value:
        return self.select.operands[1 if self.holds else 2]


def shortcut_in(kernel: AttentionKernel, scores: Value) -> Shortcut | None:
    """The outermost one."""

    def work(root: Value) -> list[Value]:
        return postorder([root], lambda node: () if isinstance(node, Scores) else node.operands)

    def loads(side: Value) -> bool:
        return any(isinstance(x, Load) and kernel.varies_along(x, kernel.k) for x in work(side))

    for node in reversed(work(scores)):
        if node.op == "select" and not kernel.varies_along(node.operands[0], kernel.k):
            yes, no = map(loads, node.operands[1:])
            if yes != no:
                return Shortcut(node, holds=no)
    return None


def _of_index(kernel: AttentionKernel, index: Index) -> _Bounds | None:
    groups = [kernel.k, *((axis,) for axis in (*kernel.batch, *kernel.m, *kernel.k))]
    known = {x: extent_of(axes) for axes in groups for x in (position(axes), extent_of(axes))}
    start = sizes.constant_term(index.value)
    if (extent := known.get(index.value - start)) is None:
        return None
    return start, start + (extent + 512 if isinstance(extent, int) else _LAST_COORDINATE)


def _of_op(node: Value, operands: list[_Bounds | None]) -> _Bounds | None:
    if node.op == "cast":
        source = node.operands[0].dtype
        whole = source.limits or (source.extremes if source == I32 else None)
        return (
            (0, 1) if source == BOOL else operands[0] or (whole and (int(whole[0]), int(whole[1])))
        )
    limit = 2**63
    given = [each or (-limit, limit) for each in operands]
    match node.op, given:
        case "select", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case "abs", [(low, high)]:
            return 0, max(-low, high)
        case "floordiv", [(low, high), (by, _)] if by > 0:
            return min(low // by, 0), max(high // by, 0)
        case "mod", [_, (least, most)] if least > 0:
            return 0, most
        case op, _ if op in _MONOTONIC:
            corners = list(itertools.starmap(_MONOTONIC[op], itertools.product(*given)))
            return min(corners), max(corners)
    return None


def fitting_32_bits(kernel: AttentionKernel) -> set[Value]:
    """The 64-bit integers of the body that are known to be small."""
    bounds: dict[Value, _Bounds] = {}
    for node in (node for node in kernel.body if node.dtype == I64):
        if isinstance(node, Const):
            found: _Bounds | None = int(node.value), int(node.value)
        elif isinstance(node, Index):
            found = _of_index(kernel, node)
        else:
            found = _of_op(node, list(map(bounds.get, node.operands)))
        if found and I32.extremes[0] < found[0] and found[1] <= I32.extremes[1]:
            bounds[node] = found
    return set(bounds)


class NarrowScope(Scope):
    """Holds the integers that are `small` in 32 bits."""

    def __init__(
        self,
        leaf: Callable[[Value, Self], str | None],
        target: Target,
        numbers: Iterator[int],
        small: Container[Value],
    ) -> None:
        super().__init__(leaf, target, numbers)
        self.small = small

    def constant(self, node: Const) -> str:
        return f"Int32({node.value})" if node in self.small else super().constant(node)

    def cast(self, node: Pointwise, operand: str) -> str:
        if node in self.small:
            return f"ops.cast({operand}, dtypes.I32)"
        return super().cast(node, operand)

    def expression(self, node: Value, operands: list[str]) -> str:
        wide = (x for x in (node, *node.operands) if x.dtype == I64 and x not in self.small)
        if node.op in _TAKE_32_BITS | _COMPARISONS and not any(wide):
            return super().expression(node, operands)
        pairs = zip(node.operands, operands, strict=True)
        text = super().expression(node, [f"Int64({t})" if x in self.small else t for x, t in pairs])
        return f"Int32({text})" if node in self.small else text
