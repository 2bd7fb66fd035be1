"""The source of a row kernel."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.body import size_text
from fusewright.backends.cutlass_cpp.body import (
    Block,
    constants,
    function,
    getter,
    kind_of,
    source,
)
from fusewright.backends.cutlass_cpp.columns import Columns
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Fill,
    Reduce,
    RowKernel,
    Store,
    Unpair,
    Value,
    columns_after,
    extent_of,
)

_PATCH = "RowPatch<Schedule> at"
_FEW_COLUMNS = 16
"""With at most this many in a thread, even loads that all rows share are issued up front."""


class _RowBlock(Block[RowKernel]):
    def __init__(
        self,
        kernel: RowKernel,
        chunk: int,
        flats: dict[Axes, str],
        outer: _RowBlock | None = None,
        *,
        has_patch: bool = False,
    ) -> None:
        super().__init__(kernel, flats, Columns(kernel.cols if has_patch else (), chunk), outer)

    def inner(self, flats: dict[Axes, str], *, has_patch: bool = False) -> _RowBlock:
        return _RowBlock(self.kernel, self.columns.chunk, flats, self, has_patch=has_patch)

    def skeleton_value(self, node: Value) -> str | None:
        kernel = self.kernel
        by_column = kernel.varies_along(node, kernel.cols)
        if isinstance(node, Unpair) and not by_column:
            part = self.inner({(node.axis,): f"{node.part}u"})
            return f"{part.as_lambda('', part.value(node.value))}()"
        if not isinstance(node, Reduce):
            return None
        kind, over = kind_of(node), node.over
        if not by_column and node not in kernel.row_reductions:
            loop = self.inner({over: "flat"})
            term = loop.as_lambda("u64 flat", loop.value(node.term))
            return f"threads.reduce_over<{kind}>({size_text(extent_of(over))}, {term})"
        every = columns_after(kernel.cols, over[-1])
        if block := kernel.block_of(node):
            return f"at.reduce_block<{kind}, {block[0]}, {every}>({self.value(node.term)})"
        if self.columns.axes:
            return f"threads.reduce<{kind}, {every}>(at, {self.value(node.term)})"
        loop = self.inner({}, has_patch=True)
        terms = loop.as_lambda(_PATCH, loop.value(node.term))
        return f"threads.reduce_pass<{kind}, {every}>({terms})"

    def compute(self, stores: Sequence[Store]) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        for store in stores:
            for operand in store.operands:
                self.value(operand)

    def write_columns(self, stores: Sequence[Store]) -> None:
        self.compute(stores)
        for store in stores:
            run = self.columns.run(self.kernel, store)
            self.store(store, run, ["threads.exists"], (*self.kernel.rows, *self.kernel.cols))


def _each_row(launch: _RowBlock, schedule: RowSchedule, stores: Sequence[Store]) -> str:
    kernel = launch.kernel
    streams = schedule.hold == "global" and bool(kernel.row_reductions)
    row = launch.inner({kernel.rows: "threads.row"}, has_patch=not streams)
    wide = [store for store in stores if kernel.varies_along(store, kernel.cols)]
    narrow = [store for store in stores if store not in wide]
    if row.columns.axes:
        row.lines.append(f"{_PATCH} = threads.patch();")
    few = schedule.chunk * schedule.unroll <= _FEW_COLUMNS
    for load in kernel.loads if schedule.hold == "registers" else ():
        if (few or load.access.among(kernel.rows)) and row.in_columns(load) and not load.indirect:
            row.value(load)
    row.compute(narrow)
    if not streams:
        row.write_columns(wide)
    elif wide:
        last = row.inner({}, has_patch=True)
        last.write_columns(wide)
        row.lines.append(f"threads.pass({last.as_lambda(_PATCH)});")
    for store in narrow:
        row.store(store, None, ["threads.leads_row()"], kernel.rows)
    return f"threads.each_row({row.as_lambda('')});"


def row_source(kernel: RowKernel, schedule: RowSchedule) -> str:
    launch = _RowBlock(kernel, schedule.chunk, {})
    once = [store for store in kernel.stores if kernel.once_per_launch(store)]
    launch.compute([store for store in once if not isinstance(store, Fill)])
    each_row = _each_row(launch, schedule, [store for store in kernel.stores if store not in once])
    for store in once:
        if isinstance(store, Fill):
            launch.fill(store, "threads.spread")
        else:
            launch.store(store, None, ["threads.leads_launch()"])

    width = extent_of(kernel.cols)
    short = isinstance(width, int) and width < 2**30
    facts = [
        constants(
            "int",
            ThreadsPerRow=schedule.threads_per_row,
            RowsPerCta=schedule.rows_per_cta,
            Chunk=schedule.chunk,
            Unroll=schedule.unroll,
        ),
        constants(
            "bool",
            Transposed=schedule.transposed,
            Tied=bool(kernel.row_reductions),
            WholeChunks=sizes.divide(width, schedule.chunk) is not None,
            Persistent=any(not kernel.varies[node] for node in kernel.find(Reduce)),
        ),
        f"using Column = {'u32' if short else 'u64'};",
    ]
    functions = [
        getter("rows", extent_of(kernel.rows)),
        getter("cols", width),
        *function("FW_DEVICE void run(ThreadGroup<Schedule>& threads)", [*launch.lines, each_row]),
    ]
    return source(kernel, "rows", facts, functions)
