"""The Graph: an immutable DAG of typed values. `definitions/` says what each op means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from fusewright.ir.dtypes import BF16, F16, F32, FP8, I8, DType
from fusewright.ir.errors import Origin
from fusewright.ir.sizes import Shape, Size, divide, product

_Item = TypeVar("_Item", bound=Hashable)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value, compared by identity."""

    op: str
    operands: tuple[Node, ...]
    dtype: DType
    shape: Shape = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    def __repr__(self) -> str:
        return f"{self.op}: {self.type}"

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"

    @property
    def operand(self) -> Node:
        (only,) = self.operands
        return only

    def key(self) -> Hashable:
        """Equal for nodes that compute the same thing from the same operands."""
        # As floats, 0.0 equals -0.0 and NaN equals nothing.
        attrs = ((k, v.hex() if isinstance(v, float) else v) for k, v in sorted(self.attrs.items()))
        return self.op, self.operands, self.dtype, self.shape, tuple(attrs)


def postorder(roots: Iterable[_Item], children: Callable[[_Item], Sequence[_Item]]) -> list[_Item]:
    """Everything reachable from `roots`, children first. Depth is not limited by the stack."""
    order: list[_Item] = []
    seen: set[_Item] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(children(item)))
    return order


def reachable(roots: Iterable[Node]) -> list[Node]:
    return postorder(roots, lambda node: node.operands)


def dependants(seeds: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`seeds`, and what follows from them through `nodes`, which are in topological order."""
    found = set(seeds)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _with_operands(node: Node, table: Mapping[Node, Node]) -> Node:
    operands = tuple(table[operand] for operand in node.operands)
    return node if operands == node.operands else replace(node, operands=operands)


def _sources(node: Node, replacements: Mapping[Node, Node]) -> Sequence[Node]:
    return [replacements[node]] if node in replacements else node.operands


def rebuild(roots: Sequence[Node], rule: Callable[[Node], Node] = lambda n: n) -> tuple[Node, ...]:
    """Copy a DAG from its leaves up through `rule`, merging the nodes that come out equal."""
    unique: dict[Hashable, Node] = {}
    merged: dict[Node, Node] = {}
    rebuilt: dict[Node, Node] = {}

    for node in reachable(roots):
        result = rule(_with_operands(node, rebuilt))
        for made in postorder([result], lambda n: () if n in merged else n.operands):
            if made not in merged:
                copy = _with_operands(made, merged)
                copy = unique.setdefault(copy.key(), copy)
                merged[made] = merged[copy] = copy
        rebuilt[node] = merged[result]
    return tuple(rebuilt[root] for root in roots)


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    inputs: tuple[Node, ...]
    results: tuple[Node, ...]
    writes: tuple[tuple[Node, Node], ...] = ()
    """(view of an input, value). Every read of an input sees it as it was before any write."""
    guards: tuple[Size, ...] = ()
    """Sizes that must not be negative for this graph to apply."""

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.inputs, *self.results, *(node for write in self.writes for node in write))

    @property
    def nodes(self) -> list[Node]:
        return reachable(self.roots)

    @cached_property
    def uses(self) -> Counter[Node]:
        return Counter([*self.roots, *(x for node in self.nodes for x in node.operands)])

    @cached_property
    def written(self) -> set[Node]:
        """The inputs that it writes."""
        viewed = reachable(place for place, _ in self.writes)
        return {node for node in viewed if node.op == "input"}

    def with_roots(self, new: Mapping[Node, Node]) -> Graph:
        return replace(
            self,
            inputs=tuple(new[node] for node in self.inputs),
            results=tuple(new[node] for node in self.results),
            writes=tuple((new[place], new[value]) for place, value in self.writes),
        )

    def rewritten(self, rule: Callable[[Node], Node]) -> Graph:
        return self.with_roots(dict(zip(self.roots, rebuild(self.roots, rule), strict=True)))

    def substituted(self, replacements: Mapping[Node, Node]) -> Graph:
        """The graph with each key replaced. A replacement is built on this graph's own nodes."""
        if not replacements:
            return self
        made: dict[Node, Node] = {}
        for node in postorder(self.roots, lambda n: _sources(n, replacements)):
            if node in replacements:
                made[node] = made[replacements[node]]
            else:
                made[node] = _with_operands(node, made)
        return self.with_roots(made).rewritten(lambda node: node)

    def _structure(self) -> Hashable:
        number = {node: position for position, node in enumerate(self.nodes)}
        nodes = tuple(
            (replace(node, operands=()).key(), *(number[operand] for operand in node.operands))
            for node in number
        )
        roots = tuple(number[root] for root in self.roots)
        return self.name, nodes, roots, len(self.inputs), len(self.results), self.guards

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._structure() == other._structure()

    def __hash__(self) -> int:
        return hash(self._structure())


SCALE_K = 128
"""A matmul can apply scales to its partial sums if each covers a multiple of this much of K."""


def elements_of(operand: Node) -> Node:
    """What the tensor cores get of a matmul's operand: fp32 scales are applied to their sums."""
    return operand.operands[0] if operand.op == "scaled" and operand.dtype == F32 else operand


def multipliable(a: DType, b: DType) -> bool:
    return (a == b and a in (F16, BF16, I8)) or (a in FP8 and b in FP8)


def reshape_groups(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that hold the same elements. Axes of size 1 are in none."""
    left = [axis for axis, size in enumerate(source) if size != 1]
    right = [axis for axis, size in enumerate(target) if size != 1]
    groups = []
    while left and right:
        old_axes, new_axes = [left.pop(0)], [right.pop(0)]
        while left or right:
            have, want = product(source[a] for a in old_axes), product(target[a] for a in new_axes)
            if have == want:
                break
            if right and (not left or divide(have, want) is not None):
                new_axes.append(right.pop(0))
            else:
                old_axes.append(left.pop(0))
        groups.append((old_axes, new_axes))
    return groups


def merges_axes(view: Node) -> bool:
    """Whether `view` joins axes, so that its indices may not be affine in its operand's."""
    return view.op == "reshape" and any(
        len(axes) > 1 for axes, _ in reshape_groups(view.operand.shape, view.shape)
    )
