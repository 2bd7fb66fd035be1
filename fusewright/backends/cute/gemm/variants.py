"""The GEMM variants that the skeleton can run: each shape, with all that fits beside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.cute.gemm.accesses import pairs_layout, tile_layout
from fusewright.backends.cute.gemm.prologues import prologue_layouts
from fusewright.backends.cute.gemm.resources import Resources
from fusewright.backends.cute.gemm.schedule import THIN_LANES, THIN_ROWS, Schedule
from fusewright.backends.tiles import (
    declines_switching_b,
    largest_block,
    operand_layout,
    pairs_across_lanes,
    promotes,
    segment_grain,
)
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
"""Stages beyond these may go to an epilogue that would have one narrow buffer for each tile."""
_NARROW = 640
"""With no more columns than these, neighbouring CTAs do better to share A."""
_NARROWEST_SWIZZLE = 32
_NARROWEST_SEGMENT = 64
_MOST_THIN_ROWS, _WIDE_BLOCK = 64, 64


def declines_mainloop(kernel: GemmKernel) -> str | None:
    """Why Hopper's mainloops cannot take the kernel's products, or the weights of its segments."""
    if kernel.is_sum_of_products and (kernel.operand_dtype.size != 2 or promotes(kernel)):
        return "only plain 16-bit products can share accumulators"
    if len({dot.factor for dot in kernel.dots}) > 1:
        return "the parts of a tile would need different factors"
    return declines_switching_b(kernel, _NARROWEST_SEGMENT)


def _layout_choices(kernel: GemmKernel) -> dict[str, tuple[Layout | None, ...]]:
    """The layout of each access, for each choice of the operands that threads load."""
    usual = {
        op: operand_layout(kernel, op)
        if kernel.is_bare_operand(op)
        else tile_layout(kernel, op) or pairs_layout(kernel, op)
        for op in kernel.accesses
    }
    if kernel.prologues:
        own, gathers = prologue_layouts(kernel), not all(a.is_bare for a, _, _ in kernel.products)
        return {"a" if gathers else "": tuple({**usual, **own}.values())}
    if len(kernel.products) > 1 or kernel.has_segmented_b or kernel.k_range:
        return {"": tuple(usual.values())}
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


def _with_thin_strips(resources: Resources) -> Iterator[Schedule]:
    """A warp takes whole blocks. Where they are wide, thin strips give work to more warps."""
    kernel, widest = resources.kernel, largest_block(resources.kernel)[1]
    ruled_out = pairs_across_lanes(kernel, THIN_LANES) or resources.column_partials

    def elements(shape: Schedule) -> int:
        return resources.elements_of_a_thread(replace(shape, subtile=widest))

    for shape in resources.shapes():
        yield shape
        if widest < _WIDE_BLOCK or ruled_out or shape.tile[1] % (resources.parts * widest):
            continue
        thin = replace(shape, strip_rows=THIN_ROWS)
        if shape.swap_ab and shape.tile[0] <= _MOST_THIN_ROWS and elements(thin) < elements(shape):
            yield thin


def _variants(resources: Resources, target: Target, *, may_spill: bool) -> Iterator[Variant]:
    kernel, widest = resources.kernel, largest_block(resources.kernel)[1]
    narrowest = _NARROWEST_SWIZZLE / min(resources.tiles.values(), default=1)
    subtiles = [n for n in (64, 32) if n >= max(widest, narrowest)] or [widest]
    subtiles = [n for n in subtiles if not any(boundary % n for boundary in kernel.boundaries)]
    grain = segment_grain(kernel)
    for tiled, (threaded, layouts) in itertools.product(
        _with_thin_strips(resources), _layout_choices(kernel).items()
    ):
        if estimate(kernel.n_extent) * resources.parts <= _NARROW:
            tiled = replace(tiled, raster_group=1)
        if grain * resources.parts % tiled.tile[1]:
            continue
        # Beside three warpgroups, a producer only has registers for a decoding tile's few rows.
        crowded = tiled.ctas_per_sm > 1 or (tiled.warpgroups > 2 and not resources.decoders)
        if threaded and (tiled.cluster != (1, 1) or crowded):
            continue
        shapes = (
            replace(tiled, threaded=threaded, subtile=subtile)
            for subtile in subtiles
            if tiled.tile[1] % (resources.parts * subtile) == 0
        )
        in_registers = (resources.in_registers(shape, may_spill=may_spill) for shape in shapes)
        fitting = (
            resources.deepest(shape, layouts, target) for shape in filter(None, in_registers)
        )
        # The widest subtile, unless a narrower one leaves more stages or fewer warps idle.
        deepest = max(
            filter(None, fitting),
            key=lambda s: (s.buffers > 0, s.stages, -resources.elements_of_a_thread(s), s.subtile),
            default=None,
        )
        if deepest is None:
            continue
        stages, subtile, buffers = deepest.stages, deepest.subtile, deepest.buffers
        kept = tuple(
            p if buffers or n not in resources.tiles else None for n, p in enumerate(layouts)
        )
        yield Variant(deepest, kept)
        if deepest.pingpong and (subtile, buffers) == (32, 1) and stages > _ENOUGH_STAGES:
            traded = replace(deepest, stages=stages - 1, buffers=2, extra_load_buffers=0)
            doubled = Variant(traded, kept)
            even = deepest.tile[1] % (2 * resources.parts * subtile) == 0
            if even and resources.shared_bytes(doubled) <= target.shared_memory:
                yield doubled


def declines_decoding(resources: Resources, target: Target) -> str | None:
    """Decoding leaves only swap-AB schedules, and those do not hold every epilogue."""
    if resources.decoders and not any(_variants(resources, target, may_spill=True)):
        return "no tile that decodes its weights also holds this epilogue"
    return None


def gemm_variants(resources: Resources, target: Target) -> list[Variant]:
    roomy = list(_variants(resources, target, may_spill=False))
    return roomy or list(_variants(resources, target, may_spill=True))
