"""Give each kernel its variants: the backend's cheapest candidate for each range of rows."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from fusewright.ir import sizes
from fusewright.ir.dtypes import RAW
from fusewright.ir.errors import FusewrightError
from fusewright.ir.program import (
    Access,
    Axis,
    Buffer,
    Kernel,
    Packing,
    Program,
    Variant,
    extent_of,
    load,
    store,
)
from fusewright.passes.context import Context
from fusewright.passes.cost import cycles

_Range = tuple[int | None, tuple[int, ...]]
"""The most rows of a range, and the counts that stand for it."""

_MANY_ROWS: _Range = None, (4096, 8192, 16384)
_FEW_ROWS: _Range = 512, (16, 128, 512)
"""Each further range would add a compilation to the first call."""


def _copy_kernel(element_size: int, rank: int, context: Context) -> Kernel:
    """A strided copy. It knows no shape, so few of these are ever compiled."""
    axes = tuple(Axis(f"m{i}", sizes.symbol(f"S{i}")) for i in range(rank))
    shape, index = tuple(a.extent for a in axes), tuple(a.symbol for a in axes)
    source, copy = (
        Buffer(name, RAW[element_size], shape, "argument") for name in ("source", "copy")
    )
    code = store(Access(copy, index), load(Access(source, index)))
    return _scheduled(Kernel("row", (code,), axes[:-1], axes[-1:]), context)


def _with_copies(kernel: Kernel, variant: Variant, context: Context) -> Variant:
    packings = (
        packing
        and Packing(
            packing.groups, _copy_kernel(edge.dtype.size, len(kernel.strided(edge)), context)
        )
        for edge, packing in zip(kernel.edges, variant.packings, strict=True)
    )
    return replace(variant, packings=tuple(packings))


def _candidates(kernel: Kernel, context: Context) -> list[Variant]:
    offered = context.backend.candidates(kernel, context.target)
    allowed = [
        variant
        for variant in offered
        if all(
            getattr(variant.schedule, key, value) == value for key, value in context.pinned.items()
        )
    ]
    if not allowed:
        pinned = f" with {dict(context.pinned)}" if offered else ""
        raise FusewrightError(
            f"No schedule{pinned} fits this {kernel.skeleton} kernel on {context.target.name}. "
            "Split the function in two."
        )
    return allowed


def _scheduled(kernel: Kernel, context: Context) -> Kernel:
    candidates = _candidates(kernel, context)
    rows = extent_of(kernel.rows)
    if isinstance(rows, int) and not context.batch_invariant:
        ranges: list[_Range] = [(None, (rows,))]
    elif kernel.skeleton == "gemm" and not context.batch_invariant:
        ranges = [_FEW_ROWS, _MANY_ROWS]
    else:
        ranges = [_MANY_ROWS]

    def cost(counts: tuple[int, ...], variant: Variant) -> float:
        return math.prod(cycles(kernel, variant, count, context.target) for count in counts)

    variants: list[Variant] = []
    for max_rows, counts in ranges:
        best = min(candidates, key=partial(cost, counts))
        if variants and variants[-1].schedule == best.schedule:
            variants.pop()
        variants.append(replace(_with_copies(kernel, best, context), max_rows=max_rows))
    return replace(kernel, variants=tuple(variants))


def schedule(program: Program, context: Context) -> Program:
    return replace(program, kernels=tuple(_scheduled(k, context) for k in program.kernels))
