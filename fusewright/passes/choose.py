"""Pick the few variants that together are fast at every size, and the ranges that each serves.

The sizes that are only known at launch span a grid of cells. The cost model prices every candidate
in every cell, and variants are added for as long as one would gain enough somewhere.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.ir import sizes
from fusewright.ir.backend import Cell, CostModel
from fusewright.ir.kernels import AttentionKernel, Kernel, Variant
from fusewright.ir.regions import Extents, Range, Region

_BUILDS, _FEWEST_VARIANTS, _MOST_VARIANTS = 32, 8, 12
_POWER_OF_TWO = 0.5
"""How often a size is exactly that, beside all the others of its octave."""
_RARE = 0.05
"""How often a call has fewer rows than its usual ones, beside any other number."""


def most_variants(kernel: Kernel, kernels: int) -> int:
    """Each variant adds a build to the first call, so a program's kernels share a budget.

    By the cost model, a GEMM with eight variants is under 1% slower on average than with twelve.
    An attention may have twice as many, since prompts and decoding steps share none.
    """
    most = _MOST_VARIANTS * (2 if isinstance(kernel, AttentionKernel) else 1)
    return min(max(_BUILDS // kernels, _FEWEST_VARIANTS), most)


class _Grid:
    def __init__(self, cells: Mapping[str, Sequence[Cell]]) -> None:
        self.cells = dict(sorted(cells.items(), key=lambda axis: len(axis[1])))
        """The finest axis is the last, so that few regions describe a variant's cells."""
        self.shape = tuple(map(len, self.cells.values()))
        typical = np.ix_(*([cell.typical for cell in axis] for axis in self.cells.values()))
        self.extents = Extents(**dict(zip(self.cells, typical, strict=True)))
        self.weights = np.ravel(math.prod(np.ix_(*map(self._octaves, self.cells.values()))))

    @staticmethod
    def _octaves(axis: Sequence[Cell]) -> NDArray[Any]:
        """A size is as likely to lie in one octave as in another, and is often a power of two."""
        ends = np.log2([1, *(max(cell.last or cell.typical, 2) for cell in axis)])
        return np.diff(ends) + _POWER_OF_TWO * np.diff(np.floor(ends))

    def likelihoods(self, usual_rows: int) -> NDArray[Any]:
        is_rare = np.broadcast_to(self.extents.m < usual_rows, self.shape).ravel()
        return np.where(is_rare, _RARE * self.weights, self.weights)

    def price(self, model: CostModel, variants: Sequence[Variant]) -> NDArray[Any]:
        """A row of cycles for each variant."""
        each = (np.broadcast_to(model.cycles(v, self.extents), self.shape) for v in variants)
        return np.stack([cycles.ravel() for cycles in each])

    def regions(self, winners: NDArray[Any]) -> dict[int, list[Region]]:
        """For each number among `winners`, its cells, merged."""
        found = defaultdict(list)
        for winner, ranges in _runs(winners.reshape(self.shape).tolist(), list(self.cells.items())):
            found[winner].append(Region(**ranges))
        return found


def _runs(
    winners: Any, axes: Sequence[tuple[str, Sequence[Cell]]]
) -> Iterator[tuple[int, dict[str, Range]]]:
    if not axes:
        yield winners, {}
        return
    (name, cells), first = axes[0], 0
    for inner, run in itertools.groupby(zip(winners, cells, strict=True), lambda pair: pair[0]):
        last = list(run)[-1][1].last
        for winner, ranges in _runs(inner, axes[1:]):
            yield winner, {name: (first, last), **ranges}
        first = (last or 0) + 1


def _cells(kernel: Kernel, model: CostModel, open_axes: Sequence[str] = ()) -> _Grid:
    """A size that is fixed has one cell, unless it is among `open_axes`."""
    extents = kernel.extents._asdict()
    varies = {name: bool(sizes.symbols(size)) for name, size in extents.items()}
    varies["m"] |= bool(sizes.symbols(kernel.group_count))
    dynamic = [name for name in extents if varies[name] or name in open_axes]
    example = kernel.extents_at(defaultdict(lambda: 1))._asdict()
    fixed = {name: [Cell(None, max(size, 1))] for name, size in example.items()}
    return _Grid(fixed | dict(model.cells(dynamic)))


def _cover(
    cycles: NDArray[Any], weights: NDArray[Any], least: tuple[float, float], most: int
) -> list[int]:
    """Rows of `cycles`. The first is the best for the largest sizes."""

    def gains(now: NDArray[Any], then: NDArray[Any]) -> NDArray[Any]:
        return np.where(now - then > np.maximum(least[0] * now, least[1]), np.log(now / then), 0)

    chosen = [int(cycles[:, -1].argmin())]
    while len(chosen) < most:
        scores = gains(cycles[chosen].min(0), cycles) @ weights
        if not scores.any():
            break
        chosen.append(int(scores.argmax()))
        # An early choice is a compromise, which later ones may leave with nothing to do.
        for row in chosen[1:-1]:
            others = [other for other in chosen if other != row]
            if not gains(cycles[others].min(0), cycles[row]).any():
                chosen = others
    return chosen


def with_equal_bits(kernel: Kernel, model: CostModel, offered: Sequence[Variant]) -> list[Variant]:
    """Those that add in one order: the order that is fastest over all numbers of rows.

    The kernel's own M and batch have no say, since another trace may have others.
    """
    batched = kernel.extents.batch != 1 and kernel.group_count == 1
    grid = _cells(kernel, model, ["m", "batch"] if batched else ["m"])
    cycles, families = grid.price(model, offered), defaultdict[Hashable, list[int]](list)
    for number, variant in enumerate(offered):
        families[model.order_of_sums(variant)].append(number)
    families.pop(None, None)
    best = min(families.values(), key=lambda rows: np.log(cycles[rows].min(0)) @ grid.weights)
    return [offered[number] for number in best]


def choose(
    kernel: Kernel, model: CostModel, offered: Sequence[Variant], most: int, usual_rows: int = 0
) -> list[Variant]:
    """At most so many, each with its regions. The last takes any size."""
    if len(offered) == 1:
        return list(offered)
    grid = _cells(kernel, model)
    cycles = grid.price(model, offered)
    chosen = _cover(cycles, grid.likelihoods(usual_rows), model.least_gain, most)
    regions = grid.regions(cycles[chosen].argmin(0))
    limited = (replace(offered[chosen[n]], regions=tuple(regions[n])) for n in regions if n)
    return [*limited, offered[chosen[0]]]
