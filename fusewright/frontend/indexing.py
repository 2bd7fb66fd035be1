"""Which elements of an axis a Python index, a slice or a split selects.

Each comparison of sizes goes through the solver, so the graph is kept to calls that compare alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.frontend.dims import Dim, size_of, sizes_of
from fusewright.frontend.solver import Solver
from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.sizes import Size


class Range(NamedTuple):
    start: Size
    length: Size
    step: int = 1


def of_slice(solver: Solver, extent: Size, key: slice) -> Range:
    """As in Python, a negative bound counts from the end, and bounds are clamped to the axis."""

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        (at,) = sizes_of([given])
        if solver.at_most(0, at):
            return at if solver.at_most(at, extent) else extent
        return at + extent if solver.at_most(0, at + extent) else 0

    step = 1 if key.step is None else key.step
    if not isinstance(step, int) or step < 1:
        raise FusewrightError(f"A slice cannot have the step {step}. Use a positive integer.")
    start, stop, step = bound(key.start, 0), bound(key.stop, extent), int(step)
    if not solver.at_most(start, stop):
        return Range(start, 0, step)
    return Range(start, solver.divmod(stop - start + step - 1, step)[0], step)


def of_integer(solver: Solver, extent: Size, key: int | Dim) -> Range:
    at = size_of(key)
    at = at if solver.at_most(0, at) else at + extent
    if not (solver.at_most(0, at) and solver.at_most(at + 1, extent)):
        size = solver.hint(extent)
        raise FusewrightError(f"Index {key} is outside an axis of {size}. Use a smaller one.")
    return Range(at, 1)


def of_split(
    solver: Solver, extent: Size, split_size: int | Dim | Sequence[int | Dim]
) -> list[Range]:
    """Parts of the listed sizes, or of one size with a last part that may be shorter."""
    lengths = sizes_of([split_size])
    if not isinstance(split_size, Sequence) and solver.hint(lengths[0]) > 0:
        count = max(1, sizes.ceil_div(solver.hint(extent), solver.hint(lengths[0])))
        last = extent - lengths[0] * (count - 1)
        # These two guards keep the graph to calls with the same number of parts.
        solver.at_most(1, last)
        solver.at_most(last, lengths[0])
        lengths = [*lengths * (count - 1), last]
    negative = not all(solver.at_most(0, length) for length in lengths)
    if negative or not solver.unify(sizes.total(lengths), extent):
        raise FusewrightError(
            f"Parts of {split_size} do not make up an axis of {solver.hint(extent)}. "
            "Give a positive size, or sizes that add up to it."
        )
    starts = itertools.accumulate(lengths, initial=sizes.total([]))
    return [Range(start, length) for start, length in zip(starts, lengths, strict=False)]
