"""Split each reduction that crosses CTAs into partials and a deterministic finish.

Each CTA stores its own partial result, so no atomics are needed. A later kernel that needs one
total for each of its rows adds the partials itself, in a fixed order. For any other user, a small
kernel does so first.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fusewright.ir.kernels import (
    Access,
    Axes,
    Axis,
    Buffer,
    Kernel,
    Load,
    Reduce,
    RowKernel,
    Store,
)
from fusewright.ir.program import Program
from fusewright.passes.context import Context


@dataclass
class _Partials:
    """The partials of one reduction, which a gated kernel may store in several parts."""

    total: Buffer
    kind: str
    buffer: Buffer
    counts: Axes
    """The leading axes of `buffer`, which are still to be reduced."""
    kept: Axes
    few: bool
    """True if their number is bounded by a width, and does not grow with the rows."""
    parts: list[Access] = field(default_factory=list)

    def reduced(self, total: Access, name: str) -> Reduce:
        """The value that a load of `total` would have."""
        over = tuple(Axis(f"{name}_{i}", axis.extent) for i, axis in enumerate(self.counts))
        index = (*(axis.symbol for axis in over), *total.index)
        return Reduce(self.kind, over, Load(Access(self.buffer, index)))

    def finish(self, name: str) -> Kernel:
        stores = tuple(Store(part, self.reduced(part, name)) for part in self.parts)
        return RowKernel(stores, self.kept, ())


def _split(kernel: Kernel, number: int) -> tuple[Kernel, list[_Partials]]:
    kernel = kernel.with_partial_axes(str(number))
    made: dict[Buffer, _Partials] = {}

    def partial(store: Store) -> Store:
        total, whole = store.access, store.value
        if not isinstance(whole, Reduce) or not (counts := kernel.partials_of(whole)):
            return store
        shape = (*(axis.extent for axis in counts), *total.buffer.shape)
        buffer = Buffer(f"{total.buffer.name}.partials{number}", store.dtype, shape, "temporary")
        few = counts == kernel.partial_axes[-1:]
        new = _Partials(total.buffer, whole.kind, buffer, counts, kernel.strided(store), few)
        made.setdefault(total.buffer, new).parts.append(total)
        index = (*(axis.symbol for axis in counts), *total.index)
        in_cta = tuple(axis for axis in whole.over if axis not in counts)
        return Store(Access(buffer, index), replace(whole, over=in_cta))

    return replace(kernel, stores=tuple(map(partial, kernel.stores))), list(made.values())


def _finishing(user: Kernel, partials: _Partials, name: str, context: Context) -> Kernel | None:
    """`user` reducing the partials itself, if that costs it little."""
    loads = [load for load in user.loads if load.buffer == partials.total]
    if not loads:
        return user
    totals = {load: partials.reduced(load.access, name) for load in loads}
    finishing = user.with_totals(totals, few=partials.few)
    return finishing if finishing and not context.declines(finishing) else None


def split_reductions(program: Program, context: Context) -> Program:
    writes = [store.buffer for kernel in program.kernels for store in kernel.stores]
    reasons = dict(program.reasons)
    done: list[Kernel] = []
    later = list(program.kernels)
    while later:
        kernel, made = _split(later.pop(0), len(done))
        done.append(kernel)
        for number, partials in enumerate(made):
            total, name = partials.total, f"t{len(done) - 1}_{number}"
            reasons[partials.buffer.name] = program.reasons[total.name]
            users = [_finishing(user, partials, name, context) for user in later]
            if None not in users and writes.count(total) == len(partials.parts):
                later = [user for user in users if user is not None]
            else:
                later.insert(0, partials.finish(name))
    return replace(program, kernels=tuple(done), reasons=reasons)
