"""The module of a row kernel.

A value that is the same for a whole row is a local variable. One that varies along the row is
computed by a function of the column. Reductions and stores are yielded to the skeleton.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from fusewright.backends.body import indent, items
from fusewright.backends.cute.body import Scope, type_name
from fusewright.backends.cute.conventions import CTA
from fusewright.backends.cute.functions import (
    definition,
    find_functions,
    is_free,
    store_inputs,
    stored_values,
)
from fusewright.backends.cute.module import Module, group
from fusewright.backends.cute.row.resources import (
    held_loads,
    is_persistent,
    prefetched_loads,
    resident_ctas,
    shared_bytes,
    vector_bytes,
)
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    Fill,
    Index,
    Load,
    MemoryOp,
    Pair,
    Reduce,
    RowKernel,
    Store,
    Unpair,
    Value,
    Variant,
    columns_after,
    extent_of,
    names_of,
)
from fusewright.ir.target import Target

_DEVICE = "fusewright.backends.cute.row.device"


class RowModule(Module[RowKernel]):
    skeleton = "kernel"
    imports = (
        f"from {_DEVICE} import kernel, steps, totals",
        f"from {_DEVICE}.columns import pair",
        f"from {_DEVICE}.streams import Stream, Writer",
    )

    def __init__(self, kernel: RowKernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        assert isinstance(variant.schedule, RowSchedule)
        self.schedule = variant.schedule
        self.resident_ctas = resident_ctas(kernel, self.schedule, target)
        self.roles |= dict.fromkeys(kernel.partial_axes, CTA)
        rows = names_of((*kernel.rows, *kernel.partial_axes))
        self.along = {node for node in kernel.body if kernel.varies[node] - rows}
        self.totals = {node: f"totals{i}" for i, node in enumerate(kernel.column_reductions)}
        self.functions = find_functions(stored_values(kernel), self.along, self.level, self.callees)

    def level(self, node: Value) -> int:
        return self.kernel.columns_sharing(node)

    def callees(self, node: Value) -> tuple[Value, ...]:
        return node.operands if isinstance(node, Reduce | Unpair) else ()

    def stream(self, op: MemoryOp) -> str:
        layout, fields, known = self.layouts[op], [], {}
        if layout:
            dense = layout.groups[0]
            strides = {axis: extent_of(dense[i + 1 :]) for i, axis in enumerate(dense)}
            known = {axis: stride for axis, stride in strides.items() if isinstance(stride, int)}
            fields.append(f"access={vector_bytes(op, layout, self.schedule)}")
            if dense[-1] in self.kernel.rows:
                fields.append("across=True")
        if self.schedule.row_chunk > 1 and not self.kernel.varies_along(op, self.kernel.rows[-1:]):
            fields.append("by_row=False")
        if mask := op.access.mask:
            fields.append(f"inside=lambda at: {' & '.join(f'({self.size(n)} >= 0)' for n in mask)}")
        return f"{self.names[op]} = Stream({', '.join([self.memory(op, known), *fields])})"

    def description(self) -> list[str]:
        kernel = self.kernel
        once = list(filter(kernel.once_per_launch, kernel.stores))
        hoisted = [node for node in kernel.inner_loops if kernel.rows and not kernel.varies[node]]
        launch = _Body(self, None)
        launch.write(once, hoisted)
        for node, name in self.totals.items():
            by_column = bool(kernel.varies[node])
            start = f'totals.Totals("{node.kind}", {type_name(node)}, {by_column=})'
            launch.scope.lines.append(f"{name} = yield {start}")
        if by_row := [store for store in kernel.stores if store not in once]:
            each = _Body(self, launch)
            each.write(by_row)
            launch.add_function(["def each_row(at):", *indent(each.scope.lines), ""])
            launch.scope.lines.append("yield kernel.EachRow(each_row)")
        for node, name in self.totals.items():
            streams = ", ".join(self.names[store] for store in kernel.stores if store.value is node)
            launch.scope.lines.append(f"yield totals.StorePartials({name}, [{streams}])")

        chunk = self.schedule.chunk
        reach = {kernel.cols[0]: chunk} if self.schedule.peel else kernel.chunk_shape(chunk) or {}
        fields = [
            "schedule=SCHEDULE",
            f"shared_bytes={shared_bytes(kernel, self.variant)}",
            f"rows={group(kernel.rows)}",
            f"cols={group(kernel.cols)}",
            f"reach={ {axis.name: count for axis, count in reach.items()} }".replace("'", '"'),
            f"reductions={len(kernel.row_reductions)}",
            "body=body",
        ]
        if held := held_loads(kernel, self.variant):
            fields.append(f"held=[{', '.join(self.names[op] for op in held)}]")
        if ahead := prefetched_loads(kernel):
            fields.append(f"prefetched=[{', '.join(self.names[op] for op in ahead)}]")
        if is_persistent(kernel):
            fields.append("persistent=True")
        if self.schedule.transposed and any(self.variant.layouts):
            fields.append("adjacent_rows=True")
        if self.schedule.peel:
            narrowest = min(filter(self.layouts.get, kernel.accesses), key=lambda op: op.dtype.size)
            fields.append(f"aligned_to={self.names[narrowest]}")
        return [
            *(self.stream(op) for op in kernel.accesses if op.buffer.role != "scalar"),
            *["", "def body(at):", *indent(launch.scope.lines), ""],
            *items("return kernel.Work(", fields, ")"),
        ]


class _Body:
    """The code for the launch or for a row: its variables, and the functions that they need."""

    def __init__(self, module: RowModule, outer: _Body | None) -> None:
        self.module, self.kernel = module, module.kernel
        self.scope = Scope(self.leaf(None), module.target, module.numbers)
        self.scope.names.update(outer.scope.names if outer else {})
        self.defined: dict[Value, str] = {}

    def leaf(self, defining: Value | None) -> Callable[[Value, Scope], str | None]:
        module, kernel = self.module, self.kernel

        def spell(node: Value, scope: Scope) -> str | None:
            if defining is not None and node in self.scope.names:
                return self.scope.names[node]
            if node in self.defined and not is_free(node):
                return f"{self.defined[node]}(at)"
            if isinstance(node, Load):
                given = ", ".join(["at", *map(scope.value, node.operands)])
                return module.names[node] + ("" if node.by_value else f".load({given})")
            if isinstance(node, Index):
                return f"Int64({module.size(node.value)})"
            if isinstance(node, Unpair) and node.value not in module.along:
                return scope.value(node.value)
            if isinstance(node, Unpair):
                step = columns_after(kernel.cols, node.axis)
                return f"{self.function(node.value)}(at.part({node.part}, {step}))"
            if not isinstance(node, Reduce):
                return None
            over = node.over
            how = f'"{node.kind}", {type_name(node)}, {self.function(node.term)}'
            if over[0] not in kernel.cols:
                return f"yield steps.ReduceOver({group(over)}, {how})"
            step = columns_after(kernel.cols, over[-1])
            every = f", every={step}" if step > 1 else ""
            if block := kernel.block_of(node):
                return f"at.reduce_block({block[0]}, {how}{every})"
            reads = (load for load in self.reads([node.term]) if not load.indirect)
            return f"yield steps.Reduce({self.streams(reads)}, {how}{every})"

        return spell

    def function(self, node: Value) -> str:
        return (
            self.defined[node] if node in self.defined else f"lambda at: {self.scope.value(node)}"
        )

    def define(self, node: Value) -> None:
        scope = Scope(self.leaf(node), self.module.target, self.module.numbers)
        in_row = bool(self.kernel.varies[node] & {axis.name for axis in self.kernel.cols})
        self.defined[node], lines = definition(
            node, scope, self.module.level(node) if in_row else 1
        )
        self.add_function(lines)

    def add_function(self, lines: list[str]) -> None:
        self.scope.lines += lines if self.scope.lines[-1:] in ([], [""]) else ["", *lines]

    def write(self, stores: Sequence[Store], also: Sequence[Value] = ()) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        module, scope = self.module, self.scope
        needed = [*also, *(node for store in stores for node in store_inputs(self.kernel, store))]
        for node in postorder(needed, lambda n: () if n in scope.names else n.operands):
            if node in module.functions:
                self.define(node)
            elif node not in module.along:
                scope.value(node)

        wide: list[str] = []
        narrow: list[str] = []
        for store in stores:
            name, inputs = module.names[store], store_inputs(self.kernel, store)
            functions = list(map(self.function, inputs))
            if isinstance(store.value, Pair):
                functions[:2] = [f"pair({functions[0]}, {functions[1]})"]
            every = module.level(store) if store in module.along else 1
            writer = f"Writer({name}, {every}, {', '.join(functions)})"
            if isinstance(store.value, Reduce) and store.value in module.totals:
                writer = f"totals.Adder({module.totals[store.value]}, {functions[0]})"
            if isinstance(store, Fill):
                scope.lines.append(f"yield steps.Fill({group(store.over)}, {writer})")
            else:
                (wide if store in module.along else narrow).append(writer)
        # Two stores of one column reduction share an adder.
        scope.lines += (f"yield steps.Store({writer})" for writer in dict.fromkeys(narrow))
        if wide := list(dict.fromkeys(wide)):
            reads = self.reads(needed)
            early = [] if any(load.indirect for load in reads) else reads
            scope.lines += items("yield steps.Write(", [self.streams(early), *wide], ")")

    def reads(self, needed: Sequence[Value]) -> list[Load]:
        """The loads of the pass that computes `needed`."""
        along = self.module.along
        used = postorder(needed, lambda node: node.operands if node in along else ())
        return [node for node in used if isinstance(node, Load) and node in along]

    def streams(self, loads: Iterable[Load]) -> str:
        return f"[{', '.join(self.module.names[load] for load in loads)}]"
