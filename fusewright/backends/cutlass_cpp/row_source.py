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
from fusewright.ir import chunks, sizes
from fusewright.ir.graph import Node
from fusewright.ir.program import Axes, Kernel, RowSchedule, access_of, extent_of

_PATCH = "RowPatch<Schedule> at"
_FEW_COLUMNS = 16
"""With no more in a thread, even what all rows share is requested before the first reduction."""


class _RowBlock(Block):
    def __init__(
        self,
        kernel: Kernel,
        chunk: int,
        flats: dict[Axes, str],
        outer: _RowBlock | None = None,
        *,
        has_patch: bool = False,
    ) -> None:
        super().__init__(kernel, flats, Columns(kernel.cols * has_patch, chunk), outer)

    def inner(self, flats: dict[Axes, str], *, has_patch: bool = False) -> _RowBlock:
        return _RowBlock(self.kernel, self.columns.chunk, flats, self, has_patch=has_patch)

    def skeleton_value(self, node: Node) -> str | None:
        kernel = self.kernel
        by_column = any(axis.name in kernel.varies[node] for axis in kernel.cols)
        if node.op == "unpair" and not by_column:
            part = self.inner({(node.attrs["axis"],): f"{node.attrs['part']}u"})
            return f"{part.as_lambda('', part.value(node.operand))}()"
        if node.op != "reduce":
            return None
        kind, over = kind_of(node), node.attrs["over"]
        if not by_column and node not in chunks.row_reductions(kernel):
            loop = self.inner({over: "flat"})
            term = loop.as_lambda("u64 flat", loop.value(node.operand))
            return f"team.reduce_over<{kind}>({size_text(extent_of(over))}, {term})"
        every = chunks.columns_after(kernel, over[-1])
        if block := chunks.block_of(kernel, node):
            return f"at.reduce_block<{kind}, {block[0]}, {every}>({self.value(node.operand)})"
        if self.columns.axes:
            return f"team.reduce<{kind}, {every}>(at, {self.value(node.operand)})"
        loop = self.inner({}, has_patch=True)
        terms = loop.as_lambda(_PATCH, loop.value(node.operand))
        return f"team.reduce_pass<{kind}, {every}>({terms})"

    def compute(self, stores: Sequence[Node]) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        for store in stores:
            for operand in store.operands:
                self.value(operand)

    def write_columns(self, stores: Sequence[Node]) -> None:
        self.compute(stores)
        for edge in stores:
            run = self.columns.run(self.kernel, edge)
            self.store(edge, run, ["team.exists"], (*self.kernel.rows, *self.kernel.cols))


def _each_row(launch: _RowBlock, schedule: RowSchedule, stores: Sequence[Node]) -> str:
    kernel = launch.kernel
    streams = schedule.hold == "global" and bool(chunks.row_reductions(kernel))
    row = launch.inner({kernel.rows: "team.row"}, has_patch=not streams)
    columns = {axis.name for axis in kernel.cols}
    wide = [edge for edge in stores if kernel.varies[edge] & columns]
    narrow = [edge for edge in stores if edge not in wide]
    if row.columns.axes:
        row.lines.append(f"{_PATCH} = team.patch();")
    for edge in kernel.find("load") if schedule.hold == "registers" else ():
        early = (
            access_of(edge).among(kernel.rows) or schedule.chunk * schedule.unroll <= _FEW_COLUMNS
        )
        if early and row.in_columns(edge) and not edge.operands:
            row.value(edge)
    row.compute(narrow)
    if not streams:
        row.write_columns(wide)
    elif wide:
        last = row.inner({}, has_patch=True)
        last.write_columns(wide)
        row.lines.append(f"team.pass({last.as_lambda(_PATCH)});")
    for edge in narrow:
        row.store(edge, None, ["team.leads_row()"], kernel.rows)
    return f"team.each_row({row.as_lambda('')});"


def row_source(kernel: Kernel, schedule: RowSchedule) -> str:
    launch = _RowBlock(kernel, schedule.chunk, {})
    once = [edge for edge in kernel.stores if kernel.for_whole_launch(edge)]
    launch.compute([edge for edge in once if "over" not in edge.attrs])
    each_row = _each_row(launch, schedule, [edge for edge in kernel.stores if edge not in once])
    for edge in once:
        if "over" in edge.attrs:
            launch.fill(edge, "team.spread")
        else:
            launch.store(edge, None, ["team.leads_launch()"])

    width = extent_of(kernel.cols)
    short = isinstance(width, int) and width < 2**30
    facts = [
        constants(
            "int",
            Team=schedule.threads_per_row,
            RowsPerBlock=schedule.rows_per_block,
            Chunk=schedule.chunk,
            Unroll=schedule.unroll,
        ),
        constants(
            "bool",
            Transposed=schedule.transposed,
            Tied=bool(chunks.row_reductions(kernel)),
            WholeChunks=sizes.divide(width, schedule.chunk) is not None,
            Persistent=any(not kernel.varies[node] for node in kernel.find("reduce")),
        ),
        f"using Column = {'u32' if short else 'u64'};",
    ]
    functions = [
        getter("rows", extent_of(kernel.rows)),
        getter("cols", width),
        *function("FW_DEVICE void run(Team<Schedule>& team)", [*launch.lines, each_row]),
    ]
    return source(kernel, "rows", facts, functions)
