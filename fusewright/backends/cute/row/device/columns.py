"""What a row kernel's body computes with: columns, in chunks, and the memory that they touch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cutlass import Int64

from fusewright.backends.cute.conventions import POSITION
from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.bits import decode, per_word
from fusewright.backends.cute.device.control import Value, both, select, udivmod
from fusewright.backends.cute.device.memory import Memory, Point, copy_async, load_words, store_run
from fusewright.ir.dtypes import DType

Function: TypeAlias = Callable[["Column"], Value]


@dataclass
class Chunk:
    """Neighbouring columns of one thread. It remembers what was loaded and computed for them."""

    point: Point
    """The coordinates of the chunk's first column."""
    reach: Mapping[str, int] = field(default_factory=dict)
    """How far the chunk extends along each axis, outermost first."""
    number: Value = 0
    exists: Value = True
    """A chunk past the row's end repeats the last one. It must not be counted or stored."""
    slot: Value = None
    """The chunk's place among the CTA's chunks in shared memory."""
    memo: dict[object, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return math.prod(self.reach.values())

    def columns(self, every: int = 1) -> list[Column]:
        return [Column(self, offset) for offset in range(0, len(self), every)]

    def leads(self, every: int) -> Value:
        """Whether it exists, and is the first of the chunks that share each `every` columns."""
        first = every <= len(self) or udivmod(self.number, every // len(self))[1] == 0
        return both(self.exists, first)


class Column:
    def __init__(self, chunk: Chunk, offset: int = 0) -> None:
        self.chunk, self.offset, self.memo = chunk, offset, chunk.memo
        self.steps: dict[str, int] = {}
        for axis, count in reversed(list(chunk.reach.items())):
            offset, self.steps[axis] = divmod(offset, count)

    def __getitem__(self, axis: str) -> Value:
        at = self.chunk.point[axis] + self.steps.get(axis, 0)
        return at if isinstance(at, int) else Int64(at)

    def part(self, part: int, step: int) -> Column:
        """The column that is `part` of this one's pair, whose parts are `step` columns apart."""
        return Column(self.chunk, self.offset + (part - self.offset // step % 2) * step)

    def reduce_block(
        self, size: int, kind: str, dtype: DType, term: Function, every: int = 1
    ) -> Value:
        """Reduce this column's block of `size`: within the thread, and then across lanes."""
        length, start = len(self.chunk), self.offset // size * size
        own = (Column(self.chunk, at) for at in range(start, min(start + size, length), every))
        value = ops.reduce(kind, map(term, own))
        return ops.reduce_lanes(kind, value, max(1, every // length), size // length)


def pair(even: Function, odd: Function) -> Function:
    return lambda at: (odd if at.offset % 2 else even)(at)


@dataclass(frozen=True)
class Writer:
    stream: Stream
    every: int
    value: Function
    position: Function | None

    def prepare(self, chunk: Chunk, allowed: Value) -> Callable[[], None]:
        """Compute a chunk's values now, and return what stores them."""
        columns, stream = chunk.columns(self.every), self.stream
        values, count = list(map(self.value, columns)), stream.per_access
        starts = columns[::count]
        positions = [self.position(at) if self.position else None for at in starts]

        def store() -> None:
            wanted = both(allowed, chunk.leads(self.every))
            for number, (at, position) in enumerate(zip(starts, positions, strict=True)):
                stream.store(at, values[number * count : (number + 1) * count], position, wanted)

        return store


class Stream:
    """One load or store of the body. With `access`, it moves vectors of that many bytes."""

    def __init__(self, memory: Memory, access: int = 0, inside: Function | None = None) -> None:
        self.memory, self.dtype, self.access, self.inside = memory, memory.dtype, access, inside
        self.per_access = max(1, access // memory.dtype.size)
        self.staged: Callable[[Chunk, int], Value] | None = None
        """For a stream that is held in shared memory, the address of each access of a chunk."""

    def accesses(self, chunk: Chunk) -> int:
        moved = (count for axis, count in chunk.reach.items() if axis in self.memory.strides)
        return math.prod(moved) // self.per_access

    def _address(self, at: Column, position: Value) -> Value:
        point = {axis: at[axis] for axis in self.memory.strides if axis != POSITION}
        return self.memory.at({**point, POSITION: position}).address

    def _source(self, at: Column, position: Value = None) -> Value:
        """Where it is masked, a load reads the first elements, to save a predicate."""
        address = self._address(at, position)
        return select(self.inside(at), address, self.memory.address) if self.inside else address

    def fetch(self, chunk: Chunk, position: Value = None) -> list[list[Value]]:
        """The words of each vector of a chunk."""
        if self not in chunk.memo:
            numbers, staged = range(self.accesses(chunk)), self.staged
            if staged:
                places = [("shared", staged(chunk, number)) for number in numbers]
            else:
                first = self._source(Column(chunk), position)
                places = [("global", first + number * self.access) for number in numbers]
            chunk.memo[self] = [load_words(*at, self.dtype, self.per_access) for at in places]
        words: list[list[Value]] = chunk.memo[self]
        return words

    def stage(self, chunk: Chunk) -> None:
        assert self.staged is not None
        first = self._source(Column(chunk))
        for number in range(self.accesses(chunk)):
            copy_async(self.staged(chunk, number), first + number * self.access, self.access)

    def load(self, at: Column, position: Value = None) -> Value:
        element = 0
        for axis, count in at.chunk.reach.items():
            element = element * count + at.steps[axis] if axis in self.memory.strides else element
        if self.access:
            access, element = divmod(element, self.per_access)
            word, within = divmod(element, per_word(self.dtype))
            return decode(self.fetch(at.chunk, position)[access][word], self.dtype, within)
        key = self, element if position is None else at.offset
        if key not in at.chunk.memo:
            (at.chunk.memo[key],) = load_words("global", self._source(at, position), self.dtype)
        return decode(at.chunk.memo[key], self.dtype)

    def store(self, at: Column, values: Sequence[Value], position: Value, only_if: Value) -> None:
        only_if = both(only_if, self.inside(at) if self.inside else True)
        only_if = both(only_if, True if position is None else position >= 0)
        store_run("global", self._address(at, position), self.dtype, values, only_if)

    def writer(self, every: int, value: Function, position: Function | None = None) -> Writer:
        """A store of one value for each `every` columns."""
        return Writer(self, every, value, position)
