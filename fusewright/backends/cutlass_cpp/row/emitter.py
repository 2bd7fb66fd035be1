"""The source of a row kernel."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.body import size_text
from fusewright.backends.cutlass_cpp.body import constants, getter, kind_of, source
from fusewright.backends.cutlass_cpp.columns import Columns
from fusewright.backends.cutlass_cpp.row.block import PATCH, RowBlock
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axes,
    Reduce,
    RowKernel,
    Store,
    Unpair,
    Value,
    columns_after,
    extent_of,
)

_FEW_COLUMNS = 16
"""With at most this many in a thread, even loads that all rows share are issued up front."""


class _RowBlock(RowBlock):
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
            how = kind if kernel.varies[node] else f"{kind}, Threads::kThreads"
            return f"threads.reduce_over<{how}>({size_text(extent_of(over))}, {term})"
        every = columns_after(kernel.cols, over[-1])
        if block := kernel.block_of(node):
            return f"at.reduce_block<{kind}, {block[0]}, {every}>({self.value(node.term)})"
        if self.columns.axes:
            return f"threads.reduce<{kind}, {every}>(at, {self.value(node.term)})"
        return self.sweep(node, self.inner({}, has_patch=True), extent_of(kernel.cols), every)

    def write_columns(self, stores: Sequence[Store]) -> None:
        self.compute(stores)
        for store in stores:
            run = self.columns.run(self.kernel, store)
            self.store(store, run, ["threads.exists"], (*self.kernel.rows, *self.kernel.cols))


def _accumulate(launch: _RowBlock, row: _RowBlock, node: Reduce) -> None:
    """Add a row's terms to this thread's partials of a column reduction."""
    kind, own = kind_of(node), launch.fresh("own")
    nothing = f"threads.nothing<{kind}, {node.dtype}>()"
    by_column = bool(launch.kernel.varies[node])
    launch.partials[node] = launch.declare(
        own, f"Threads::Patch::filled({nothing})" if by_column else nothing
    )
    term = row.value(node.term)
    row.lines.append(f"{own} = threads.add_row<{kind}>({own}, {term});")


def _store_partials(launch: _RowBlock, stores: Sequence[Store]) -> str:
    kernel = launch.kernel
    last = launch.inner({kernel.partial_axes: "threads.cta()"}, has_patch=True)
    for node in kernel.column_reductions:
        total = f"threads.total_of_rows<{kind_of(node)}>({launch.partials[node]})"
        last.names[node] = last.declare(last.fresh(), total)
    for store in stores:
        if kernel.varies_along(store, kernel.cols):
            last.store(store, last.columns.run(kernel, store), ["threads.is_first_group()"])
        else:
            last.store(store, None, ["threads.is_first_group()", "threads.leads_group()"])
    return f"threads.after_rows({last.as_lambda(PATCH)});"


def _each_row(launch: _RowBlock, schedule: RowSchedule, stores: Sequence[Store]) -> list[str]:
    kernel = launch.kernel
    of_partials = [store for store in stores if store.value in kernel.column_reductions]
    stores = [store for store in stores if store not in of_partials]
    streams = schedule.hold == "global" and bool(kernel.row_reductions)
    row = launch.inner({kernel.rows: "threads.row"}, has_patch=not streams)
    wide = [store for store in stores if kernel.varies_along(store, kernel.cols)]
    narrow = [store for store in stores if store not in wide]
    if row.columns.axes:
        row.lines.append(f"{PATCH} = threads.patch();")
    few = schedule.chunk * schedule.unroll <= _FEW_COLUMNS
    for load in kernel.loads if schedule.hold == "registers" else ():
        if (few or load.access.among(kernel.rows)) and row.in_columns(load) and not load.indirect:
            row.value(load)
    for node in kernel.column_reductions:
        _accumulate(launch, row, node)
    row.compute(narrow)
    if not streams:
        row.write_columns(wide)
    elif wide:
        last = row.inner({}, has_patch=True)
        last.write_columns(wide)
        row.lines.append(f"threads.sweep(cols(), {last.as_lambda(PATCH)});")
    for store in narrow:
        row.store(store, None, ["threads.leads_row()"], kernel.rows)
    each_row = f"threads.each_row({row.as_lambda('')});"
    return [each_row, _store_partials(launch, of_partials)] if of_partials else [each_row]


def row_source(kernel: RowKernel, schedule: RowSchedule) -> str:
    launch = _RowBlock(kernel, schedule.chunk, {})
    width = extent_of(kernel.cols)
    short = isinstance(width, int) and width < 2**30
    facts = [
        constants(
            "int",
            ThreadsPerRow=schedule.threads_per_row,
            RowsPerCta=schedule.rows_per_cta,
            Chunk=schedule.chunk,
            Unroll=schedule.unroll,
            MostCtas=schedule.most_ctas or 0,
        ),
        constants(
            "bool",
            Tied=bool(kernel.row_reductions),
            WholeChunks=sizes.divide(width, schedule.chunk) is not None,
            Persistent=bool(kernel.cta) or any(not kernel.varies[x] for x in kernel.find(Reduce)),
        ),
        f"using Column = {'u32' if short else 'u64'};",
    ]
    functions = [
        getter("rows", extent_of(kernel.rows)),
        getter("cols", width),
        *launch.run_function("ThreadGroup", lambda stores: _each_row(launch, schedule, stores)),
    ]
    return source(kernel, "rows", facts, functions)
