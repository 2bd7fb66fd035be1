"""What joins a GEMM's epilogue.

A group starts as all the work that follows from its products without waiting for the GEMM to end.
It is offered to the backend as a whole. A refusal takes some of that work out of this group only,
and in the end a bare product is left, which is never refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.kernels import GemmKernel, Unpair, Value, reachable
from fusewright.passes.fusion.axes import AxisPool
from fusewright.passes.fusion.gemm.accumulators import accumulators_in
from fusewright.passes.fusion.gemm.heads import is_within_a_head
from fusewright.passes.fusion.gemm.kernels import (
    Component,
    Declines,
    Refused,
    as_parts,
    as_segments,
    components,
)
from fusewright.passes.fusion.gemm.membership import Membership
from fusewright.passes.fusion.gemm.reader import EpilogueReader
from fusewright.passes.fusion.memory import Memory, Refusal
from fusewright.passes.fusion.reader import Loop, store_refused
from fusewright.passes.fusion.stages import Stage
from fusewright.passes.fusion.statements import Output, Statement
from fusewright.passes.fusion.traffic import cheapest_to_store

_PARTIALS = "a reduction across tiles is complete only at the end"
_TOO_LATE = "its user also needs something that comes after this GEMM"
_UNEVEN = "its users take unevenly spaced columns, for which the weights would be copied"
_OF_OTHERS = "it also reduces values that are not from this GEMM"
_LONG_K = 2048
"""From this K on, storing a product adds less than half to the time of computing it."""


@dataclass
class GemmGroup:
    """The work that one stage's GEMM has accepted."""

    members: Mapping[Node, None]
    """The values that the epilogue can compute."""
    outputs: list[Output]
    kernels: list[GemmKernel]
    components: list[Component]
    """The same work in the form that can share a kernel with other products of its A."""
    leftovers: list[Statement]
    """Parts of its outputs that use no accumulator, and go to row kernels."""
    exports: Mapping[Node, str] = field(default_factory=dict)


def _copies_much_of_b(group: GemmGroup, product: Node) -> bool:
    """Then it is better to store the product. Fewer or shorter columns are worth their copy."""
    skipping = (c.kernel for c in group.components if any(e.skips_columns for e in c.epilogues))
    copying = (kernel for kernel in skipping if all(b.is_bare for b in kernel.operands("b")))
    long = (kernel for kernel in copying if sizes.estimate(kernel.extents.k) >= _LONG_K)
    columns = sizes.total(kernel.n_extent * kernel.parts for kernel in long)
    return 2 * sizes.estimate(columns) > sizes.estimate(product.shape[-1])


def _cost(group: GemmGroup) -> tuple[int, int, int]:
    """Where columns are exchanged anyway, one dense store is better than one for each half."""
    halves = sum(len(kernel.stores) for kernel in group.kernels if kernel.find(Unpair))
    return len(group.kernels), len(group.leftovers), halves


class _Offer:
    """The attempts to fuse one stage's epilogue."""

    def __init__(self, stage: Stage, memory: Memory, pool: AxisPool, declines: Declines) -> None:
        self.stage, self.memory, self.pool = stage, memory, pool
        self.product = stage.products[0]
        self.work = Membership(stage, memory, declines)
        self.loops: dict[Value, Loop] = {}

    def _needed_outside(self) -> dict[Node, str]:
        """The members that have a user outside the epilogue, with the reason why it is outside."""
        members = self.work.members
        refused: dict[Node, str] = {}
        for node in (node for node in self.stage.nodes if node not in members):
            inherited = (refused[operand] for operand in node.operands if operand in refused)
            if reason := self.work.evicted.get(node) or next(inherited, None):
                refused[node] = reason
        needed: dict[Node, str] = {}
        for node in members:
            if outside := [user for user in self.stage.users[node] if user not in members]:
                needed[node] = next((refused[x] for x in outside if x in refused), _TOO_LATE)
        return needed

    def _exports(self) -> dict[Node, str]:
        """The members to store: those that must be, and the least from which later work follows."""
        members, memory = self.work.members, self.memory
        stored = {node: memory.stored[node].reason for node in members if memory.holds(node)}
        stored |= {node: _PARTIALS for node in members if node in self.work.partials}

        def in_memory(node: Node) -> bool:
            return node in stored or memory.holds(node)

        needed, results = self._needed_outside(), self.stage.results
        return stored | cheapest_to_store(needed, members, in_memory, results, in_epilogue=True)

    def _outputs(self, exports: Mapping[Node, str]) -> list[Output]:
        """What the epilogue stores. A result or a write of a closed value is copied later."""
        partials = self.work.partials
        kept = {x: self.memory.buffer(x, may_be_result=x not in partials) for x in exports}
        given = (
            output
            for output in self.stage.outputs
            if self.work.is_at_hand(output.value) or kept.get(output.value) == output.place
        )
        return list(dict.fromkeys([*given, *(Output(*each) for each in kept.items())]))

    def _statements(self, outputs: list[Output], heads: Sequence[Node]) -> list[Statement]:
        reader = EpilogueReader(self.memory, self.pool, self.work.members, self.product, heads)
        reader.loops = self.loops
        statements: list[Statement] = []
        for output in outputs:
            try:
                statements += reader.statements(output)
            except Refusal as refusal:
                raise Refusal(refusal.reason, *(refusal.nodes or [output.value])) from None
        store_refused([reader], self.memory)
        return statements

    def _read(self, outputs: list[Output], heads: Sequence[Node] | None) -> GemmGroup:
        """With `heads`, columns within a head may be exchanged, and those concatenations select."""
        known = self.memory.revision
        statements = self._statements(outputs, heads or ())
        if self.memory.revision != known:
            # Axes may have been refined for the sake of a value that is now loaded.
            statements = self._statements(outputs, heads or ())
        own = {s: None for s in statements if accumulators_in([s.store])}
        declines = self.work.declines
        found = components(list(own), self.work.partials, declines, halves=heads is not None)
        kernels = as_parts(found, declines)
        if kernels[1:] and (whole := as_segments(found, declines)):
            kernels = [whole]
        leftovers = [statement for statement in statements if statement not in own]
        return GemmGroup(self.work.members, outputs, kernels, found, leftovers)

    def _attempt(self) -> GemmGroup:
        """Split every concatenation first, which computes nothing in vain, and then try selects."""
        self.work.gather()
        exports = self._exports()
        outputs = self._outputs(exports)
        heads = [x for x in self.work.members if is_within_a_head(x, self.product)]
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
        best = min(groups, key=lambda group: (_copies_much_of_b(group, self.product), _cost(group)))
        slices = (node for node in self.work.members if node.op == "slice")
        if _copies_much_of_b(best, self.product) and self.work.evict(slices, _UNEVEN):
            return self._attempt()
        # A row kernel lays out its threads by its reductions, so it must read those itself.
        left = reachable(statement.store for statement in best.leftovers)
        if self.work.evict((self.loops[x].node for x in left if x in self.loops), _OF_OTHERS):
            return self._attempt()
        return replace(best, components=groups[-1].components, exports=exports)

    def accepted(self) -> GemmGroup:
        while True:
            try:
                return self._attempt()
            except Refused as refused:
                self.work.shrink(refused.refusal, refused.statements)
            except Refusal as refusal:
                self.work.shrink(refusal, ())


def gemm_group(
    stage: Stage, memory: Memory, pool: AxisPool, declines: Declines, objection: str | None
) -> GemmGroup:
    """Fuse a stage's epilogue, and record in `memory` what it stores for later kernels.

    `objection` is why the stage's product could not join a sum of products, if it is in one.
    """
    group = _Offer(stage, memory, pool, declines).accepted()
    for node, reason in group.exports.items():
        memory.store(node, objection if objection and reason == _TOO_LATE else reason)
    return group


def objection_to_bare(product: Node, memory: Memory, declines: Declines) -> str | None:
    """Why the backend cannot run `product` with no epilogue, from what `memory` holds."""
    output = Output(product, memory.buffer(product))
    reader = EpilogueReader(memory, AxisPool(), [product], product)
    try:
        components(list(reader.statements(output)), (), declines, halves=False)
    except Refused as refused:
        return refused.refusal.reason
    except Refusal as refusal:
        return refusal.reason
    computed = (why for node, why in reader.refusals.items() if not memory.holds(memory.base(node)))
    return next(computed, None)
