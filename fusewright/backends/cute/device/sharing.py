"""Values of a generated body that several columns or several users have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from fusewright.backends.cute.device.control import Value


class Place(Protocol):
    offset: int
    memo: dict[object, Any]


_Place = TypeVar("_Place", bound=Place)


def shared(every: int) -> Callable[[Callable[[_Place], Value]], Callable[[_Place], Value]]:
    """Compute a function once for each `every` columns, however many ask for it."""

    def decorate(function: Callable[[_Place], Value]) -> Callable[[_Place], Value]:
        @functools.wraps(function)
        def remembered(at: _Place) -> Value:
            key = function, at.offset // every
            if key not in at.memo:
                at.memo[key] = function(at)
            return at.memo[key]

        return remembered

    return decorate
