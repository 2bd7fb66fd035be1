"""Order kernels so that each reads what it should, writes in place included."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import networkx as nx

from fusewright.ir.dtypes import DType
from fusewright.ir.kernels import (
    Access,
    Axis,
    Buffer,
    Dot,
    Kernel,
    Load,
    MemoryOp,
    Store,
    buffers_of,
    extent_of,
)
from fusewright.ir.sizes import Shape
from fusewright.passes.fusion.gemm.segments import within_its_segment
from fusewright.passes.fusion.indices import disjoint
from fusewright.passes.fusion.memory import Memory
from fusewright.passes.fusion.statements import Statement


def _users(ops: Sequence[Sequence[MemoryOp]]) -> dict[Buffer, list[int]]:
    """For each buffer, the numbers of the sets of `ops` that touch it."""
    found: dict[Buffer, list[int]] = {}
    for number, some in enumerate(ops):
        for buffer in buffers_of(some):
            found.setdefault(buffer, []).append(number)
    return found


def unsafe_in_place(kernel: Kernel) -> Iterator[Buffer]:
    """The buffers in which the kernel overwrites an element that another thread may still read."""
    loads: dict[Buffer, list[Load]] = {}
    for load in kernel.loads:
        loads.setdefault(load.buffer, []).append(load)
    dots = kernel.find(Dot)
    operands = {load for dot in dots for load in dot.operands}
    serial = {*kernel.implicit_axes, *(axis for dot in dots for axis in dot.binds)}
    every = [axis for group in kernel.domain.values() for axis in group if axis not in serial]
    for store in kernel.stores:
        written = store.access.index
        for load in loads.get(store.buffer, ()):
            read = load.access
            own = (
                read.index == written
                and not load.indirect
                and load not in operands
                and extent_of(read.among(every)) == extent_of(every)
            )
            apart = disjoint(read.index, kernel.axes, written, kernel.axes)
            # With given pitches an index may pass its axis, so two indices can name one element.
            if store.buffer.pitches is not None or not (own or apart):
                yield store.buffer


class _Deferral:
    """Sends writes to temporaries, and collects the statements that later copy them in."""

    def __init__(self, memory: Memory, overwritten: Container[Buffer]) -> None:
        self.memory, self.overwritten = memory, overwritten
        self.copies: list[Statement] = []
        self._twins: dict[Buffer, Buffer] = {}

    def _temporary(self, destination: Buffer, dtype: DType, shape: Shape) -> Buffer:
        buffer = self.memory.temporary(dtype, shape)
        reason = f"write to {destination.name}: it replaces elements that are still needed"
        self.memory.reasons[buffer.name] = reason
        return buffer

    def _twin(self, buffer: Buffer) -> Buffer:
        """One temporary for an argument that is written all over, by any number of stores."""
        if buffer not in self._twins:
            self._twins[buffer] = twin = self._temporary(buffer, buffer.dtype, buffer.shape)
            axes = [Axis(f"i{number}", extent) for number, extent in enumerate(buffer.shape)]
            index = tuple(0 if axis.extent == 1 else axis.symbol for axis in axes)
            copy = Store(Access(buffer, index), Load(Access(twin, index)))
            self.copies.append(Statement(None, copy, tuple(a for a in axes if a.extent != 1)))
        return self._twins[buffer]

    def stores(self, kernel: Kernel, store: Store) -> list[Store]:
        """What `kernel` does in place of `store`."""
        if store.buffer in self.overwritten:
            return [replace(store, access=replace(store.access, buffer=self._twin(store.buffer)))]
        moving = store.mentions.union(*(kernel.varies[at] for at in store.positions))
        axes = tuple(a for a in kernel.axes if a.name in moving and a not in kernel.implicit_axes)
        # A scatter's positions wait in a temporary too, which needs only one for each row.
        masked = store.access.mask or store.access.columns
        stores, loads = [], []
        for value in store.operands:
            full = masked or value is store.value
            own = [axis for axis in axes if full or axis.name in kernel.varies[value]]
            index, shape = tuple(axis.symbol for axis in own), tuple(axis.extent for axis in own)
            buffer = self._temporary(store.buffer, value.dtype, shape)
            access = replace(store.access, buffer=buffer, index=index)
            stores.append(replace(store, access=access, value=value, indirect=None))
            loads.append(Load(Access(buffer, index)))
        copy = Store(store.access, store.value, indirect=store.indirect).with_operands(loads)
        self.copies.append(within_its_segment(Statement(None, copy, axes), kernel))
        return stores


def in_order(
    kernels: Sequence[Kernel], memory: Memory, overwritten: Container[Buffer]
) -> tuple[list[Kernel], list[Statement]]:
    """The kernels in an order in which they can run, and the copies that must follow them all.

    An argument is overwritten only after its readers have run. Where no order allows that, its new
    contents go to a temporary first. `overwritten` has the arguments that are written all over.
    """
    readers = _users([kernel.loads for kernel in kernels])
    writers = _users([kernel.stores for kernel in kernels])
    needs: nx.DiGraph[int] = nx.empty_graph(len(kernels), nx.DiGraph)
    for buffer in (buffer for buffer in writers if buffer.role != "argument"):
        needs.add_edges_from(itertools.product(writers[buffer], readers.get(buffer, ())))

    hazards = {buffer for kernel in kernels for buffer in unsafe_in_place(kernel)}
    for buffer in (buffer for buffer in writers if buffer.role == "argument"):
        for writer in writers[buffer]:
            others = [reader for reader in readers.get(buffer, ()) if reader != writer]
            if any(nx.has_path(needs, writer, reader) for reader in others):
                hazards.add(buffer)
            if buffer not in hazards:
                needs.add_edges_from((reader, writer) for reader in others)

    deferral, ordered = _Deferral(memory, overwritten), []
    for kernel in (kernels[number] for number in nx.lexicographical_topological_sort(needs)):
        if not hazards.isdisjoint(buffers_of(kernel.stores)):
            each = (
                deferral.stores(kernel, s) if s.buffer in hazards else [s] for s in kernel.stores
            )
            kernel = replace(kernel, stores=tuple(itertools.chain.from_iterable(each)))
        ordered.append(kernel)
    return ordered, deferral.copies
