"""Give each kernel its variants: the backend's cheapest candidate for each range of rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.dtypes import RAW
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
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
from fusewright.passes.cost import Cycles, cost_model

_Range = tuple[int | None, tuple[int, ...]]
"""The most rows of a range, and the counts that stand for it."""

_MANY_ROWS: _Range = None, (4096, 8192, 16384)
_FEW_ROWS: dict[str, list[_Range]] = {
    "gemm": [(16, (16,)), (32, (24,)), (64, (64,)), (128, (128,)), (256, (256,)), (512, (512,))],
    "row": [(32, (32,)), (256, (64, 128))],
}
_WORTH_A_VARIANT = {"gemm": (0.02, 700), "row": (0.02, 0)}
"""The share and the cycles that it must save, since it adds a compilation to the first call."""


def _mean(cycles: Cycles, counts: tuple[int, ...]) -> float:
    return float(math.prod(map(cycles, counts)) ** (1 / len(counts)))


def _copy_kernel(context: Context, element_size: int, rank: int) -> Kernel:
    """A strided copy. It knows no shape, so few of these are ever compiled."""
    axes = tuple(Axis(f"m{i}", sizes.symbol(f"S{i}")) for i in range(rank))
    shape, index = tuple(a.extent for a in axes), tuple(a.symbol for a in axes)
    source, copy = (
        Buffer(name, RAW[element_size], shape, "argument") for name in ("source", "copy")
    )
    code = store(Access(copy, index), load(Access(source, index)))
    kernel = Kernel("row", (code,), axes[:-1], axes[-1:])
    general = (v for v in context.backend.candidates(kernel, context.target) if v.general)
    model = cost_model(kernel, context.target)
    return replace(kernel, variants=(min(general, key=lambda v: model(v)(_MANY_ROWS[1][0])),))


def _with_copies(kernel: Kernel, variant: Variant, copier: Callable[[int, int], Kernel]) -> Variant:
    """A GEMM is costly to compile, so it has no general variant: its loads are repacked instead."""
    if kernel.skeleton != "gemm":
        return variant
    packings = (
        replace(packing, copy=copier(edge.dtype.size, len(kernel.strided(edge))))
        if packing and not packing.certain
        else packing
        for edge, packing in zip(kernel.edges, variant.packings, strict=True)
    )
    return replace(variant, packings=tuple(packings))


def _pinned(offered: Sequence[Variant], context: Context) -> list[Variant]:
    pins = context.pinned.items()
    return [v for v in offered if all(getattr(v.schedule, key, pin) == pin for key, pin in pins)]


def _ranges(kernel: Kernel, context: Context) -> list[_Range]:
    rows, groups = kernel.height, kernel.group_count
    if context.batch_invariant:
        return [_MANY_ROWS]
    if isinstance(rows, int) and isinstance(groups, int):
        return [(None, (sizes.ceil_div(rows, groups),))]
    return [*_FEW_ROWS[kernel.skeleton], _MANY_ROWS]


def _chosen(kernel: Kernel, context: Context) -> list[Variant]:
    offered = context.backend.candidates(kernel, context.target)
    if not (candidates := _pinned(offered, context)):
        pins = f" with {dict(context.pinned)}" if offered else ""
        raise FusewrightError(
            f"No schedule{pins} fits this {kernel.skeleton} kernel on {context.target.name}. "
            "Split the function in two."
        )
    model, ranges = cost_model(kernel, context.target), _ranges(kernel, context)
    priced = [(variant, model(variant)) for variant in candidates]

    variants: list[Variant] = []
    (share, least), following = _WORTH_A_VARIANT[kernel.skeleton], None
    for max_rows, counts in reversed(ranges):
        best, cycles = min(priced, key=lambda pair: _mean(pair[1], counts))
        otherwise = _mean(following, counts) if following else 0
        if not following or otherwise - _mean(cycles, counts) > max(share * otherwise, least):
            variants, following = [replace(best, max_rows=max_rows), *variants], cycles
    if kernel.skeleton == "row" and not variants[-1].general:
        general = [variant for variant in offered if variant.general]
        general = _pinned(general, context) or general
        variants.append(min(general, key=lambda v: _mean(model(v), ranges[-1][1])))
    return variants


def ranked(kernel: Kernel, context: Context, rows: int) -> Iterator[Variant]:
    """Every candidate, the one that should be fastest on so many rows first."""
    model = cost_model(kernel, context.target)
    offered = _pinned(context.backend.candidates(kernel, context.target), context)
    copier = functools.cache(functools.partial(_copy_kernel, context))
    for variant in sorted(offered, key=lambda variant: model(variant)(max(rows, 1))):
        yield _with_copies(kernel, variant, copier)


def form(kernel: Kernel) -> Hashable:
    """Equal for kernels that differ only in which buffers they use, as a model's layers do.

    Tuning records are filed under its `repr`.
    """
    number = {node: position for position, node in enumerate(kernel.body)}

    def anonymous(node: Node) -> Hashable:
        attrs = dict(node.attrs)
        if access := attrs.get("access"):
            # Where an access starts only matters for its alignment.
            buffer, start = access.buffer, sizes.constant_term(access.offset)
            moves = tuple(index - sizes.constant_term(index) for index in access.index)
            layout = buffer.role, buffer.shape[-1:], buffer.strides, start % ALIGNMENT
            attrs["access"] = moves, access.limits, layout
        return node.op, node.dtype, *map(number.get, node.operands), *attrs.items()

    groups = kernel.batch, kernel.rows, kernel.cols, kernel.depth, kernel.ends
    return kernel.skeleton, groups, *map(anonymous, kernel.body)


def schedule(program: Program, context: Context) -> Program:
    copier = functools.cache(functools.partial(_copy_kernel, context))
    known: dict[Hashable, tuple[Variant, ...]] = {}

    def scheduled(kernel: Kernel) -> Kernel:
        if (key := form(kernel)) not in known:
            known[key] = tuple(_with_copies(kernel, v, copier) for v in _chosen(kernel, context))
        return replace(kernel, variants=known[key])

    return replace(program, kernels=tuple(map(scheduled, program.kernels)))
