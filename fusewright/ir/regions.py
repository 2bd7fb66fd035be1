"""The sizes of one launch, and the ranges of sizes for which a variant is meant."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir import sizes

Range: TypeAlias = tuple[int, int | None]
"""The first and the last size. None is no limit."""

ANY: Range = 0, None


class Extents(NamedTuple):
    """Each is a number, or for a cost model an array of them. A row kernel has M rows of N."""

    m: Any
    """With groups, the mean number of rows in each."""
    n: Any
    k: Any
    batch: Any
    """With groups, their number."""


class Region(NamedTuple):
    """A range for each of a launch's `Extents`."""

    m: Range = ANY
    n: Range = ANY
    k: Range = ANY
    batch: Range = ANY

    def holds(self, extents: Extents) -> bool:
        return all(
            first <= size and (last is None or size <= last)
            for (first, last), size in zip(self, extents, strict=True)
        )

    @property
    def limits(self) -> dict[str, Range]:
        """By name, the ranges that leave out any size."""
        return {name: span for name, span in self._asdict().items() if span != ANY}


EVERYWHERE = (Region(),)


def evaluate_extents(extents: Extents, groups: sizes.Size, symbols: Mapping[str, int]) -> Extents:
    """From sizes whose M counts the rows of all `groups`."""
    m, *others = (sizes.evaluate(size, symbols) for size in extents)
    return Extents(sizes.ceil_div(m, max(sizes.evaluate(groups, symbols), 1)), *others)
