"""Give each kernel its variants: the backend's cheapest candidate for each range of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from fusewright.ir import sizes
from fusewright.ir.dtypes import RAW
from fusewright.ir.errors import FusewrightError
from fusewright.ir.kernels import (
    Access,
    Axis,
    Buffer,
    Kernel,
    Layout,
    Load,
    RowKernel,
    Split,
    Store,
    Variant,
    extent_of,
)
from fusewright.ir.program import Program
from fusewright.ir.regions import Extents
from fusewright.passes.candidates import Candidates
from fusewright.passes.choose import choose, most_variants, with_equal_bits
from fusewright.passes.context import Context

_COPIED_ROWS, _COPIED_WIDTHS = 4096, (64, 256, 4096)
"""The sizes that copy kernels are scheduled for. Each serves the rows up to its width."""
_FOR_ODD_WIDTHS = 3

_Copier: TypeAlias = Callable[[int, int, int], Kernel]
"""Gives the copy kernel for an element size, a rank and one of `_COPIED_WIDTHS`."""


def _copy_kernel(context: Context, element_size: int, rank: int, width: int) -> Kernel:
    """A strided copy. It knows no shape, so few of these are ever compiled."""
    axes = tuple(Axis(f"m{i}", sizes.symbol(f"S{i}")) for i in range(rank))
    shape, index = tuple(a.extent for a in axes), tuple(a.symbol for a in axes)
    source, copy = (
        Buffer(name, RAW[element_size], shape, "argument") for name in ("source", "copy")
    )
    store = Store(Access(copy, index), Load(Access(source, index)))
    kernel = RowKernel((store,), axes[:-1], axes[-1:])
    template = context.template(kernel)
    general, model = (v for v in template.candidates() if v.general), template.cost_model()
    typical = Extents(m=_COPIED_ROWS * _COPIED_WIDTHS[-1] // width, n=width, k=1, batch=1)
    return replace(kernel, variants=(min(general, key=lambda v: model.cycles(v, typical)),))


def _copied_width(layout: Layout) -> int:
    length = sizes.estimate(extent_of(layout.groups[0][-1:]))
    return next((width for width in _COPIED_WIDTHS if length <= width), _COPIED_WIDTHS[-1])


def _with_copies(kernel: Kernel, variant: Variant, copier: _Copier) -> Variant:
    """`variant` with a copy kernel for each layout that a call may miss, if its kernel repacks."""
    if not kernel.repacks_loads:
        return variant
    layouts = (
        replace(layout, copy=copier(op.dtype.size, len(kernel.strided(op)), _copied_width(layout)))
        if layout and not layout.certain
        else layout
        for op, layout in zip(kernel.accesses, variant.layouts, strict=True)
    )
    return replace(variant, layouts=tuple(layouts))


def _ready(offer: Candidates, variant: Variant, copier: _Copier) -> Variant:
    """`variant` with the kernels that it needs besides: copies, or the finish of a split."""
    if (split := variant.split) is None:
        return _with_copies(offer.kernel, variant, copier)
    partials, finish = (step.kernel for step in offer.steps[split.ranges])
    unpinned = replace(offer.context, pinned={})
    finishes = _chosen(Candidates(finish, unpinned, may_split=False), copier, most=1)
    firsts = [_with_copies(partials, split.partials[0], copier)]
    if not firsts[0].general:
        fallback = Candidates(partials, unpinned, may_split=False)
        firsts += choose(partials, fallback, [v for v in fallback.variants if v.general], most=1)
    return replace(variant, split=Split(split.ranges, tuple(firsts), tuple(finishes)))


def _chosen(offer: Candidates, copier: _Copier, most: int) -> list[Variant]:
    kernel, context = offer.kernel, offer.context
    if not (allowed := offer.pinned(offer.variants)):
        pins = f" with {dict(context.pinned)}" if offer.variants else ""
        raise FusewrightError(
            f"No schedule{pins} fits this {kernel.skeleton} kernel on {context.target.name}. "
            "Split the function in two."
        )

    def best_of(variants: Sequence[Variant], most: int) -> list[Variant]:
        if context.batch_invariant:
            variants = with_equal_bits(kernel, offer, variants)
        few = choose(kernel, offer, variants, most, context.usual_rows)
        return [_ready(offer, each, copier) for each in few]

    variants = best_of(allowed, most)
    if not variants[-1].general:
        general = [variant for variant in offer.variants if variant.general]
        # Few calls miss a layout, but many have a width that is not a multiple.
        fallbacks = _FOR_ODD_WIDTHS if variants[-1].n_multiple > 1 else 1
        variants += best_of(offer.pinned(general) or general, fallbacks)
    return variants


def _sorted(offer: Candidates, key: Callable[[Variant], float]) -> Iterator[Variant]:
    copier = functools.cache(functools.partial(_copy_kernel, offer.context))
    return (_ready(offer, each, copier) for each in sorted(offer.pinned(offer.variants), key=key))


def ranked(kernel: Kernel, context: Context, extents: Extents) -> Iterator[Variant]:
    """Every candidate, the one that should be fastest at those sizes first."""
    offer, at = Candidates(kernel, context), Extents(*(max(n, 1) for n in extents))
    return _sorted(offer, lambda variant: offer.cycles(variant, at))


def candidates(
    kernel: Kernel, context: Context, key: Callable[[Variant], float]
) -> Iterator[Variant]:
    """Every candidate, ready to build, in the order of `key`."""
    return _sorted(Candidates(kernel, context), key)


def schedule(program: Program, context: Context) -> Program:
    copier = functools.cache(functools.partial(_copy_kernel, context))
    structures = [kernel.structure() for kernel in program.kernels]
    known: dict[Hashable, tuple[Variant, ...]] = {}
    distinct = len(set(structures))

    def scheduled(kernel: Kernel, key: Hashable) -> Kernel:
        if key not in known:
            most = most_variants(kernel, distinct)
            known[key] = tuple(_chosen(Candidates(kernel, context), copier, most))
        return replace(kernel, variants=known[key])

    return replace(program, kernels=tuple(map(scheduled, program.kernels, structures)))
