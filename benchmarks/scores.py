"""What the cases of a drawn row come to, against the best peer of each."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

Measured: TypeAlias = Mapping[str, Any]
"""A case's entry in the results."""

BEHIND = 0.95


def ratio(case: Measured) -> float | None:
    """The best peer's time over ours, unless every peer is missing."""
    times = [time for time in case["peers"].values() if time is not None]
    return min(times) / case["us"] if times else None


def label(case: Measured) -> str:
    return "x".join(map(str, case["shape"])) + (
        f" + {case['epilogue']}" if case["epilogue"] else ""
    )


def rated(cases: Iterable[Measured]) -> list[tuple[float, Measured]]:
    """The cases that have a ratio, from the worst to the best."""
    pairs = [(value, case) for case in cases if (value := ratio(case)) is not None]
    return sorted(pairs, key=lambda pair: pair[0])


class Score(NamedTuple):
    mean: float
    worst: float
    worst_case: str
    share_behind: float


def score(cases: Iterable[Measured]) -> Score | None:
    if not (pairs := rated(cases)):
        return None
    ratios = [value for value, _ in pairs]
    behind = sum(value < BEHIND for value in ratios) / len(ratios)
    return Score(statistics.geometric_mean(ratios), ratios[0], label(pairs[0][1]), behind)
