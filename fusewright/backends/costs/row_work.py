"""What a row kernel must move and compute under any schedule."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fusewright.backends.costs.sectors import Sectors
from fusewright.backends.vectors import dense_across_rows
from fusewright.ir import sizes
from fusewright.ir.kernels import Axis, MemoryOp, Reduce, RowKernel, Value
from fusewright.ir.regions import Extents
from fusewright.ir.target import Target

_INSTRUCTIONS = {
    **dict.fromkeys(("exp", "exp2", "rcp", "rsqrt"), 4),
    **dict.fromkeys(("div", "sqrt", "tanh"), 12),
    **dict.fromkeys(("log", "log1p", "expm1", "erf", "floordiv", "mod"), 24),
    **dict.fromkeys(("sin", "cos", "pow"), 60),
}
"""The ops that take more than one. The unit for special functions counts for its lower rate."""
_FP4_ROUNDING = 9
"""Instructions for each column, without a conversion in hardware."""


class RowWork:
    def __init__(self, kernel: RowKernel, target: Target, symbols: Mapping[str, int]) -> None:
        self.kernel, self.target, self.symbols = kernel, target, symbols
        self.sectors = {op: Sectors(kernel, op, symbols) for op in kernel.accesses}
        self.extents = Extents(self.count(kernel.rows), self.count(kernel.cols), 1, 1)

        self.reductions = len(kernel.find(Reduce)) - len(kernel.column_reductions)
        self.totals = len(kernel.row_reductions)
        writes = any(kernel.varies_along(op, kernel.cols) for op in kernel.stores)
        self.passes, self.loops = self.totals + writes, kernel.inner_loops
        self.partials = kernel.totals_for_a_column
        """For each column."""
        self.across = dense_across_rows(kernel)
        self.wide = {op for op in kernel.accesses if kernel.varies_along(op, kernel.cols)}
        last = kernel.rows[-1:]
        self.by_row = {x for x in kernel.body if not last or kernel.varies_along(x, last)}
        self.bytes = {op: op.dtype.size * self.count(self._axes(op)) for op in kernel.accesses}
        self._follows_m, self._follows_n = map(self._following, (kernel.rows, kernel.cols))

        wide = [node for node in kernel.body if kernel.varies_along(node, kernel.cols)]
        self.own = sum(self._instructions(node) for node in wide if node in self.by_row)
        """The instructions for each column of each row."""
        self.common = sum(map(self._instructions, wide)) - self.own
        """Those that the rows of one thread have in common."""
        self.once = len(kernel.body) - len(wide)
        """Those for a whole row."""

    def _following(self, axes: Iterable[Axis]) -> set[MemoryOp]:
        symbolic = tuple(axis for axis in axes if not isinstance(axis.extent, int))
        return {op for op in self.kernel.accesses if self.kernel.varies_along(op, symbolic)}

    def _axes(self, op: MemoryOp) -> Iterable[Axis]:
        return (axis for axis in self.kernel.axes if axis.name in self.kernel.varies[op])

    def count(self, axes: Iterable[Axis]) -> int:
        """An empty axis counts as one, so that sizes can be scaled from it."""
        return math.prod(max(1, sizes.evaluate(axis.extent, self.symbols)) for axis in axes)

    def _instructions(self, node: Value) -> float:
        """Loads and stores count as the instruction that unpacks or packs an element."""
        cost = 0 if node.widens else _INSTRUCTIONS.get(node.op, 1) * max(1, node.dtype.size // 4)
        if node.op == "pack_e2m1" and not self.target.converts_fp4:
            cost += _FP4_ROUNDING
        return cost / self.kernel.columns_sharing(node)

    def bytes_of(self, op: MemoryOp, at: Extents) -> Any:
        """Those at `symbols`, scaled along each symbolic axis that `op` follows."""
        moved = float(self.bytes[op])
        if op in self._follows_m:
            moved = moved * at.m / self.extents.m
        return moved * at.n / self.extents.n if op in self._follows_n else moved
