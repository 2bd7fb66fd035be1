"""The module of a row kernel.

A value that is the same for a whole row is a local variable. One that varies along the row is
computed by a function of the column.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusewright.backends.body import indent, items
from fusewright.backends.cute.body import Scope, type_name
from fusewright.backends.cute.functions import definition, find_functions, is_free, store_inputs
from fusewright.backends.cute.module import Module, group
from fusewright.backends.cute.row.variants import held_loads, is_persistent, shared_bytes
from fusewright.backends.row_schedule import RowSchedule
from fusewright.ir import sizes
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
)
from fusewright.ir.target import Target

_DEVICE = "fusewright.backends.cute.row.device"


class RowModule(Module[RowKernel]):
    skeleton = "kernel"
    imports = (
        f"from {_DEVICE} import kernel",
        f"from {_DEVICE}.columns import Stream, pair",
    )

    def __init__(self, kernel: RowKernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        assert isinstance(variant.schedule, RowSchedule)
        self.schedule = variant.schedule
        rows = {axis.name for axis in kernel.rows}
        self.along = {node for node in kernel.body if kernel.varies[node] - rows}
        self.functions = find_functions(kernel, self.along, self.level, self.callees)

    def level(self, node: Value) -> int:
        return self.kernel.columns_sharing(node)

    def callees(self, node: Value) -> tuple[Value, ...]:
        return node.operands if isinstance(node, Reduce | Unpair) else ()

    def stream(self, op: MemoryOp) -> str:
        layout, fields, known = self.layouts[op], [], {}
        if layout:
            dense = layout.groups[0]
            known = {
                axis: sizes.estimate(extent_of(dense[i + 1 :])) for i, axis in enumerate(dense)
            }
            fields.append(f"access={layout.alignment}")
        if mask := op.access.mask:
            fields.append(f"inside=lambda at: {' & '.join(f'({self.size(n)} >= 0)' for n in mask)}")
        return f"{self.names[op]} = Stream({', '.join([self.memory(op, known), *fields])})"

    def description(self) -> list[str]:
        kernel = self.kernel
        once = list(filter(kernel.once_per_launch, kernel.stores))
        hoisted = [node for node in kernel.inner_loops if kernel.rows and not kernel.varies[node]]
        launch = _Body(self, None)
        launch.write(once, hoisted)
        each = _Body(self, launch)
        each.write([store for store in kernel.stores if store not in once])
        each_row = ["def each_row(this):", *indent(["at = this.here", *each.scope.lines])]
        before = ["at = this.here", *launch.scope.lines, ""] if launch.scope.lines else []

        reach = kernel.chunk_shape(self.schedule.chunk) or {}
        held = held_loads(kernel, self.variant)
        fields = [
            "schedule=SCHEDULE",
            f"shared_bytes={shared_bytes(kernel, self.variant)}",
            f"rows={group(kernel.rows)}",
            f"cols={group(kernel.cols)}",
            f"reach={ {axis.name: count for axis, count in reach.items()} }".replace("'", '"'),
            f"reductions={len(kernel.row_reductions)}",
            f"persistent={is_persistent(kernel)}",
            f"held=[{', '.join(self.names[op] for op in held)}]",
            "body=body",
        ]
        return [
            *(self.stream(op) for op in kernel.accesses if op.buffer.role != "scalar"),
            *["", "def body(this):"],
            *indent([*before, *each_row, "", "this.rows(each_row)"]),
            "",
            *items("return kernel.Rows(", fields, ")"),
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
                return f"this.reduce_over({group(over)}, {how})"
            step = columns_after(kernel.cols, over[-1])
            every = f", every={step}" if step > 1 else ""
            if block := kernel.block_of(node):
                return f"at.reduce_block({block[0]}, {how}{every})"
            return f"this.reduce({how}{every})"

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
        self.scope.lines += lines if self.scope.lines[-1:] == [""] else ["", *lines]

    def write(self, stores: Sequence[Store], also: Sequence[Value] = ()) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        module, scope = self.module, self.scope
        needed = [*also, *(node for store in stores for node in store_inputs(self.kernel, store))]
        for node in postorder(needed, lambda n: () if n in scope.names else n.operands):
            if node in module.functions:
                self.define(node)
            elif node not in module.along:
                scope.value(node)

        wide = []
        for store in stores:
            name, inputs = module.names[store], store_inputs(self.kernel, store)
            functions = list(map(self.function, inputs))
            if isinstance(store.value, Pair):
                functions[:2] = [f"pair({functions[0]}, {functions[1]})"]
            if isinstance(store, Fill):
                scope.lines.append(
                    f"this.spread({group(store.over)}, {name}, {', '.join(functions)})"
                )
            elif store in module.along:
                wide.append(f"{name}.writer({module.level(store)}, {', '.join(functions)})")
            else:
                scope.lines.append(f"this.store({name}, {', '.join(map(scope.value, inputs))})")
        if wide:
            used = postorder(needed, lambda node: node.operands if node in module.along else ())
            loads = (
                n for n in used if isinstance(n, Load) and n in module.along and not n.indirect
            )
            reads = [module.names[n] for n in loads if module.layouts[n] or module.level(n) == 1]
            scope.lines += items("this.write(", [f"[{', '.join(reads)}]", *wide], ")")
