"""Names the composites in Graph text of versions 1 and 2, which spelled out their arithmetic.

Each 16-bit `scaled` gives a few guesses at a `dequantize`. A guess is taken only if it inlines to
exactly the nodes that the text has, so the graph's meaning cannot change.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import check_node, folded, inline
from fusewright.ir.dtypes import E2M1X2, E4M3, E8M0, F32, FP8
from fusewright.ir.graph import Graph, Node, rebuild
from fusewright.ir.invalid import InvalidIR

_LONGEST_DECODING = 12
"""A bound on the number of ops between a decoded value and its stored bytes."""


def _nearest_bytes(node: Node) -> Node | None:
    """Follow first operands to a one-byte number. Every decoding reaches its input that way."""
    for _ in range(_LONGEST_DECODING):
        if node.dtype.size == 1 and node.dtype.kind != "bool":
            return node
        if not node.operands:
            break
        node = node.operands[0]
    return None


def _guesses(scaled: Node) -> Iterator[Node]:
    build, (elements, scales) = Builder(scaled.origin), scaled.operands
    data, stored_scales = _nearest_bytes(elements), _nearest_bytes(scales)
    if data is None or stored_scales is None:
        return
    element = elements.dtype if elements.dtype in FP8 else E2M1X2
    if element == E2M1X2:
        data = build.reshape(data, data.shape[:-1])
    scale = E4M3 if stored_scales.dtype == E4M3 else E8M0
    attrs = {"block": scaled.attrs["block"][1], "codes": (element.name, scale.name)}

    gather = stored_scales.operand if stored_scales.op == "bitcast" else stored_scales
    if gather.op == "gather":
        operands = data, gather.operands[0]
        yield build.node("dequantize", operands, scaled.dtype, scaled.shape, **attrs, swizzled=True)
    yield build.node("dequantize", (data, stored_scales), scaled.dtype, scaled.shape, **attrs)


def _is_valid(guess: Node) -> bool:
    try:
        check_node(guess.operands[0])
        check_node(guess)
    except InvalidIR:
        return False
    return True


def name_composites(graph: Graph) -> Graph:
    """The graph as it is if it spells out no composite, and otherwise folded as well."""
    if not any(node.op == "scaled" and node.dtype != F32 for node in graph.nodes):
        return graph
    simple = graph.rewritten(folded)
    pairs = [
        (node, guess)
        for node in simple.nodes
        if node.op == "scaled" and node.dtype != F32
        for guess in filter(_is_valid, _guesses(node))
    ]
    # One rebuild merges equal nodes, so a right guess becomes the very node that it stands for.
    merged = rebuild([x for node, guess in pairs for x in (node, inline(guess))], folded)
    named: dict[Node, Node] = {}
    for (node, guess), written, guessed in zip(pairs, merged[::2], merged[1::2], strict=True):
        if written is guessed:
            named.setdefault(node, guess)
    return simple.substituted(named).rewritten(folded) if named else graph
