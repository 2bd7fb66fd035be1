"""Reductions over all rows, which a row kernel can do beside its other work as it reads them.

A norm's `dw` is one: it sums over the rows of the very tensors from which `dx` is made.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import sizes
from fusewright.ir.graph import Node
from fusewright.ir.kernels import (
    Access,
    Buffer,
    Kernel,
    Load,
    Reduce,
    RowKernel,
    Store,
    buffers_of,
    reachable,
)
from fusewright.passes.fusion.memory import Memory, Refusal
from fusewright.passes.fusion.reader import Reader
from fusewright.passes.fusion.row.nests import LONGEST_LONE_ROW
from fusewright.passes.fusion.statements import Output, Statement


class AcrossRows(NamedTuple):
    """A reduction, seen as one over the leading axes of `terms`."""

    terms: Node
    kept: tuple[int, ...]
    """For each axis of the result that is longer than 1, the axis of `terms` that it is."""

    def statement(self, output: Output, reader: Reader) -> Statement:
        """It runs over all axes of the terms, and stores their total over the leading ones."""
        total, place = output
        assert isinstance(place, Buffer)
        anywhere = Buffer("terms", self.terms.dtype, self.terms.shape, "temporary")
        parts = list(reader.statements(Output(self.terms, anywhere)))
        if len(parts) != 1 or parts[0].store.access.mask:
            raise Refusal("its terms are not one box of elements")
        each, axes = parts[0].store, parts[0].axes
        at = (each.access.index[axis] for axis in self.kept)
        access = Access(place, tuple(0 if size == 1 else next(at) for size in total.shape))
        rows = tuple(axis for axis in axes if axis not in access.among(axes))
        return Statement(output, Store(access, Reduce(total.attrs["kind"], rows, each.value)), axes)


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size != 1]


def _in_operand(node: Node, kind: str) -> dict[int, int] | None:
    """Which of its operand's axes each one is, if a reduction of this kind may skip `node`."""
    if node.op == "permute":
        return dict(enumerate(node.attrs["order"]))
    if node.op == "reduce" and node.attrs["kind"] == kind:
        axes = range(len(node.operand.shape))
        return dict(enumerate(axis for axis in axes if axis not in node.attrs["axes"]))
    if node.op == "reshape":
        ours, theirs = _long_axes(node), _long_axes(node.operand)
        if [node.shape[a] for a in ours] == [node.operand.shape[a] for a in theirs]:
            return dict(zip(ours, theirs, strict=True))
    return None


def _across_rows(total: Node, memory: Memory) -> AcrossRows | None:
    """`y.sum((0, 1))`, `y.sum(0).sum(0)` and `y.movedim(2, 0).sum((1, 2))` all come out alike."""
    terms, kept, kind = total, tuple(_long_axes(total)), total.attrs["kind"]
    while (terms is total or not memory.holds(terms)) and (
        (moved := _in_operand(terms, kind)) is not None
    ):
        terms, kept = terms.operand, tuple(moved[axis] for axis in kept)
    axes = _long_axes(terms)
    if kept:
        leading = len(axes) - len(kept)
        return AcrossRows(terms, kept) if leading and sorted(kept) == axes[leading:] else None
    if len(axes) < 2 or sizes.at_most(sizes.product(terms.shape), LONGEST_LONE_ROW):
        return None
    # Each row first reduces its own columns.
    attrs = {"kind": kind, "axes": tuple(range(axes[-1], len(terms.shape)))}
    by_row = replace(total, operands=(terms,), shape=terms.shape[: axes[-1]], attrs=attrs)
    return AcrossRows(by_row, ())


def reductions_across_rows(nodes: Iterable[Node], memory: Memory) -> dict[Node, AcrossRows]:
    """Those of `nodes` that reduce leading axes, or all of a tensor that is too large for a CTA."""
    found = {node: _across_rows(node, memory) for node in nodes if node.op == "reduce"}
    return {node: across for node, across in found.items() if across}


def _shares_a_read(kernel: RowKernel, total: Reduce) -> bool:
    """Whether the kernel's work on single rows loads whole rows that `total` needs too."""
    across = {value for each in kernel.column_reductions for value in (each, each.term)}
    work = [
        *(store for store in kernel.stores if store.value not in kernel.column_reductions),
        *(node for node in kernel.find(Reduce) if node not in across),
    ]
    return any(
        isinstance(value, Load)
        and kernel.varies_along(value, kernel.rows)
        and kernel.varies_along(value, kernel.cols)
        for value in set(reachable(work)).intersection(reachable([total]))
    )


def needless_totals(kernels: Sequence[Kernel]) -> Iterator[Buffer]:
    """The buffers of the column reductions that save neither a read nor a launch.

    A single total saves a launch if work on rows uses it, since that adds the partials itself.
    """
    with_rows = [kernel for kernel in kernels if isinstance(kernel, RowKernel) and kernel.rows]
    used = buffers_of(load for kernel in with_rows if kernel.cols for load in kernel.loads)
    for kernel in with_rows:
        for total in kernel.column_reductions:
            for store in (store for store in kernel.stores if store.value is total):
                saves_launch = not kernel.varies[total] and store.buffer in used
                if not (saves_launch or _shares_a_read(kernel, total)):
                    yield store.buffer
