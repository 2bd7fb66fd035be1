"""Which values a stage stores for later ones, and which the later ones compute again.

Arithmetic is taken to be free beside memory. Between what is in memory anyway and what later
stages need, the values to store are then a minimum cut, weighed by the bytes that each moves.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from fusewright.ir.graph import Node, postorder
from fusewright.ir.ops import VIEWS
from fusewright.passes.fusion.memory import is_view
from fusewright.passes.fusion.sums import PRODUCTS
from fusewright.passes.min_cut import minimum_cut
from fusewright.passes.nodes import estimated_bytes

_LEAST_SAVING = 1 << 17
"""The bytes that row work must save by storing one more value, which may take another launch."""

_LONGEST_RECOMPUTED_CHAIN = 64
"""In ops. Without a limit, each stage of a long chain could repeat all the stages before it."""


def _loaded_bytes(node: Node, in_memory: Callable[[Node], bool]) -> int | None:
    """The bytes to load for a value that follows from memory with no arithmetic."""
    least = estimated_bytes(node)
    while not in_memory(node):
        if not is_view(node):
            return None
        node = node.operand
        least = min(least, estimated_bytes(node))
    return least


def cheapest_to_store(
    needed: Mapping[Node, str],
    made: Container[Node],
    in_memory: Callable[[Node], bool],
    results: Container[Node],
    *,
    in_epilogue: bool,
) -> dict[Node, str]:
    """The values among `made` to store so that `needed` follow, each with a user's reason.

    `results` are stored anyway. Of equal cuts this takes the latest, which computes least again.
    """
    loaded: dict[Node, int | None] = {}
    overhead = 0 if in_epilogue else _LEAST_SAVING

    def cannot_repeat(node: Node) -> bool:
        return node.op in PRODUCTS or (in_epilogue and node.op == "reduce" and node in made)

    def sources(node: Node) -> Sequence[Node]:
        loaded[node] = _loaded_bytes(node, in_memory)
        return () if loaded[node] is not None or cannot_repeat(node) else node.operands

    def price(node: Node) -> int | None:
        # A view comes with its operand. A product's slice is the exception, as it may be less.
        storable = node in made and (node.op not in VIEWS or (node.op == "slice" and in_epilogue))
        if loaded[node] is not None or not storable:
            return loaded[node]
        return estimated_bytes(node) * (1 if node in results else 2) + overhead

    cone = postorder(needed, sources)
    if all(loaded[node] is not None or price(node) is None for node in cone):
        return {}

    chain: dict[Node, int] = {}
    for node in cone:
        chain[node] = 1 + max((chain[operand] for operand in sources(node)), default=0)

    def is_origin(node: Node) -> bool:
        too_long = chain[node] > _LONGEST_RECOMPUTED_CHAIN and price(node) and not is_view(node)
        return loaded[node] is not None or cannot_repeat(node) or bool(too_long)

    reasons = dict(needed)
    for node in reversed(cone):
        for operand in sources(node):
            reasons.setdefault(operand, reasons[node])
    cut = minimum_cut(cone, needed, sources, price, is_origin)
    return {node: reasons[node] for node in reversed(cut) if loaded[node] is None}
