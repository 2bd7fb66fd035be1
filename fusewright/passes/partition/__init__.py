"""Graph to Program: decide what becomes one kernel.

It starts from fusing everything. Whatever cannot fuse raises a `Cut` that names a value and the
reason, and the attempt repeats with that value in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import networkx as nx

from fusewright.ir import sizes
from fusewright.ir.graph import Graph, Node, merges_axes
from fusewright.ir.program import Program
from fusewright.passes.context import Context
from fusewright.passes.partition.gemm import gemm_kernels
from fusewright.passes.partition.homes import Cut, Homes, Readers, find_homes
from fusewright.passes.partition.order import Clobbered, dependencies, in_order
from fusewright.passes.partition.pieces import Piece, Root, pieces_of
from fusewright.passes.partition.rows import is_fill, row_kernels
from fusewright.passes.partition.traffic import pass_on_least
from fusewright.passes.partition.untyped import (
    Buffer,
    Kernel,
    access_of,
    argument_buffer,
    typed,
)

_Item = TypeVar("_Item")
_Made = TypeVar("_Made")


def result_buffers(graph: Graph) -> list[Buffer]:
    return [
        Buffer(f"out.{number}", node.dtype, node.shape, "result", pitches=node.attrs.get("strides"))
        for number, node in enumerate(graph.results)
    ]


def _input_under(place: Node) -> Node:
    while place.operands:
        place = place.operand
    return place


def _with_fills_moved(waves: Iterable[list[Piece]]) -> list[list[Piece]]:
    """A fill needs nothing, so it can wait for the last kernel that writes its buffer."""
    numbered = [(n, p, access_of(p.store).buffer) for n, wave in enumerate(waves) for p in wave]
    last = {buffer: number for number, _, buffer in numbered}
    moved: dict[int, list[Piece]] = {}
    for number, piece, buffer in numbered:
        moved.setdefault(last[buffer] if is_fill(piece) else number, []).append(piece)
    return [moved[number] for number in sorted(moved)]


def _each(step: Callable[[_Item], list[_Made]], items: Iterable[_Item]) -> list[_Made]:
    """All items have their turn before any cut is raised, so a deep graph needs few attempts."""
    made: list[_Made] = []
    cuts: list[Cut] = []
    for item in items:
        try:
            made += step(item)
        except Cut as cut:
            cuts.append(cut)
    if cuts:
        raise ExceptionGroup("these cannot fuse", cuts)
    return made


class _Partitioner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        self.context = context
        self.arguments = {node: argument_buffer(node) for node in graph.inputs}
        self.results = result_buffers(graph)
        self.writes = list(graph.writes)
        self.cuts: dict[Node, str] = {}
        self.readers: dict[Node, Readers] = {}
        self.deferred: set[Node] = set()

    def storage(self, homes: Homes) -> dict[Node, Buffer]:
        """A buffer for each value that links kernels. A result serves as its own."""
        results = dict(zip(self.graph.results, self.results, strict=True))
        stored = {}
        for number, node in enumerate({**homes.cuts, **homes.exports}):
            flat = merges_axes(node)
            shape = (sizes.product(node.shape),) if flat else node.shape
            own = node in results and not flat and node.op != "reduce"
            stored[node] = (
                results[node] if own else Buffer(f"tmp.{number}", node.dtype, shape, "temporary")
            )
        return stored

    def root(
        self, value: Node, place: Buffer | Node, homes: Homes, stored: dict[Node, Buffer]
    ) -> Root:
        makes_it = stored.get(value) == place
        gemm = homes.gemm.get(value) if makes_it else homes.visible(value)

        def memory(node: Node) -> Buffer | None:
            if node not in stored:
                return self.arguments.get(node)
            own = makes_it if node is value else homes.made_alongside(node, value)
            return (
                None if own or (gemm is not None and homes.visible(node) == gemm) else stored[node]
            )

        return Root(value, place, gemm, memory, homes.heads)

    def kernels(self, pieces: list[Piece]) -> list[Kernel]:
        epilogues: dict[int | None, list[Piece]] = {}
        for piece in pieces:
            if piece.products:
                epilogues.setdefault(piece.root.gemm, []).append(piece)

        def declines(kernel: Kernel) -> str | None:
            return self.context.declines(typed(kernel))

        gemms = _each(lambda group: gemm_kernels(group, declines), epilogues.values())

        late = [
            p for p in pieces if p.root.value in self.deferred and isinstance(p.root.place, Node)
        ]
        rest = [piece for piece in pieces if not piece.products and piece not in late]
        needs = dependencies([[piece.store] for piece in rest] + [gemm.stores for gemm in gemms])
        waves = _with_fills_moved(
            [rest[number] for number in sorted(wave) if number < len(rest)]
            for wave in nx.topological_generations(needs)
        )
        return in_order(gemms + _each(row_kernels, (*waves, late)))

    def attempt(self) -> Program:
        outputs: list[tuple[Node, Buffer | Node]] = [
            *zip(self.graph.results, self.results, strict=True),
            *((v, p) for p, v in self.writes),
        ]
        values = [value for value, _ in outputs]
        homes = find_homes(values, self.cuts, self.readers)
        pass_on_least(homes, values, set(self.graph.results))
        stored = self.storage(homes)
        jobs = dict.fromkeys([*outputs, *stored.items()])
        roots = [self.root(value, place, homes, stored) for value, place in jobs]
        kernels = self.kernels(_each(pieces_of, roots))
        reasons = {
            stored[node].name: f"{node.op}{f' at {node.origin}' if node.origin else ''}: {reason}"
            for node, reason in {**homes.exports, **homes.cuts}.items()
        }
        arguments, results = tuple(self.arguments.values()), tuple(self.results)
        return Program(
            self.graph.name,
            arguments,
            results,
            tuple(map(typed, kernels)),
            self.graph.guards,
            reasons,
        )

    def defer_writes(self, buffer: Buffer) -> None:
        """Compute what goes into `buffer` on the side, and copy it in last."""
        for number, (place, value) in enumerate(self.writes):
            if self.arguments[_input_under(place)] == buffer:
                assert value not in self.deferred
                needed = value.operands if value.op == "scatter" else (value,)
                aside = tuple(Node("reshape", (x,), x.dtype, x.shape, {}, x.origin) for x in needed)
                late = replace(value, operands=aside) if value.op == "scatter" else aside[0]
                self.writes[number] = place, late
                self.deferred.add(late)
                reason = f"it replaces elements of {buffer.name} that are still needed"
                self.cuts.update(dict.fromkeys(aside, reason))

    def cut(self, cuts: list[Cut]) -> None:
        """A value that is cut a second time is one that its users could not make themselves."""
        before = dict(self.cuts), dict(self.readers)
        for cut in cuts:
            for node in cut.nodes:
                self.cuts[node] = cut.reason
                again = before[1].get(node, "all") != "none" and node in before[0]
                self.readers[node] = "all" if again else cut.readers
        assert (self.cuts, self.readers) != before, f"no progress: {cuts[0].reason}"

    def run(self) -> Program:
        while True:
            try:
                return self.attempt()
            except ExceptionGroup as group:
                self.cut([cut for cut in group.exceptions if isinstance(cut, Cut)])
            except Clobbered as clobbered:
                self.defer_writes(clobbered.buffer)


def partition(graph: Graph, context: Context) -> Program:
    return _Partitioner(graph, context).run()
