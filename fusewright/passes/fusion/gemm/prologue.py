"""Index propagation along K, from a GEMM's operand down to memory."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.dtypes import BOOL, I64
from fusewright.ir.graph import Node, postorder
from fusewright.ir.kernels import Axis, Const, Index, Operand, Pointwise, Product, Scores, Value
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.axes import Role
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.reader import INDIRECT, Reader, Step, broadcast_index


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

    def refused(self, node: Node, refusal: Refusal) -> None:
        """No other kernel can compute an attention's scores, so its epilogue must give way."""
        work = postorder([node], lambda x: () if self.loads(x) else x.operands)
        if any(x.op == "scores" for x in work):
            raise refusal
        super().refused(node, refusal)

    def compute(self, node: Node, index: Shape, *, is_output: bool = False) -> Step:
        if node.op in ("reduce", "pad"):
            raise Refusal(f"a mainloop cannot {node.op}")
        if node.op != "scores":
            return super().compute(node, index)
        (a, b), (*batch, query, key) = node.operands, index
        (at,), axes, _ = self.pool.open(
            [self.pool.axis("h", a.shape[-1], Role.LOOP)], self.refinements
        )
        places = (a, (*batch, query, at)), (b, (*batch, at, key))
        needs = [(x, broadcast_index(place, x.shape)) for x, place in places]
        return Step(needs, lambda q, k: Scores(Product(Operand(q), Operand(k), axes)))

    def concat(self, node: Node, index: Shape) -> Step:
        """Parts of one length, such as the nibbles of a byte, are all computed and one is kept."""
        if part := self.part_of(node, index):
            return Step([part])
        axis, parts = node.attrs["axis"], node.operands
        if len({part.shape for part in parts}) > 1:
            raise Refusal("a mainloop can only choose among parts of one length")
        run, within = self.pool.divmod(index[axis], parts[0].shape[axis], may_overshoot=False)
        needs = [(part, (*index[:axis], within, *index[axis + 1 :])) for part in parts]
        return Step(needs, lambda *values: part_at(run, [*range(1, len(parts) + 1)], *values))

    def gathered_axis(self, rows: Size) -> Axis:
        """With the table's length, since a table that misses its layout is copied whole."""
        return replace(INDIRECT, extent=rows)
