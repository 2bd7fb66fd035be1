"""Which values a kernel reads from earlier ones, and which it computes again.

Arithmetic is taken to be free beside memory. Between what is in memory anyway and what a kernel
needs, the values to pass are then a minimum cut, by the bytes that storing and loading each takes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeAlias

import networkx as nx

from fusewright.ir import sizes
from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.passes.partition.homes import Homes

_Stage: TypeAlias = tuple[int, bool]
"""A GEMM's number, and whether this is the row work that waits for it, or else its epilogue."""

_TOO_LATE = "its user also needs something that comes after this GEMM"
_CHEAPER = "a later kernel would read more to compute it again"
_LEAST_SAVING = 1 << 17
"""Bytes, for row work to store one more value. A small one may take a kernel of its own."""


def _bytes(node: Node) -> int:
    return node.dtype.size * sizes.estimate(sizes.product(node.shape))


class _Traffic:
    def __init__(self, homes: Homes, roots: Sequence[Node], results: Collection[Node]) -> None:
        self.homes, self.results = homes, results
        self.makers = {node: (gemm, False) for node, gemm in homes.gemm.items()}
        """The stage that computes a value in any case."""
        self.work: dict[_Stage, list[Node]] = {}
        for node, stage in self.makers.items():
            self.work.setdefault(stage, []).extend([node] * (node.op != "matmul"))
        for node in (node for node in (*roots, *homes.cuts) if node not in homes.gemm):
            self.work.setdefault((homes.waits[node], True), []).append(node)
        for stage in (stage for stage in self.work if stage[1]):
            self.makers |= dict.fromkeys(self._alongside(self.work[stage], stage[0]), stage)

    def _alongside(self, ends: list[Node], wait: int) -> list[Node]:
        def own(node: Node) -> bool:
            row_work = node not in self.homes.gemm and self.homes.waits[node] == wait
            return row_work and not self.stored(node)

        return postorder(ends, lambda node: [*filter(own, node.operands)])

    def stored(self, node: Node) -> bool:
        return node.op == "input" or node in self.homes.cuts or node in self.homes.exports

    def loaded(self, node: Node) -> int | None:
        """The bytes to read for a value that follows from memory without arithmetic."""
        least = _bytes(node)
        while not self.stored(node):
            if node.op not in VIEWS and (
                node.op != "cast" or node.dtype != node.operand.dtype.wide
            ):
                return None
            node = node.operand
            least = min(least, _bytes(node))
        return least

    def price(self, node: Node) -> int | None:
        """Of having a value from the stage that makes it. A view comes with what it views."""
        if (loaded := self.loaded(node)) is not None:
            return loaded
        in_epilogue = node in self.homes.gemm
        if node not in self.makers or node.op in (VIEWS - {"slice"} if in_epilogue else VIEWS):
            return None
        return _bytes(node) * (1 if node in self.results else 2) + _LEAST_SAVING * (not in_epilogue)

    def sources(self, node: Node) -> Sequence[Node] | None:
        """What computing a value again takes, if that can be done."""
        in_tiles = node in self.homes.gemm and node.op not in POINTWISE and node.op not in VIEWS
        return None if in_tiles or self.loaded(node) is not None else node.operands

    def needs(self, stage: _Stage) -> list[Node]:
        """The last values on the way to a stage that are in memory, or are made in another."""

        def inside(node: Node) -> bool:
            return self.makers.get(node, stage) == stage and not self.stored(node)

        def operands(node: Node) -> Sequence[Node]:
            return node.operands if inside(node) and node.op != "matmul" else ()

        first = (operand for node in self.work[stage] for operand in node.operands)
        return [node for node in postorder(first, operands) if not inside(node)]

    def cheapest(self, needed: list[Node]) -> list[Node]:
        """Of equal cuts the latest, which computes least again. A value is an edge, in to out."""
        cone = postorder(needed, lambda node: self.sources(node) or ())
        flow: nx.DiGraph[object] = nx.DiGraph([((node, "out"), "stage") for node in needed])
        flow.add_node("memory")
        for node in cone:
            price, sources = self.price(node), self.sources(node)
            flow.add_edge(
                (node, "in"), (node, "out"), **{} if price is None else {"capacity": price}
            )
            starts = ["memory"] if sources is None else [(x, "out") for x in sources]
            flow.add_edges_from((start, (node, "in")) for start in starts)
        _, (before, after) = nx.minimum_cut(flow, "memory", "stage", flow_func=nx.flow.edmonds_karp)
        return [node for node in cone if (node, "in") in before and (node, "out") in after]

    def settle(self, stage: _Stage) -> None:
        needed = self.needs(stage)
        if all(self.loaded(node) is not None for node in needed):
            return
        for node in [node for node in self.cheapest(needed) if self.loaded(node) is None]:
            if node in self.homes.gemm:
                self.homes.exports[node] = _TOO_LATE
            else:
                self.homes.cuts[node], self.homes.readers[node] = _CHEAPER, "gemms"


def pass_on_least(homes: Homes, roots: Sequence[Node], results: Collection[Node]) -> None:
    """Add to `homes` what stages store for later ones. `results` are stored in any case."""
    traffic = _Traffic(homes, roots, results)
    for stage in sorted(traffic.work):
        traffic.settle(stage)
