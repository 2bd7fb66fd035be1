"""The module of a GEMM kernel: an object for each edge, and functions for the epilogue's values."""

from __future__ import annotations

import math

from fusewright.backends.body import indent, items, size_text
from fusewright.backends.cute.body import Scope, type_name
from fusewright.backends.cute.functions import definition, find_functions, is_free, store_inputs
from fusewright.backends.cute.gemm_cost import HopperModel
from fusewright.backends.cute.gemm_edges import coalesced_count, scale_grain
from fusewright.backends.cute.gemm_needs import Needs
from fusewright.backends.cute.gemm_schedule import Schedule
from fusewright.backends.cute.module import DEVICE, Module, group
from fusewright.backends.tiles import block_shape
from fusewright.ir import chunks
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    PAIR,
    Kernel,
    Variant,
    access_of,
    extent_of,
    in_role,
)
from fusewright.ir.target import Target


class GemmModule(Module):
    skeleton = "sm90"
    needs_of: type[Needs] = Needs
    cost_model: type[HopperModel] = HopperModel

    def __init__(self, kernel: Kernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        assert isinstance(variant.schedule, Schedule)
        self.schedule, self.dots = variant.schedule, kernel.find("dot")
        self.needs = self.needs_of(kernel)
        self.imports = (
            f"from {DEVICE} import bulk, coalesced, direct, ops, partials, {self.skeleton}",
            f"from {DEVICE}.problem import Gemm, Operand, Scales",
        )
        self.packed: set[Node] = set()
        """Arithmetic that is done for two neighbouring columns at once."""
        self.defined: dict[Node, str] = {}
        self.read: dict[Node, str] = {}

    def level(self, node: Node) -> int:
        """How many neighbouring columns of a subtile share one value of `node`."""
        if not self.kernel.varies[node] & {axis.name for axis in self.kernel.cols}:
            return self.schedule.subtile
        return math.gcd(chunks.level(self.kernel, node), self.schedule.subtile)

    def leaf(self, node: Node, scope: Scope) -> str | None:
        if node in self.defined and not is_free(node):
            return f"{self.defined[node]}(at)"
        if node in self.packed:
            return f'at.packed("{node.op}", {", ".join(self.defined[x] for x in node.operands)})'
        if node.op == "dot":
            paired = PAIR.name in self.kernel.varies[node]
            return "at.sum(0), at.sum(1)" if paired else f"at.sum({self.dots.index(node)})"
        if node.op == "load" and self.by_value(node):
            return self.names[node]
        if node.op == "load":
            source = self.read.setdefault(node, f"read_{self.names[node]}")
            return f"at.load({', '.join([source, *(self.defined[x] for x in node.operands)])})"
        if node.op == "index":
            return f"Int64({self.size(node.attrs['value'])})"
        if node.op == "unpair" and node.attrs["axis"] != PAIR:
            step = chunks.columns_after(self.kernel, node.attrs["axis"])
            return f"{self.defined[node.operand]}(at.part({node.attrs['part']}, {step}))"
        if node.op == "block_reduce":
            fold = f'"{node.attrs["kind"]}", {type_name(node)}, {self.defined[node.operand]}'
            return f"at.reduce_block({block_shape(self.kernel, node)}, {fold})"
        return None

    def tile(self, edge: Node, kind: str, *given: str) -> str:
        arguments = ", ".join([self.memory(edge), *given])
        if self.packings[edge] and edge not in self.kernel.operands:
            return f"bulk.{kind}({arguments})"
        if self.schedule.buffers and (count := coalesced_count(self.kernel, edge)):
            return f"coalesced.{kind}({arguments}, count={count})"
        axes = (
            *self.kernel.batch * (not self.kernel.offsets),
            *self.kernel.rows,
            *self.kernel.cols,
        )
        once = [axis.name for axis in axes if axis.name not in self.kernel.varies[edge]]
        if edge.op == "store" and once:
            arguments += f", every={self.level(edge)}, once={once}".replace("'", '"')
        return f"direct.{kind}({arguments})"

    def input(self, edge: Node) -> str:
        by_row, by_col = (access_of(edge).among(g) for g in (self.kernel.rows, self.kernel.cols))
        if edge.operands or (by_row and by_col):
            return self.tile(edge, "TileLoad")
        if "over" in edge.attrs:
            fold = f'{group(edge.attrs["over"])}, "{edge.attrs["kind"]}"'
            return f"partials.RowTotals({self.memory(edge)}, {fold})"
        kind = "ColumnVector" if by_row else "RowVector" if by_col else "Scalar"
        return f"direct.{kind}({self.memory(edge)})"

    def output(self, edge: Node) -> str:
        kernel, value = self.kernel, edge.operands[0]
        functions = [self.defined[node] for node in store_inputs(kernel, edge)]
        if "over" in edge.attrs:
            given = [group(edge.attrs["over"]), self.memory(edge), *functions]
            return f"direct.Fill({', '.join(given)})"
        if value.op == "pair":
            functions = [f"lambda at: ({functions[0]}(at), {functions[1]}(at))"]
        if value.op != "reduce":
            return self.tile(edge, "TileStore", *functions)
        rows, cols = (set(g) & set(value.attrs["over"]) for g in (kernel.rows, kernel.cols))
        kind = "Scalar" if rows and cols else "Column" if rows else "Row"
        given = [self.memory(edge), f'"{value.attrs["kind"]}"', *functions]
        return f"partials.{kind}Partials({', '.join(given)})"

    def operand(self, dot: Node, role: str) -> str:
        edge = dot.operands["ab".index(role)]
        packing = self.packings[edge]
        assert packing is not None
        fields = [self.memory(edge), '"k"' if packing.groups[0] == self.kernel.depth else '"mn"']
        if packing.alignment != ALIGNMENT:
            fields.append(f"alignment={packing.alignment}")
        if scale := in_role(dot, role):
            grain = scale_grain(self.kernel, role, self.schedule)
            given = [self.memory(scale), str(scale.attrs["block"]), f"grain={grain}"]
            given += [f"position=lambda at: {self.size(x.attrs['value'])}" for x in scale.operands]
            given += [
                f"{key}={scale.attrs[key]}" for key in ("codes", "swizzled") if key in scale.attrs
            ]
            fields.append(f"scales=Scales({', '.join(given)})")
        return f"Operand({', '.join(fields)})"

    def groups(self) -> list[str]:
        kernel = self.kernel
        ends = {"rows": kernel.height, "cols": kernel.width}
        lines = []
        for name in ("batch", "rows", "cols", "depth"):
            axes = getattr(kernel, name)
            short = name in ends and ends[name] != extent_of(axes)
            ending = f".ending_at({size_text(ends[name])})" if short else ""
            lines.append(f"{name}={group(axes)}{ending}")
        return lines

    def mainloop(self) -> list[str]:
        return ["promotes=True"] * self.needs.promotes

    def description(self) -> list[str]:
        kernel, functions = self.kernel, []
        terms = [operand for node in self.packed for operand in node.operands]
        wanted = find_functions(kernel, set(kernel.body) - kernel.mainloop_loads, self.level, terms)
        for node in (node for node in kernel.body if node in wanted):
            scope = Scope(self.leaf, self.target, self.numbers)
            self.defined[node], lines = definition(node, scope, self.level(node))
            functions += lines

        inputs = [f"{name} = {self.input(edge)}" for edge, name in self.read.items()]
        fills = [edge for edge in kernel.stores if kernel.for_whole_launch(edge)]
        fields = [
            "schedule=SCHEDULE,",
            f"shared_bytes={self.needs.shared_bytes(self.variant)},",
            *(f"{line}," for line in self.groups()),
            f"a={self.operand(self.dots[0], 'a')},",
            *items("b=[", (self.operand(dot, "b") for dot in self.dots), "],"),
            *items("outputs=[", (self.output(e) for e in kernel.stores if e not in fills), "],"),
        ]
        if inputs:
            fields.append(f"inputs=[{', '.join(self.read.values())}],")
        if fills:
            fields += items("fills=[", map(self.output, fills), "],")
        if kernel.offsets:
            fields.append(f"offsets={self.memory(kernel.offsets)},")
        fields += [f"{field}," for field in self.mainloop()]
        return [*inputs, *[""] * bool(inputs), *functions, "return Gemm(", *indent(fields), ")"]
