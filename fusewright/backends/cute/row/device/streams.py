"""The loads and stores of a row kernel's body."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fusewright.backends.cute.conventions import POSITION
from fusewright.backends.cute.device.bits import decode, per_word
from fusewright.backends.cute.device.control import Value, both
from fusewright.backends.cute.device.memory import Memory, load_words, prefetch, store_run
from fusewright.backends.cute.row.device.columns import Chunk, Column, Function


@dataclass(eq=False)
class Stream:
    """One load or store of the body."""

    memory: Memory
    access: int = 0
    """The bytes of each vector, or 0 to move single elements."""
    across: bool = False
    """True if its vectors run across the rows, and not along the columns."""
    by_row: bool = True
    """False if all the rows of one thread have the same elements."""
    inside: Function = lambda at: True
    staged: Callable[[Column, int], Value] | None = None
    """If it is read from shared memory: the address of a numbered vector from that column on."""

    def per_access(self, chunk: Chunk) -> int:
        """A peeled column has no neighbours to share a vector with."""
        neighbours = len(chunk.points) if self.across else len(chunk)
        return self.access // self.memory.dtype.size if self.access and neighbours > 1 else 1

    def accesses(self, chunk: Chunk) -> int:
        """The vectors that hold a chunk's columns in one row, or else its rows in one column."""
        moved = (count for axis, count in chunk.reach.items() if axis in self.memory.strides)
        return (len(chunk.points) if self.across else math.prod(moved)) // self.per_access(chunk)

    def address(self, at: Column, position: Value = None) -> Value:
        point = {axis: at[axis] for axis in self.memory.strides if axis != POSITION}
        return self.memory.at({**point, POSITION: position}).address

    def _element(self, at: Column) -> int:
        """The number of a column's element among those of its chunk's row."""
        element = 0
        for axis, count in at.chunk.reach.items():
            element = element * count + at.steps[axis] if axis in self.memory.strides else element
        return element

    def _run(self, at: Column, position: Value) -> tuple[list[list[Value]], int]:
        """The words of the vectors that were loaded together with `at`, and its place in them."""
        chunk, count, row = at.chunk, self.per_access(at.chunk), at.row if self.by_row else 0
        element = self._element(at) if position is None else at.offset
        if count == 1:
            first, key, place = at, (row, element), 0
        elif self.across:
            first, key, place = Column(chunk, 0, at.offset), (0, element), at.row
        else:
            first, key, place = Column(chunk, at.row), (row, 0), self._element(at)
        if (self, key) not in chunk.memo:
            numbers = range(self.accesses(chunk) if count > 1 else 1)
            chunk.memo[self, key] = [self._vector(first, position, n, count) for n in numbers]
        return chunk.memo[self, key], place

    def _vector(self, first: Column, position: Value, number: int, count: int) -> list[Value]:
        if self.staged and first.chunk.turn is not None:
            return load_words("shared", self.staged(first, number), self.memory.dtype, count)
        address = self.address(first, position) + number * self.access
        return load_words("global", address, self.memory.dtype, count, self.inside(first))

    def fetch(self, chunk: Chunk) -> None:
        """Issue the loads of a chunk."""
        for row in range(len(chunk.points)):
            for at in chunk.columns(row):
                self._run(at, None)

    def prefetch(self, chunks: Sequence[Chunk]) -> None:
        """One address of each chunk is enough, since neighbouring chunks share its sectors."""
        along = any(axis in self.memory.strides for axis in chunks[0].reach)
        for chunk in chunks if along else chunks[:1]:
            prefetch(self.address(Column(chunk)), self.inside(Column(chunk)))

    def load(self, at: Column, position: Value = None) -> Value:
        vectors, place = self._run(at, position)
        vector, element = divmod(place, self.per_access(at.chunk))
        word, within = divmod(element, per_word(self.memory.dtype))
        return decode(vectors[vector][word], self.memory.dtype, within)

    def store(self, at: Column, values: Sequence[Value], position: Value, only_if: Value) -> None:
        only_if = both(both(only_if, self.inside(at)), position is None or position >= 0)
        store_run("global", self.address(at, position), self.memory.dtype, values, only_if)


@dataclass(frozen=True)
class Writer:
    """One row's part of a store, with a value for each `every` columns."""

    stream: Stream
    every: int
    value: Function
    position: Function | None = None

    @staticmethod
    def prepare(
        rows: Sequence[Writer], chunk: Chunk, allowed: Sequence[Value]
    ) -> Iterator[Callable[[], None]]:
        """Compute a chunk's values now, and give what stores them."""
        stream, every = rows[0].stream, rows[0].every
        runs: Sequence[Sequence[Column]] = [chunk.columns(row, every) for row in range(len(rows))]
        if stream.across:
            runs = list(zip(*runs, strict=True))
        count = stream.per_access(chunk)
        for columns in (run[at : at + count] for run in runs for at in range(0, len(run), count)):
            first, locate = columns[0], rows[columns[0].row].position
            values = [rows[at.row].value(at) for at in columns]
            wanted = both(allowed[first.row], chunk.leads(every))
            yield functools.partial(stream.store, first, values, locate and locate(first), wanted)
