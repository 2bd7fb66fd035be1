"""Give ranges of N one kernel although each has its own epilogue, as q, k and v do.

The ranges may be columns of one product, or whole products of one A with separate weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.kernels import (
    Axis,
    BlockReduce,
    GemmKernel,
    Kernel,
    Reduce,
    Store,
    Unpair,
    extent_of,
    in_segment,
    position,
    rebuild,
)
from fusewright.ir.sizes import Size
from fusewright.passes.fusion.gemm.epilogue import Epilogue
from fusewright.passes.fusion.gemm.parts import kernel_of, unified
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.statements import Statement, substituted

_UNEVEN = "its ranges of columns do not all start at a multiple of the widest head"


def _own_columns(epilogue: Epilogue) -> range:
    """The dense run of its product's columns that an epilogue covers."""
    start, count = epilogue.columns[0] - position(epilogue.n), extent_of(epilogue.n)
    plain = not epilogue.is_padded and not any(isinstance(v, Reduce) for v in epilogue.body)
    dense = len(epilogue.accumulators) == 1 and bool(epilogue.n)
    if not (plain and dense and isinstance(start, int) and isinstance(count, int)):
        raise Refusal("one of its ranges of columns is gated, padded or reduced")
    return range(start, start + count)


def _along(store: Store, axis: Axis, steps: Size) -> Store:
    """`store` with an index that mentions `axis`, by `steps`, which is 0 in the store's segment."""
    if axis.name in store.mentions:
        return store
    if not store.access.index:
        raise Refusal("one of its ranges of columns stores a single value")
    *others, last = store.access.index
    return replace(store, access=replace(store.access, index=(*others, last + steps)))


def _stretched(epilogue: Epilogue, columns: range, width: int) -> Epilogue:
    """`epilogue` over all `width` columns, indexed so that it is itself within `columns`."""
    n = epilogue.n
    halves = {value.axis for value in epilogue.body if isinstance(value, Unpair)}
    reduced = {axis for v in epilogue.body if isinstance(v, BlockReduce) for axis in v.over}
    # A lone head has no axis that counts heads, so it gains one.
    inner = n if n[0] in halves | reduced else n[1:]
    head = sizes.estimate(extent_of(inner))
    mover = next((axis for axis in n if axis not in halves), None)
    if columns.start % head or width % head or mover is None:
        raise Refusal(_UNEVEN)

    outer = Axis("segment", width // head)
    heads = outer.symbol - columns.start // head
    moved = heads * (head // sizes.estimate(sizes.coefficient(position(n), mover.name)))
    values = {mover.name: moved + mover.symbol if mover in inner else moved}
    stores = tuple(_along(store, outer, heads) for store in substituted(epilogue.stores, values))
    return Epilogue(stores, (*epilogue.groups[:2], (outer, *inner)), (*epilogue.ends[:2], width))


def segmented(epilogues: Sequence[Epilogue]) -> GemmKernel:
    """One kernel for epilogues that share no accumulator, and whose products have one A."""
    ranges = list(map(_own_columns, epilogues))
    rising = sorted(ranges, key=lambda columns: columns.start)
    one_product = len({epilogue.accumulators[0].product for epilogue in epilogues}) == 1
    shares_b = one_product and all(a.stop == b.start for a, b in itertools.pairwise(rising))
    if shares_b:
        starts = [columns.start - rising[0].start for columns in ranges]
    else:
        starts = [0, *itertools.accumulate(map(len, ranges))]
    ranges = [range(start, start + len(own)) for start, own in zip(starts, ranges, strict=False)]

    width = sum(map(len, ranges))
    stretched = [_stretched(*each, width) for each in zip(epilogues, ranges, strict=True)]
    whole = unified(stretched, disjoint=not shares_b)
    if any(columns.start % sizes.estimate(extent_of(whole.n[1:])) for columns in ranges):
        raise Refusal(_UNEVEN)
    kernel = kernel_of(whole)
    if len(kernel.stores) != sum(len(epilogue.stores) for epilogue in epilogues):
        raise Refusal("two of its ranges of columns go to one place")

    remaining = iter(kernel.stores)
    stores: list[Store] = []
    for epilogue, columns in zip(epilogues, ranges, strict=True):
        own = list(itertools.islice(remaining, len(epilogue.stores)))
        stores += in_segment(own, kernel.n, columns, own_b=not shares_b)
    kernel = replace(kernel, stores=rebuild(stores))
    for violation in kernel.violations():
        raise Refusal(violation)
    return kernel


def within_its_segment(statement: Statement, kernel: Kernel) -> Statement:
    """A statement over a kernel's axes, as one over only the columns of its store's segment."""
    store, columns = statement.store, statement.store.access.columns
    if columns is None or not isinstance(kernel, GemmKernel):
        return statement
    outer, head = kernel.n[0], sizes.estimate(extent_of(kernel.n[1:]))
    own = Axis(outer.name, len(columns) // head)
    start: Size = columns.start // head
    axes = [own if axis == outer else axis for axis in statement.axes]
    store = replace(store, access=replace(store.access, columns=None))
    (store,) = substituted([store], {outer.name: start + own.symbol if own.extent != 1 else start})
    return Statement(None, store, tuple(axis for axis in axes if axis.extent != 1))
