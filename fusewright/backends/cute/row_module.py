"""The module of a row kernel.

A value that is the same for a whole row is a local variable. One that varies along the row is
computed by a function of the column, and has its own if it is shared or spans several columns.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from fusewright.backends.cute.body import Scope, before_store, size_text, type_name
from fusewright.backends.cute.module import DEVICE, Module, group, indent, items
from fusewright.backends.cute.row_variants import held_loads, is_persistent, shared_bytes
from fusewright.ir import chunks, sizes
from fusewright.ir.graph import Node, postorder, reachable
from fusewright.ir.program import Kernel, RowSchedule, Variant, access_of, extent_of
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target


def _is_free(node: Node) -> bool:
    """Whether to spell `node` again wherever it is used. The skeleton loads each element once."""
    widens = node.op == "cast" and node.dtype == node.operand.dtype.wide and _is_free(node.operand)
    return widens or not node.operands


class RowModule(Module):
    skeleton = "row"
    imports = (
        f"from {DEVICE} import ops, row",
        f"from {DEVICE}.columns import Stream, pair, shared",
    )

    def __init__(self, kernel: Kernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        assert isinstance(variant.schedule, RowSchedule)
        self.schedule = variant.schedule
        self.numbers = itertools.count()
        rows = {axis.name for axis in kernel.rows}
        self.along = {node for node in kernel.body if kernel.varies[node] - rows}
        users = (node for node in kernel.body if node.op not in ("store", "pair"))
        self.computed_with = {operand for node in users for operand in node.operands}
        self.functions = self._find_functions()

    def inputs(self, store: Node) -> list[Node]:
        """A value that is rounded anyway is stored so, which frees the unrounded one early."""
        value, *position = store.operands
        parts = value.operands if value.op == "pair" else [value]
        return [*(x if x in self.computed_with else before_store(x) for x in parts), *position]

    def _find_functions(self) -> set[Node]:
        kernel = self.kernel
        called = {node for store in kernel.stores for node in self.inputs(store)}
        called |= {node.operand for node in kernel.body if node.op in ("reduce", "unpair")}
        live = reachable(node for store in kernel.stores for node in self.inputs(store))
        callers: dict[Node, set[Node]] = {}
        functions = set()
        for node in reversed(live):
            owners = callers.get(node, set())
            inline = len(owners) == 1 and self.level(node) == self.level(next(iter(owners)))
            if node in self.along and (node in called or not (inline or _is_free(node))):
                functions.add(node)
                owners = {node}
            for operand in node.operands:
                callers.setdefault(operand, set()).update(owners)
        return functions

    def level(self, node: Node) -> int:
        return chunks.level(self.kernel, node)

    def size(self, size: Size) -> str:
        axes = sizes.symbols(size) & {axis.name for axis in self.kernel.axes}
        return size_text(size, {name: f'at["{name}"]' for name in axes})

    def stream(self, edge: Node) -> str:
        packing, fields, known = self.packings[edge], [], {}
        if packing:
            dense = packing.groups[0]
            known = {
                axis: sizes.estimate(extent_of(dense[i + 1 :])) for i, axis in enumerate(dense)
            }
            fields.append(f"access={packing.alignment}")
        if limits := access_of(edge).limits:
            fields.append(
                f"inside=lambda at: {' & '.join(f'({self.size(n)} >= 0)' for n in limits)}"
            )
        return f"{self.names[edge]} = Stream({', '.join([self.memory(edge, known), *fields])})"

    def description(self) -> list[str]:
        kernel = self.kernel
        once = [edge for edge in kernel.stores if kernel.for_whole_launch(edge)]
        own = [n for n in kernel.find("reduce") if n.attrs["over"][0] not in kernel.cols]
        hoisted = [node for node in own if kernel.rows and not kernel.varies[node]]
        launch = _Body(self, None)
        launch.write(once, hoisted)
        each = _Body(self, launch)
        each.write([edge for edge in kernel.stores if edge not in once])
        each_row = ["def each_row(this):", *indent(["at = this.here", *each.scope.lines])]
        before = ["at = this.here", *launch.scope.lines, ""] if launch.scope.lines else []

        reach = chunks.digits(kernel.cols, self.schedule.chunk) or {}
        held = held_loads(kernel, self.variant)
        fields = [
            "schedule=SCHEDULE",
            f"shared_bytes={shared_bytes(kernel, self.variant)}",
            f"rows={group(kernel.rows)}",
            f"cols={group(kernel.cols)}",
            f"reach={ {axis.name: count for axis, count in reach.items()} }".replace("'", '"'),
            f"reductions={len(chunks.row_reductions(kernel))}",
            f"persistent={is_persistent(kernel)}",
            f"held=[{', '.join(self.names[edge] for edge in held)}]",
            "body=body",
        ]
        return [
            *(self.stream(edge) for edge in kernel.edges if not self.by_value(edge)),
            *["", "def body(this):"],
            *indent([*before, *each_row, "", "this.rows(each_row)"]),
            "",
            *items("return row.Rows(", fields, ")"),
        ]


class _Body:
    """The code for the launch or for a row: its variables, and the functions that they need."""

    def __init__(self, module: RowModule, outer: _Body | None) -> None:
        self.module, self.kernel = module, module.kernel
        self.scope = Scope(self.leaf(None), module.target, module.numbers)
        self.scope.names.update(outer.scope.names if outer else {})
        self.defined: dict[Node, str] = {}

    def leaf(self, defining: Node | None) -> Callable[[Node, Scope], str | None]:
        module, kernel = self.module, self.kernel

        def spell(node: Node, scope: Scope) -> str | None:
            if defining is not None and node in self.scope.names:
                return self.scope.names[node]
            if node in self.defined and not _is_free(node):
                return f"{self.defined[node]}(at)"
            if node.op == "load":
                given = ", ".join(["at", *map(scope.value, node.operands)])
                return module.names[node] + ("" if module.by_value(node) else f".load({given})")
            if node.op == "index":
                return f"Int64({module.size(node.attrs['value'])})"
            if node.op == "unpair" and node.operand not in module.along:
                return scope.value(node.operand)
            if node.op == "unpair":
                step = chunks.columns_after(kernel, node.attrs["axis"])
                return f"{self.function(node.operand)}(at.part({node.attrs['part']}, {step}))"
            if node.op != "reduce":
                return None
            over = node.attrs["over"]
            fold = f'"{node.attrs["kind"]}", {type_name(node)}, {self.function(node.operand)}'
            if over[0] not in kernel.cols:
                return f"this.reduce_over({group(over)}, {fold})"
            step = chunks.columns_after(kernel, over[-1])
            every = f", every={step}" if step > 1 else ""
            if block := chunks.block_of(kernel, node):
                return f"at.reduce_block({block[0]}, {fold}{every})"
            return f"this.reduce({fold}{every})"

        return spell

    def function(self, node: Node) -> str:
        return (
            self.defined[node] if node in self.defined else f"lambda at: {self.scope.value(node)}"
        )

    def define(self, node: Node) -> None:
        scope = Scope(self.leaf(node), self.module.target, self.module.numbers)
        result, name, level = scope.value(node), self.scope.fresh("f"), self.module.level(node)
        lines = [*scope.lines, f"return {result}"]
        if scope.lines and scope.lines[-1].startswith(f"{result} = "):
            lines[-2:] = [f"return {scope.lines[-1].partition(' = ')[2]}"]
        in_row = bool(self.kernel.varies[node] & {axis.name for axis in self.kernel.cols})
        memo = [f"@shared({level if in_row else 1})"] if not _is_free(node) else []
        gap = [""] if self.scope.lines[-1:] != [""] else []
        self.scope.lines += [*gap, *memo, f"def {name}(at):", *indent(lines), ""]
        self.defined[node] = name

    def write(self, stores: Sequence[Node], also: Sequence[Node] = ()) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        module, scope = self.module, self.scope
        needed = [*also, *(node for store in stores for node in module.inputs(store))]
        for node in postorder(needed, lambda n: () if n in scope.names else n.operands):
            if node in module.functions:
                self.define(node)
            elif node not in module.along:
                scope.value(node)

        wide = []
        for store in stores:
            name, inputs = module.names[store], module.inputs(store)
            functions = list(map(self.function, inputs))
            if store.operands[0].op == "pair":
                functions[:2] = [f"pair({functions[0]}, {functions[1]})"]
            if "over" in store.attrs:
                scope.lines.append(
                    f"this.spread({group(store.attrs['over'])}, {name}, {', '.join(functions)})"
                )
            elif store in module.along:
                wide.append(f"{name}.writer({module.level(store)}, {', '.join(functions)})")
            else:
                scope.lines.append(f"this.store({name}, {', '.join(map(scope.value, inputs))})")
        if wide:
            used = postorder(needed, lambda node: node.operands if node in module.along else ())
            loads = (n for n in used if n.op == "load" and n in module.along and not n.operands)
            reads = [module.names[n] for n in loads if module.packings[n] or module.level(n) == 1]
            scope.lines += items("this.write(", [f"[{', '.join(reads)}]", *wide], ")")
