"""The GEMM variants that the skeleton can run: each shape, with all that fits beside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.cute.gemm_edges import (
    tile_layout,
)
from fusewright.backends.cute.gemm_needs import Needs
from fusewright.backends.tiles import largest_block, operand_layout
from fusewright.backends.vectors import widest_alignment
from fusewright.ir.kernels import (
    ALIGNMENT,
    SIDES,
    GemmKernel,
    Layout,
    Variant,
)
from fusewright.ir.sizes import estimate
from fusewright.ir.target import Target

_ENOUGH_STAGES = 5
"""Any more may go to an epilogue that would have only one narrow buffer for each tile."""
_NARROW = 640
"""With no more columns than these, neighbouring CTAs do better to share A."""
_NARROWEST_SWIZZLE = 32


def _loaders(kernel: GemmKernel) -> dict[str, tuple[Layout | None, ...]]:
    """The layout of each access, for each choice of the operands that threads load."""
    usual = {
        op: operand_layout(kernel, op) if op in kernel.operand_axes else tile_layout(kernel, op)
        for op in kernel.accesses
    }
    loose: dict[str, dict[object, Layout]] = {}
    for side in SIDES:
        ops = [operand.load for operand in kernel.operands(side)]
        layouts = [operand_layout(kernel, op) for op in ops]
        least = min(map(widest_alignment, ops, layouts))
        # Where a pitch is only known at launch, it is hoped to be aligned.
        known = all(isinstance(ops[0].access.stride(g), int) for g in layouts[0].groups[:2])
        if 0 < least < ALIGNMENT and known:
            unit = least if least >= 4 else ops[0].dtype.size
            loose[side] = {e: replace(p, alignment=unit) for e, p in zip(ops, layouts, strict=True)}
    choices = (sides for count in range(3) for sides in itertools.combinations(loose, count))
    return {
        "".join(sides): tuple(
            next((loose[side][op] for side in sides if op in loose[side]), usual[op])
            for op in kernel.accesses
        )
        for sides in choices
    }


def _variants(needs: Needs, target: Target, *, may_spill: bool) -> Iterator[Variant]:
    kernel, widest = needs.kernel, largest_block(needs.kernel)[1]
    narrowest = _NARROWEST_SWIZZLE / min(needs.tiles.values(), default=1)
    subtiles = [n for n in (64, 32) if n >= max(widest, narrowest)] or [widest]
    subtiles = [n for n in subtiles if not any(boundary % n for boundary in kernel.boundaries)]
    for tiled, (threaded, layouts) in itertools.product(needs.shapes(), _loaders(kernel).items()):
        if estimate(kernel.n_extent) * needs.parts <= _NARROW:
            tiled = replace(tiled, band=1)
        if threaded and (tiled.cluster != (1, 1) or tiled.ctas_per_sm > 1 or tiled.warpgroups > 2):
            continue
        shapes = (
            replace(tiled, threaded=threaded, subtile=subtile)
            for subtile in subtiles
            if tiled.tile[1] % (needs.parts * subtile) == 0
        )
        in_registers = (needs.in_registers(shape, may_spill=may_spill) for shape in shapes)
        fitting = (needs.deepest(shape, layouts, target) for shape in filter(None, in_registers))
        # The widest subtile, unless a narrower one leaves more stages or fewer warps idle.
        deepest = max(
            filter(None, fitting),
            key=lambda s: (s.buffers > 0, s.stages, -needs.rounds(s), s.subtile),
            default=None,
        )
        if deepest is None:
            continue
        stages, subtile, buffers = deepest.stages, deepest.subtile, deepest.buffers
        kept = tuple(p if buffers or n not in needs.tiles else None for n, p in enumerate(layouts))
        yield Variant(deepest, kept)
        if deepest.pingpong and (subtile, buffers) == (32, 1) and stages > _ENOUGH_STAGES:
            doubled = Variant(replace(deepest, stages=stages - 1, buffers=2), kept)
            even = deepest.tile[1] % (2 * needs.parts * subtile) == 0
            if even and needs.shared_bytes(doubled) <= target.shared_memory:
                yield doubled


def gemm_variants(needs: Needs, target: Target) -> list[Variant]:
    roomy = list(_variants(needs, target, may_spill=False))
    return roomy or list(_variants(needs, target, may_spill=True))
