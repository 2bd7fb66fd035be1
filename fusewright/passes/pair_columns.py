"""Move interleaved columns together.

Gating from interleaved weights reads columns 2n and 2n + 1. Where those are adjacent in memory,
neither can be moved in bulk alone, but the two are one dense access over (n, PAIR).
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.graph import Node, rebuild
from fusewright.ir.program import PAIR, Access, Kernel, Program, access_of, load, store
from fusewright.passes.context import Context


def _pairs(kernel: Kernel, edges: list[Node]) -> dict[Node, tuple[Access, int, Node]]:
    """For each edge that has a neighbour: their joint access, which part it is, and the other."""
    found: dict[Node, tuple[Access, int, Node]] = {}
    by_access = {access_of(edge): edge for edge in edges}
    for access, even in by_access.items():
        if access.stride(kernel.cols) != 2 or even in found:
            continue
        major = access.buffer.major % len(access.index)
        before, at, after = access.index[:major], access.index[major], access.index[major + 1 :]
        odd = by_access.get(Access(access.buffer, (*before, at + 1, *after)))
        if odd is not None and odd not in found:
            joint = Access(access.buffer, (*before, at + PAIR.symbol, *after))
            found[even], found[odd] = (joint, 0, odd), (joint, 1, even)
    return found


def _paired(kernel: Kernel) -> Kernel:
    dots = kernel.find("dot")
    weights = [dot.operands[1] for dot in dots]
    tiles = [edge for edge in kernel.edges if access_of(edge).among(kernel.rows)]
    loads = _pairs(kernel, [edge for edge in tiles if edge.op == "load"])
    stores = _pairs(kernel, [e for e in tiles if e.op == "store" and e.operand.op != "reduce"])
    # The loader fills a tile either with one paired operand or with separate parts.
    paired_weights = _pairs(kernel, weights) if len(dots) == 2 else {}

    def part_of(
        edge: Node, pairs: dict[Node, tuple[Access, int, Node]]
    ) -> tuple[Access, int] | None:
        return next((found[:2] for old, found in pairs.items() if old.key() == edge.key()), None)

    def rule(node: Node) -> Node:
        if node.op == "load" and (found := part_of(node, loads)):
            return Node("unpair", (load(found[0]),), node.dtype, attrs={"part": found[1]})
        if node.op == "dot" and (found := part_of(node.operands[1], paired_weights)):
            dot = replace(node, operands=(node.operands[0], load(found[0])))
            return Node("unpair", (dot,), node.dtype, attrs={"part": found[1]})
        return node

    merged = [edge for edge in kernel.stores if edge not in stores] + [
        store(joint, Node("pair", (edge.operand, other.operand), edge.dtype))
        for edge, (joint, part, other) in stores.items()
        if part == 0
    ]
    return replace(kernel, stores=rebuild(merged, rule))


def pair_columns(program: Program, context: Context) -> Program:
    kernels = (_paired(k) if k.skeleton == "gemm" else k for k in program.kernels)
    return replace(program, kernels=tuple(kernels))
