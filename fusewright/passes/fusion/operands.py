"""Which operands a GEMM's mainloop computes in a prologue, and which it reads from memory.

A prologue runs again for every tile that shares its operand. That pays where storing the operand
would only move more bytes: if it widens narrow data, or if it gathers rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence

from fusewright.ir.dtypes import BF16, F16
from fusewright.ir.graph import Graph, Node, elements_of, merges_axes, postorder
from fusewright.ir.ops import POINTWISE, VIEWS
from fusewright.passes.fusion.gemm.kernels import Declines
from fusewright.passes.fusion.gemm.rule import objection_to_bare
from fusewright.passes.fusion.memory import Memory, Readers
from fusewright.passes.fusion.sums import operand_pairs
from fusewright.passes.nodes import estimated_bytes

_OPERAND = "a GEMM reads its operands from memory"
_DEQUANTISED = (
    "the tensor cores of this target cannot apply these scales, so a dequantising kernel first "
    "makes the operand 16-bit, exactly"
)
_POSITIONS = "a GEMM's loader reads the numbers of its rows from memory"

_IN_A_PROLOGUE = POINTWISE | VIEWS | {"scaled", "gather", "concat", "const", "iota", "size"}
_MOVES = VIEWS | {"gather", "select", "cast", "bitcast", "const"}
_MOST_OPS = 128


def _is_in_memory(node: Node, memory: Memory) -> bool:
    return memory.holds(memory.base(node))


def _cone(root: Node, memory: Memory) -> list[Node] | None:
    """The work from memory up to `root`, if a prologue can do all of it."""

    def operands(node: Node) -> Sequence[Node]:
        if node.op not in _IN_A_PROLOGUE or _is_in_memory(node, memory):
            return ()
        return node.operands[1:] if node.op == "gather" else node.operands

    def can_compute(node: Node) -> bool:
        even = node.op != "concat" or len({part.shape for part in node.operands}) == 1
        return _is_in_memory(node, memory) or (node.op in _IN_A_PROLOGUE and even)

    cone = postorder([root], operands)
    return cone if len(cone) <= _MOST_OPS and all(map(can_compute, cone)) else None


def _widens(operand: Node, memory: Memory) -> bool:
    def bytes_read(node: Node) -> int:
        if _is_in_memory(node, memory):
            return min(estimated_bytes(node), estimated_bytes(memory.base(node)))
        return (
            min(estimated_bytes(node), estimated_bytes(node.operands[0]))
            if node.op == "gather"
            else 0
        )

    cone = _cone(operand, memory)
    return cone is not None and sum(map(bytes_read, cone)) < estimated_bytes(operand)


def _positions(operand: Node, memory: Memory) -> Node | None:
    """The index, if the operand is nothing but whole rows of a table."""
    while operand.op == "bitcast":
        operand = memory.base(operand.operand)
    if operand.op != "gather" or memory.holds(operand):
        return None
    index = operand.operands[1]
    return index if len(index.shape) < len(operand.shape) else None


def _as_read(operand: Node, memory: Memory) -> Node:
    """What to store of an operand: its base, or else a view that joins axes of a permutation.

    No strides describe such a view, so from its base the launch would have to copy it again.
    """
    base = memory.base(operand)
    views = postorder([operand], lambda node: () if node is base else node.operands)[1:]
    permuted = itertools.dropwhile(lambda view: view.op != "permute", views)
    joined = next(filter(merges_axes, permuted), base)
    return (
        joined
        if estimated_bytes(joined) == estimated_bytes(base) and not memory.holds(base)
        else base
    )


def objection_to_alone(declines: Declines, product: Node, own: Container[Node] = ()) -> str | None:
    """Why the backend cannot run `product`, if all but its `own` work is in memory."""

    def is_computed(node: Node) -> bool:
        return node is product or node in own or node.op in VIEWS

    roots = product, *filter(None, [product.attrs.get("factor")])
    cone = postorder(roots, lambda node: node.operands if is_computed(node) else ())
    memory = Memory(Graph("", tuple(x for x in cone if x.op in ("input", "scalar")), ()))
    memory.close((x for x in cone if x.operands and not is_computed(x)), _OPERAND)
    return objection_to_bare(product, memory, declines)


def _only_moves(operand: Node, memory: Memory) -> bool:
    """Whether it is pages of a cache, perhaps masked, with no arithmetic on their elements."""
    cone = _cone(operand, memory)
    floats = (x for x in cone or () if x.dtype.kind == "float" and not _is_in_memory(x, memory))
    return cone is not None and all(x.op in _MOVES for x in floats)


def store_attention_operands(node: Node, memory: Memory) -> None:
    """For `scores` or an `attention`. A tile's queries are loaded once, so any prologue pays."""
    queries = node.operands[:1] if node.op == "scores" else ()
    for operand in (*queries, node.operands[1]):
        base = memory.base(operand)
        pays = operand in queries and _cone(base, memory)
        if not (pays or _widens(base, memory) or _only_moves(base, memory)):
            memory.store(base, "attention reads this operand from memory", Readers.LATER_STAGES)


def store_operands(product: Node, memory: Memory, declines: Declines) -> None:
    """Store the product's operands, but for those that the backend takes as prologues."""

    def store(base: Node, reason: str | None = None) -> None:
        reason = reason or (_DEQUANTISED if base.op == "scaled" else _OPERAND)
        memory.store(base, reason, Readers.LATER_STAGES)

    operands = [operand for pair in operand_pairs(product) for operand in pair]
    for offsets in product.operands[len(operands) :]:
        store(memory.base(offsets))

    offered, unreadable = [], []
    for base in (memory.base(x.operands[1]) for x in operands if elements_of(x) is not x):
        from_16_bits = base.op == "cast" and base.operand.dtype in (F16, BF16)
        if from_16_bits and _is_in_memory(base.operand, memory):
            offered.append(base)
        else:
            store(base)
    for elements in map(elements_of, operands):
        base = memory.base(elements)
        if index := _positions(base, memory):
            unreadable += [] if _cone(index, memory) else [(memory.base(index), base)]
        if not memory.holds(base) and (index or _widens(base, memory)):
            offered.append(base)
        else:
            store(_as_read(elements, memory))
    if not offered:
        return

    def objection_without(stored: Sequence[Node]) -> str | None:
        trial = memory.copy()
        trial.close((index for index, _ in unreadable), _POSITIONS)
        for base in stored:
            trial.store(base, _OPERAND, Readers.LATER_STAGES)
        return objection_to_bare(product, trial, declines)

    stored: Sequence[Node] = ()
    if objection := objection_without(stored):
        # The backend may still take the others, such as the weights beside quantised activations.
        alone = ([base] for base in sorted(offered, key=estimated_bytes) if offered[1:])
        stored = next((bases for bases in alone if not objection_without(bases)), offered)
    for base in stored:
        kind = "a dequantising kernel" if base.op == "scaled" else "another kernel"
        store(base, f"{objection}, so {kind} first writes the operand to memory")
    memory.close((index for index, base in unreadable if base not in stored), _POSITIONS)
