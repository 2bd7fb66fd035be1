"""Order kernels so that each reads what it should, in-place writes included."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import networkx as nx

from fusewright.ir.graph import Node, reachable
from fusewright.passes.partition.ranges import disjoint
from fusewright.passes.partition.untyped import Buffer, Kernel, access_of, buffers_of, extent_of


class Clobbered(Exception):
    """Writing `buffer` where its value is computed would destroy elements that are still needed."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(buffer.name)
        self.buffer = buffer


def dependencies(bodies: Sequence[Sequence[Node]]) -> nx.DiGraph[int]:
    """An edge from each set of stores to those that read what it made."""
    writers: dict[Buffer, list[int]] = {}
    for number, stores in enumerate(bodies):
        for buffer in buffers_of(stores):
            if buffer.role != "argument":
                writers.setdefault(buffer, []).append(number)
    needs: nx.DiGraph[int] = nx.DiGraph()
    needs.add_nodes_from(range(len(bodies)))
    for number, stores in enumerate(bodies):
        for buffer in buffers_of(node for node in reachable(stores) if node.op == "load"):
            needs.add_edges_from((writer, number) for writer in writers.get(buffer, ()))
    return needs


def _safe_in_place(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether each element that the kernel overwrites is only read by the thread that does so."""
    loads = [node for node in kernel.find("load") if access_of(node).buffer == buffer]
    stores = [access_of(node) for node in kernel.stores if access_of(node).buffer == buffer]
    if buffer.pitches is not None:
        # An index may pass the end of its axis, so different indices can name one element.
        return not loads
    every = (*(() if kernel.offsets else kernel.batch), *kernel.rows, *kernel.cols)
    return all(
        disjoint(read.index, kernel.axes, written.index, kernel.axes)
        or (
            read.index == written.index
            and not node.operands
            and node not in kernel.mainloop_loads
            and extent_of(read.among(every)) == extent_of(every)
        )
        for node, written in itertools.product(loads, stores)
        for read in [access_of(node)]
    )


def in_order(kernels: Sequence[Kernel]) -> list[Kernel]:
    needs = dependencies([kernel.stores for kernel in kernels])
    reads = [buffers_of(kernel.find("load")) for kernel in kernels]
    for writer, kernel in enumerate(kernels):
        for buffer in buffers_of(kernel.stores):
            if buffer.role != "argument":
                continue
            readers = [i for i, read in enumerate(reads) if buffer in read and i != writer]
            too_late = any(nx.has_path(needs, writer, reader) for reader in readers)
            if too_late or not _safe_in_place(kernel, buffer):
                raise Clobbered(buffer)
            needs.add_edges_from((reader, writer) for reader in readers)
    return [kernels[number] for number in nx.lexicographical_topological_sort(needs)]
