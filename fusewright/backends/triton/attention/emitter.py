"""The source of an attention kernel.

The keys that any query of the tile sees fall into three loops. The middle one has the steps that
all its queries see whole, and tests no bound.
"""

from __future__ import annotations

import math

from fusewright.backends.body import size_text
from fusewright.backends.triton.attention.schedule import Schedule, lanes_of
from fusewright.backends.triton.gemm import prologue
from fusewright.backends.triton.gemm.emitter import split_blocks
from fusewright.backends.triton.gemm.prologue import Span
from fusewright.backends.triton.gemm.schedule import GemmLanes
from fusewright.backends.triton.module import module, store_once
from fusewright.backends.triton.tile import Tile, filled, text
from fusewright.ir import sizes
from fusewright.ir.dtypes import F32
from fusewright.ir.kernels import AttentionKernel, Scores, Statistic, Variant, extent_of


def _features(scores: Scores) -> Span:
    return Span(scores.binds, lanes_of(extent_of(scores.binds)), "0", extent_of(scores.binds))


def _walk_keys(
    kernel: AttentionKernel, tile: Tile, schedule: Schedule, bounds: str, *, is_edge: bool
) -> None:
    (m, n), count = schedule.tile, schedule.keys
    keys = Span(kernel.k, count, "start", kernel.k_extent if is_edge else count)
    # An edge has few steps, and a pipeline for it would make the kernel spill.
    stages = 1 if is_edge else None
    with tile.block(f"for start in tl.range({bounds}, {count}, num_stages={stages})") as step:
        step.bind("key", keys.axes, 1, *keys[1:])
        for number, scores in enumerate(kernel.find(Scores)):
            loaded = prologue.call(step, scores.product.b, keys, _features(scores), padded="run")
            step.names[scores] = step.fresh("products")
            factors = f"queries{number}, tl.trans({loaded}), {filled((m, count), 0, F32)}"
            product = f"ops.accumulate({factors}, {_features(scores).lanes}, None)"
            step.lines.append(f"{step.names[scores]} = {product}")
        score = step.value(kernel.products[0].a.body)
        values = prologue.call(step, kernel.values, keys, Span(kernel.n, n, "0", kernel.n_extent))
        if is_edge:
            step.lines.append(f"at = start + tl.arange(0, {count})")
            seen = "(row_first <= at[None, :]) & (at[None, :] < row_end)"
            score = f"tl.where({seen}, {score}, {filled((), -math.inf, F32)})"
            values = f"ops.zero_outside({values}, ((lowest <= at) & (at < highest))[:, None])"
        step.lines.append(f"top, total, sums = ops.attend({score}, {values}, top, total, sums)")


def attention_source(kernel: AttentionKernel, variant: Variant) -> str:
    schedule, plan, attention = variant.schedule, GemmLanes(kernel), kernel.attention
    assert isinstance(schedule, Schedule)
    (m, n), tile = schedule.tile, Tile(plan, variant, 2)
    stores = store_once(tile)

    down = sizes.blocks(kernel.m_extent, m)
    programs = size_text(extent_of(kernel.batch) * down)
    tile.lines += [f"if program >= {programs}:", "    return"]
    # Under a causal mask the last queries have the most keys, so they start first.
    place = f"program // {text(down)}, {text(down)} - 1 - program % {text(down)}, 0"
    tile.lines.append(f"matrix, tm, tn = {place}")
    tile.unravel(kernel.batch, "matrix")
    rows = Span(kernel.m, m, f"tm * {m}", kernel.m_extent)
    inside = tile.bind("rows", rows.axes, 0, *rows[1:]).inside
    for number, scores in enumerate(kernel.find(Scores)):
        loaded = prologue.call(tile, scores.product.a, rows, _features(scores), padded="run")
        tile.lines.append(f"queries{number} = {loaded}")

    limits = f"{tile.value(attention.first)}, {tile.value(attention.end)}, {inside}"
    found = f"ops.key_steps({limits}, {size_text(kernel.k_extent)}, {m}, {schedule.keys})"
    tile.lines += [
        f"row_first, row_end, lowest, highest, before, whole, after = {found}",
        f"top, total = {filled((m, 1), -math.inf, F32)}, {filled((m, 1), 0, F32)}",
        f"sums = {filled((m, n), 0, F32)}",
    ]
    if not attention.starts_at_zero:
        _walk_keys(kernel, tile, schedule, "before, whole", is_edge=True)
    _walk_keys(kernel, tile, schedule, "whole, after", is_edge=False)
    _walk_keys(kernel, tile, schedule, "after, highest", is_edge=True)

    tile.bind("cols", kernel.n, 1, n, "", kernel.n_extent)
    shape = split_blocks(plan, tile, rows.start, rows.end, n)
    if tile.rank > 2:
        column = [m, *[1] * (tile.rank - 1)]
        tile.lines.append(f"top, total = tl.reshape(top, {column}), tl.reshape(total, {column})")
        tile.lines.append(f"sums = tl.reshape(sums, {shape})")
    tile.names = {attention: "sums"}
    tile.names |= {x: "top" if x.kind == "max" else "total" for x in kernel.find(Statistic)}
    tile.store(stores)
    return module(tile, programs, 8 if m > 64 else 4, schedule.stages)
