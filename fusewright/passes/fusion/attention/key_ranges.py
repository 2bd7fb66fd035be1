"""The keys that each query sees, solved from the index arithmetic of its mask.

A kernel walks only those keys. Where the range is all that the mask says, the mask is dropped too,
so that tiles inside the range test nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.graph import Node
from fusewright.passes.split_exponentials.rows import (
    is_per_row,
    peel_views,
    with_operands,
    without_views,
)

_MOST_STEPS = 256
"""A mask with more ops than this is left as it is."""


class KeyRange(NamedTuple):
    """A condition is false before `first`, and from `end` on. None is no limit."""

    first: Node | None = None
    end: Node | None = None
    exact: bool = True
    """True if the condition also holds everywhere between them."""


_UNKNOWN = KeyRange(exact=False)


def _plain(node: Node) -> Node:
    """`node` with its views moved into its operands. Arithmetic broadcasts by itself."""
    node = without_views(node)
    return _plain(node.operand) if node.op == "broadcast" else node


def _constant(node: Node) -> float | None:
    inner = peel_views(node)[0]
    return inner.attrs["value"] if inner.op == "const" else None


class _Solver:
    def __init__(self, scores: Node) -> None:
        self.build, self.keys = Builder(scores.origin), scores.shape[-1]
        self.op, self.steps = self.build.pointwise, iter(range(_MOST_STEPS))

    def _next(self, node: Node) -> Node | None:
        return None if next(self.steps, None) is None else _plain(node)

    def _joined(self, op: str, a: Node | None, b: Node | None) -> Node | None:
        return self.op(op, a, b) if a and b else a or b

    def both(self, a: KeyRange, b: KeyRange) -> KeyRange:
        first, end = self._joined("max", a.first, b.first), self._joined("min", a.end, b.end)
        return KeyRange(first, end, a.exact and b.exact)

    def either(self, a: KeyRange, b: KeyRange) -> KeyRange:
        """Two ranges leave no gap if both start at the first key, or both run to the last."""
        first = self.op("min", a.first, b.first) if a.first and b.first else None
        end = self.op("max", a.end, b.end) if a.end and b.end else None
        has_no_gap = not (a.first or b.first) or not (a.end or b.end)
        return KeyRange(first, end, a.exact and b.exact and has_no_gap)

    def _crossing(self, x: Node, bound: Node) -> KeyRange:
        """Where the integer `x` is at least `bound`: from some key on, or up to some key."""
        op, node = self.op, self._next(x)
        if node is None:
            return _UNKNOWN
        source, views = peel_views(node)
        if all(v.op in ("reshape", "broadcast") and v.shape[-1] == self.keys for v in views):
            if source.op == "iota":
                return KeyRange(first=bound)
            if source.op == "group_of_row":
                return KeyRange(first=self._start_of_group(source.operand, bound))
        moving = [number for number, x in enumerate(node.operands) if not is_per_row(_plain(x))]
        if len(moving) != 1 or any(x.dtype.kind != "int" for x in node.operands):
            return _UNKNOWN
        x = node.operands[moving[0]]
        others = [self.build.cast(_plain(y), I64) for y in node.operands if y is not x]
        match node.op, moving[0]:
            case "cast", _ if node.dtype.size >= 4:
                return self._crossing(x, bound)
            case "add", _:
                return self._crossing(x, op("sub", bound, *others))
            case "sub", 0:
                return self._crossing(x, op("add", bound, *others))
            case "sub", 1:
                return self._at_most(x, op("sub", *others, bound))
            case "neg", _:
                return self._at_most(x, op("neg", bound))
            case "floordiv", 0 if (_constant(node.operands[1]) or 0) > 0:
                return self._crossing(x, op("mul", bound, *others))
        return _UNKNOWN

    def _start_of_group(self, offsets: Node, group: Node) -> Node:
        """Keys outside all groups count as in the nearest one."""
        op, build = self.op, self.build
        count = build.size(offsets.shape[0] - 1)
        index = op("min", op("max", group, 0), count)
        start = build.cast(build.node("gather", [offsets, index], offsets.dtype, index.shape), I64)
        start = op("select", op("le", count, group), build.size(self.keys), start)
        return op("select", op("le", group, 0), 0, start)

    def _at_most(self, x: Node, bound: Node) -> KeyRange:
        if (node := _plain(x)).op == "abs":
            above = self._crossing(node.operand, self.op("neg", bound))
            return self.both(above, self._at_most(node.operand, bound))
        first, end, exact = self._crossing(x, self.op("add", bound, 1))
        return KeyRange(end, first) if exact and not (first and end) else _UNKNOWN

    def _compared(self, op: str, a: Node, b: Node) -> KeyRange:
        """Where `a op b` holds, for "lt", "le" or "eq" of integers."""
        a, b = _plain(a), _plain(b)
        if is_per_row(a) == is_per_row(b):
            return _UNKNOWN
        x, bound = (b, a) if is_per_row(a) else (a, b)
        bound = self.build.cast(bound, I64)
        if op == "eq":
            return self.both(self._crossing(x, bound), self._at_most(x, bound))
        if x is a:
            return self._at_most(x, self.op("sub", bound, 1) if op == "lt" else bound)
        return self._crossing(x, self.op("add", bound, 1) if op == "lt" else bound)

    def where(self, condition: Node, holds: bool) -> KeyRange:
        """The keys at which `condition` is nonzero, or with `holds` false is zero."""
        build, node = self.build, self._next(condition)
        if node is None:
            return _UNKNOWN
        if (value := _constant(node)) is not None:
            return KeyRange() if bool(value) == holds else KeyRange(end=build.size(0))
        if is_per_row(node):
            ends = (build.size(self.keys), build.size(0))[:: 1 if holds else -1]
            return KeyRange(end=self.op("select", build.cast(node, BOOL), *ends))
        integers = all(x.dtype.kind == "int" for x in node.operands)
        match node.op, node.operands:
            case "invert", [x] if x.dtype == BOOL:
                return self.where(x, not holds)
            case "cast", [x] if BOOL in (x.dtype, node.dtype) or node.dtype == x.dtype.wide:
                return self.where(x, holds)
            case ("bitand" | "bitor") as op, [a, b] if node.dtype == BOOL:
                join = self.both if (op == "bitand") == holds else self.either
                return join(self.where(a, holds), self.where(b, holds))
            case "select", [c, a, b] if _constant(b) == 0:
                join = self.both if holds else self.either
                return join(self.where(c, holds), self.where(a, holds))
            case ("lt" | "le") as op, [a, b] if integers:
                opposite = "le" if op == "lt" else "lt"
                return self._compared(op, a, b) if holds else self._compared(opposite, b, a)
            case ("eq" | "ne") as op, [a, b]:
                is_equal = (op == "eq") == holds
                if _constant(b) == 0 and (found := self.where(a, not is_equal)) != _UNKNOWN:
                    return found
                return self._compared("eq", a, b) if integers and is_equal else _UNKNOWN
        return _UNKNOWN

    def unmasked(self, scores: Node) -> tuple[Node, KeyRange]:
        """Scores that agree with these inside the range. Outside it, these are -inf."""
        node = self._next(scores)
        if node and node.op == "select":
            condition, *branches = node.operands
            for holds, (kept, other) in (True, branches), (False, branches[::-1]):
                if _constant(other) == -math.inf:
                    seen, (inner, within) = self.where(condition, holds), self.unmasked(kept)
                    if not seen.exact:
                        operands = (inner, other) if holds else (other, inner)
                        inner = with_operands(node, (condition, *operands))
                    return inner, self.both(seen, within)
        if node and node.op == "add":
            (a, first), (b, second) = map(self.unmasked, node.operands)
            return with_operands(node, (a, b)), self.both(first, second)
        scales = node and node.op == "mul" and 0 < (_constant(node.operands[1]) or 0) < math.inf
        widens = node and node.op == "cast" and min(x.dtype.size for x in (node, node.operand)) > 1
        if node and (scales or (widens and node.dtype.kind == node.operand.dtype.kind == "float")):
            inner, within = self.unmasked(node.operands[0])
            return with_operands(node, (inner, *node.operands[1:])), within
        return scores, KeyRange()


def with_key_range(scores: Node) -> tuple[Node, Node, Node]:
    """The scores without what a range can say, and the first and the end of each row's keys."""
    build = Builder(scores.origin)
    inside, (first, end, _) = _Solver(scores).unmasked(scores)
    whole = build.broadcast(inside, scores.shape)
    return whole, first or build.size(0), end or build.size(scores.shape[-1])
