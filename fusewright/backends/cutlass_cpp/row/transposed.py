"""The source of a row kernel with a transposed schedule. Its device code is `transposed.cuh`."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.cutlass_cpp.body import Block, constants, getter, source
from fusewright.backends.cutlass_cpp.columns import Columns
from fusewright.backends.cutlass_cpp.row.block import PATCH, RowBlock
from fusewright.backends.row_schedule import RowSchedule
from fusewright.backends.transposed import Transposed
from fusewright.ir.kernels import Axes, Load, Reduce, RowKernel, Store, Value, extent_of

_CROSSED = "Threads::Crossed at"


class _TileBlock(RowBlock):
    """The code for a launch, for a thread's rows, or for its patch of a tile."""

    def __init__(
        self,
        mapping: Transposed,
        schedule: RowSchedule,
        flats: dict[Axes, str],
        columns: Columns,
        outer: _TileBlock | None = None,
    ) -> None:
        super().__init__(mapping.kernel, flats, columns, outer)
        self.mapping, self.schedule = mapping, schedule

    def along_rows(self) -> Columns:
        return Columns((self.mapping.axis,), self.mapping.vector(self.schedule.row_chunk))

    def rows(self) -> _TileBlock:
        flats = {self.mapping.outer: "threads.row"}
        return _TileBlock(self.mapping, self.schedule, flats, self.along_rows(), self)

    def patch(self, across: Axes) -> _Patch:
        return _Patch(self.mapping, self.schedule, {across: "at.steps()"}, self.along_rows(), self)

    def skeleton_value(self, node: Value) -> str | None:
        if not isinstance(node, Reduce):
            return None
        totals = self.sweep(node, self.patch(node.over), extent_of(node.over))
        return totals if self.in_columns(node) else f"{totals}.each[0]"


class _Crossed(Block[RowKernel]):
    """The code for one access that is dense along the columns."""

    def skeleton_value(self, node: Value) -> str | None:
        return self.load(node, ["at.steps_inside()"]) if isinstance(node, Load) else None


class _Patch(_TileBlock):
    def crossed(self) -> _Crossed:
        columns = Columns(self.kernel.cols, self.schedule.chunk)
        return _Crossed(self.kernel, {(self.mapping.axis,): "at.steps()"}, columns, self)

    def skeleton_value(self, node: Value) -> str | None:
        (across,) = self.flats
        if not self.kernel.varies_along(node, across):
            assert self.outer is not None
            return f"at.repeated({self.outer.value(node)})"
        if not isinstance(node, Load):
            return None
        if not self.mapping.crosses(node):
            return self.load(node, ["at.steps_inside()"])
        other = self.crossed()
        load = other.as_lambda(_CROSSED, other.value(node))
        return f"threads.load_crossed(at, {load})"

    def write(self, store: Store) -> None:
        every = (*self.kernel.rows, *self.kernel.cols)
        if not self.mapping.crosses(store):
            self.store(store, self.columns.run(self.kernel, store), ["threads.exists"], every)
            return
        other = self.crossed()
        other.names[store.value] = "moved"
        other.store(store, other.columns.run(self.kernel, store), ["threads.exists"], every)
        write = other.as_lambda(f"{_CROSSED}, auto moved")
        self.lines.append(f"threads.store_crossed(at, {self.value(store.value)}, {write});")


def _each_row(launch: _TileBlock, stores: Sequence[Store]) -> list[str]:
    kernel, row = launch.kernel, launch.rows()
    wide = [store for store in stores if kernel.varies_along(store, kernel.cols)]
    narrow = [store for store in stores if store not in wide]
    row.compute(narrow)
    if wide:
        last = row.patch(kernel.cols)
        last.compute(wide)
        for store in wide:
            last.write(store)
        row.lines.append(f"threads.pass({last.as_lambda(PATCH)});")
    for store in narrow:
        row.store(store, row.columns.run(kernel, store), ["threads.leads_row()"], kernel.rows)
    return [f"threads.each_row({row.as_lambda('Threads::RowsOnly at')});"]


def transposed_source(mapping: Transposed, schedule: RowSchedule) -> str:
    kernel, lanes = mapping.kernel, mapping.lanes(schedule)
    launch = _TileBlock(mapping, schedule, {}, Columns((), 1))
    vector = launch.along_rows().chunk
    crossed = (op.dtype.size for op in kernel.accesses if mapping.crosses(op))
    facts = [
        constants(
            "int",
            Lanes=lanes,
            Groups=schedule.rows_per_cta // lanes,
            Layers=schedule.threads_per_row,
        ),
        constants(
            "int",
            RowChunk=vector,
            RowUnroll=schedule.row_chunk // vector,
            Steps=schedule.chunk * schedule.unroll,
        ),
        constants("int", Chunk=schedule.chunk, CrossedBytes=max(crossed, default=0)),
        constants("bool", Tied=bool(kernel.row_reductions)),
    ]
    functions = [
        getter("outer", extent_of(mapping.outer)),
        getter("rows", mapping.axis.extent),
        getter("cols", extent_of(kernel.cols)),
        *launch.run_function("TileThreads", lambda stores: _each_row(launch, stores)),
    ]
    return source(kernel, "transposed", facts, functions)
