"""The source of a GEMM kernel. Each part has its own accumulator, and a pair shares one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import cast

from fusewright.backends import tiles
from fusewright.backends.body import size_text
from fusewright.backends.hardware import STAGE_K_BYTES, VECTOR_BYTES
from fusewright.backends.prologues import runs_along_k
from fusewright.backends.triton.gemm import prologue
from fusewright.backends.triton.gemm.prologue import Span
from fusewright.backends.triton.gemm.schedule import GemmLanes, Schedule
from fusewright.backends.triton.module import module, store_once
from fusewright.backends.triton.tile import Dim, Tile, filled, text
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32
from fusewright.ir.kernels import SIDES, Dot, GemmKernel, Layout, Operand, Variant, extent_of
from fusewright.ir.sizes import Size


def _scale(kernel: GemmKernel, step: Tile, operand: Operand, dim: Dim) -> str:
    """The scales of one stage. A scale that all the columns share is loaded as a single value."""
    scales, dims = operand.scales, [dim]
    assert scales is not None
    at = {scales.k_block: f"start // {scales.block[1]}"}
    if (mn := scales.mn) is not None:
        if scales.side == "b" and tiles.scale_grain(kernel, operand, dim.lanes) == dim.lanes:
            first: dict[str, Size] = {axis.name: 0 for axis in dim.axes}
            first |= {axis.name: sizes.symbol("tn") * dim.lanes for axis in dim.axes[-1:]}
            mn, dims = sizes.substitute(mn, first), []
        at[scales.mn_block] = f"{text(mn)} // {scales.block[0]}".removesuffix(" // 1")
    loaded = step.load(scales, dims, at)
    return loaded if scales.dtype == F32 else f"ops.cast({loaded}, tl.float32)"


def _multiply(
    tile: Tile, spans: Sequence[Span], sums: Mapping[Dot, str], number: int, k_end: str
) -> None:
    """The mainloop of one product. A last stage that ends inside a vector is a loop of its own."""
    kernel, (rows, cols) = cast(GemmKernel, tile.kernel), tile.dims.values()
    a, _, k = kernel.products[number]
    lanes, length = STAGE_K_BYTES // a.dtype.size, extent_of(k)

    def stage(step: Tile, operand: Operand, side: int, end: Size | str, vectors: bool) -> str:
        if not operand.is_bare:
            mn, along_k = spans[side], Span(k, lanes, "start", length)
            if is_k_major := runs_along_k(kernel, operand):
                loaded = prologue.call(step, operand, mn, along_k, padded="run")
            else:
                loaded = prologue.call(step, operand, along_k, mn, padded="lines")
            return f"tl.trans({loaded})" if is_k_major == bool(side) else loaded
        if "along_k" not in step.dims or step.dims["along_k"].place == side:
            step.bind("along_k", k, 1 - side, lanes, "start", end)
        return step.load(operand.load, [(rows, cols)[side], step.dims["along_k"]], {}, vectors)

    loops: list[tuple[str, Size | str, bool]] = [(f"0, {k_end}", length, True)]
    if kernel.k_range:
        for name, bound in zip(("k_first", "k_end"), map(tile.value, kernel.k_range), strict=True):
            tile.lines.append(f"{name} = tl.minimum(tl.maximum({bound}.to(tl.int64), 0), {k_end})")
        loads = (x.load for side in SIDES for x in kernel.operands(side))
        k_major = any(tiles.is_k_major(kernel, x, cast(Layout, tile.layouts[x])) for x in loads)
        loops = [("k_first, k_end", "k_end", not k_major)]
    elif sizes.divide(length * a.dtype.size, VECTOR_BYTES) is None:
        whole = f"{text(k_end)} // {lanes} * {lanes}"
        loops = [(f"0, {whole}", lanes, True), (f"{whole}, {k_end}", length, False)]
    for bounds, end, vectors in loops:
        with tile.block(f"for start in range({bounds}, {lanes})") as step:
            step.lines.append(f"left = {stage(step, a, 0, end, vectors)}")
            for dot, name in sums.items():
                b = dot.products[number].b
                step.lines.append(f"right = {stage(step, b, 1, end, vectors)}")
                scaled = ((x, dim) for x, dim in ((a, rows), (b, cols)) if x.scales)
                if scale := " * ".join(_scale(kernel, step, x, dim) for x, dim in scaled):
                    step.lines.append(f"scale = {scale}")
                given = f"left, right, {name}, {lanes}, {'scale' if scale else None}"
                step.lines.append(f"{name} = ops.accumulate({given})")


def _pick_weights(kernel: GemmKernel, tile: Tile, dots: Sequence[Dot], first_column: str) -> None:
    """Give the first segment's B the address and the strides of the segment that has this tile."""
    for dot in dots[1:]:
        assert dot.columns is not None
        reached = f"{first_column} >= {dot.columns.start}"
        for first, own in zip(dots[0].products, dot.products, strict=True):
            target, source = tile.accesses[first.b.load], tile.accesses[own.b.load]
            for suffix in ("", *(f"_{axis.name}" for axis in kernel.strided(own.b.load))):
                name = target + suffix
                tile.lines.append(f"{name} = tl.where({reached}, {source}{suffix}, {name})")


def split_blocks(plan: GemmLanes, tile: Tile, first: str, end: Size | str, n: int) -> list[int]:
    """Give each axis of a block or a pair a dimension of its own, and return the tile's shape."""
    kernel = plan.kernel
    (rows, down), (cols, across) = plan.split(kernel.m), plan.split(kernel.n)
    across += kernel.pair_axes
    tall = tile.dims["rows"].lanes // plan.block_lanes(kernel.m)
    wide = n // plan.block_lanes(kernel.n)
    if down or across:
        tile.rank = 2 + len(down + across)
        tile.bind(
            "rows", rows, 0, tall, *(f"tm * {tall}", extent_of(rows)) if down else (first, end)
        )
        tile.bind_blocks(down, 1)
        tile.bind("cols", cols, 1 + len(down), wide, f"tn * {wide}", extent_of(cols))
        tile.bind_blocks(across, 2 + len(down))
    return [dim.lanes for dim in sorted(tile.dims.values(), key=lambda dim: dim.place)]


def gemm_source(kernel: GemmKernel, variant: Variant) -> str:
    schedule, plan = variant.schedule, GemmLanes(kernel)
    assert isinstance(schedule, Schedule)
    m, n = schedule.tile[0], schedule.tile[1] // kernel.parts
    tile = Tile(plan, variant, 2)
    stores = store_once(tile)

    down, across = sizes.blocks(kernel.m_extent, m), sizes.blocks(kernel.n_extent, n)
    batch, k_ends = extent_of(kernel.batch), [size_text(extent_of(p.k)) for p in kernel.products]
    if kernel.offsets:
        # Each group, and the rows before and after all of them, may add a tile.
        down, batch = down + batch + 2, 1
    programs = size_text(batch * down * across)
    tile.lines += [f"if program >= {programs}:", "    return"]
    grid = f"{size_text(down)}, {size_text(across)}, {schedule.raster_group}"
    tile.lines.append(f"matrix, tm, tn = ops.place(program, {grid})")
    for axis, name in zip(kernel.partial_axes, ("tm", "tn"), strict=False):
        tile.unravel((axis,), name)
    rows: tuple[str, Size | str] = f"tm * {m}", kernel.m_extent
    if kernel.offsets:
        name, group = tile.accesses[kernel.offsets], kernel.batch[0].name
        counts = f"{size_text(kernel.group_count)}, {size_text(kernel.m_extent)}"
        given = f"{name}, {name}_{group}, {counts}, tm, {m}"
        tile.lines.append(f"{group}, multiplies, first, end = ops.find_group({given})")
        tile.lines += ["if first >= end:", "    return"]
        rows, k_ends = ("first", "end"), [f"multiplies * {text(end)}" for end in k_ends]
    else:
        tile.unravel(kernel.batch, "matrix")

    columns, _ = kernel.operand_axes[kernel.products[0].b.body]
    pair = 2 if kernel.pair in columns else 1
    spans = [
        Span(kernel.m, m, *rows),
        Span(columns, pair * n, f"tn * {pair * n}", pair * kernel.n_extent),
    ]
    for place, (role, span) in enumerate(zip(("rows", "cols"), spans, strict=True)):
        tile.bind(role, span.axes, place, *span[1:])
    parts = tiles.dots_by_part(kernel)
    for dots in parts:
        _pick_weights(kernel, tile, dots, f"tn * {n}")
    sums = {dots[0]: tile.fresh("sums") for dots in parts}
    tile.lines += [f"{name} = {filled((m, pair * n), 0, dot.dtype)}" for dot, name in sums.items()]
    for number, end in enumerate(k_ends):
        # This adds 0. Where ptxas 12.8 can unroll a whole mainloop, it sometimes drops the MMAs.
        _multiply(tile, spans, sums, number, f"{end} + program // programs")
        for dot, name in sums.items():
            if dot.factor and number == 0:
                factor = tile.value(dot.factor)
                tile.lines.append(f"{name} = {name} * {factor}")

    shape = split_blocks(plan, tile, *rows, n)
    if tile.rank > 2:
        shape[-1] = pair if kernel.pair else shape[-1]
        tile.lines += [f"{name} = tl.reshape({name}, {shape})" for name in sums.values()]
    tile.names.update((dot, sums[dots[0]]) for dots in parts for dot in dots)
    tile.store(stores)
    return module(tile, programs, 8 if math.prod(schedule.tile) >= 1 << 14 else 4, schedule.stages)
