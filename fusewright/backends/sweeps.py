"""Which of a row kernel's reductions can share one pass over memory."""

from __future__ import annotations

from fusewright.ir.kernels import Reduce, RowKernel, Value


def swept_with(kernel: RowKernel, node: Reduce) -> list[Reduce]:
    """The reductions like `node` that wait for as many others, and so not for each other."""
    depth: dict[Value, int] = {}
    for value in kernel.body:
        depth[value] = max((depth[x] for x in value.operands), default=0) + isinstance(
            value, Reduce
        )
    key = {x: (x.over, kernel.varies[x], depth[x]) for x in kernel.find(Reduce)}
    return [other for other in key if key[other] == key[node]]
