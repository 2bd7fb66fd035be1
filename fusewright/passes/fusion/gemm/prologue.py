"""Index propagation along K, from a GEMM's operand down to memory."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.graph import Node
from fusewright.ir.kernels import Axis, Const, Index, Pointwise, Value
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.reader import INDIRECT, Reader, Step


def _chosen(condition: Value, first: Value, second: Value) -> Value:
    """A rounding stays outermost, where a store does it for free."""
    if first.op == second.op == "cast" and first.operands[0].dtype == second.operands[0].dtype:
        return first.with_operands([_chosen(condition, *first.operands, *second.operands)])
    return Pointwise("select", (condition, first, second), first.dtype)


def _before(run: Size, count: int) -> Value:
    """Whether `run` is among the first `count`."""
    if count == 1:
        return Pointwise("eq", (Index(run), Const(0, I64)), BOOL)
    return Pointwise("lt", (Index(run), Const(count, I64)), BOOL)


def part_at(run: Size, ends: list[int], *parts: Value) -> Value:
    """The first of `parts` whose end lies beyond `run`."""
    result = parts[-1]
    for part, end in zip(parts[-2::-1], ends[-2::-1], strict=True):
        result = _chosen(_before(run, end), part, result)
    return result


class PrologueReader(Reader):
    """A mainloop runs one body over all of an operand, so no axis is split or rounded up."""

    def may_overshoot(self, node: Node) -> bool:
        return False

    def concat(self, node: Node, index: Shape) -> Step:
        """Parts of one length, such as the nibbles of a byte, are all computed and one is kept."""
        if part := self.part_of(node, index):
            return Step([part])
        axis, parts = node.attrs["axis"], node.operands
        run, within = self.pool.divmod(index[axis], parts[0].shape[axis], may_overshoot=False)
        needs = [(part, (*index[:axis], within, *index[axis + 1 :])) for part in parts]
        return Step(needs, lambda *values: part_at(run, [*range(1, len(parts) + 1)], *values))

    def gathered_axis(self, rows: Size) -> Axis:
        """With the table's length, since a table that misses its layout is copied whole."""
        return replace(INDIRECT, extent=rows)
