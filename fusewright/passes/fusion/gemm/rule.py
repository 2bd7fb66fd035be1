"""What joins a GEMM's epilogue.

A group starts as all the work that follows from its products without waiting for the GEMM to end.
It is offered to the backend as a whole. A refusal takes some of that work out of this group only,
and in the end a bare product is left, which is never refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusewright.ir.graph import Node, postorder
from fusewright.ir.kernels import Const, GemmKernel, Kernel, Load, Unpair, Value, rebuild
from fusewright.passes.fusion.axes import AxisPool
from fusewright.passes.fusion.gemm.accumulators import accumulators_in
from fusewright.passes.fusion.gemm.kernels import (
    Component,
    Declines,
    Refused,
    as_parts,
    as_segments,
    components,
)
from fusewright.passes.fusion.gemm.parts import PartialsRefusal
from fusewright.passes.fusion.gemm.reader import LONGEST_HEAD, EpilogueReader, is_within_a_head
from fusewright.passes.fusion.memory import Memory, Readers, Refusal
from fusewright.passes.fusion.stages import Stage
from fusewright.passes.fusion.statements import Output, Statement
from fusewright.passes.fusion.sums import PRODUCTS
from fusewright.passes.fusion.traffic import cheapest_to_store

_BLOCK_SIDES = (2, 4, 8, 16, 32, 64, 128)
"""Reductions over these extents are offered as blocks of a tile, and others as partials."""

_PARTIALS = "a reduction across tiles is complete only at the end"
_TOO_LATE = "its user also needs something that comes after this GEMM"


@dataclass
class GemmGroup:
    members: Mapping[Node, None]
    """The values that the epilogue can compute."""
    outputs: list[Output]
    kernels: list[GemmKernel]
    components: list[Component]
    """The same work in the form that can share a kernel with other products of its A."""
    leftovers: list[Statement]
    """Parts of its outputs that use no accumulator, and go to row kernels."""
    exports: Mapping[Node, str] = field(default_factory=dict)


def _is_block_reduction(node: Node, product: Node) -> bool:
    """Whether it reduces a short last axis, and at most one other such axis."""
    if node.op != "reduce" or len(node.operand.shape) - 1 not in node.attrs["axes"]:
        return False
    shape, axes = node.operand.shape, node.attrs["axes"]
    if len(axes) == 1 and len(shape) > len(product.shape) and shape[-1] == LONGEST_HEAD:
        return True
    return len(axes) <= min(2, len(shape) - 1) and all(shape[a] in _BLOCK_SIDES for a in axes)


def _cost(group: GemmGroup) -> tuple[int, int, int]:
    """Where columns are exchanged anyway, one dense store is better than one for each half."""
    halves = sum(len(kernel.stores) for kernel in group.kernels if kernel.find(Unpair))
    return len(group.kernels), len(group.leftovers), halves


def _without_gathers(kernel: Kernel) -> Kernel:
    def rule(value: Value) -> Value:
        return Const(0, value.dtype) if isinstance(value, Load) and value.indirect else value

    return replace(kernel, stores=rebuild(kernel.stores, rule))


class _Offer:
    """The attempts to fuse one stage's epilogue."""

    def __init__(self, stage: Stage, memory: Memory, pool: AxisPool, declines: Declines) -> None:
        self.stage, self.memory, self.pool, self.declines = stage, memory, pool, declines
        self.product = stage.products[0]
        self.evicted: dict[Node, str] = {}
        """Work that the epilogue refused, with the reason."""
        self.members: dict[Node, None] = {}
        self.partials: set[Node] = set()
        self.gathers_declined = False

    def _gather_members(self) -> None:
        self.members, self.partials = {}, set()
        for node in self.stage.nodes:
            own = [operand for operand in node.operands if operand in self.stage.nodes]
            if node.op in PRODUCTS or (self._may_join(node) and all(map(self._is_at_hand, own))):
                self.members[node] = None
                if node.op == "reduce" and not _is_block_reduction(node, self.product):
                    self.partials.add(node)

    def _may_join(self, node: Node) -> bool:
        return node.op not in ("gather", "group_of_row") and node not in self.evicted

    def _is_at_hand(self, node: Node) -> bool:
        closed = self.memory.readers(node) is Readers.ALL or node in self.partials
        return node in self.members and not closed

    def _exports(self) -> dict[Node, str]:
        """The members to store: those that must be, and the least from which later work follows."""
        stored = {x: self.memory.stored[x].reason for x in self.members if self.memory.holds(x)}
        stored |= {node: _PARTIALS for node in self.members if node in self.partials}
        # Work that only follows from what was refused is outside for the same reason.
        refused: dict[Node, str] = {}
        for node in (node for node in self.stage.nodes if node not in self.members):
            inherited = (refused[operand] for operand in node.operands if operand in refused)
            if reason := self.evicted.get(node) or next(inherited, None):
                refused[node] = reason
        needed: dict[Node, str] = {}
        for node in self.members:
            if outside := [user for user in self.stage.users[node] if user not in self.members]:
                needed[node] = next((refused[x] for x in outside if x in refused), _TOO_LATE)

        def in_memory(node: Node) -> bool:
            return node in stored or self.memory.holds(node)

        return stored | cheapest_to_store(needed, self.members, in_memory, self.stage.results)

    def _outputs(self, exports: Mapping[Node, str]) -> list[Output]:
        kept = {x: self.memory.buffer(x, may_be_result=x not in self.partials) for x in exports}
        given = (
            output
            for output in self.stage.outputs
            if self._is_at_hand(output.value) or kept.get(output.value) == output.place
        )
        return list(dict.fromkeys([*given, *(Output(*each) for each in kept.items())]))

    def _asking(self, kernel: Kernel) -> str | None:
        objection = self.declines(kernel)
        if objection and any(load.indirect for load in kernel.loads):
            self.gathers_declined = not self.declines(_without_gathers(kernel))
        return objection

    def _statements(self, outputs: list[Output], heads: Sequence[Node]) -> list[Statement]:
        reader = EpilogueReader(self.memory, self.pool, self.members, self.product, heads)
        statements: list[Statement] = []
        for output in outputs:
            try:
                statements += reader.statements(output)
            except Refusal as refusal:
                raise Refusal(refusal.reason, *(refusal.nodes or [output.value])) from None
        return statements

    def _read(self, outputs: list[Output], heads: Sequence[Node] | None) -> GemmGroup:
        """With `heads`, columns within a head may be exchanged, and those concatenations select."""
        known = self.memory.revision
        statements = self._statements(outputs, heads or ())
        if self.memory.revision != known:
            # Axes may have been refined for the sake of a value that is now loaded.
            statements = self._statements(outputs, heads or ())
        own = {s: None for s in statements if accumulators_in([s.store])}
        found = components(list(own), self.partials, self._asking, halves=heads is not None)
        kernels = as_parts(found, self.declines)
        if kernels[1:] and (whole := as_segments(found, self.declines)):
            kernels = [whole]
        leftovers = [statement for statement in statements if statement not in own]
        return GemmGroup(self.members, outputs, kernels, found, leftovers)

    def _attempt(self) -> GemmGroup:
        """Split every concatenation first, which computes nothing in vain, and then try selects."""
        self._gather_members()
        exports = self._exports()
        outputs = self._outputs(exports)
        heads = [x for x in self.members if x.op == "concat" and is_within_a_head(x, self.product)]
        groups: list[GemmGroup] = []
        failure: Refusal | Refused | None = None
        for selected in (None, heads):
            if heads or not groups:
                try:
                    groups.append(self._read(outputs, selected))
                except (Refusal, Refused) as refusal:
                    # If the selects could be read, it is their refusal that matters.
                    if failure is None or (heads and isinstance(refusal, Refused)):
                        failure = refusal
        if failure and not groups:
            raise failure
        best = min(groups, key=_cost)
        return replace(best, components=groups[-1].components, exports=exports)

    def _cone(
        self, statements: Sequence[Statement], stop_at_memory: bool = False
    ) -> dict[Node, None]:
        def operands(node: Node) -> Sequence[Node]:
            inside = node in self.members or (stop_at_memory and not self.memory.holds(node))
            return node.operands if inside and node.op not in PRODUCTS else ()

        return dict.fromkeys(postorder((s.output.value for s in statements if s.output), operands))

    def _give_up_some(self, refusal: Refusal, statements: Sequence[Statement]) -> None:
        """Take out of the group the work that is most likely at fault, and that matters least."""
        reason, cone = refusal.reason, self._cone(statements)
        if self.memory.close(refusal.nodes, reason):
            return
        suspects = [node for node in refusal.nodes if node in self.members]
        if isinstance(refusal, PartialsRefusal):
            suspects = self._refused_partials(statements)
        if not suspects and self.gathers_declined:
            gathers = (x for x in self._cone(statements, stop_at_memory=True) if x.op == "gather")
            if self.memory.close(gathers, reason):
                return
        if not suspects:
            blocks = [x for x in self.members if x in cone and self._works_on_blocks(x)]
            suspects = blocks[len(blocks) // 2 :]
        if suspects := [node for node in suspects if node.op not in PRODUCTS]:
            self.evicted |= dict.fromkeys(suspects, reason)
        elif not self.memory.close((x for x in self.stage.products if x in cone), reason):
            assert self.declines is not _never, f"a bare product was refused: {reason}"
            # If the backend cannot run a bare product, scheduling says so.
            self.declines = _never

    def _refused_partials(self, statements: Sequence[Statement]) -> list[Node]:
        """Each reduction across tiles that is refused on its own, or else all of them."""
        totals = [s for s in statements if s.output and s.output.value in self.partials]
        alone = []
        for statement in totals:
            try:
                components([statement], self.partials, _never, halves=False)
            except Refused:
                alone.append(statement)
        return [statement.output.value for statement in alone or totals if statement.output]

    def _works_on_blocks(self, node: Node) -> bool:
        return node.op in ("pad", "scatter") or (node.op == "reduce" and node not in self.partials)

    def accepted(self) -> GemmGroup:
        while True:
            self.gathers_declined = False
            try:
                return self._attempt()
            except Refused as refused:
                self._give_up_some(refused.refusal, refused.statements)
            except Refusal as refusal:
                self._give_up_some(refusal, ())


def _never(kernel: Kernel) -> None:
    return None


def gemm_group(stage: Stage, memory: Memory, pool: AxisPool, declines: Declines) -> GemmGroup:
    """Fuse a stage's epilogue, and record in `memory` what it stores for later kernels."""
    group = _Offer(stage, memory, pool, declines).accepted()
    for node, reason in group.exports.items():
        memory.store(node, reason)
    return group


def runs_bare(product: Node, memory: Memory, declines: Declines) -> bool:
    """Whether the backend can run `product` with no epilogue. `memory` holds its operands."""
    output = Output(product, memory.buffer(product))
    reader = EpilogueReader(memory, AxisPool(), [product], product)
    try:
        return bool(components(list(reader.statements(output)), (), declines, halves=False))
    except Refused:
        return False
