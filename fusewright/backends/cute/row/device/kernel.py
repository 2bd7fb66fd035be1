"""The row skeleton: threads take a row in chunks, and make one pass over it for each reduction.

Between passes the row stays in registers or in shared memory, or else is streamed again. Its
threads are part of a warp, several warps, or the CTAs of a cluster.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import (
    Value,
    Variable,
    at_least_one,
    both,
    ceil_div,
    imin,
    loop,
    select,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import Group, Point, SharedMemory
from fusewright.backends.cute.row.device.columns import Chunk, Column, Function, Stream, Writer
from fusewright.backends.cute.row.device.thread_group import ThreadGroup
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir.dtypes import DType

_OWN_LOOP_UNROLL = 4
_PERSISTENT_THREADS_PER_SM = 1024


@dataclass
class Rows:
    """What an emitted module tells the skeleton."""

    schedule: RowSchedule
    shared_bytes: int
    rows: Group
    cols: Group
    reach: Mapping[str, int]
    reductions: int
    """The number of reductions along the row. With none, unrelated CTAs share a long row."""
    persistent: bool
    held: Sequence[Stream]
    body: Callable[[Row], None]

    def __post_init__(self) -> None:
        schedule, extents = self.schedule, self.cols.extents.items()
        starts = {axis: udivmod(extent, self.reach.get(axis, 1))[0] for axis, extent in extents}
        self.starts = Group(**{a: n for a, n in starts.items() if not isinstance(n, int) or n > 1})
        self.chunks = self.starts.size
        self.at_once = schedule.unroll * schedule.threads_per_row
        if self.reductions:
            self.parts = schedule.ctas_per_row
            self.share = ceil_div(self.chunks, self.at_once * self.parts) * self.at_once
        else:
            self.parts, self.share = at_least_one(ceil_div(self.chunks, self.at_once)), self.at_once
        self.threads = schedule.threads_per_row * schedule.rows_per_cta
        self.row_tiles = ceil_div(self.rows.size, schedule.rows_per_cta)


class Row:
    """What a generated body is given: first for no row in particular, then for each of its own."""

    def __init__(self, work: Rows, group: ThreadGroup, point: Point, exists: Value) -> None:
        self.work, self.group, self.point, self.exists = work, group, point, exists
        self.here = Column(Chunk(point))
        small = isinstance(work.chunks, int) and work.chunks < 2**30
        self.index = Int32 if small else Int64

    def _chunk(self, number: Value, slot: Value, certain: bool) -> Chunk:
        work = self.work
        start = work.starts.point(number if certain else imin(number, work.chunks - 1))
        first = {axis: start.get(axis, 0) * work.reach.get(axis, 1) for axis in work.cols.extents}
        return Chunk(
            {**self.point, **first}, work.reach, number, certain or number < work.chunks, slot
        )

    def _batch(self, start: Value, whole: bool = False) -> list[Chunk]:
        """A thread's chunks from `start` in its CTA's share. Threads take them in turn."""
        work, group, threads = self.work, self.group, self.work.schedule.threads_per_row
        first = self.index(group.part) * work.share + start + self.index(group.member)
        even = isinstance(work.chunks, int) and work.chunks == work.share * work.parts
        alone = isinstance(start, int) and work.parts == 1
        return [
            self._chunk(
                first + skip,
                Int32(start + skip) * work.schedule.rows_per_cta + group.thread,
                whole or even or (alone and skip + threads <= work.chunks),
            )
            for skip in range(0, work.at_once, threads)
        ]

    @functools.cached_property
    def _kept(self) -> list[Chunk]:
        return self._batch(0)

    def _batches(self) -> Iterator[list[Chunk]]:
        work = self.work
        if work.schedule.hold == "registers":
            yield self._kept
            return
        left = imin(work.share, self.index(work.chunks) - self.index(self.group.part) * work.share)
        for start in loop(0, left, work.at_once):
            if work.reductions or work.schedule.chunk > 1:
                yield self._batch(start)
                continue
            # With single elements and little work, checking each one's bounds would be most of it.
            with when(start + work.at_once <= left):
                yield self._batch(start, whole=True)
            with when(start + work.at_once > left):
                yield self._batch(start)

    def _request(self) -> None:
        """Issue every load that is held, before waiting for any of them."""
        work = self.work
        if work.schedule.hold == "registers":
            for stream in work.held:
                for chunk in self._kept:
                    stream.fetch(chunk)
        elif work.held:
            for batch in self._batches():
                for chunk in batch:
                    for stream in work.held:
                        stream.stage(chunk)
            # A thread reads back only what it asked for itself, so it waits for nobody else.
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)

    def rows(self, each_row: Callable[[Row], None]) -> None:
        """Run `each_row` on this CTA's rows. Threads past the last repeat it, and store nothing."""
        work, group = self.work, self.group

        def run(cta: Value) -> None:
            number = Int64(cta) * work.schedule.rows_per_cta + group.row
            shares = work.schedule.rows_per_cta > 1
            point = work.rows.point(imin(number, work.rows.size - 1) if shares else number)
            row = Row(work, group, point, number < work.rows.size if shares else True)
            row._request()
            each_row(row)

        if work.persistent:
            stride = udivmod(cute.arch.grid_dim()[0], Int32(work.parts))[0]
            for cta in loop(group.cta, Int64(work.row_tiles), stride):
                run(cta)
                cute.arch.sync_threads()
        else:
            with when(group.cta < work.row_tiles):
                run(group.cta)

    def reduce(self, kind: str, dtype: DType, term: Function, every: int = 1) -> Value:
        """Reduce the row, with one term for each `every` columns."""
        nothing = ops.identity(kind, dtype)

        def of_chunk(chunk: Chunk) -> Value:
            # In sequence, so that a sum of products is one FMA a column.
            reduced = functools.reduce(
                functools.partial(ops.combine, kind), map(term, chunk.columns(every))
            )
            counts = chunk.leads(every)
            return reduced if counts is True else select(counts, reduced, nothing)

        total = Variable(nothing)
        for batch in self._batches():
            total.set(ops.combine(kind, total.get(), ops.reduce(kind, map(of_chunk, batch))))
        return self.group.reduce(kind, dtype, total.get(), whole_cluster=True)

    def reduce_over(self, over: Group, kind: str, dtype: DType, term: Function) -> Value:
        """Reduce over axes that are not the columns, such as a GEMM's partials."""
        total, threads = Variable(ops.identity(kind, dtype)), self.work.schedule.threads_per_row
        for at in loop(self.group.member, Int64(over.size), threads, unroll=_OWN_LOOP_UNROLL):
            value = term(Column(Chunk({**self.point, **over.point(at)})))
            total.set(ops.combine(kind, total.get(), value))
        return self.group.reduce(kind, dtype, total.get(), whole_cluster=False)

    def write(self, reads: Sequence[Stream], *writers: Writer) -> None:
        """The last pass. No load can move up past a store, so a batch's loads come first."""
        packed = all(stream.access for stream in reads)
        for batch in self._batches():
            for chunk, stream in itertools.product(batch, reads if packed else ()):
                stream.fetch(chunk)
            # After the loads, each chunk is stored as soon as it is computed, to free registers.
            for chunks in [[chunk] for chunk in batch] if packed else [batch]:
                for store in [w.prepare(chunk, self.exists) for chunk in chunks for w in writers]:
                    store()

    def store(self, stream: Stream, value: Value, position: Value = None) -> None:
        """Store one value for the whole row."""
        first = (self.group.member == 0) & (self.group.part == 0)
        stream.store(self.here, [value], position, both(self.exists, first))

    def spread(self, over: Group, stream: Stream, value: Function, position: Function) -> None:
        """Run a fill: a small store over axes of its own, shared by all threads of the launch."""
        threads = Int64(self.work.threads)
        first = threads * cute.arch.block_idx()[0] + self.group.thread
        for flat in loop(first, Int64(over.size), threads * cute.arch.grid_dim()[0]):
            at = Column(Chunk(over.point(flat)))
            stream.store(at, [value(at)], position(at), True)


def _allocate(work: Rows, shared: SharedMemory) -> None:
    """Each access of a chunk has a plane of its own, so that a warp's are adjacent."""

    def place(first: Value, plane: int, access: int, chunk: Chunk, number: int) -> Value:
        return first + number * plane + chunk.slot * access

    for stream in work.held if work.schedule.hold == "shared" else ():
        plane = work.share * work.schedule.rows_per_cta * stream.access
        first = shared.take(plane * stream.accesses(Chunk({}, work.reach)))
        stream.staged = functools.partial(place, first, plane, stream.access)


@cute.kernel(preprocess=False)
def fused_rows(describe: cutlass.Constexpr, arguments: Sequence[Value]) -> None:
    work = describe(*arguments)
    shared = SharedMemory(work.shared_bytes)
    _allocate(work, shared)
    group = ThreadGroup(work.schedule, work.parts, work.reductions, shared)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    work.body(Row(work, group, {}, (group.cta == 0) & (group.row == 0)))


def launch(
    describe: Callable[..., Rows], arguments: Sequence[Value], sm_count: Value, stream: Any
) -> None:
    work = describe(*arguments)
    ctas, cluster = work.row_tiles, work.schedule.ctas_per_row
    if work.persistent:
        ctas = imin(
            Int64(ctas),
            ceil_div(sm_count * _PERSISTENT_THREADS_PER_SM, work.threads * work.parts),
        )
    fused_rows(describe, arguments).launch(
        grid=(Int32(at_least_one(ctas) * work.parts), 1, 1),
        block=(work.threads, 1, 1),
        cluster=(cluster, 1, 1) if cluster > 1 else None,
        smem=work.shared_bytes,
        use_pdl=True,
        stream=stream,
    )
