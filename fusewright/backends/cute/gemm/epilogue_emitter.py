"""An epilogue in an emitted module: an object for each access, and functions for its body."""

from __future__ import annotations

import math
from typing import TypeVar, cast

from fusewright.backends.body import items, size_text
from fusewright.backends.cute.body import Scope, type_name
from fusewright.backends.cute.conventions import M_TILE, N_TILE, PAIR
from fusewright.backends.cute.functions import (
    definition,
    find_functions,
    is_free,
    store_inputs,
    stored_values,
)
from fusewright.backends.cute.gemm.accesses import coalesced_count, tile_columns
from fusewright.backends.cute.gemm.schedule import EpilogueSchedule
from fusewright.backends.cute.module import Module, group
from fusewright.backends.tiles import block_shape, dots_by_part
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    Axes,
    BlockReduce,
    Dot,
    Fill,
    GemmKernel,
    Index,
    Load,
    MemoryOp,
    Pair,
    Reduce,
    ReducingLoad,
    Reduction,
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

GEMM_DEVICE = "fusewright.backends.cute.gemm.device"

_Kernel = TypeVar("_Kernel", bound=GemmKernel)


class EpilogueModule(Module[_Kernel]):
    """The module of any skeleton that ends in a GEMM's epilogue."""

    def __init__(self, kernel: _Kernel, variant: Variant, target: Target) -> None:
        super().__init__(kernel, variant, target)
        self.schedule = cast(EpilogueSchedule, variant.schedule)
        self.parts = dots_by_part(kernel)
        self.imports: tuple[str, ...] = (
            f"from {GEMM_DEVICE} import coalesced, direct, partials, tma_tiles",
            f"from {GEMM_DEVICE}.fills import Fill",
        )
        self.roles |= dict.fromkeys(kernel.pair_axes, PAIR)
        self.roles |= zip(kernel.partial_axes, (M_TILE, N_TILE), strict=False)
        self.packed: set[Value] = set()
        """Arithmetic that is done for two neighbouring columns at once."""
        self.defined: dict[Value, str] = {}
        self.read: dict[Load, str] = {}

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
            if tile_columns(kernel, op):
                return f"tma_tiles.{kind}({arguments})"
            return f"direct.TileLoad({self.memory(op, {kernel.n[-1]: 1})}, run=2)"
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

    def groups(self) -> list[str]:
        def ending_at(axes: Axes, end: Size) -> str:
            return group(axes) + ("" if end == extent_of(axes) else f".ending_at({size_text(end)})")

        kernel = self.kernel
        return [
            f"batch={group(kernel.batch)},",
            f"m={ending_at(kernel.m, kernel.m_extent)},",
            f"n={ending_at(kernel.n, kernel.n_extent)},",
            f"k={group(kernel.products[0].k)},",
        ]

    def epilogue(self) -> tuple[list[str], list[str]]:
        """The lines that define its inputs and functions, and the fields that list its accesses."""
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
        fields = items("outputs=[", (self.output(s) for s in kernel.stores if s not in fills), "],")
        if inputs:
            fields.append(f"inputs=[{', '.join(self.read.values())}],")
            inputs.append("")
        if fills:
            fields += items("fills=[", map(self.output, fills), "],")
        return [*inputs, *functions], fields
