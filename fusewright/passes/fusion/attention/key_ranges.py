"""The keys that each query sees, solved from the index arithmetic of its mask.

A kernel walks only those keys. Where the range is all that the mask says, the mask is dropped too,
so that tiles inside the range test nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import BF16, BOOL, F16, F32, I64
from fusewright.ir.graph import Node, postorder, reshape_groups
from fusewright.ir.sizes import Size
from fusewright.passes.fusion.attention.choices import (
    Branch,
    choice_of,
    condition_for,
    constant,
    outcomes,
    plain,
)
from fusewright.passes.nodes import elementwise_operands, is_per_row, peel_views, with_operands

_MOST_STEPS = 256
"""A mask with more ops than this is left as it is."""
_STAND_IN = -(2.0**24)
"""A mask of this or less stands in for -inf. fp32 does not hold a real score so large to a unit."""


class KeyRange(NamedTuple):
    """A condition is false before `first`, and from `end` on. None is no limit."""

    first: Node | None = None
    end: Node | None = None
    exact: bool = True
    """True if the condition also holds everywhere between them."""


_UNKNOWN = KeyRange(exact=False)


def _first_position(node: Node) -> Size | None:
    """If `node` counts up along its last axis, and along no other: from where."""
    source, views = peel_views(node)
    if source.op != "iota":
        return None
    axis = -1
    start: Size = 0
    for view in views:
        before, rank = view.operand.shape, len(view.shape)
        if view.op == "permute":
            axis = view.attrs["order"].index(axis % rank) - rank
        elif view.op == "slice" and view.attrs["steps"][axis] == 1:
            start += view.attrs["starts"][axis]
        elif view.op == "reshape":
            groups = reshape_groups(before, view.shape)
            becomes = next((new for old, new in groups if old == [len(before) + axis]), [])
            if len(becomes) != 1:
                return None
            axis = becomes[0] - rank
        elif view.op != "broadcast" or before[axis] == 1:
            return None
    return start if axis == -1 else None


class _Solver:
    def __init__(self, scores: Node) -> None:
        self.build, self.keys = Builder(scores.origin), scores.shape[-1]
        self.op, self.steps = self.build.pointwise, iter(range(_MOST_STEPS))

    def _next(self, node: Node) -> Node | None:
        return None if next(self.steps, None) is None else plain(node)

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
        if (start := _first_position(node)) is not None:
            return KeyRange(op("sub", bound, self.build.size(start)) if start else bound)
        source, views = peel_views(node)
        in_order = (v.op in ("reshape", "broadcast") and v.shape[-1] == self.keys for v in views)
        if source.op == "group_of_row" and all(in_order):
            return KeyRange(first=self._start_of_group(source.operand, bound))
        moving = [number for number, x in enumerate(node.operands) if not is_per_row(plain(x))]
        if len(moving) != 1 or any(x.dtype.kind != "int" for x in node.operands):
            return _UNKNOWN
        x = node.operands[moving[0]]
        others = [self.build.cast(plain(y), I64) for y in node.operands if y is not x]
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
            case "floordiv", 0 if (constant(node.operands[1]) or 0) > 0:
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
        if (node := plain(x)).op == "abs":
            above = self._crossing(node.operand, self.op("neg", bound))
            return self.both(above, self._at_most(node.operand, bound))
        first, end, exact = self._crossing(x, self.op("add", bound, 1))
        return KeyRange(end, first) if exact and not (first and end) else _UNKNOWN

    def _compared(self, op: str, a: Node, b: Node) -> KeyRange:
        """Where `a op b` holds, for "lt", "le" or "eq" of integers."""
        a, b = plain(a), plain(b)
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
        if (value := constant(node)) is not None:
            return KeyRange() if bool(value) == holds else KeyRange(end=build.size(0))
        if is_per_row(node):
            ends = (build.size(self.keys), build.size(0))[:: 1 if holds else -1]
            return KeyRange(end=self.op("select", build.cast(node, BOOL), *ends))
        if (choice := choice_of(node)) is not None:
            return self.where(condition_for(build, choice, bool), holds)
        integers = all(x.dtype.kind == "int" for x in node.operands)
        match node.op, node.operands:
            case "invert", [x] if x.dtype == BOOL:
                return self.where(x, not holds)
            case "cast", [x] if BOOL in (x.dtype, node.dtype) or node.dtype == x.dtype.wide:
                return self.where(x, holds)
            case ("bitand" | "bitor") as op, [a, b] if node.dtype == BOOL:
                join = self.both if (op == "bitand") == holds else self.either
                return join(self.where(a, holds), self.where(b, holds))
            case "select", [c, a, b] if constant(b) == 0:
                join = self.both if holds else self.either
                return join(self.where(c, holds), self.where(a, holds))
            case ("lt" | "le") as op, [a, b] if integers:
                opposite = "le" if op == "lt" else "lt"
                return self._compared(op, a, b) if holds else self._compared(opposite, b, a)
            case ("eq" | "ne") as op, [a, b]:
                is_equal = (op == "eq") == holds
                if constant(b) == 0 and (found := self.where(a, not is_equal)) != _UNKNOWN:
                    return found
                return self._compared("eq", a, b) if integers and is_equal else _UNKNOWN
        return _UNKNOWN

    def unmasked(self, scores: Node, floor: float) -> tuple[Node, KeyRange]:
        """Scores that agree with these inside the range.

        Outside it, a constant of `floor` or less replaces them or is added to them.
        """
        build, node = self.build, self._next(scores)
        if node is None:
            return scores, KeyRange()

        def shows(value: float | None) -> bool:
            return value is None or not value <= floor

        if (choice := choice_of(node)) is not None and not all(map(shows, outcomes(choice))):
            seen = self.where(condition_for(build, choice, shows), True)
            if seen.exact and len(shown := {*filter(shows, outcomes(choice))}) == 1:
                node = build.cast(build.const(shown.pop()), node.dtype)
            return node, seen
        match node.op, node.operands:
            case "select", [condition, *branches]:
                for holds, (kept, other) in (True, branches), (False, branches[::-1]):
                    if not shows(constant(other)):
                        seen = self.where(condition, holds)
                        inner, within = self.unmasked(kept, floor)
                        if not seen.exact:
                            operands = (inner, other) if holds else (other, inner)
                            inner = with_operands(node, (condition, *operands))
                        return inner, self.both(seen, within)
            case "add", terms:
                (a, first), (b, second) = (self.unmasked(x, floor) for x in terms)
                return with_operands(node, (a, b)), self.both(first, second)
            case "sub", [a, b] if isinstance(choice_of(b), Branch):
                return self.unmasked(self.op("add", a, self.op("neg", b)), floor)
            case ("mul" | "div") as op, [x, factor] if 0 < (n := constant(factor) or 0) < math.inf:
                inner, within = self.unmasked(x, floor / n if op == "mul" else floor * n)
                return with_operands(node, (inner, factor)), within
            case "cast", [x] if {x.dtype, node.dtype} <= {F32, BF16, F16}:
                inner, within = self.unmasked(x, floor)
                return with_operands(node, (inner,)), within
        return scores, KeyRange()


def _reads_only_products(scores: Node) -> bool:
    """Whether no tensor is added to them, which could be another mask."""
    cone = postorder([scores], elementwise_operands)
    leaves = (node for node in cone if not elementwise_operands(node))
    return all(node.op in ("matmul", "iota") or not node.shape for node in leaves)


def with_key_range(scores: Node, reassociate: bool) -> tuple[Node, Node, Node]:
    """The scores without what a range can say, and the first and the end of each row's keys.

    With `reassociate`, a key that is masked by a stand-in for -inf is taken to weigh nothing beside
    one that is not. A row that has no other keys gives them equal weights, so it walks them all.
    """
    build = Builder(scores.origin)
    op, zero, keys = build.pointwise, build.size(0), build.size(scores.shape[-1])
    inside, (first, end, _) = _Solver(scores).unmasked(scores, -math.inf)
    first, end = first or zero, end or keys
    floor = _STAND_IN if reassociate else -math.inf
    bare, (low, high, exact) = _Solver(scores).unmasked(inside, floor)
    if (low or high) and exact and _reads_only_products(bare):
        low = op("max", op("max", first, 0), low or zero)
        high = op("min", op("min", end, keys), high or keys)
        has_keys = op("lt", low, high)
        first, end = op("select", has_keys, low, first), op("select", has_keys, high, end)
    return build.broadcast(inside, scores.shape), first, end
