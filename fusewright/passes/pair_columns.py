"""Move interleaved columns together.

Gating from interleaved weights reads columns 2n and 2n + 1. Where those are adjacent in memory,
neither can be moved in bulk alone, but the two are one dense access over (n, PAIR).
"""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.graph import Node, rebuild
from fusewright.ir.program import Program
from fusewright.passes.context import Context
from fusewright.passes.partition.untyped import (
    AT,
    PAIR,
    Access,
    Kernel,
    access_of,
    chunk_sizes,
    in_role,
    load,
    store,
    typed,
    unpair,
    untyped,
)


def _pairs(kernel: Kernel, edges: list[Node]) -> dict[Node, tuple[Access, int, Node]]:
    """For each edge that has a neighbour: their joint access, which part it is, and the other."""
    found: dict[Node, tuple[Access, int, Node]] = {}
    plain = (e for e in edges if not access_of(e).among([AT]) and not access_of(e).limits)
    by_access = {access_of(edge): edge for edge in plain}
    for access, even in by_access.items():
        if access.stride(kernel.cols[-1:]) != 2 or even in found:
            continue
        major = access.buffer.major % len(access.index)
        before, at, after = access.index[:major], access.index[major], access.index[major + 1 :]
        odd = by_access.get(Access(access.buffer, (*before, at + 1, *after)))
        if odd is not None and odd not in found:
            joint = Access(access.buffer, (*before, at + PAIR.symbol, *after))
            found[even], found[odd] = (joint, 0, odd), (joint, 1, even)
    return found


def _joint_dot(dot: Node, weights: Access, part: int) -> Node:
    """`dot` as one part of a product with both columns of a pair."""
    operands = [dot.operands[0], load(weights), *dot.operands[2:]]
    if (scale := in_role(dot, "b")) and scale.operands:
        column = scale.operand.attrs["value"] - part + PAIR.symbol
        position = replace(scale.operand, attrs={"value": column})
        operands[operands.index(scale)] = replace(scale, operands=(position,))
    return unpair(replace(dot, operands=tuple(operands)), PAIR, part)


def _paired(kernel: Kernel) -> Kernel:
    gemm, dots = kernel.skeleton == "gemm", kernel.find("dot")
    # An epilogue's vectors are read element by element anyway.
    edges = [edge for edge in kernel.edges if not gemm or access_of(edge).among(kernel.rows)]
    edges = [edge for edge in edges if edge not in kernel.mainloop_loads]
    loads = _pairs(kernel, [edge for edge in edges if edge.op == "load"])
    stores = _pairs(kernel, [e for e in edges if e.op == "store" and e.operands[0].op != "reduce"])
    # The loader fills a tile either with one paired operand or with separate parts.
    weights = _pairs(kernel, [dot.operands[1] for dot in dots]) if len(dots) == 2 else {}
    products = {dot: _joint_dot(dot, *weights[dot.operands[1]][:2]) for dot in dots if weights}
    if len(set(rebuild([value.operand for value in products.values()]))) > 1:
        products = {}

    def rule(node: Node) -> Node:
        if node in loads:
            return unpair(load(loads[node][0]), PAIR, loads[node][1])
        return products.get(node, node)

    merged = [edge for edge in kernel.stores if edge not in stores] + [
        store(joint, Node("pair", (edge.operand, other.operand), edge.dtype))
        for edge, (joint, part, other) in stores.items()
        if part == 0
    ]
    paired = replace(kernel, stores=rebuild(merged, rule))
    if gemm or not (loads or stores):
        return paired
    paired = replace(paired, cols=(*kernel.cols, PAIR))
    return paired if chunk_sizes(paired) else kernel


def pair_columns(program: Program, context: Context) -> Program:
    return replace(program, kernels=tuple(typed(_paired(untyped(k))) for k in program.kernels))
