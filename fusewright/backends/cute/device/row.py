"""The row skeleton: a few threads to a row, and one pass over it for each reduction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import (
    WARP,
    Value,
    Variable,
    at_least_one,
    ceil_div,
    least,
    loop,
    select,
    split,
)
from fusewright.backends.cute.device.memory import (
    Group,
    Memory,
    Point,
    SharedMemory,
    load_run,
    store_run,
)
from fusewright.ir.dtypes import DType
from fusewright.ir.program import RowSchedule

_UNROLL = 4
_ELEMENTS_PER_THREAD = 16
"""Of a row that no reduction ties together, before another block takes over."""


@dataclass(frozen=True)
class Rows:
    schedule: RowSchedule
    rows: Group
    cols: Group
    reduces: bool
    body: Callable[[Row], None]

    @property
    def threads(self) -> int:
        return self.schedule.threads_per_row * self.schedule.rows_per_block

    @property
    def shared_bytes(self) -> int:
        return 8 * self.threads if self.reduces else 0

    @property
    def span(self) -> Value:
        """The columns that one block covers."""
        return (
            self.cols.size if self.reduces else self.schedule.threads_per_row * _ELEMENTS_PER_THREAD
        )

    @property
    def spans(self) -> Value:
        return 1 if self.reduces else at_least_one(ceil_div(self.cols.size, self.span))


class Row:
    """What a generated body is given. Threads past the last row repeat it, and store nothing."""

    def __init__(self, work: Rows) -> None:
        self.work, schedule = work, work.schedule
        self.thread = cute.arch.thread_idx()[0]
        if schedule.transposed:
            self.member, row = split(self.thread, schedule.rows_per_block)
        else:
            row, self.member = split(self.thread, schedule.threads_per_row)
        block, self.span = split(cute.arch.block_idx()[0], Int32(work.spans))
        row = Int64(block) * schedule.rows_per_block + row
        self.exists = row < work.rows.size
        self.point = work.rows.point(least(row, work.rows.size - 1))
        if work.reduces:
            self.scratch = SharedMemory(work.shared_bytes).take(work.shared_bytes)

    def _across_threads(self, kind: str, dtype: DType, value: Value) -> Value:
        schedule = self.work.schedule
        near = schedule.rows_per_block if schedule.transposed else 1
        far = near * schedule.threads_per_row
        value = ops.fold_lanes(kind, value, near, min(far, WARP))
        near = max(near, WARP)
        if far <= near:
            return value
        store_run("shared", self.scratch + 8 * self.thread, dtype, [value])
        cute.arch.sync_threads()
        first = self.scratch + 8 * (self.thread & ~(far - near))
        parts = [load_run("shared", first + 8 * skip, dtype)[0] for skip in range(0, far, near)]
        cute.arch.sync_threads()
        return ops.fold(kind, parts)

    def reduce(self, kind: str, dtype: DType, over: Group, term: Callable[[Point], Value]) -> Value:
        total = Variable(ops.identity(kind, dtype))
        for at in loop(
            self.member, Int64(over.size), self.work.schedule.threads_per_row, unroll=_UNROLL
        ):
            total.set(ops.combine(kind, total.get(), term({**self.point, **over.point(at)})))
        return self._across_threads(kind, dtype, total.get())

    def store(self, memory: Memory, value: Value) -> None:
        """A value that belongs to the whole row."""
        memory.at(self.point).store(value, self.exists & (self.member == 0) & (self.span == 0))

    def each_column(self, step: Callable[[Point], None]) -> None:
        work = self.work
        start = Int64(self.span) * work.span
        stop = select(self.exists, least(start + work.span, work.cols.size), 0)
        for at in loop(start + self.member, stop, work.schedule.threads_per_row, unroll=_UNROLL):
            step({**self.point, **work.cols.point(at)})


@cute.kernel(preprocess=False)
def fused_rows(describe: cutlass.Constexpr, arguments: Sequence[Value]) -> None:
    work = describe(*arguments)
    row = Row(work)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    work.body(row)


def launch(
    describe: Callable[..., Rows], arguments: Sequence[Value], sm_count: Value, stream: Any
) -> None:
    work = describe(*arguments)
    blocks = ceil_div(work.rows.size, work.schedule.rows_per_block) * work.spans
    fused_rows(describe, arguments).launch(
        grid=(Int32(blocks), 1, 1),
        block=(work.threads, 1, 1),
        smem=work.shared_bytes,
        use_pdl=True,
        stream=stream,
    )
