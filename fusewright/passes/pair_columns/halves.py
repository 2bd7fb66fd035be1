"""Finding two accesses that take every second element, and joining them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from fusewright.ir.kernels import (
    Access,
    Axes,
    Axis,
    Load,
    MemoryOp,
    Pair,
    Reduce,
    Store,
    Unpair,
    Value,
    rebuild,
)

PAIR = Axis("p", 2)
_Op = TypeVar("_Op", bound=MemoryOp)


class Half(NamedTuple):
    """An access as one part of a dense access."""

    joint: Access
    part: int
    other: MemoryOp


def halves_of(ops: Iterable[_Op], columns: Axes) -> dict[_Op, Half]:
    """Those of `ops` that take every second element, where another takes the ones in between."""
    plain = (op for op in ops if not (op.indirect or op.access.mask or op.access.columns))
    by_access = {op.access: op for op in plain}
    found: dict[_Op, Half] = {}
    for access, even in by_access.items():
        if access.stride(columns[-1:]) != 2 or even in found:
            continue
        major = access.buffer.major % len(access.index)
        before, at, after = access.index[:major], access.index[major], access.index[major + 1 :]
        odd = by_access.get(Access(access.buffer, (*before, at + 1, *after)))
        if odd is not None and odd not in found:
            joint = Access(access.buffer, (*before, at + PAIR.symbol, *after))
            found[even], found[odd] = Half(joint, 0, odd), Half(joint, 1, even)
    return found


def with_pairs_joined(
    stores: tuple[Store, ...],
    loads: Iterable[Load],
    candidates: Iterable[Store],
    columns: Axes,
    dots: dict[Value, Value],
) -> tuple[Store, ...] | None:
    """`stores` with the pairs among `loads` and `candidates` joined, if there are any."""
    new = dots | {
        load: Unpair(Load(half.joint), PAIR, half.part)
        for load, half in halves_of(loads, columns).items()
    }
    written = halves_of((s for s in candidates if not isinstance(s.value, Reduce)), columns)
    if not new and not written:
        return None
    joined = (
        Store(half.joint, Pair(PAIR, store.value, half.other.operands[0]))
        for store, half in written.items()
        if half.part == 0
    )
    kept = (store for store in stores if store not in written)
    return rebuild([*kept, *joined], lambda value: new.get(value, value))
