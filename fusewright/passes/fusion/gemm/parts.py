"""Give several epilogues the same axes, and make a kernel of them.

An epilogue that reads a product at several columns, as gating does, has a `Dot` for each. Those
are the parts of the tile, and each has its own view of the weights.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Attention,
    Axes,
    Axis,
    BlockReduce,
    Dot,
    GemmKernel,
    Operand,
    Pointwise,
    Reduce,
    Store,
    Unpair,
    Value,
    extent_of,
    position,
    rebuild,
)
from fusewright.ir.ops import REDUCTIONS
from fusewright.ir.sizes import Size
from fusewright.passes.fusion.attention.kernel import attention_kernel
from fusewright.passes.fusion.gemm.accumulators import Accumulator
from fusewright.passes.fusion.gemm.epilogue import LETTERS, Epilogue, PartialsRefusal, with_mask
from fusewright.passes.fusion.gemm.reader import group_axis, offsets_of
from fusewright.passes.fusion.indices import Renaming, bounds, combined, unify
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.statements import Masked, renamed, substituted

_K_LETTERS = "kjih"
_GROUP_NAMES = "batch", "rows", "columns"
_FEW_ROWS = 256
_WIDE_N = 2048
"""From this N on, a copy of A adds less than a quarter to the time of a GEMM."""


def _in_parts(wide: Epilogue, gated: Epilogue) -> list[Epilogue]:
    """An epilogue over all columns as one for each part of `gated`, if those parts tile it."""
    if len(wide.n) != 1 or len(wide.columns) != 1 or wide.is_padded or gated.is_padded:
        return [wide]
    (axis,), (column,) = wide.n, wide.columns
    first, last = bounds(column, wide.n)
    ranges = [bounds(part, gated.n) for part in gated.columns]
    if (
        column != first + axis.symbol
        or extent_of(gated.n) * len(ranges) != axis.extent
        or not all(sizes.at_most(first, a) and sizes.at_most(b, last) for a, b in ranges)
        or any(isinstance(v, BlockReduce | Unpair) and axis in v.binds for v in wide.body)
    ):
        return [wide]

    def over_a_part(stores: Sequence[Store]) -> Epilogue:
        return Epilogue(tuple(stores), (*wide.groups[:2], gated.n), (*wide.ends[:2], gated.ends[2]))

    (store,) = wide.stores
    parts = [substituted([store], {axis.name: part - first})[0] for part in gated.columns]
    if not isinstance(total := store.value, Reduce) or axis not in total.over:
        return [over_a_part([part]) for part in parts]
    terms = (part.value.operands[0] for part in parts)
    op = REDUCTIONS[total.kind]
    term = functools.reduce(lambda x, y: Pointwise(op, (x, y), total.dtype), terms)
    over = (*(other for other in total.over if other != axis), *gated.n)
    return [over_a_part([replace(store, value=Reduce(total.kind, over, term))])]


def _padded_like(epilogue: Epilogue, others: Sequence[Epilogue]) -> Epilogue:
    """`epilogue` with each plain group lengthened to the whole blocks of another epilogue."""
    for number, (group, end) in enumerate(zip(epilogue.groups, epilogue.ends, strict=True)):
        extents = (extent_of(other.groups[number]) for other in others)
        extent = next((extent for extent in extents if extent != end), end)
        if extent == end or len(group) != 1 or group[0].extent != end:
            continue
        if any(isinstance(v, BlockReduce | Unpair) and group[0] in v.binds for v in epilogue.body):
            continue
        longer = (Axis(group[0].name, extent),)
        # The skeleton stops at the true end anyway. The mask is for a write that has to wait.
        stores = tuple(
            with_mask(store, longer, end) if store.buffer.role == "argument" else store
            for store in renamed(epilogue.stores, {group[0].name: longer})
        )
        groups = list(epilogue.groups)
        groups[number] = longer
        epilogue = Epilogue(stores, (groups[0], groups[1], groups[2]), epilogue.ends)
    return epilogue


def unified(epilogues: Sequence[Epilogue], *, disjoint: bool = False) -> Epilogue:
    """All of `epilogues` over common axes. No accumulator may be computed twice.

    `disjoint` says that the caller keeps their accumulators apart.
    """
    gated = max(epilogues, key=lambda epilogue: len(epilogue.columns))
    if len(gated.columns) > 1:
        epilogues = [part for epilogue in epilogues for part in _in_parts(epilogue, gated)]
    if any(epilogue.is_padded for epilogue in epilogues):
        epilogues = [_padded_like(epilogue, epilogues) for epilogue in epilogues]

    groups: list[Axes] = []
    renamings: list[dict[str, Axes]] = [{} for _ in epilogues]
    for number, letter in enumerate(LETTERS):
        common = unify([epilogue.groups[number] for epilogue in epilogues], letter)
        if common is None or len({epilogue.ends[number] for epilogue in epilogues}) > 1:
            raise Refusal(f"its users divide its {_GROUP_NAMES[number]} in different ways")
        groups.append(common[0])
        for renaming, more in zip(renamings, common[1], strict=True):
            renaming.update(more)
    stores = (s for e, r in zip(epilogues, renamings, strict=True) for s in renamed(e.stores, r))
    whole = Epilogue(rebuild(list(stores)), (groups[0], groups[1], groups[2]), epilogues[0].ends)

    for a, b in itertools.combinations(() if disjoint else whole.footprints, 2):
        if a.overlaps(b):
            raise Refusal("its users read overlapping ranges of it at different places")
    return whole


def _with_dots(epilogue: Epilogue) -> tuple[Store, ...]:
    """The stores with a `Dot` for each accumulator, all over the same axes of K."""
    dots = [read.dot for read in epilogue.accumulators]
    renamings: list[Renaming] = []
    for letter, products in zip(
        _K_LETTERS, zip(*(d.products for d in dots), strict=True), strict=False
    ):
        if (common := unify([product.k for product in products], letter)) is None:
            raise Refusal("its parts divide K in different ways")
        renamings += common[1]
    if (renaming := combined(renamings)) is None:
        raise Refusal("its parts divide K in different ways")

    def rule(value: Value) -> Value:
        if isinstance(value, Accumulator):
            (dot,) = renamed([value.dot], renaming)
            products = (
                product._replace(k=tuple(new for old in product.k for new in renaming[old.name]))
                for product in dot.products
            )
            return replace(dot, products=tuple(products))
        return value.as_selects() if isinstance(value, Masked) else value

    return rebuild(epilogue.stores, rule)


def _with_batch_in_m(kernel: GemmKernel) -> GemmKernel:
    """The last axes of the batch are just more rows if they have one B, as heads share keys.

    If those rows are unevenly spaced, A must be copied. But without that, each matrix of a few rows
    would read all of B, and a B that only a part of the batch shares would be copied for each.
    """
    products = [product for dot in kernel.find(Dot) for product in dot.products]
    batch = kernel.batch
    while batch and not any(kernel.varies_along(x.b.body, batch[-1:]) for x in products):
        batch = batch[:-1]
    m = (*kernel.batch[len(batch) :], *kernel.m)
    short = sizes.at_most(kernel.m_extent, _FEW_ROWS)
    unknown = not isinstance(kernel.m_extent, int)
    may_copy = bool(batch) or short or (unknown and sizes.estimate(kernel.n_extent) >= _WIDE_N)

    def takes_any_rows(a: Operand, k: Axes) -> bool:
        if not a.is_bare or (access := a.load.access).stride(m) is not None:
            return True
        return access.among(m) == m and (may_copy or access.stride(k) is None)

    shared = all(takes_any_rows(a, k) for a, _, k in products)
    whole = all(len({axis in total.over for axis in m}) <= 1 for total in kernel.find(Reduce))
    if not (shared and whole and kernel.m_extent == extent_of(kernel.m)):
        return kernel
    unpadded = kernel.unpadded and (extent_of(m), kernel.n_extent)
    return replace(kernel, batch=batch, m=m, unpadded=unpadded)


def kernel_of(epilogue: Epilogue) -> GemmKernel:
    """Raises a `Refusal` if no GEMM could be this kernel, whatever the backend."""
    batch, m, n = epilogue.groups
    unpadded: tuple[Size, Size] | None = epilogue.ends[1:] if epilogue.is_padded else None
    kernel = GemmKernel(_with_dots(epilogue), m, n, batch, unpadded=unpadded)
    if offsets := offsets_of(epilogue.accumulators[0].product):
        # The offsets count the kernel's own rows, so those must be the product's from its first on.
        if any(read.index[-2] != position(m) for read in epilogue.accumulators):
            raise Refusal("its user skips rows of a grouped GEMM")
        kernel = replace(kernel, batch=(group_axis(offsets),))
    elif kernel.find(Attention):
        kernel = attention_kernel(kernel)
    elif not kernel.k_range:
        kernel = _with_batch_in_m(kernel)

    if len({dot.products[0].a for dot in kernel.dots}) > 1:
        raise Refusal("its user mixes different rows of it")
    for total in kernel.find(Reduce):
        tiled = set(total.over) - set(kernel.batch)
        if not tiled or any(0 < len(tiled & set(g)) < len(g) for g in (kernel.m, kernel.n)):
            raise PartialsRefusal("its reduction is not along whole rows or whole columns")
        if offsets and tiled & set(kernel.m):
            raise PartialsRefusal("it is reduced across the rows of a grouped GEMM")
    for load in filter(kernel.is_bare_operand, kernel.loads if unpadded else ()):
        lines = kernel.operand_axes[load][0]
        group, end = (lines, kernel.m_extent) if lines == kernel.m else (kernel.n, kernel.n_extent)
        # A copy of the operand would run on to the end of the last block.
        if load.access.stride(lines) is None and end != extent_of(group):
            raise Refusal("its user's last block is short, and an operand is not evenly spaced")
    for violation in kernel.violations():
        raise Refusal(violation)
    return kernel
