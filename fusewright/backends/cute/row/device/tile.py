"""The rows that one thread works on, and its chunks of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from cutlass import Int32, Int64

from fusewright.backends.cute.conventions import CTA
from fusewright.backends.cute.device.control import Value, both, imin, loop, select, udivmod, when
from fusewright.backends.cute.device.memory import Point
from fusewright.backends.cute.row.device.columns import Chunk, Column
from fusewright.backends.cute.row.device.thread_group import ThreadGroup
from fusewright.backends.cute.row.device.work import Work


def _rows_of(work: Work, group: ThreadGroup, number: Value) -> Iterator[tuple[Point, Value]]:
    """The coordinates of each row, and whether it exists. Rows past the last one repeat it."""
    schedule, starts = work.schedule, work.row_starts
    number, exists = Int64(number) * schedule.rows_per_cta + group.row, True
    if schedule.rows_per_cta > 1:
        number, exists = imin(number, starts.size - 1), number < starts.size
    start = starts.point(number)
    if schedule.row_chunk == 1:
        yield start, exists
        return
    *_, (axis, extent) = work.rows.extents.items()
    step = starts.extents[axis]
    for row in range(schedule.row_chunk):
        if work.adjacent_rows and isinstance(extent, int) and extent % schedule.row_chunk == 0:
            yield {**start, axis: start[axis] * schedule.row_chunk + row}, exists
        elif work.adjacent_rows:
            # The last thread moves back, so that its rows stay at fixed distances in memory.
            own = start[axis] * schedule.row_chunk
            at = imin(own, extent - schedule.row_chunk) + row
            yield {**start, axis: at}, both(exists, at >= own)
        elif row == 0 or (isinstance(step, int) and (row + 1) * step <= extent):
            yield {**start, axis: start[axis] + row * step}, exists
        else:
            at = start[axis] + row * step
            yield {**start, axis: imin(at, extent - 1)}, both(exists, at < extent)


class Tile:
    """A thread's part of the numbered tile of rows. With None, it is on no row in particular."""

    def __init__(self, work: Work, group: ThreadGroup, number: Value = None) -> None:
        self.work, self.group, self.number = work, group, number
        rows: list[tuple[Point, Value]] = [({CTA: group.cta}, (group.cta == 0) & (group.row == 0))]
        if number is not None:
            rows = list(_rows_of(work, group, number))
        self.here = Chunk([point for point, _ in rows])
        self.exist = [exists for _, exists in rows]
        small = isinstance(work.chunks, int) and work.chunks < 2**30
        self.index = Int32 if small else Int64
        self.head = self._head() if work.schedule.peel and number is not None else None
        held = self.head is not None and work.schedule.hold != "global"
        self.peeled = self._peeled() if held else []
        """The ends of a row that is held from pass to pass."""

    def at(self, columns: Point) -> list[Point]:
        return [{**point, **columns} for point in self.here.points]

    def _head(self) -> Value:
        """The columns before the first aligned vector of a peeled row."""
        stream, (axis,) = self.work.aligned_to, self.work.cols.extents
        assert stream is not None
        address = Int32(stream.address(Column(Chunk(self.at({axis: 0})))))
        return udivmod(-address & (stream.access - 1), stream.memory.dtype.size)[0]

    def _chunk(self, first: Value, skip: int, turn: Value, certain: bool) -> Chunk:
        work, number = self.work, first + skip
        if not certain:
            start = work.starts.point(imin(number, work.chunks - 1))
        elif len(work.starts.extents) == 1:
            # Added in 64 bits, the constant folds into the offsets of loads and stores.
            start = work.starts.point(Int64(first) + skip)
        else:
            start = work.starts.point(number)
        point = {axis: start.get(axis, 0) * work.reach.get(axis, 1) for axis in work.cols.extents}
        if work.schedule.peel:
            point = {axis: Int64(at) + self.head for axis, at in point.items()}
        return Chunk(self.at(point), work.reach, number, certain or number < work.chunks, turn)

    def _batch(self, start: Value, whole: bool = False) -> list[Chunk]:
        """A thread's chunks from `start` in its CTA's share. Threads take them in turn."""
        work, group, threads = self.work, self.group, self.work.schedule.threads_per_row
        first = self.index(group.part) * work.share + start + self.index(group.member)
        even = isinstance(work.chunks, int) and work.chunks == work.share * work.parts
        alone = isinstance(start, int) and work.parts == 1
        return [
            self._chunk(
                first,
                skip,
                (start if isinstance(start, int) else Int32(start)) + skip,
                whole or even or (alone and skip + threads <= work.chunks),
            )
            for skip in range(0, work.at_once, threads)
        ]

    def _peeled(self) -> list[Chunk]:
        """The single columns before a row's first chunk and after its last."""
        work, group, chunks = self.work, self.group, []
        (axis,), covered = work.cols.extents, work.chunks * work.schedule.chunk
        count = work.cols.size - covered
        most = count if isinstance(count, int) else 2 * (work.schedule.chunk - 1)
        for skip in range(0, most, work.schedule.threads_per_row):
            number = self.index(group.member + skip)
            column = imin(number, count - 1)
            column = select(column < self.head, column, column + covered)
            exists = (number < count) & (group.part == 0)
            chunks.append(Chunk(self.at({axis: column}), exists=exists))
        return chunks

    @functools.cached_property
    def kept(self) -> list[Chunk]:
        """All of a thread's chunks, if the row is held in registers."""
        return [*self._batch(0), *self.peeled]

    def streamed(self) -> Iterator[list[Chunk]]:
        """A loop over the batches of whole chunks. The body of a `for` over this is recorded."""
        work = self.work
        left = imin(work.share, self.index(work.chunks) - self.index(self.group.part) * work.share)
        for start in loop(0, left, work.at_once):
            if len(self.here.points) * work.schedule.chunk > 1:
                yield self._batch(start)
                continue
            # With single elements, checking each one's bounds would be much of the work.
            with when(start + work.at_once <= left):
                yield self._batch(start, whole=True)
            with when(start + work.at_once > left):
                yield self._batch(start)

    def batches(self) -> Iterator[list[Chunk]]:
        """One pass over the row."""
        if self.work.schedule.hold == "registers":
            yield self.kept
            return
        yield from self.streamed()
        if self.head is not None:
            with when(self.work.cols.size > 0):
                yield self.peeled or self._peeled()
