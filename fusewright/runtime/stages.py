"""When a call allocates its buffers and frees its donated arguments, which sets its peak memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple


class Stage(NamedTuple):
    """Some buffers are allocated, some launches are made, and then some arguments are freed."""

    allocated: list[int]
    launches: slice
    freed: list[int]


def stages(
    uses: Sequence[Collection[int]], own: Sequence[int], donated: Collection[int]
) -> Iterator[Stage]:
    """`uses` has the buffers of each launch. A stage ends with the last use of a donated one."""
    first = {buffer: n for n, used in reversed([*enumerate(uses)]) for buffer in used}
    last = {buffer: n for n, used in enumerate(uses) for buffer in used if buffer in donated}
    start = 0
    for end in sorted({*last.values(), max(len(uses) - 1, 0)}):
        yield Stage(
            [buffer for buffer in own if start <= first.get(buffer, 0) <= end],
            slice(start, end + 1),
            [buffer for buffer, n in last.items() if n == end],
        )
        start = end + 1
