"""The module of a GEMM kernel: an object for each access, and functions for the epilogue."""

from __future__ import annotations

import math

from fusewright.backends.body import indent, items, size_text
from fusewright.backends.cute.body import Scope, type_name
from fusewright.backends.cute.conventions import K_BLOCK, M_TILE, N_TILE, PAIR, POSITION
from fusewright.backends.cute.functions import (
    definition,
    find_functions,
    is_free,
    store_inputs,
    stored_values,
)
from fusewright.backends.cute.gemm.accesses import coalesced_count, scale_grain
from fusewright.backends.cute.gemm.prologue_emitter import DecoderFunctions, Functions
from fusewright.backends.cute.gemm.prologues import gathered_load
from fusewright.backends.cute.gemm.resources import Resources
from fusewright.backends.cute.gemm.schedule import Schedule
from fusewright.backends.cute.module import Module, group
from fusewright.backends.tiles import block_shape, dots_by_part
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    ALIGNMENT,
    Axes,
    BlockReduce,
    Dot,
    Fill,
    GemmKernel,
    Index,
    Load,
    MemoryOp,
    Operand,
    Pair,
    Reduce,
    ReducingLoad,
    Reduction,
    Scales,
    Store,
    Unpair,
    Value,
    Variant,
    columns_after,
    columns_sharing,
    extent_of,
)
from fusewright.ir.sizes import Size
from fusewright.ir.target import Target

_DEVICE = "fusewright.backends.cute.gemm.device"


class GemmModule(Module[GemmKernel]):
    skeleton = "sm90"
    resources_of: type[Resources] = Resources

    def __init__(self, kernel: GemmKernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        assert isinstance(variant.schedule, Schedule)
        self.schedule = variant.schedule
        self.parts = dots_by_part(kernel)
        self.resources = self.resources_of(kernel)
        self.imports: tuple[str, ...] = (
            f"from {_DEVICE} import coalesced, direct, partials, {self.skeleton}, tma_tiles",
            f"from {_DEVICE}.epilogue import FusedGemm",
            f"from {_DEVICE}.fills import Fill",
            f"from {_DEVICE}.problem import Operand, Scales",
        )
        self.roles |= dict.fromkeys(kernel.pair_axes, PAIR)
        self.roles |= zip(kernel.partial_axes, (M_TILE, N_TILE), strict=False)
        for scales in kernel.find(Scales):
            self.roles |= {scales.mn_block: POSITION, scales.k_block: K_BLOCK}
        self.packed: set[Value] = set()
        """Arithmetic that is done for two neighbouring columns at once."""
        self.defined: dict[Value, str] = {}
        self.read: dict[Load, str] = {}
        self.prologues: list[str] = []
        """The lines of their functions."""
        if kernel.prologues:
            self.imports += (
                f"from {_DEVICE}.nibbles import Nibbles",
                f"from {_DEVICE}.prologue import Prologue, Source, for_each_group",
            )

    def level(self, node: Value) -> int:
        """How many neighbouring columns of a subtile share one value of `node`."""
        kernel = self.kernel
        if not kernel.varies_along(node, kernel.n):
            return self.schedule.subtile
        return math.gcd(columns_sharing(kernel.n, kernel.varies[node]), self.schedule.subtile)

    def callees(self, node: Value) -> tuple[Value, ...]:
        across_columns = isinstance(node, Unpair) and node.axis != self.kernel.pair
        called = across_columns or isinstance(node, Reduction | Load) or node in self.packed
        return node.operands if called else ()

    def leaf(self, node: Value, scope: Scope) -> str | None:
        if node in self.defined and not is_free(node):
            return f"{self.defined[node]}(at)"
        if node in self.packed:
            return f'at.packed("{node.op}", {", ".join(self.defined[x] for x in node.operands)})'
        match node:
            case Dot() if self.kernel.is_paired(node):
                return "at.sum(0), at.sum(1)"
            case Dot():
                return f"at.sum({[node in part for part in self.parts].index(True)})"
            case Load() if node.by_value:
                return self.names[node]
            case Load():
                source = self.read.setdefault(node, f"read_{self.names[node]}")
                return f"at.load({', '.join([source, *(self.defined[x] for x in node.positions)])})"
            case Index():
                return f"Int64({self.size(node.value)})"
            case Unpair() if node.axis != self.kernel.pair:
                step = columns_after(self.kernel.n, node.axis)
                return f"{self.defined[node.value]}(at.part({node.part}, {step}))"
            case BlockReduce():
                how = f'"{node.kind}", {type_name(node)}, {self.defined[node.term]}'
                return f"at.reduce_block({block_shape(self.kernel, node)}, {how})"
        return None

    def tile(self, op: MemoryOp, kind: str, *given: str) -> str:
        kernel, arguments = self.kernel, ", ".join([self.memory(op), *given])
        if self.layouts[op] and op not in kernel.operand_axes:
            return f"tma_tiles.{kind}({arguments})"
        if self.schedule.buffers and (count := coalesced_count(kernel, op)):
            return f"coalesced.{'RowScatter' if op.indirect else kind}({arguments}, count={count})"
        axes = (*(() if kernel.offsets else kernel.batch), *kernel.m, *kernel.n)
        once = [axis.name for axis in axes if axis.name not in kernel.varies[op]]
        if isinstance(op, Store) and once:
            arguments += f", every={self.level(op)}, once={once}".replace("'", '"')
        return f"direct.{kind}({arguments})"

    def input(self, load: Load) -> str:
        by_row, by_col = load.access.among(self.kernel.m), load.access.among(self.kernel.n)
        if load.indirect or (by_row and by_col):
            return self.tile(load, "TileLoad")
        if isinstance(load, ReducingLoad):
            return f'partials.RowTotals({self.memory(load)}, {group(load.over)}, "{load.kind}")'
        kind = "ColumnVector" if by_row else "RowVector" if by_col else "Scalar"
        return f"direct.{kind}({self.memory(load)})"

    def output(self, store: Store) -> str:
        value = store.value
        functions = [self.defined[node] for node in store_inputs(self.kernel, store)]
        if isinstance(store, Fill):
            return f"Fill({', '.join([group(store.over), self.memory(store), *functions])})"
        if isinstance(value, Pair):
            functions = [f"lambda at: ({functions[0]}(at), {functions[1]}(at))"]
        if not isinstance(value, Reduce):
            return self.tile(store, "TileStore", *functions)
        over_m, over_n = self.kernel.reduces_over(value)
        kind = "Scalar" if over_m and over_n else "Column" if over_m else "Row"
        given = [self.memory(store), f'"{value.kind}"', *functions]
        return f"partials.{kind}Partials({', '.join(given)})"

    def operand(self, operand: Operand, load: Load, *more: str) -> str:
        """`load` is the one that goes through the pipeline."""
        layout, (mn, k) = self.layouts[load], self.kernel.operand_axes[operand.body]
        memory = self.memory(load, holding=operand.body if gathered_load(operand) else None)
        fields = [memory, '"mn"' if layout and layout.groups[0] == mn != k else '"k"']
        if layout and layout.alignment != ALIGNMENT:
            fields.append(f"alignment={layout.alignment}")
        if scales := operand.scales:
            grain = scale_grain(self.kernel, scales.side, self.schedule)
            given = [self.memory(scales), str(scales.block), f"grain={grain}"]
            if scales.mn is not None:
                given.append(f"position=lambda at: {self.size(scales.mn)}")
            if scales.codes:
                given.append(f"codes={scales.codes}")
            if scales.swizzled:
                given.append("swizzled=True")
            fields.append(f"scales=Scales({', '.join(given)})")
        return f"Operand({', '.join([*fields, *more])})"

    def activations(self, a: Operand) -> str:
        if (load := gathered_load(a)) is None:
            return self.operand(a, a.load)
        functions = Functions(self)
        position = functions.write(*load.positions)
        self.prologues += functions.lines
        return self.operand(a, load, f"position={position}")

    def stored_weights(self, b: Operand, *later_segments: Operand) -> str:
        memories = ", ".join(self.memory(each.load) for each in later_segments)
        return self.operand(b, b.load, *([f"later_segments=[{memories}]"] if memories else []))

    def weights(self, product: int) -> list[str]:
        """That product's B, for each part."""
        parts = [[dot.products[product].b for dot in part] for part in self.parts]
        if (decoder := self.resources.decoders.get(product)) is None:
            return [self.stored_weights(*segments) for segments in parts]
        functions, name = (
            DecoderFunctions(self, decoder, self.schedule.panels),
            f"prologue{product}",
        )
        prologue = functions.prologue()
        self.prologues += [*functions.lines, f"{name} = {prologue}", ""]
        loads = zip(parts, decoder.largest_loads, strict=True)
        return [self.operand(b, load, f"prologue={name}") for (b,), load in loads]

    def later_products(self) -> list[str]:
        """The fields of a sum of products."""
        (_, *later), factor, fields = self.kernel.products, self.kernel.dots[0].factor, []
        if later:
            each = (
                f"({group(k)}, {self.activations(a)}, [{', '.join(self.weights(number))}])"
                for number, (a, _, k) in enumerate(later, start=1)
            )
            fields += items("later_products=[", each, "],")
        if factor:
            fields.append(f"factor={Scope(self.leaf, self.target, self.numbers).value(factor)},")
        return fields

    def groups(self) -> list[str]:
        def ending_at(axes: Axes, end: Size) -> str:
            return group(axes) + ("" if end == extent_of(axes) else f".ending_at({size_text(end)})")

        kernel = self.kernel
        return [
            f"batch={group(kernel.batch)}",
            f"m={ending_at(kernel.m, kernel.m_extent)}",
            f"n={ending_at(kernel.n, kernel.n_extent)}",
            f"k={group(kernel.products[0].k)}",
        ]

    def mainloop(self) -> list[str]:
        return ["promotes=True"] if self.resources.promotes else []

    def description(self) -> list[str]:
        kernel, functions = self.kernel, []
        stored = stored_values(kernel)
        epilogue = set(postorder(stored, lambda x: () if isinstance(x, Dot) else x.operands))
        wanted = find_functions(stored, epilogue, self.level, self.callees)
        for node in (node for node in kernel.body if node in wanted):
            scope = Scope(self.leaf, self.target, self.numbers)
            self.defined[node], lines = definition(node, scope, self.level(node))
            functions += lines

        inputs = [f"{name} = {self.input(load)}" for load, name in self.read.items()]
        fills = kernel.find(Fill)
        fields = [
            "schedule=SCHEDULE,",
            f"shared_bytes={self.resources.shared_bytes(self.variant)},",
            *(f"{line}," for line in self.groups()),
            f"a={self.activations(kernel.products[0].a)},",
            *items("b=[", self.weights(0), "],"),
            *self.later_products(),
            *items("outputs=[", (self.output(s) for s in kernel.stores if s not in fills), "],"),
        ]
        if inputs:
            fields.append(f"inputs=[{', '.join(self.read.values())}],")
            inputs.append("")
        if fills:
            fields += items("fills=[", map(self.output, fills), "],")
        if kernel.offsets:
            fields.append(f"offsets={self.memory(kernel.offsets)},")
        fields += [f"{field}," for field in self.mainloop()]
        return [*self.prologues, *inputs, *functions, "return FusedGemm(", *indent(fields), ")"]
