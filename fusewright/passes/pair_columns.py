"""Move interleaved columns together.

Gating from interleaved weights reads columns 2n and 2n + 1. Where those are adjacent in memory,
neither can be moved in bulk alone, but the two are one dense access over N and an axis of two.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fusewright.ir.kernels import (
    Access,
    Axes,
    Axis,
    Dot,
    GemmKernel,
    Kernel,
    Load,
    MemoryOp,
    Operand,
    Pair,
    Reduce,
    RowKernel,
    Store,
    Unpair,
    Value,
    rebuild,
)
from fusewright.ir.program import Program
from fusewright.passes.context import Context

_PAIR = Axis("p", 2)
_Op = TypeVar("_Op", bound=MemoryOp)


class _Half(NamedTuple):
    """An access as one part of a dense access."""

    joint: Access
    part: int
    other: MemoryOp


def _halves(ops: Iterable[_Op], columns: Axes) -> dict[_Op, _Half]:
    """Those of `ops` that take every second element, where another takes the ones in between."""
    plain = (op for op in ops if not (op.indirect or op.access.mask or op.access.columns))
    by_access = {op.access: op for op in plain}
    found: dict[_Op, _Half] = {}
    for access, even in by_access.items():
        if access.stride(columns[-1:]) != 2 or even in found:
            continue
        major = access.buffer.major % len(access.index)
        before, at, after = access.index[:major], access.index[major], access.index[major + 1 :]
        odd = by_access.get(Access(access.buffer, (*before, at + 1, *after)))
        if odd is not None and odd not in found:
            joint = Access(access.buffer, (*before, at + _PAIR.symbol, *after))
            found[even], found[odd] = _Half(joint, 0, odd), _Half(joint, 1, even)
    return found


def _paired(
    stores: tuple[Store, ...],
    loads: Iterable[Load],
    candidates: Iterable[Store],
    columns: Axes,
    dots: dict[Value, Value],
) -> tuple[Store, ...] | None:
    """`stores` with the pairs among `loads` and `candidates` joined, if there are any."""
    new = dots | {
        load: Unpair(Load(half.joint), _PAIR, half.part)
        for load, half in _halves(loads, columns).items()
    }
    written = _halves((s for s in candidates if not isinstance(s.value, Reduce)), columns)
    if not new and not written:
        return None
    joined = (
        Store(half.joint, Pair(_PAIR, store.value, half.other.operands[0]))
        for store, half in written.items()
        if half.part == 0
    )
    kept = (store for store in stores if store not in written)
    return rebuild([*kept, *joined], lambda value: new.get(value, value))


def _joint_dot(dot: Dot, halves: dict[Load, _Half]) -> Unpair:
    """`dot` as one part of a product with both columns of a pair."""
    products = []
    for product in dot.products:
        (joint, part, _), scales = halves[product.b.load], product.b.scales
        if scales and scales.mn is not None:
            scales = replace(scales, mn=scales.mn - part + _PAIR.symbol)
        products.append(product._replace(b=Operand(Load(joint), scales)))
    return Unpair(replace(dot, products=tuple(products)), _PAIR, part)


def _joint_dots(kernel: GemmKernel) -> dict[Value, Value]:
    """The loader fills a tile either with one paired operand or with separate parts."""
    weights = [product.b.load for dot in kernel.dots for product in dot.products]
    halves = _halves(weights, kernel.n)
    if len(kernel.dots) != 2 or not all(load in halves for load in weights):
        return {}
    joint = {dot: _joint_dot(dot, halves) for dot in kernel.dots}
    same = len(set(rebuild([value.value for value in joint.values()]))) == 1
    return dict(joint.items()) if same else {}


def _gemm(kernel: GemmKernel) -> Kernel | None:
    # An epilogue's vectors are read element by element anyway.
    loads = (x for x in kernel.loads if x.access.among(kernel.m) and x not in kernel.mainloop_loads)
    tiles = (store for store in kernel.stores if store.access.among(kernel.m))
    stores = _paired(kernel.stores, loads, tiles, kernel.n, _joint_dots(kernel))
    return replace(kernel, stores=stores, pair=_PAIR) if stores else None


def _row(kernel: RowKernel) -> Kernel | None:
    stores = _paired(kernel.stores, kernel.loads, kernel.stores, kernel.cols, {})
    return replace(kernel, stores=stores, cols=(*kernel.cols, _PAIR)) if stores else None


def pair_columns(program: Program, context: Context) -> Program:
    def best(kernel: Kernel) -> Kernel:
        paired = None
        if isinstance(kernel, GemmKernel):
            paired = _gemm(kernel)
        elif isinstance(kernel, RowKernel):
            paired = _row(kernel)
        return paired if paired and not context.declines(paired) else kernel

    return replace(program, kernels=tuple(map(best, program.kernels)))
