"""Give each kernel its variants: the backend's cheapest candidate for each range of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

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
    load,
    store,
)
from fusewright.passes.context import Context
from fusewright.passes.cost import cycles

_Range = tuple[int | None, tuple[int, ...]]
"""The most rows of a range, and the counts that stand for it."""

_MANY_ROWS: _Range = None, (4096, 8192, 16384)
_FEW_ROWS: dict[str, list[_Range]] = {
    "gemm": [(32, (8, 32)), (128, (64, 128)), (256, (192, 256)), (512, (384, 512))],
    "row": [(256, (8, 32, 128))],
}
_WORTH_A_VARIANT = {"gemm": (0.05, 2000), "row": (0, 0)}
"""The share and the cycles that it must save, since it adds a compilation to the first call."""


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
    """A GEMM is costly to compile, so it has no general variant: its loads are repacked instead."""
    packings = (
        replace(packing, copy=_copy_kernel(edge.dtype.size, len(kernel.strided(edge)), context))
        if packing and not packing.certain
        else packing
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
    rows, groups = kernel.height, kernel.group_count
    if context.batch_invariant:
        ranges = [_MANY_ROWS]
    elif isinstance(rows, int) and isinstance(groups, int):
        ranges = [(None, (sizes.ceil_div(rows, groups),))]
    else:
        ranges = [*_FEW_ROWS[kernel.skeleton], _MANY_ROWS]

    def cost(counts: tuple[int, ...], variant: Variant) -> float:
        return geometric_mean(cycles(kernel, variant, count, context.target) for count in counts)

    variants: list[Variant] = []
    share, least = _WORTH_A_VARIANT[kernel.skeleton]
    for max_rows, counts in reversed(ranges):
        best = min(candidates, key=partial(cost, counts))
        otherwise = cost(counts, variants[0]) if variants else math.inf
        if not variants or otherwise - cost(counts, best) > max(share * otherwise, least):
            variants.insert(0, replace(best, max_rows=max_rows))
    if kernel.skeleton == "gemm":
        variants = [_with_copies(kernel, variant, context) for variant in variants]
    elif not variants[-1].general:
        general = [variant for variant in offered if variant.general]
        variants.append(min(_pinned(general, context) or general, key=partial(cost, ranges[-1][1])))
    return replace(kernel, variants=tuple(variants))


def schedule(program: Program, context: Context) -> Program:
    return replace(program, kernels=tuple(_scheduled(k, context) for k in program.kernels))
