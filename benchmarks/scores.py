"""What the cases of a drawn row come to, against the best peer of each."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Measured: TypeAlias = Mapping[str, Any]
"""A case's entry in the results."""

BEHIND = 0.95
COPIED_FROM = 64 * 10**6
"""A program that must move more bytes than this is also timed against a copy of as many."""
SLOW_SHARE, NEAR = 0.8, 1.25


def ratio(case: Measured) -> float | None:
    """The best peer's time over ours, unless every peer is missing."""
    times = [time for time in case["peers"].values() if time is not None]
    return min(times) / case["us"] if times else None


def label(case: Measured) -> str:
    if "label" in case:
        return str(case["label"])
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


def _summary(pairs: Sequence[tuple[float, Measured]], behind: float) -> Score | None:
    if not pairs:
        return None
    ratios = [value for value, _ in pairs]
    worst, case = min(pairs, key=lambda pair: pair[0])
    share = sum(value < behind for value in ratios) / len(ratios)
    return Score(statistics.geometric_mean(ratios), worst, label(case), share)


def score(cases: Iterable[Measured]) -> Score | None:
    return _summary(rated(cases), BEHIND)


def _over_ours(cases: Iterable[Measured], key: str) -> list[tuple[float, Measured]]:
    return [(case[key] / case["us"], case) for case in cases if case.get(key)]


def share_of_copy(cases: Iterable[Measured]) -> Score | None:
    """A copy's time over ours, for the cases that were timed against one."""
    return _summary(_over_ours(cases, "copy_us"), SLOW_SHARE)


def memory(cases: Iterable[Measured], ours: str) -> Score | None:
    """Inductor's peak memory over ours, for the cases that record it."""
    peaks = ((case.get("peak_bytes", {}), case) for case in cases)
    return _summary([(x["Inductor"] / x[ours], case) for x, case in peaks if "Inductor" in x], 1)


class Prediction(NamedTuple):
    """Each ratio is the model's time over the measured one."""

    mean: float
    farthest: float
    farthest_case: str
    share_far: float


def prediction(cases: Iterable[Measured]) -> Prediction | None:
    if not (pairs := _over_ours(cases, "model_us")):
        return None
    ratios = [value for value, _ in pairs]
    farthest, case = max(pairs, key=lambda pair: max(pair[0], 1 / pair[0]))
    far = sum(not 1 / NEAR <= value <= NEAR for value in ratios) / len(ratios)
    return Prediction(statistics.geometric_mean(ratios), farthest, label(case), far)
