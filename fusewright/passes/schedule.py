"""Give each kernel its variants: the backend's cheapest candidate for each range of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
_FEW_ROWS: dict[str, _Range] = {"gemm": (512, (16, 128, 512)), "row": (256, (8, 32, 128))}
"""Each further range would add a compilation to the first call."""


def _copy_kernel(element_size: int, rank: int, context: Context) -> Kernel:
    """A strided copy. It knows no shape, so few of these are ever compiled."""
    axes = tuple(Axis(f"m{i}", sizes.symbol(f"S{i}")) for i in range(rank))
    shape, index = tuple(a.extent for a in axes), tuple(a.symbol for a in axes)
    source, copy = (
        Buffer(name, RAW[element_size], shape, "argument") for name in ("source", "copy")
    )
    code = store(Access(copy, index), load(Access(source, index)))
    kernel = Kernel("row", (code,), axes[:-1], axes[-1:])
    general = (v for v in context.backend.candidates(kernel, context.target) if v.general)
    best = min(general, key=lambda v: cycles(kernel, v, _MANY_ROWS[1][0], context.target))
    return replace(kernel, variants=(best,))


def _with_copies(kernel: Kernel, variant: Variant, context: Context) -> Variant:
    """A GEMM is costly to compile, so it has no general variant: its edges are repacked instead."""
    packings = (
        packing
        and replace(packing, copy=_copy_kernel(edge.dtype.size, len(kernel.strided(edge)), context))
        for edge, packing in zip(kernel.edges, variant.packings, strict=True)
    )
    return replace(variant, packings=tuple(packings))


def _pinned(offered: Sequence[Variant], context: Context) -> list[Variant]:
    def allowed(variant: Variant) -> bool:
        return all(
            getattr(variant.schedule, key, pin) == pin for key, pin in context.pinned.items()
        )

    return list(filter(allowed, offered))


def _scheduled(kernel: Kernel, context: Context) -> Kernel:
    offered = context.backend.candidates(kernel, context.target)
    if not (candidates := _pinned(offered, context)):
        pins = f" with {dict(context.pinned)}" if offered else ""
        raise FusewrightError(
            f"No schedule{pins} fits this {kernel.skeleton} kernel on {context.target.name}. "
            "Split the function in two."
        )
    rows = extent_of(kernel.rows)
    if context.batch_invariant:
        ranges = [_MANY_ROWS]
    else:
        ranges = (
            [(None, (rows,))] if isinstance(rows, int) else [_FEW_ROWS[kernel.skeleton], _MANY_ROWS]
        )

    def cost(counts: tuple[int, ...], variant: Variant) -> float:
        return math.prod(cycles(kernel, variant, count, context.target) for count in counts)

    variants: list[Variant] = []
    for max_rows, counts in ranges:
        best = min(candidates, key=partial(cost, counts))
        if variants and variants[-1].schedule == best.schedule:
            variants.pop()
        variants.append(replace(best, max_rows=max_rows))
    if kernel.skeleton == "gemm":
        variants = [_with_copies(kernel, variant, context) for variant in variants]
    elif not variants[-1].general:
        general = [variant for variant in offered if variant.general]
        variants.append(min(_pinned(general, context) or general, key=partial(cost, counts)))
    return replace(kernel, variants=tuple(variants))


def schedule(program: Program, context: Context) -> Program:
    return replace(program, kernels=tuple(_scheduled(k, context) for k in program.kernels))
