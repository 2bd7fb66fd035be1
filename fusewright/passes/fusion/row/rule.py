"""Which statements share a row kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fusewright.ir.graph import Node
from fusewright.ir.kernels import (
    Axis,
    Buffer,
    Fill,
    Kernel,
    Load,
    Reduce,
    RowKernel,
    Store,
    buffers_of,
    extent_of,
    reachable,
    rebuild,
)
from fusewright.ir.sizes import Size
from fusewright.passes.context import Context
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.row.columns import Member, Nest, row_kernel
from fusewright.passes.fusion.row.nests import Nests
from fusewright.passes.fusion.statements import Statement, renamed

_MOST_NESTS = 32
_MOST_OFFERS = 8
"""A nest is offered to this many of the latest kernels that have its rows."""
_WIDEST_VECTOR = 8


@dataclass
class _Group:
    members: list[Member]
    kernel: RowKernel


def _buffers_read(stores: Iterable[Store]) -> set[Buffer]:
    return {value.buffer for value in reachable(stores) if isinstance(value, Load)}


def _vector_width(kernel: RowKernel) -> int:
    chunks = kernel.even_chunks(4 * _WIDEST_VECTOR)
    return max((math.gcd(chunk, _WIDEST_VECTOR) for chunk in chunks), default=1)


def _dense_axis_last(kernel: RowKernel) -> RowKernel:
    """Rows may come in any order. If a load is dense along one of their axes, that goes last."""
    if kernel.column_reductions or not kernel.cols:
        return kernel
    whole = (x.access for x in kernel.loads if kernel.strided(x) == (*kernel.rows, *kernel.cols))
    dense = {axis for access in whole for axis in kernel.rows if access.stride((axis,)) == 1}
    return replace(kernel, rows=tuple(sorted(kernel.rows, key=dense.__contains__)))


def is_fill(statement: Statement) -> bool:
    """Whether it scatters constants, such as a layout's padding. Any spare threads can do that."""
    return statement.store.indirect is not None and not _buffers_read([statement.store])


def with_fill(kernel: Kernel, statement: Statement) -> Kernel:
    number = len(kernel.find(Fill))
    own = {
        axis.name: (Axis(f"f{number}_{i}", axis.extent),) for i, axis in enumerate(statement.axes)
    }
    (store,) = renamed([statement.store], own)
    over = tuple(axis for (axis,) in own.values())
    fill = Fill(store.access, store.value, over, indirect=store.indirect)
    return replace(kernel, stores=rebuild([*kernel.stores, fill]))


class RowRule:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.nests = Nests()

    def _kernel(self, members: Sequence[Member]) -> RowKernel | None:
        kernel = row_kernel(members)
        if kernel is None or any(kernel.violations()) or self.context.declines(kernel):
            return None
        return kernel

    def alone(self, nest: Nest) -> _Group:
        """A kernel for one nest. A refusal names the reductions that are in the way."""
        members = self.nests.members(nest)
        for member in members:
            if kernel := self._kernel([member]):
                return _Group([member], kernel)
        blocks = [loop for loop in nest.loops if len(nest.free(loop)) > len(members[0].rows)]
        plain = row_kernel(members[-1:])
        if (
            plain
            and not nest.across
            and not any(map(plain.block_of, plain.find(Reduce)))
            and not any(plain.violations())
        ):
            # No kernel is simpler. If the backend cannot run this one, scheduling says so.
            return _Group(members[-1:], plain)
        reductions = self.nests.reductions(nest.stores, blocks or nest.loops)
        raise Refusal("its blocks do not line up with the lanes of a warp", *reductions)

    def _joins(self, group: _Group, member: Member) -> bool:
        if len(group.members) >= _MOST_NESTS:
            return False
        merged = self._kernel([*group.members, member])
        if merged is None or _vector_width(merged) < _vector_width(group.kernel):
            return False
        group.members, group.kernel = [*group.members, member], merged
        return True

    def _reductions(self, stores: Sequence[Store]) -> set[Node]:
        loops = self.nests.loops
        return {loops[value].node for value in reachable(stores) if value in loops}

    def _hosts(
        self, singles: Sequence[Statement], groups: Sequence[_Group]
    ) -> dict[int | None, list[Statement]]:
        """A single value goes where its inputs are read anyway, and its reductions done anyway."""
        hosted: dict[int | None, list[Statement]] = {}
        work = [[store for m in group.members for store in m.nest.stores] for group in groups]
        reads, done = list(map(_buffers_read, work)), list(map(self._reductions, work))
        for single in singles:
            read, reduced = _buffers_read([single.store]), self._reductions([single.store])
            suitable = (
                number
                for number, group in enumerate(groups)
                if read <= reads[number] and (not group.kernel.rows or reduced <= done[number])
            )
            hosted.setdefault(next(suitable, None), []).append(single)
        return hosted

    def kernels(self, statements: Sequence[Statement]) -> list[Kernel]:
        """As few kernels as will hold `statements`, none of which may need another."""
        groups: list[_Group] = []

        def add(nest: Nest, candidates: dict[Size, list[_Group]]) -> None:
            for member in self.nests.members(nest):
                offers = candidates.get(extent_of(member.rows), [])[-_MOST_OFFERS:]
                if any(self._joins(group, member) for group in offers):
                    return
            groups.append(self.alone(nest))
            candidates.setdefault(extent_of(groups[-1].kernel.rows), []).append(groups[-1])

        fills = dict.fromkeys(filter(is_fill, statements))
        # Reductions fix what a row is, so they go first and the rest adapts.
        nests = self.nests.of(s for s in statements if s.axes and s not in fills)
        by_rows: dict[Size, list[_Group]] = {}
        for nest in sorted(
            nests, key=lambda nest: (not nest.across, not nest.loops, -len(nest.axes))
        ):
            add(nest, by_rows)

        singles = [s for s in statements if not s.axes and s not in fills]
        without_rows: dict[Size, list[_Group]] = {}
        for host, hosted in self._hosts(singles, groups if singles else []).items():
            for nest in self.nests.of(hosted):
                if host is None or not self._joins(groups[host], Member(nest, (), ())):
                    add(nest, without_rows)

        kernels: list[Kernel] = [_dense_axis_last(group.kernel) for group in groups]
        writers = {
            b: n for n in reversed(range(len(kernels))) for b in buffers_of(kernels[n].stores)
        }
        for fill in fills:
            if (number := writers.get(fill.store.buffer)) is not None:
                kernels[number] = with_fill(kernels[number], fill)
            else:
                kernels += (self.alone(nest).kernel for nest in self.nests.of([fill]))
        return kernels
