"""Which GEMM's epilogue computes each value, and which values must go through memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from fusewright.ir.graph import SCALE_DEPTH, Node, elements_of, reachable
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.passes.partition.untyped import BLOCK_SIDES

_ROW_WORK = frozenset({"pad", "gather", "scatter"})
"""Ops that an epilogue's values go to a row kernel for, as do most blocks. See `fuse_blocks`."""

_OPERAND = "a GEMM reads its operands from memory"
_DEQUANTISED = (
    f"for these operands the tensor cores here apply scales every {SCALE_DEPTH} of K at best, so a "
    "dequantising kernel first makes this one 16-bit, exactly"
)


def _reduces_blocks(node: Node) -> bool:
    """Whether it folds a short last axis, and at most one other such."""
    if node.op != "reduce" or len(node.operand.shape) - 1 not in node.attrs["axes"]:
        return False
    shape, axes = node.operand.shape, node.attrs["axes"]
    return len(axes) <= min(2, len(shape) - 1) and all(shape[axis] in BLOCK_SIDES for axis in axes)


def _heads(nodes: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    """Reductions of a short last axis that are only ever spread over it again, as in a norm."""
    kept = set(roots)
    for node in reversed(nodes):
        if node.op not in POINTWISE and node.op not in VIEWS:
            kept.update(node.operands)
        elif node in kept:
            kept.update(x for x in node.operands if node.op in VIEWS or x.shape == node.shape)
    return {n for n in nodes if n not in kept and _reduces_blocks(n) and not n.attrs["axes"][1:]}


Readers: TypeAlias = Literal["all", "gemms", "outer reductions", "none"]
"""The users that must have a value from memory. With none, it is just left to a row kernel."""


class Cut(Exception):
    """Fusing cannot go through `nodes`: partition again with them in memory."""

    def __init__(self, reason: str, *nodes: Node, readers: Readers = "all") -> None:
        super().__init__(reason)
        self.readers = readers
        self.reason = reason
        self.nodes = nodes


@dataclass
class Homes:
    """GEMMs are numbered, and one only ever waits for lower ones, so kernels form no cycle."""

    cuts: dict[Node, str]
    """Values that their `readers` read from memory, and why."""
    exports: dict[Node, str] = field(default_factory=dict)
    """Values of an epilogue that only users outside it read from memory, and why."""
    gemm: dict[Node, int] = field(default_factory=dict)
    """The epilogue that computes a value. Values in none are computed wherever they are used."""
    readers: dict[Node, Readers] = field(default_factory=dict)
    """For `cuts`. Without an entry it is all users."""
    waits: dict[Node, int] = field(default_factory=dict)
    """The latest GEMM that must have ended before a value can be computed."""
    heads: set[Node] = field(default_factory=set)
    """Reductions of an epilogue that each lie in one tile."""

    def made_alongside(self, node: Node, user: Node) -> bool:
        """Whether row work had better compute `node` itself than wait for a kernel to store it."""
        row_work = node not in self.gemm and user not in self.gemm
        readers = self.readers.get(node, "all")
        fellow = (
            readers == self.readers.get(user) == "outer reductions" and node.shape == user.shape
        )
        return row_work and (readers == "gemms" or fellow) and self.waits[node] == self.waits[user]

    def visible(self, node: Node) -> int | None:
        """The epilogue in which users of `node` can have it without going through memory."""
        return None if node in self.cuts else self.gemm.get(node)

    def base(self, node: Node) -> Node:
        while node.op in VIEWS and node not in self.cuts:
            node = node.operand
        return node

    def export(self, node: Node, reason: str) -> None:
        """Have the smallest value stored from which `node` follows for free."""
        while node.op in {*VIEWS, "abs"} - {"slice"} or (
            node.op == "cast" and node.dtype == node.operand.dtype.wide
        ):
            node = node.operand
        self.exports.setdefault(node, reason)


def _stored_parts(operand: Node) -> tuple[Node, ...]:
    return (operand,) if elements_of(operand) is operand else operand.operands


def _read_by(matmul: Node) -> list[Node]:
    return [part for operand in matmul.operands for part in _stored_parts(operand)]


def find_homes(
    roots: Sequence[Node], cuts: Mapping[Node, str], readers: Mapping[Node, Readers]
) -> Homes:
    """Put each value in the latest epilogue that feeds it, unless it waits for that GEMM's end."""
    homes = Homes(
        {x: why for x, why in cuts.items() if readers.get(x) != "none"}, readers=dict(readers)
    )
    nodes = reachable(roots)
    heads = _heads(nodes, roots) - cuts.keys()
    for node in nodes:
        for base in map(homes.base, _read_by(node) if node.op == "matmul" else ()):
            if base.op != "input" and base not in homes.cuts:
                homes.cuts[base] = _DEQUANTISED if base.op == "scaled" else _OPERAND
                homes.readers[base] = "all" if base.op == "scatter" else "gemms"
        if node.op == "gather" and (base := homes.base(node.operands[0])).op != "input":
            homes.cuts.setdefault(base, "a gather reads its table from memory")
            homes.readers[base] = "all"
        for operand in node.operands:
            if operand.op == "scatter":
                homes.cuts.setdefault(operand, "scattered rows are in order only in memory")

    siblings: dict[Hashable, int] = {}
    waits = homes.waits
    for node in nodes:
        if node.op == "matmul":
            # Products of one A with equal-sized weights can be the parts of one tile.
            a, b, *offsets = node.operands
            kind = [(x.type, *map(x.attrs.get, ("block", "codes"))) for x in (b, *_stored_parts(b))]
            given = homes.base(elements_of(b)).op == "input"
            family = (a, *kind, *offsets) if given else node
            homes.gemm[node] = siblings.setdefault(family, len(siblings))
            waits[node] = -1
            continue
        fed = {x: gemm for x in node.operands if (gemm := homes.visible(x)) is not None}
        cut = (homes.gemm.get(x, -1) for x in node.operands if x in homes.cuts)
        wait = max([-1, *cut, *(waits[x] for x in node.operands)])
        latest = max(fed.values(), default=-1)
        if latest > wait and node in heads:
            homes.gemm[node] = latest
            homes.heads.add(node)
        elif latest > wait and node.op not in _ROW_WORK and not _reduces_blocks(node):
            homes.gemm[node] = latest
            if node.op == "reduce":
                homes.cuts.setdefault(node, "a reduction across tiles is complete only at the end")
        for operand, gemm in fed.items():
            if gemm != homes.gemm.get(node):
                # What is only needed later is left to `traffic`.
                if gemm == latest > wait:
                    homes.export(operand, f"its user, a {node.op}, is row work")
                wait = max(wait, gemm)
        waits[node] = wait
    return homes
