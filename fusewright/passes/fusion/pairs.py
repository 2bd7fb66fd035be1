"""Values that read two columns at a fixed distance, as rotations and 4-bit packing do.

Both columns then come from one value over an axis of two, by `Unpair`. Every skeleton uses this.
"""

from __future__ import annotations

from fusewright.ir.kernels import (
    Axes,
    Index,
    Store,
    Unpair,
    Value,
    free_symbols,
    names_of,
    reachable,
    rebuild,
)


def with_neighbours_shared(stores: tuple[Store, ...], columns: Axes) -> tuple[Store, ...]:
    """Where the columns end in an axis of two, `y[0::2]` is one part of the `y` that is in hand."""
    if not columns or columns[-1].extent != 2:
        return stores
    axis, body = columns[-1], reachable(stores)
    free = free_symbols(body)
    wholes = [v for v in body if axis.name in free[v] and not isinstance(v, Store)]
    parts: list[Value] = []
    for part in range(2):
        at: dict[Value, Value] = {}
        for value in wholes:
            operands = [at.get(operand, operand) for operand in value.operands]
            at[value] = value.with_operands(operands).substituted({axis.name: part})
        parts += at.values()

    # Rebuilding merges each part with the value of the body that equals it, if there is one.
    merged = rebuild([*stores, *parts])[len(stores) :]
    unpaired = (Unpair(whole, axis, part) for part in range(2) for whole in wholes)
    known = {v: u for v, u in zip(merged, unpaired, strict=True) if not isinstance(u.value, Index)}
    new: dict[Value, Value] = {}
    for value in body:
        if value in known and free[value] & names_of(columns[:-1]):
            new[value] = known[value]
        else:
            new[value] = value.with_operands([new[operand] for operand in value.operands])
    return rebuild([store.with_operands(new[store].operands) for store in stores])
