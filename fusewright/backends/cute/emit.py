"""A kernel as a Python module: its generated body, and a description of it for a skeleton."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from fusewright.backends.cute.body import Scope, size_text, type_name
from fusewright.backends.cute.candidates import shared_bytes
from fusewright.ir import sizes
from fusewright.ir.graph import Node, postorder
from fusewright.ir.printer import format_schedule
from fusewright.ir.program import PAIR, Axes, Kernel, Packing, Variant, access_of

_DEVICE = "fusewright.backends.cute.device"


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def _items(opening: str, items: Iterable[str], closing: str) -> list[str]:
    return [opening, *_indent(f"{item}," for item in items), closing]


def _group(axes: Axes) -> str:
    return f"Group({', '.join(f'{axis.name}={size_text(axis.extent)}' for axis in axes)})"


class _Module:
    """What both skeletons share: the parameters, in the order that `Kernel` lays down."""

    skeleton: str
    imports: Sequence[str]

    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        self.kernel, self.variant = kernel, variant
        self.names: dict[Node, str] = {}
        for number, edge in enumerate(kernel.edges):
            # Users' names only get in as far as they are plain, and the number keeps them apart.
            stem = re.sub(r"[^A-Za-z]+", "_", access_of(edge).buffer.name).strip("_")[:24]
            self.names[edge] = f"{stem or 'arg'}_{number}"

    def by_value(self, edge: Node) -> bool:
        return access_of(edge).buffer.role == "scalar"

    def parameters(self) -> Iterator[list[tuple[str, str]]]:
        for edge, name in self.names.items():
            strides = [(f"{name}_{axis.name}", "Int64") for axis in self.kernel.strided(edge)]
            yield [(name, "Float32" if self.by_value(edge) else "Int64"), *strides]
        if self.kernel.symbols:
            yield [(name, "Int64") for name in self.kernel.symbols]

    def memory(self, edge: Node) -> str:
        name = self.names[edge]
        strides = ", ".join(f'"{a.name}": {name}_{a.name}' for a in self.kernel.strided(edge))
        return f"Memory({name}, {type_name(edge)}, {{{strides}}})"

    def definitions(self) -> list[str]:
        return []

    def description(self) -> list[str]:
        raise NotImplementedError

    def text(self) -> str:
        parameters, schedule = list(self.parameters()), self.variant.schedule
        names = [", ".join(name for name, _ in line) for line in parameters]
        typed = [", ".join(f"{name}: {kind}" for name, kind in line) for line in parameters]
        lines = [
            f'"""A {self.kernel.skeleton} kernel, emitted by Fusewright."""',
            "",
            "import cutlass.cute as cute",
            "from cutlass import Boolean, Float32, Int32, Int64",
            "",
            *self.imports,
            f"from {_DEVICE}.memory import Group, Memory",
            "from fusewright.ir import dtypes",
            f"from fusewright.ir.program import {type(schedule).__name__}",
            "",
            f"SCHEDULE = {type(schedule).__name__}({format_schedule(schedule)})",
            *["", ""],
            *self.definitions(),
            *_items("def describe(", names, "):"),
            *_indent(self.description()),
            *["", ""],
            "@cute.jit(preprocess=False)",
            *_items("def launch(", [*typed, "sm_count: Int64", "stream"], "):"),
            *_indent(_items("arguments = (", names, ")")),
            f"    {self.skeleton}.launch(describe, arguments, sm_count, stream)",
        ]
        return "\n".join(lines) + "\n"


class _GemmModule(_Module):
    skeleton = "sm90"
    imports = (
        f"from {_DEVICE} import direct, ops, partials, sm90, staged",
        f"from {_DEVICE}.problem import Gemm, Operand",
    )

    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        super().__init__(kernel, variant)
        self.packings: dict[Node, Packing | None] = dict(
            zip(kernel.edges, variant.packings, strict=True)
        )
        self.dots = kernel.find("dot")
        self.inputs: dict[str, str] = {}

    def input(self, edge: Node) -> str:
        access = access_of(edge)
        if self.by_value(edge):
            return f"direct.Uniform({self.names[edge]})"
        kinds = [["Scalar", "RowVector"], ["ColumnVector", "TileLoad"]]
        kind = kinds[bool(access.among(self.kernel.rows))][bool(access.among(self.kernel.cols))]
        staged = self.packings[edge] and edge not in self.kernel.operands
        return f"{'staged.StagedLoad' if staged else f'direct.{kind}'}({self.memory(edge)})"

    def output(self, edge: Node) -> str:
        value = edge.operand
        if value.op != "reduce":
            kind = "staged.StagedStore" if self.packings[edge] else "direct.TileStore"
            return f"{kind}({self.memory(edge)})"
        rows, cols = (
            set(g) & set(value.attrs["over"]) for g in (self.kernel.rows, self.kernel.cols)
        )
        kind = "Scalar" if rows and cols else "Column" if rows else "Row"
        return f'partials.{kind}Partials({self.memory(edge)}, "{value.attrs["kind"]}")'

    def operand(self, edge: Node) -> str:
        packing = self.packings[edge]
        along_k = packing is not None and packing.groups[0] == self.kernel.depth
        return f'Operand({self.memory(edge)}, "{"k" if along_k else "mn"}")'

    def leaf(self, node: Node, scope: Scope) -> str:
        if node.op == "dot":
            return (
                "(acc0, acc1)"
                if PAIR.name in self.kernel.varies[node]
                else f"acc{self.dots.index(node)}"
            )
        if node.op == "load":
            self.inputs[self.names[node]] = self.input(node)
            return self.names[node]
        axes, value = self.kernel.varies[node], node.attrs["value"]
        for name in sorted(sizes.symbols(value)):
            self.inputs[name] = (
                f'direct.Coordinate("{name}")' if name in axes else f"direct.Uniform({name})"
            )
        return f"Int64({size_text(value, {name: f'Int64({name})' for name in axes})})"

    def definitions(self) -> list[str]:
        scope = Scope(self.leaf)
        values = [edge.operand for edge in self.kernel.stores]
        results = [scope.stored(v.operand if v.op == "reduce" else v) for v in values]
        given = [*(f"acc{part}" for part in range(self.kernel.parts)), *self.inputs]
        lines = [*scope.lines, f"return [{', '.join(results)}]"]
        return [f"def body({', '.join(given)}):", *_indent(lines), "", ""]

    def description(self) -> list[str]:
        kernel = self.kernel
        fields = [
            "schedule=SCHEDULE,",
            f"shared_bytes={shared_bytes(kernel, self.variant)},",
            *(f"{g}={_group(getattr(kernel, g))}," for g in ("batch", "rows", "cols", "depth")),
            f"a={self.operand(self.dots[0].operands[0])},",
            *_items("b=[", (self.operand(dot.operands[1]) for dot in self.dots), "],"),
            "body=body,",
            *(_items("inputs=[", self.inputs.values(), "],") if self.inputs else ["inputs=[],"]),
            *_items("outputs=[", map(self.output, kernel.stores), "],"),
        ]
        return ["return Gemm(", *_indent(fields), ")"]


class _RowModule(_Module):
    skeleton = "row"
    imports = (f"from {_DEVICE} import ops, row",)

    def leaf(self, node: Node, scope: Scope) -> str:
        if node.op == "load":
            return self.names[node] if self.by_value(node) else f"{self.names[node]}.at(at).load()"
        if node.op == "index":
            spelled = {name: f'at["{name}"]' for name in self.kernel.varies[node]}
            return f"Int64({size_text(node.attrs['value'], spelled)})"
        inner = self.nested(scope, [node.operand])
        term, result = scope.fresh("term"), inner.value(node.operand)
        scope.lines += ["", f"def {term}(at):", *_indent([*inner.lines, f"return {result}"]), ""]
        return f'this.reduce("{node.attrs["kind"]}", {type_name(node)}, {_group(node.attrs["over"])}, {term})'

    def nested(self, scope: Scope, values: Sequence[Node]) -> Scope:
        """A scope for a loop that computes `values`, with all that is the same for a row hoisted."""
        rows = {axis.name for axis in self.kernel.rows}

        def inside(node: Node) -> tuple[Node, ...]:
            return () if self.kernel.varies[node] <= rows else node.operands

        for node in postorder(values, inside):
            if self.kernel.varies[node] <= rows:
                scope.value(node)
        return Scope(self.leaf, scope)

    def description(self) -> list[str]:
        kernel, scope = self.kernel, Scope(self.leaf)
        wide = [edge for edge in kernel.stores if access_of(edge).among(kernel.cols)]
        # Everything is read before anything is written, so a store may replace what was loaded.
        inner = self.nested(scope, [edge.operand for edge in kernel.stores])
        values = {
            edge: (inner if edge in wide else scope).stored(edge.operand) for edge in kernel.stores
        }
        lines = ["at = this.point", *scope.lines]
        lines += [
            f"this.store({self.names[e]}, {value})" for e, value in values.items() if e not in wide
        ]
        if wide:
            stores = [f"{self.names[edge]}.at(at).store({values[edge]})" for edge in wide]
            lines += [
                "",
                "def step(at):",
                *_indent(inner.lines + stores),
                "",
                "this.each_column(step)",
            ]
        views = [
            f"{name} = {self.memory(e)}" for e, name in self.names.items() if not self.by_value(e)
        ]
        shape = (
            f"{_group(kernel.rows)}, {_group(kernel.cols)}, reduces={bool(kernel.find('reduce'))}"
        )
        return [
            *views,
            "",
            "def body(this):",
            *_indent(lines),
            "",
            f"return row.Rows(SCHEDULE, {shape}, body=body)",
        ]


def module(kernel: Kernel, variant: Variant) -> str:
    return (_GemmModule if kernel.skeleton == "gemm" else _RowModule)(kernel, variant).text()
