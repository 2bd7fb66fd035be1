"""Gather the statements of an epilogue into as few GEMM kernels as the backend takes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import networkx as nx

from fusewright.ir.graph import Node
from fusewright.ir.kernels import Axis, GemmKernel, Kernel
from fusewright.passes.fusion.gemm.accumulators import paired
from fusewright.passes.fusion.gemm.epilogue import Epilogue, epilogue_of
from fusewright.passes.fusion.gemm.parts import kernel_of, unified
from fusewright.passes.fusion.gemm.segments import segmented
from fusewright.passes.fusion.memory import Refusal
from fusewright.passes.fusion.statements import Statement

Declines: TypeAlias = Callable[[Kernel], str | None]

_Made = TypeVar("_Made")

MOST_STATEMENTS = 32
_MOST_SEGMENTS = 8
_HALF = Axis("half", 2)


class Refused(Exception):
    """A refusal, with the statements that it is about."""

    def __init__(self, refusal: Refusal, statements: Sequence[Statement]) -> None:
        super().__init__(refusal.reason)
        self.refusal, self.statements = refusal, statements


class Component(NamedTuple):
    """Epilogues that share accumulators, and so must share a kernel."""

    epilogues: list[Epilogue]
    kernel: GemmKernel


def _accepted(kernel: GemmKernel, declines: Declines) -> GemmKernel:
    if objection := declines(kernel):
        raise Refusal(objection)
    return kernel


def _component(epilogues: list[Epilogue], declines: Declines) -> Component:
    return Component(epilogues, _accepted(kernel_of(unified(epilogues)), declines))


def _with_halves(statement: Statement) -> Statement:
    """If it reads two columns at one distance, the statement over both of them."""
    store = paired(statement.store, _HALF, statement.axes)
    return Statement(statement.output, store, (*statement.axes, _HALF)) if store else statement


def components(
    statements: Sequence[Statement], partials: Container[Node], declines: Declines, halves: bool
) -> list[Component]:
    """`partials` are the reductions across tiles.

    With `halves`, two columns that cannot be parts of a tile may be the halves of a head instead.
    """
    if len(statements) > MOST_STATEMENTS:
        reason = f"an epilogue has at most {MOST_STATEMENTS} stores"
        raise Refused(Refusal(reason), statements)

    def crosses(statement: Statement) -> bool:
        return statement.output is not None and statement.output.value in partials

    def plain(statement: Statement) -> Epilogue:
        return epilogue_of(statement, crosses(statement))

    def in_halves(statement: Statement) -> Epilogue:
        return plain(statement if crosses(statement) else _with_halves(statement))

    def either(
        first: Callable[[], _Made], second: Callable[[], _Made], about: Sequence[Statement]
    ) -> _Made:
        try:
            return first()
        except Refusal as refusal:
            if halves:
                with contextlib.suppress(Refusal):
                    return second()
            raise Refused(refusal, about) from None

    def component(numbers: list[int]) -> Component:
        own = [statements[number] for number in numbers]
        return either(
            lambda: _component([epilogues[number] for number in numbers], declines),
            lambda: _component(list(map(in_halves, own)), declines),
            own,
        )

    epilogues = [either(partial(plain, s), partial(in_halves, s), [s]) for s in statements]
    sharing: nx.Graph[int] = nx.empty_graph(len(epilogues))
    pairs = itertools.combinations(range(len(epilogues)), 2)
    sharing.add_edges_from((i, j) for i, j in pairs if epilogues[i].overlaps(epilogues[j]))
    return list(map(component, sorted(map(sorted, nx.connected_components(sharing)))))


def as_parts(found: Sequence[Component], declines: Declines) -> list[GemmKernel]:
    """Components of equal width become parts of one tile, which loads their A only once."""
    merged: list[Component] = []
    for component in found:
        for number, other in enumerate(merged):
            with contextlib.suppress(Refusal):
                merged[number] = _component(other.epilogues + component.epilogues, declines)
                break
        else:
            merged.append(component)
    return [component.kernel for component in merged]


def as_segments(found: Sequence[Component], declines: Declines) -> GemmKernel | None:
    if len(found) > _MOST_SEGMENTS:
        return None
    try:
        return _accepted(segmented([unified(each.epilogues) for each in found]), declines)
    except Refusal:
        return None
