"""Which values are in a GEMM's epilogue, and which of them leave it after a refusal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.dtypes import I64
from fusewright.ir.graph import Node, dependants, postorder
from fusewright.ir.kernels import Const, Kernel, Load, Value, extent_of, rebuild
from fusewright.ir.ops import POINTWISE
from fusewright.passes.fusion.gemm.epilogue import PartialsRefusal
from fusewright.passes.fusion.gemm.heads import LONGEST_HEAD
from fusewright.passes.fusion.gemm.kernels import MOST_STATEMENTS, Declines, Refused, components
from fusewright.passes.fusion.memory import Memory, Readers, Refusal
from fusewright.passes.fusion.stages import Stage
from fusewright.passes.fusion.statements import Statement
from fusewright.passes.fusion.sums import PRODUCTS

_BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128)
"""Reductions over these extents are offered as blocks of a tile, and others as partials."""

_MOST_MISFIT_ROUNDS = 3
_ADDRESSED = "gather", "group_of_row", "scores"
"""The ops that read their operands from memory, and so follow no GEMM within its tile."""


def _is_block_reduction(node: Node, product: Node) -> bool:
    """Whether it reduces a short last axis, and at most one other such axis."""
    if node.op != "reduce" or len(node.operand.shape) - 1 not in node.attrs["axes"]:
        return False
    shape, axes = node.operand.shape, node.attrs["axes"]
    if node.operand.op == "reduce":
        return False  # It runs across blocks, and so not over a tile's trailing axes.
    if node.operand.op == "attention" and len(axes) == 1:
        return True
    if len(axes) == 1 and len(shape) > len(product.shape) and shape[-1] == LONGEST_HEAD:
        return True
    return len(axes) <= min(2, len(shape) - 1) and all(shape[a] in _BLOCK_SIDES for a in axes)


def _in_a_search(stage: Stage) -> set[Node]:
    """The reductions along a short row that is searched in rounds, as a router's top-k does.

    Each round needs the one before, so partials cannot serve, and a tile takes the row whole.
    """
    width = stage.products[0].shape[-1]
    reductions = (node for node in stage.nodes if node.op == "reduce")
    along = {
        node
        for node in reductions
        if node.operand.shape[-1] == width and node.attrs["axes"] == (len(node.shape),)
    }
    later = dependants(along, stage.nodes)
    in_rounds = any(node.dtype == I64 and node.operand in later for node in along)
    return along if in_rounds and sizes.at_most(width, LONGEST_HEAD) else set()


def _without_gathers(kernel: Kernel) -> Kernel:
    def rule(value: Value) -> Value:
        return Const(0, value.dtype) if isinstance(value, Load) and value.indirect else value

    return replace(kernel, stores=rebuild(kernel.stores, rule))


def _accepts_all(kernel: Kernel) -> None:
    return None


def _roots(statements: Iterable[Statement]) -> list[Node]:
    return [statement.output.value for statement in statements if statement.output]


class Membership:
    """Every refusal makes the epilogue smaller, so after a few of them one is accepted."""

    def __init__(self, stage: Stage, memory: Memory, declines: Declines) -> None:
        self.stage, self.memory, self.declines = stage, memory, declines
        self.members: dict[Node, None] = {}
        """The values that the epilogue can compute, as a set in topological order."""
        self.partials: set[Node] = set()
        """The members that are reductions across tiles."""
        self.evicted: dict[Node, str] = {}
        """The work that was refused, with the reason."""
        self._misfit_rounds, self._searched = 0, _in_a_search(self.stage)

    def gather(self) -> None:
        """Take in all work that follows from the products and need not wait for the GEMM's end."""
        self.members, self.partials = {}, set()
        product = self.stage.products[0]
        for node in self.stage.nodes:
            own = (operand for operand in node.operands if operand in self.stage.nodes)
            may_join = node.op not in _ADDRESSED and node not in self.evicted
            if node.op in PRODUCTS or (may_join and all(map(self.is_at_hand, own))):
                self.members[node] = None
                in_a_block = node in self._searched or _is_block_reduction(node, product)
                if node.op == "reduce" and not in_a_block:
                    self.partials.add(node)

    def is_at_hand(self, node: Node) -> bool:
        """Whether the epilogue can go on with `node`."""
        closed = self.memory.readers(node) is Readers.ALL or node in self.partials
        return node in self.members and not closed

    def shrink(self, refusal: Refusal, statements: Sequence[Statement]) -> None:
        """Give up the least work that may be at fault. The last resort is to store the products."""
        reason = refusal.reason
        if self.memory.close(refusal.nodes, reason) or self.evict(refusal.nodes, reason):
            return
        if len(statements) <= MOST_STATEMENTS and self._evict_culprits(statements, reason):
            return
        cone = self._cone(_roots(statements))
        blocks = [node for node in self.members if node in cone and self._works_on_blocks(node)]
        if self.evict(blocks[len(blocks) // 2 :], reason):
            return
        if not self.memory.close((x for x in self.stage.products if x in cone), reason):
            assert self.declines is not _accepts_all, f"a bare product was refused: {reason}"
            # If the backend cannot run a bare product, scheduling says so.
            self.declines = _accepts_all

    def evict(self, nodes: Iterable[Node], reason: str) -> bool:
        leaving = [node for node in nodes if node in self.members and node.op not in PRODUCTS]
        self.evicted |= dict.fromkeys(leaving, reason)
        return bool(leaving)

    def _cone(self, roots: Iterable[Node]) -> dict[Node, None]:
        """What the epilogue computes or loads for `roots`."""

        def operands(node: Node) -> Sequence[Node]:
            computed = node in self.members or not self.memory.holds(node)
            return node.operands if computed and node.op not in PRODUCTS else ()

        return dict.fromkeys(postorder(roots, operands))

    def _works_on_blocks(self, node: Node) -> bool:
        return node.op in ("pad", "scatter") or (node.op == "reduce" and node not in self.partials)

    def _refusal(self, statements: Sequence[Statement], declines: Declines) -> Refusal | None:
        try:
            components(statements, self.partials, declines, halves=True)
        except Refused as refused:
            return refused.refusal
        return None

    def _evict_culprits(self, statements: Sequence[Statement], reason: str) -> bool:
        """Find the statements that are at fault, and take out only what is theirs."""
        shapes = {s: self._refusal([s], _accepts_all) for s in statements}
        totals = (s for s in statements if isinstance(shapes[s], PartialsRefusal))
        if self.evict(_roots(totals), reason):
            return True
        if misshapen := [statement for statement in statements if shapes[statement]]:
            return self._evict_misfits(misshapen, reason)

        if declined := [s for s in statements if self._refusal([s], self.declines)]:
            gathers = (node for node in self._cone(_roots(declined)) if node.op == "gather")
            cured = not self._refusal(declined, lambda k: self.declines(_without_gathers(k)))
            return cured and self.memory.close(gathers, reason)

        # Each statement fits a kernel alone. Shifted labels, say, may have cut some into pieces.
        cut = [root for root, pieces in Counter(_roots(statements)).items() if pieces > 1]
        joined = (x for x in self._cone(cut) if x.op == "concat" and x not in self.members)
        if self.memory.close(joined, reason):
            return True

        # The larger ones have the first claim on the kernel.
        kept: list[Statement] = []
        for statement in sorted(statements, key=lambda s: -sizes.estimate(extent_of(s.axes))):
            if not self._refusal([*kept, statement], self.declines):
                kept.append(statement)
        return self._evict_misfits([s for s in statements if s not in kept], reason)

    def _evict_misfits(self, statements: Sequence[Statement], reason: str) -> bool:
        """Take out these statements, and the views by which they leave the shape of the tile."""
        self._misfit_rounds += 1
        if self._misfit_rounds > _MOST_MISFIT_ROUNDS:
            return False
        roots = _roots(statements)
        stored = [output.value for output in self.stage.outputs]
        stored += filter(self.memory.holds, self.members)
        others = self._cone(node for node in stored if node in self.members and node not in roots)

        def reshapes(node: Node) -> bool:
            if node.op in POINTWISE:
                return all(x.shape != node.shape for x in node.operands if x in self.members)
            return node.op not in ("reduce", "pad")

        views = [node for node in self._cone(roots) if node not in others and reshapes(node)]
        return self.evict([*roots, *views], reason)
