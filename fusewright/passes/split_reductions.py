"""Reductions across the tiles of a GEMM, without atomics.

Each tile stores its own partial result. A kernel that needs a total for each of its rows folds the
partials in a fixed order; any other user gets a small kernel that does so first.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node, rebuild
from fusewright.ir.program import (
    COL_TILE,
    ROW_TILE,
    Access,
    Axes,
    Axis,
    Buffer,
    Kernel,
    Program,
    access_of,
    load,
    reduction,
    store,
)
from fusewright.passes.context import Context


@dataclass
class _Partials:
    """Of one reduction, which a gated kernel may store in several parts."""

    total: Buffer
    kind: str
    buffer: Buffer
    counts: Axes
    """The leading axes of `buffer`, which are still to be folded."""
    kept: Axes
    parts: list[Access] = field(default_factory=list)

    def folded(self, total: Access, name: str) -> Node:
        """The value that a load of `total` would have."""
        over = tuple(Axis(f"{name}_{i}", axis.extent) for i, axis in enumerate(self.counts))
        index = (*(axis.symbol for axis in over), *total.index)
        return reduction(self.kind, over, load(Access(self.buffer, index)))


def _split(kernel: Kernel, number: int) -> tuple[Kernel, list[_Partials]]:
    tiles = tuple(
        Axis(name, sizes.symbol(f"{name}_count{number}")) for name in (ROW_TILE, COL_TILE)
    )
    made: dict[Buffer, _Partials] = {}

    def partial(edge: Node) -> Node:
        total, kind, over = access_of(edge), edge.operand.attrs["kind"], edge.operand.attrs["over"]
        batch = tuple(axis for axis in kernel.batch if axis in over)
        groups = zip(tiles, (kernel.rows, kernel.cols), strict=True)
        counts = (*batch, *(tile for tile, group in groups if set(group) & set(over)))
        shape = (*(axis.extent for axis in counts), *total.buffer.shape)
        buffer = Buffer(f"{total.buffer.name}.partials{number}", edge.dtype, shape, "temporary")
        new = _Partials(total.buffer, kind, buffer, counts, kernel.strided(edge))
        made.setdefault(total.buffer, new).parts.append(total)
        index = (*(axis.symbol for axis in counts), *total.index)
        in_tile = tuple(axis for axis in over if axis not in batch)
        return store(Access(buffer, index), reduction(kind, in_tile, edge.operand.operand))

    stores = tuple(partial(e) if e.operands[0].op == "reduce" else e for e in kernel.stores)
    return replace(kernel, stores=stores, tiles=tiles if made else ()), list(made.values())


def _in_epilogue(gemm: Kernel, loads: list[Node], partials: _Partials, name: str) -> Kernel | None:
    """Every tile folds the totals of its rows again, which is cheaper than a launch."""

    def rule(node: Node) -> Node:
        if node not in loads:
            return node
        fold = partials.folded(access_of(node), name)
        return replace(fold.operand, attrs={**fold.operand.attrs, **fold.attrs})

    by_row = all(
        access_of(node).among(gemm.rows)
        and not (access_of(node).among(gemm.cols) or node.operands or node in gemm.mainloop_loads)
        for node in loads
    )
    few = len(partials.counts) == 1 and partials.counts[0].name == COL_TILE
    return replace(gemm, stores=rebuild(gemm.stores, rule)) if by_row and few else None


def _finishing(kernel: Kernel, partials: _Partials, name: str, context: Context) -> Kernel | None:
    """`kernel` folding the partials itself, if a row of it would do so only once."""
    loads = [node for node in kernel.find("load") if access_of(node).buffer == partials.total]
    if not loads:
        return kernel
    if kernel.skeleton == "gemm":
        folding = _in_epilogue(kernel, loads, partials, name)
        return folding if folding and not context.backend.declines(folding) else None
    every = (*kernel.rows, *kernel.cols)
    if not kernel.find("reduce") and all(
        kernel.strided(e) == every for e in (*loads, *kernel.stores)
    ):
        kernel = replace(kernel, rows=every, cols=())
    if any(kernel.strided(node) != kernel.rows or access_of(node).limits for node in loads):
        return None
    if not kernel.rows and len(kernel.cols) > 1:
        return None
    stores = rebuild(
        kernel.stores, lambda n: partials.folded(access_of(n), name) if n in loads else n
    )
    return replace(kernel, stores=stores)


def split_reductions(program: Program, context: Context) -> Program:
    writes = [access_of(edge).buffer for kernel in program.kernels for edge in kernel.stores]
    reasons = dict(program.reasons)
    done: list[Kernel] = []
    later = list(program.kernels)
    while later:
        kernel = later.pop(0)
        kernel, made = _split(kernel, len(done)) if kernel.skeleton == "gemm" else (kernel, [])
        done.append(kernel)
        for number, partials in enumerate(made):
            total, name = partials.total, f"t{len(done) - 1}_{number}"
            reasons[partials.buffer.name] = program.reasons[total.name]
            users = [_finishing(user, partials, name, context) for user in later]
            if None not in users and writes.count(total) == len(partials.parts):
                later = [user for user in users if user is not None]
            else:
                finish = tuple(store(part, partials.folded(part, name)) for part in partials.parts)
                later.insert(0, Kernel("row", finish, partials.kept, ()))
    return replace(program, kernels=tuple(done), reasons=reasons)
