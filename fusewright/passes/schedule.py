"""Give each kernel its variants: the backend's cheapest candidate for each range of sizes."""

from __future__ import annotations

import functools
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
from fusewright.ir.regions import Extents
from fusewright.passes.choose import choose, variants_for_each, with_equal_bits
from fusewright.passes.context import Context

_TYPICAL_COPY = Extents(m=4096, n=4096, k=1, batch=1)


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
    model = context.cost_model(kernel, context.target)
    return replace(kernel, variants=(min(general, key=lambda v: model.cycles(v, _TYPICAL_COPY)),))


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


def _chosen(kernel: Kernel, context: Context, most: int) -> list[Variant]:
    offered = context.backend.candidates(kernel, context.target)
    if not (allowed := _pinned(offered, context)):
        pins = f" with {dict(context.pinned)}" if offered else ""
        raise FusewrightError(
            f"No schedule{pins} fits this {kernel.skeleton} kernel on {context.target.name}. "
            "Split the function in two."
        )
    model = context.cost_model(kernel, context.target)

    def best_of(variants: Sequence[Variant]) -> list[Variant]:
        if context.batch_invariant:
            variants = with_equal_bits(kernel, model, variants)
        return choose(kernel, model, variants, most)

    variants = best_of(allowed)
    if kernel.skeleton == "row" and not variants[-1].general:
        general = [variant for variant in offered if variant.general]
        variants.append(best_of(_pinned(general, context) or general)[-1])
    return variants


def ranked(kernel: Kernel, context: Context, extents: Extents) -> Iterator[Variant]:
    """Every candidate, the one that should be fastest at those sizes first."""
    model, at = context.cost_model(kernel, context.target), Extents(*(max(n, 1) for n in extents))
    return candidates(kernel, context, lambda variant: model.cycles(variant, at))


def candidates(
    kernel: Kernel, context: Context, key: Callable[[Variant], float]
) -> Iterator[Variant]:
    """Ready to build, in the order of `key`."""
    offered = _pinned(context.backend.candidates(kernel, context.target), context)
    copier = functools.cache(functools.partial(_copy_kernel, context))
    return (_with_copies(kernel, variant, copier) for variant in sorted(offered, key=key))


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
    forms = [form(kernel) for kernel in program.kernels]
    known: dict[Hashable, tuple[Variant, ...]] = {}
    most = variants_for_each(len(set(forms)))

    def scheduled(kernel: Kernel, key: Hashable) -> Kernel:
        if key not in known:
            chosen = _chosen(kernel, context, most)
            known[key] = tuple(_with_copies(kernel, variant, copier) for variant in chosen)
        return replace(kernel, variants=known[key])

    return replace(program, kernels=tuple(map(scheduled, program.kernels, forms)))
