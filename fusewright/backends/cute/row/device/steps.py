"""The steps of a generated body that need the skeleton: reductions and stores.

A body is written for one row, as a generator that yields these steps and is sent their results.
A thread with several rows runs a generator for each in lockstep, so that one loop serves them all.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cutlass.cute as cute
from cutlass import Int64

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import Value, Variable, both, loop, select
from fusewright.backends.cute.device.memory import Group
from fusewright.backends.cute.row.device.columns import Chunk, Column, Function
from fusewright.backends.cute.row.device.streams import Stream, Writer
from fusewright.backends.cute.row.device.tile import Tile
from fusewright.backends.row_schedule import OWN_LOOP_UNROLL
from fusewright.ir.dtypes import DType

Body: TypeAlias = Callable[[Column], Generator[Any, Value, None]]


def run_in_lockstep(body: Body, tile: Tile) -> None:
    """Each kind of step has a `run`, which takes that step of every row."""
    rows = [body(Column(tile.here, row)) for row in range(len(tile.exist))]
    results: Sequence[Value] = ()
    while True:
        steps = []
        for row, result in itertools.zip_longest(rows, results):
            try:
                steps.append(row.send(result))
            except StopIteration:
                continue
        if not steps:
            return
        results = steps[0].run(steps, tile) or ()


def _fetched(tile: Tile, reads: Sequence[Stream]) -> Iterator[list[Chunk]]:
    """One pass over the row. Each batch's loads come first, so that all are in flight at once."""
    for batch in tile.batches():
        for chunk, stream in itertools.product(batch, reads):
            stream.fetch(chunk)
        yield batch


@dataclass(frozen=True)
class Reduce:
    """Reduce the row, with one term for each `every` columns."""

    reads: Sequence[Stream]
    kind: str
    dtype: DType
    term: Function
    every: int = 1

    def _of_chunk(self, row: int, chunk: Chunk) -> Value:
        # In sequence, so that a sum of products is one FMA a column.
        terms = map(self.term, chunk.columns(row, self.every))
        reduced = functools.reduce(functools.partial(ops.combine, self.kind), terms)
        counts = chunk.leads(self.every)
        nothing = ops.identity(self.kind, self.dtype)
        return reduced if counts is True else select(counts, reduced, nothing)

    def run(self, rows: Sequence[Reduce], tile: Tile) -> Sequence[Value]:
        kind, dtype = self.kind, self.dtype
        totals = [Variable(ops.identity(kind, dtype)) for _ in rows]
        for batch in _fetched(tile, self.reads):
            for number, (row, total) in enumerate(zip(rows, totals, strict=True)):
                terms = (row._of_chunk(number, chunk) for chunk in batch)
                total.set(ops.combine(kind, total.get(), ops.reduce(kind, terms)))
        return tile.group.reduce(kind, dtype, [x.get() for x in totals], whole_cluster=True)


@dataclass(frozen=True)
class ReduceOver:
    """Reduce over axes that are not the columns, such as a GEMM's partials."""

    over: Group
    kind: str
    dtype: DType
    term: Function

    def run(self, rows: Sequence[ReduceOver], tile: Tile) -> Sequence[Value]:
        kind, dtype = self.kind, self.dtype
        group = tile.group.whole_cta() if tile.number is None else tile.group
        threads = group.schedule.threads_per_row
        totals = [Variable(ops.identity(kind, dtype)) for _ in rows]
        for at in loop(group.member, Int64(self.over.size), threads, unroll=OWN_LOOP_UNROLL):
            chunk = Chunk(tile.at(self.over.point(at)))
            for number, (row, total) in enumerate(zip(rows, totals, strict=True)):
                total.set(ops.combine(kind, total.get(), row.term(Column(chunk, number))))
        return group.reduce(kind, dtype, [x.get() for x in totals], whole_cluster=False)


class Write:
    """The last pass. Each of `writers` is a `Writer`, or the `Adder` of a column reduction.

    Each chunk is stored as soon as it is computed, to free registers. But no load can move up past
    a store, so a pass with gathers, which has no `reads`, computes its whole batch first.
    """

    def __init__(self, reads: Sequence[Stream], *writers: Any) -> None:
        self.reads, self.writers = reads, writers

    def run(self, rows: Sequence[Write], tile: Tile) -> None:
        stores = list(zip(*(row.writers for row in rows), strict=True))
        for batch in _fetched(tile, self.reads):
            for chunks in [[chunk] for chunk in batch] if self.reads else [batch]:
                each = itertools.product(chunks, stores)
                for store in [x for at, by in each for x in by[0].prepare(by, at, tile.exist)]:
                    store()


@dataclass(frozen=True)
class Store:
    """Store one value for the whole row."""

    writer: Any
    """A `Writer`, or the `Adder` of a column reduction."""

    def run(self, rows: Sequence[Store], tile: Tile) -> None:
        first = (tile.group.member == 0) & (tile.group.part == 0)
        allowed = [both(exists, first) for exists in tile.exist]
        for store in self.writer.prepare([row.writer for row in rows], tile.here, allowed):
            store()


@dataclass(frozen=True)
class Fill:
    """A small store over axes of its own, shared by all threads of the launch."""

    over: Group
    writer: Writer

    def run(self, rows: Sequence[Fill], tile: Tile) -> None:
        threads = Int64(tile.work.threads)
        first = threads * cute.arch.block_idx()[0] + tile.group.thread
        for flat in loop(first, Int64(self.over.size), threads * cute.arch.grid_dim()[0]):
            for store in Writer.prepare([self.writer], Chunk([self.over.point(flat)]), [True]):
                store()
