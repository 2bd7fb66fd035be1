"""The ways in which a warpgroup brings queries, keys or values to shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32

from fusewright.backends.cute.attention.device.problem import Computed, Operand, Stored
from fusewright.backends.cute.attention.schedule import ELEMENT_BYTES, padded
from fusewright.backends.cute.conventions import ALIGNMENT, POSITION
from fusewright.backends.cute.device.bits import decode, encode, per_word
from fusewright.backends.cute.device.control import (
    WARP,
    WARPGROUP,
    Value,
    both,
    imax,
    imin,
    loop,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import Group, Point, copy_async, prefetch, store_words
from fusewright.backends.cute.gemm.device.prologue import Line, Place, Source
from fusewright.backends.cute.gemm.device.tma import WIDEST_SWIZZLE, TensorMap, swizzled
from fusewright.ir.dtypes import DType

_WARPS = WARPGROUP // WARP
_CHUNK = ALIGNMENT // ELEMENT_BYTES
_THREADS_ON_A_LINE = 4
_RUNS_IN_FLIGHT = 4
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Lines:
    """The queries or keys of one stage, from `start` on. Only those that are `wanted` are read."""

    batch: Point
    group: Group
    start: Value
    wanted: tuple[Value, Value]
    """The first and the end."""

    def place(self, number: Value) -> Place:
        at, (first, end) = self.start + number, self.wanted
        inside = (first <= at) & (at < end)
        return Place(Line({**self.batch, **self.group.point(at)}), inside=inside)


class Copy:
    """A stage holds `count` lines, as panels that are each one swizzle wide."""

    operand: Operand
    tensor_map: TensorMap | None = None

    def __init__(self, operand: Operand, count: int, dtype: DType) -> None:
        """`dtype` is that of the elements in shared memory."""
        self.operand, self.count, self.features = operand, count, operand.features.size
        self.dtype, line_bytes = dtype, padded(self.features) * dtype.size
        self.width = math.gcd(WIDEST_SWIZZLE, line_bytes)
        self.panels, self.length = line_bytes // self.width, count * line_bytes

    def offset(self, line: Value, feature: Value, skipped: int = 0) -> Value:
        """Of an element in the stage. `feature` counts from `skipped`, and stays in its panel."""
        panel, byte = divmod(skipped * self.dtype.size, self.width)
        within = swizzled(line, byte + feature * self.dtype.size, self.width)
        return within + panel * self.count * self.width

    def is_kept(self, line: Place) -> Value:
        return both(line.inside, self.operand.guard(line) if self.operand.guard else True)

    def load(self, address: Value, lines: Lines, thread: Value) -> None:
        """Every thread calls this. Whatever is not wanted becomes zeros."""
        raise NotImplementedError

    def prefetch(self, lines: Lines, thread: Value) -> None:
        """Bring those lines to the L2, if `load` would wait for them."""


class StoredCopy(Copy):
    """Each lane finds one line. Then the warp copies a few lines at a time, side by side."""

    operand: Stored

    def use_tma(self, batch: Group, group: Group) -> None:
        each = [Group(**{axis: extent}) for axis, extent in batch.extents.items()]
        memory, features = self.operand.memory, self.operand.features
        self.tensor_map = TensorMap(memory, features, group, each, self.width, self.count)

    def request(self, address: Value, lines: Lines, barrier: cute.Pointer) -> None:
        """Load every line by TMA. One thread calls this."""
        assert self.tensor_map is not None
        batch = [
            lines.batch[axis] for group in self.tensor_map.groups[2:] for axis in group.extents
        ]
        for panel in range(self.panels):
            box = panel * self.width // ELEMENT_BYTES, lines.start, *batch
            self.tensor_map.load(address + panel * self.count * self.width, box, barrier)

    def load(self, address: Value, lines: Lines, thread: Value) -> None:
        operand, (warp, lane) = self.operand, udivmod(thread, WARP)
        share, at_once = self.count // _WARPS, WARP * ALIGNMENT // self.width
        line, byte = udivmod(lane * ALIGNMENT, self.width)
        for done in range(0, share, WARP):
            top = warp * share + done
            place = lines.place(top + lane)
            position = operand.position and operand.position(place)
            own = operand.memory.at({**place.line.point, POSITION: position}).address
            kept = Int32(cute.arch.vote_ballot_sync(self.is_kept(place))) >> line
            for skip in range(0, min(WARP, share - done), at_once):
                source = cute.arch.shuffle_sync(own, line + skip) + byte
                target = address + swizzled(top + line + skip, byte, self.width)
                self._copy_chunks(target, source, (kept >> skip & 1) * ALIGNMENT, byte)

    def _copy_chunks(self, target: Value, source: Value, present: Value, byte: Value) -> None:
        """The chunk that starts at that byte of each panel."""
        for start in range(0, self.panels * self.width, self.width):
            left = self.features * self.dtype.size - start
            length = present if left >= self.width else imin(present, imax(left - byte, 0))
            copy_async(target + start * self.count, source + start, ALIGNMENT, length)


@dataclass(eq=False, kw_only=True)
class _InRun(Place):
    """An element of a run. Each of the operand's `vectors` is loaded once for the whole run."""

    operand: Computed
    start: Place

    def vector(self, source: Source) -> list[Value]:
        return self.start.words(source, self.operand.run // source.every)

    def load(self, source: Source) -> Value:
        if source not in self.operand.vectors:
            return super().load(source)
        dtype = source.memories[0].dtype
        word, within = divmod((self.offset - self.start.offset) // source.every, per_word(dtype))
        return decode(self.vector(source)[word], dtype, within)


class ComputedCopy(Copy):
    """A few neighbouring threads share each line, and take its runs in turn."""

    operand: Computed

    def _runs(self, line: Place, first: Value) -> Iterator[tuple[Value, list[_InRun]]]:
        """The first feature and the elements of each of a thread's runs. `first` starts one."""
        operand, kept = self.operand, self.is_kept(line)
        apart = _THREADS_ON_A_LINE * operand.run
        for skip in range(0, padded(self.features), apart):
            places = []
            for offset in range(skip, skip + operand.run):
                is_whole = offset + apart - operand.run < self.features
                inside = both(kept, is_whole or first + offset < self.features)
                point = operand.features.point(first + offset)
                places.append((line.line, point, inside, offset, line.memo))
            start = Place(*places[0])
            yield first + skip, [_InRun(*x, operand=operand, start=start) for x in places]

    def _words(self, run: Sequence[_InRun]) -> list[Value]:
        operand, values = self.operand, [Float32(self.operand.value(at)) for at in run]
        if operand.only_widens:
            return encode(values, operand.dtype)
        if self.features % operand.run == 0:
            return [select(run[0].inside, word, 0) for word in encode(values, operand.dtype)]
        kept = [select(at.inside, value, 0) for at, value in zip(run, values, strict=True)]
        return encode(kept, operand.dtype)

    def _store(self, address: Value, line: Value, feature: Value, run: Sequence[_InRun]) -> None:
        operand, words = self.operand, self._words(run)
        exists = padded(self.features) % (_THREADS_ON_A_LINE * operand.run) == 0
        for skip in range(0, operand.run, _CHUNK):
            panel, byte = udivmod((feature + skip) * ELEMENT_BYTES, self.width)
            target = address + panel * (self.count * self.width) + swizzled(line, byte, self.width)
            chunk = words[skip // 2 : (skip + _CHUNK) // 2]
            store_words(
                "shared", target, operand.dtype, _CHUNK, chunk, exists or panel < self.panels
            )

    def load(self, address: Value, lines: Lines, thread: Value) -> None:
        """A batch of runs is requested whole before any of it is awaited."""
        operand, (top, column) = self.operand, udivmod(thread, _THREADS_ON_A_LINE)
        at_once = WARPGROUP // _THREADS_ON_A_LINE
        few_runs = 2 * self.features <= _RUNS_IN_FLIGHT * _THREADS_ON_A_LINE * operand.run
        rounds = 2 if few_runs and operand.vectors and self.count % (2 * at_once) == 0 else 1
        for done in loop(0, self.count, rounds * at_once):
            runs = [
                (line, *run)
                for line in (top + done + n * at_once for n in range(rounds))
                for run in self._runs(lines.place(line), column * operand.run)
            ]
            for at in range(0, len(runs), _RUNS_IN_FLIGHT):
                batch = runs[at : at + _RUNS_IN_FLIGHT]
                for (*_, run), source in itertools.product(batch, operand.vectors):
                    run[0].vector(source)
                for each in batch:
                    self._store(address, *each)

    def prefetch(self, lines: Lines, thread: Value) -> None:
        place, features = lines.place(thread), self.operand.features
        with when((thread < self.count) & place.inside):
            place = Place(place.line)
            for source in self.operand.vectors:
                position = source.position and source.position(place)
                line = place.line.view(source).at({POSITION: position})
                each = _SECTOR_BYTES // line.dtype.size * source.every
                for feature in range(0, self.features, each):
                    prefetch(line.at(features.point(feature)).address)


def copy_of(operand: Operand, count: int) -> Copy:
    if isinstance(operand, Stored):
        return StoredCopy(operand, count, operand.memory.dtype)
    return ComputedCopy(operand, count, operand.dtype)
