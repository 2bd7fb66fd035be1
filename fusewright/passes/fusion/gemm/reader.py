"""Index propagation inside an epilogue, where products, groups and whole heads are at hand."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, cast

from fusewright.ir import sizes
from fusewright.ir.graph import Node, elements_of
from fusewright.ir.kernels import (
    UNBOUNDED,
    Attention,
    Axes,
    Axis,
    Dot,
    Index,
    Load,
    Offsets,
    Operand,
    Pointwise,
    Product,
    Scales,
    Side,
    Statistic,
    Value,
)
from fusewright.ir.sizes import Shape, Size
from fusewright.passes.fusion.axes import AxisPool, Role
from fusewright.passes.fusion.gemm.accumulators import (
    Accumulator,
    accumulators_in,
    extended,
    is_at_a_point,
    paired,
    repeated,
)
from fusewright.passes.fusion.gemm.prologue import PrologueReader, part_at
from fusewright.passes.fusion.indices import steps
from fusewright.passes.fusion.memory import Memory, Readers, Refusal
from fusewright.passes.fusion.reader import Reader, Step, broadcast_index
from fusewright.passes.fusion.statements import Marked
from fusewright.passes.fusion.sums import PRODUCTS, operand_pairs

_MN_BLOCK, _K_BLOCK = Axis("at", UNBOUNDED), Axis("depth_at", UNBOUNDED)


@dataclass(frozen=True, eq=False, repr=False)
class InGroup(Marked):
    """`value`, which takes the group of `row` to be the tile's group. That must be checked."""

    groups: Node
    row: Size
    op: ClassVar[str] = "in_group"

    def substituted(self, values: Mapping[str, Size]) -> Self:
        return replace(self, row=sizes.substitute(self.row, values))


def offsets_of(product: Node) -> Node | None:
    """Those that make M ragged."""
    is_grouped = product.op == "matmul" and product.operands[2:] and "ragged" not in product.attrs
    return product.operands[2] if is_grouped else None


def group_axis(offsets: Node) -> Axis:
    return Axis("g", offsets.shape[0] - 1)


class EpilogueReader(Reader):
    """Computes `members`, and any elementwise work on the way to them.

    A member that cannot be read raises a `Refusal`, since storing it takes its users out too.
    """

    def __init__(
        self,
        memory: Memory,
        pool: AxisPool,
        members: Collection[Node],
        product: Node,
        heads: Collection[Node] = (),
    ) -> None:
        """`heads` are the concatenations to compute with a select, in one statement."""

        def loads(node: Node) -> bool:
            return memory.readers(node) is Readers.ALL if node in members else memory.holds(node)

        super().__init__(memory, pool, loads)
        self.members, self.heads, self.offsets = members, heads, offsets_of(product)
        self.prologue = PrologueReader(memory, pool, memory.holds)
        self.prologue.refusals = self.refusals
        self._parts: dict[tuple[Node, ...], Node] = {}
        self.group: Shape = ()
        """The index of the tile's group, if the product has groups."""
        if self.offsets:
            self.group = (pool.add(group_axis(self.offsets), Role.FIXED).symbol,)
        for axis in (_MN_BLOCK, _K_BLOCK):
            pool.add(axis, Role.FIXED)

    def refused(self, node: Node, refusal: Refusal) -> None:
        if node in self.members:
            raise Refusal(refusal.reason, node) from None
        super().refused(node, refusal)

    def may_overshoot(self, node: Node) -> bool:
        return node in self.members

    def selects(self, concat: Node) -> bool:
        return concat in self.heads

    def _is_group(self, node: Node) -> bool:
        return node.op == "group_of_row" and node.operand is self.offsets and not self.loads(node)

    def compute(self, node: Node, index: Shape, *, is_output: bool = False) -> Step:
        if node.op in PRODUCTS:
            return self.product(node, index)
        if self._is_group(node):
            return Step((), lambda: InGroup(Index(*self.group), node, index[0]))
        whole_rows = node.op == "gather" and not node.attrs.get("batch")
        if whole_rows and self._is_group(groups := node.operands[1]):
            row = node.operands[0], (*self.group, *index[1:])
            return Step([row], lambda value: InGroup(value, groups, index[0]))
        if node.op == "pad" and node not in self.members:
            raise Refusal("an epilogue can only pad its own product")
        return super().compute(node, index)

    def reduce(self, node: Node, index: Shape) -> Step:
        if node in self.members:
            return self.loop(node, index)
        reason = "an epilogue cannot run a reduction over another tensor"
        self.memory.store(node, reason, Readers.LATER_STAGES)
        return self.load(node, index)

    def _loaded(self, node: Node, index: Shape) -> Load:
        """A mainloop widens 16-bit scales itself, so their cast is left out."""
        value = self.prologue.read(node, broadcast_index(index, node.shape))
        return cast(Load, value.operand if isinstance(value, Pointwise) else value)

    def _operand(self, x: Node, side: Side, batch: Shape, mn: Size, k: Size) -> Operand:
        order, elements = 1 if side == "a" else -1, elements_of(x)
        index = broadcast_index((*batch, *(mn, k)[::order]), elements.shape)
        body = self.prologue.read(elements, index)
        if elements is x:
            return Operand(body)
        block = (*batch, *(_MN_BLOCK.symbol, _K_BLOCK.symbol)[::order])
        return Operand(body, _scales(self._loaded(x.operands[1], block), x, side, mn))

    def product(self, node: Node, index: Shape) -> Step:
        *batch, row, column = index
        self.prologue.refinements = self.refinements
        products = []
        for number, (a, b) in enumerate(operand_pairs(node)):
            axis = self.pool.axis(f"k{number}", a.shape[-1], Role.LOOP)
            (k,), axes, _ = self.pool.open([axis], self.refinements)
            left = self._operand(a, "a", (*batch,), row, k)
            right = self._operand(b, "b", (*batch, *self.group), column, k)
            products.append(Product(left, right, axes))
        offsets = Offsets(self._loaded(self.offsets, self.group).access) if self.offsets else None
        factor = self.prologue.read(node.attrs["factor"], ()) if "factor" in node.attrs else None
        if node.op == "attention":
            return self._attention(node, index, products[0])
        dot = Dot(tuple(products), node.dtype, offsets, factor, origin=node.origin)
        if "ragged" in node.attrs:
            ends = (self._loaded(node.operands[2], (batch[0] + end,)) for end in range(2))
            dot = replace(dot, k_range=tuple(Offsets(load.access) for load in ends))
        return Step((), lambda: Accumulator(node, index, dot))

    def _attention(self, node: Node, index: Shape, product: Product) -> Step:
        """Its statistics come from the same accumulator, so that they share its kernel."""
        first, end = (
            self.prologue.read(x, broadcast_index(index, x.shape)) for x in node.operands[2:]
        )
        dot = Attention((product,), node.dtype, first=first, end=end, origin=node.origin)
        sums, part = (
            Accumulator(self._parts.setdefault(node.operands, node), index, dot),
            node.attrs["part"],
        )
        return Step((), lambda: sums if part == "values" else Statistic(part, sums))

    def concat(self, node: Node, index: Shape) -> Step:
        """Within a head, every column computes each part for its own place, and selects one."""
        if node not in self.heads or self.part_of(node, index):
            return super().concat(node, index)
        lengths = [sizes.estimate(part.shape[-1]) for part in node.operands]
        ends, grain = list(map(sizes.estimate, self.ends(node))), math.gcd(*lengths)
        run, within = self.pool.divmod(index[-1], grain, may_overshoot=False)
        axes, inner = self.pool.among(*index), tuple(steps(within, self.pool.among(within)))
        # A part of one run is read within the run. A longer one is read over an axis of its own.
        stem = self.pool.loop_name(node)
        own = [self.pool.axis(stem, n, Role.FIXED) if n > grain else None for n in lengths]
        needs = [
            (part, (*index[:-1], axis.symbol if axis else within))
            for part, axis in zip(node.operands, own, strict=True)
        ]

        def choice(parts: Sequence[Value]) -> Value:
            return part_at(run, [end // grain for end in ends], *parts)

        def make(*parts: Value) -> Value:
            spread = []
            for part, axis, end, length in zip(parts, own, ends, lengths, strict=True):
                if axis:
                    part = extended(part, {axis.name: index[-1] - (end - length)}, axes)
                elif inner:
                    part = repeated(part, inner, run * grain - (end - length), axes)
                spread.append(part)
            # Parts that do not come to share their columns exchange them, as in a rotation.
            exchange = _columns_read(spread, axes) >= _columns_read(parts, axes)
            half = next((axis for axis in axes if axis.symbol == run and axis.extent == 2), None)
            if half and not any(own) and exchange:
                return paired(choice(parts), half, axes) or choice(spread)
            return choice(spread)

        return Step(needs, make)


def _columns_read(roots: Sequence[Value], axes: Axes) -> int:
    """How many accumulators `roots` need at one point of `axes`, leaving out those in loops."""
    return len({read.key() for read in accumulators_in(roots) if is_at_a_point(read, axes)})


def _scales(load: Load, scaled: Node, side: Side, mn: Size) -> Scales:
    block = scaled.attrs["block"] if side == "a" else scaled.attrs["block"][::-1]
    swizzled = bool(scaled.attrs.get("swizzled"))
    moves = swizzled or bool(load.access.among([_MN_BLOCK]))
    codes = scaled.attrs.get("codes")
    return Scales(
        load.access, side, block, _MN_BLOCK, _K_BLOCK, mn if moves else None, codes, swizzled
    )
