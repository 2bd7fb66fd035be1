"""The module of a GEMM kernel: one function for the body, and an object for each edge."""

from __future__ import annotations

from fusewright.backends.cute.body import Scope, size_text
from fusewright.backends.cute.gemm_variants import shared_bytes
from fusewright.backends.cute.module import DEVICE, Module, group, indent, items
from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.program import PAIR, Kernel, Variant, access_of
from fusewright.ir.target import Target


class GemmModule(Module):
    skeleton = "sm90"
    imports = (
        f"from {DEVICE} import direct, ops, partials, sm90, staged",
        f"from {DEVICE}.problem import Gemm, Operand",
    )

    def __init__(self, kernel: Kernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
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

    def leaf(self, node: Node, scope: Scope) -> str | None:
        if node.op not in ("dot", "load", "index"):
            return None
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
        scope = Scope(self.leaf, self.target)
        values = [edge.operand for edge in self.kernel.stores]
        results = [scope.stored(v.operand if v.op == "reduce" else v) for v in values]
        given = [*(f"acc{part}" for part in range(self.kernel.parts)), *self.inputs]
        lines = [*scope.lines, f"return [{', '.join(results)}]"]
        return [f"def body({', '.join(given)}):", *indent(lines), "", ""]

    def description(self) -> list[str]:
        kernel = self.kernel
        fields = [
            "schedule=SCHEDULE,",
            f"shared_bytes={shared_bytes(kernel, self.variant)},",
            *(f"{g}={group(getattr(kernel, g))}," for g in ("batch", "rows", "cols", "depth")),
            f"a={self.operand(self.dots[0].operands[0])},",
            *items("b=[", (self.operand(dot.operands[1]) for dot in self.dots), "],"),
            "body=body,",
            *(items("inputs=[", self.inputs.values(), "],") if self.inputs else ["inputs=[],"]),
            *items("outputs=[", map(self.output, kernel.stores), "],"),
        ]
        return ["return Gemm(", *indent(fields), ")"]
