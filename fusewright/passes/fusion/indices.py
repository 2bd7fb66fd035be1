"""Facts about indices that are affine in axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from fusewright.ir import sizes
from fusewright.ir.kernels import Axes, Axis, extent_of
from fusewright.ir.sizes import Shape, Size

Renaming: TypeAlias = Mapping[str, Axes]
"""For the name of each old axis, the new axes whose flat position replaces it."""


def steps(index: Size, axes: Iterable[Axis]) -> dict[Axis, Size]:
    """What `index` gains along each axis that moves it, the largest first."""
    found = {axis: step for axis in axes if (step := sizes.coefficient(index, axis.name)) != 0}
    return dict(sorted(found.items(), key=lambda item: -sizes.estimate(item[1], 1 << 32)))


def bounds(index: Size, axes: Axes) -> tuple[Size, Size]:
    """The first and the last value of `index`. It never falls along an axis."""
    first = sizes.substitute(index, {axis.name: 0 for axis in axes})
    return first, sizes.substitute(index, {axis.name: axis.extent - 1 for axis in axes})


def _residues(index: Size, axes: Axes, period: int) -> tuple[Size, Size]:
    moves = steps(index, axes).items()
    kept = sizes.total(a.symbol * step for a, step in moves if sizes.divide(step, period) is None)
    start = bounds(index, axes)[0]
    return bounds(kept + (start % period if isinstance(start, int) else start), axes)


def _apart(a: tuple[Size, Size], b: tuple[Size, Size]) -> bool:
    return sizes.at_most(a[1] + 1, b[0]) or sizes.at_most(b[1] + 1, a[0])


def disjoint(a: Shape, a_axes: Axes, b: Shape, b_axes: Axes) -> bool:
    """Whether two indices certainly never meet: as halves, or as interleaved runs."""
    for x, y in zip(a, b, strict=True):
        if _apart(bounds(x, a_axes), bounds(y, b_axes)):
            return True
        for period in steps(x, a_axes).values():
            if isinstance(period, int):
                u, v = _residues(x, a_axes, period), _residues(y, b_axes, period)
                if _apart(u, v) and all(sizes.at_most(r[1] + 1, period) for r in (u, v)):
                    return True
    return False


def unify_spans(
    spans: Sequence[tuple[Size, Axes]], letter: str
) -> tuple[Axes, list[Renaming]] | None:
    """The coarsest axes of which each span is a run, and how each span's axes map to them.

    A span is given as the number of steps outside it, and its own axes. A row of 256 columns is
    (1, [n:256]), and its blocks of 32 are (8, [r:32]). Together they give [n0:8, n1:32].
    """

    def marks_of(outside: Size, axes: Axes) -> list[Size]:
        return [outside * extent_of(axes[:end]) for end in range(len(axes) + 1)]

    marks = {1, *(mark for span in spans for mark in marks_of(*span))}
    rising = sorted(marks, key=lambda mark: (mark != 1, sizes.estimate(mark, 1 << 32), str(mark)))
    axes = []
    for number, (outer, inner) in enumerate(itertools.pairwise(rising)):
        if (extent := sizes.divide(inner, outer)) is None:
            return None
        axes.append(Axis(letter if len(marks) == 2 else f"{letter}{number}", extent))

    def rename(outside: Size, own: Axes) -> Renaming:
        cuts = [rising.index(mark) for mark in marks_of(outside, own)]
        return {old.name: tuple(axes[cuts[i] : cuts[i + 1]]) for i, old in enumerate(own)}

    return tuple(axes), [rename(*span) for span in spans]


def unify(groups: Sequence[Axes], letter: str) -> tuple[Axes, list[Renaming]] | None:
    """The coarsest axes that refine each of `groups`, if those all have one extent."""
    if len({extent_of(group) for group in groups}) > 1:
        return None
    return unify_spans([(1, group) for group in groups], letter)


def combined(renamings: Iterable[Renaming]) -> Renaming | None:
    """All of `renamings` as one, unless two disagree about an axis."""
    merged: dict[str, Axes] = {}
    for name, axes in (item for renaming in renamings for item in renaming.items()):
        if merged.setdefault(name, axes) != axes:
            return None
    return merged
