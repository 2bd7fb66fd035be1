"""Interleaved columns in a GEMM: of its weights, and of the tiles that its epilogue moves."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.kernels import Dot, GemmKernel, Load, Operand, Unpair, Value, rebuild
from fusewright.passes.pair_columns.halves import PAIR, Half, halves_of, with_pairs_joined


def _joint_dot(dot: Dot, halves: dict[Load, Half]) -> Unpair:
    """`dot` as one part of a product with both columns of a pair."""
    products = []
    for product in dot.products:
        (joint, part, _), scales = halves[product.b.load], product.b.scales
        if scales and scales.mn is not None:
            scales = replace(scales, mn=scales.mn - part + PAIR.symbol)
        products.append(product._replace(b=Operand(Load(joint), scales)))
    return Unpair(replace(dot, products=tuple(products)), PAIR, part)


def _joint_dots(kernel: GemmKernel) -> dict[Value, Value]:
    """The loader fills a tile either with one paired operand or with separate parts."""
    weights = [product.b for dot in kernel.dots for product in dot.products]
    halves = halves_of((b.load for b in weights if b.is_bare), kernel.n)
    if len(kernel.dots) != 2 or not all(b.body in halves for b in weights):
        return {}
    joint = {dot: _joint_dot(dot, halves) for dot in kernel.dots}
    same = len(set(rebuild([value.value for value in joint.values()]))) == 1
    return dict(joint.items()) if same else {}


def paired(kernel: GemmKernel) -> GemmKernel | None:
    # An epilogue's vectors are read element by element anyway.
    loads = (x for x in kernel.loads if x.access.among(kernel.m) and x not in kernel.mainloop_loads)
    tiles = (store for store in kernel.stores if store.access.among(kernel.m))
    stores = with_pairs_joined(kernel.stores, loads, tiles, kernel.n, _joint_dots(kernel))
    return replace(kernel, stores=stores, pair=PAIR) if stores else None
