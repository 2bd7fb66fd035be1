"""Move row work on a GEMM's result into its epilogue, where each block lies in one tile.

Partitioning gives a quantisation or a norm of heads its own row kernel, and works out its blocks,
pairs and layouts there. Here that kernel's axes become the GEMM's, and its loads of the GEMM's
result become the value that was stored.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node, rebuild
from fusewright.ir.program import Program
from fusewright.ir.sizes import Size
from fusewright.passes.context import Context
from fusewright.passes.partition.pieces import renamed
from fusewright.passes.partition.ranges import Renaming, steps
from fusewright.passes.partition.untyped import (
    Axes,
    Buffer,
    Kernel,
    access_of,
    buffers_of,
    extent_of,
    position,
    typed,
    untyped,
)


def _renaming(gemm: Kernel, row: Kernel, store: Node, load: Node) -> Renaming | None:
    """The row kernel's axes that count out each of the GEMM's, if between them they use all."""
    own = {axis.symbol: axis for axis in (*gemm.batch, *gemm.rows, *gemm.cols)}
    found: dict[str, Axes] = {}
    for written, read in zip(access_of(store).index, access_of(load).index, strict=True):
        axes = tuple(steps(read, (*row.rows, *row.cols)))
        if read != position(axes) or not (written in own or written == read == 0):
            return None
        if written in own:
            found[own[written].name] = axes
    used = [axis for axes in found.values() for axis in axes]
    return found if sorted(map(str, used)) == sorted(map(str, (*row.rows, *row.cols))) else None


def _on_shared_axes(gemm: Kernel, renaming: Renaming) -> tuple[Kernel, Renaming] | None:
    """`gemm` over those axes under names of its own, and the renaming for the row kernel."""
    groups: dict[str, Axes] = {}
    ours: dict[str, Axes] = {}
    theirs: dict[str, Axes] = {}
    for name, letter in (("batch", "b"), ("rows", "m"), ("cols", "n")):
        group: Axes = getattr(gemm, name)
        if name == "batch" and gemm.offsets:
            continue
        if any(axis.name not in renaming for axis in group):
            return None
        old = [axis for outer in group for axis in renaming[outer.name]]
        for number, axis in enumerate(old):
            theirs[axis.name] = (replace(axis, name=f"{letter}{number if old[1:] else ''}"),)
        groups[name] = tuple(theirs[axis.name][0] for axis in old)
        for outer in group:
            ours[outer.name] = tuple(theirs[axis.name][0] for axis in renaming[outer.name])
            # Only a group's one axis may be rounded up to whole blocks.
            extent, blocks = extent_of(ours[outer.name]), extent_of(ours[outer.name][1:])
            rounded = isinstance(blocks, int) and sizes.blocks(outer.extent, blocks) * blocks
            if extent != outer.extent and (name == "batch" or group[1:] or extent != rounded):
                return None
    stores = tuple(renamed(store, ours) for store in gemm.stores)
    moved = replace(gemm, stores=stores, ends=None, **groups)  # type: ignore[arg-type]
    ends = gemm.height, gemm.width
    return replace(moved, ends=None if ends == (moved.height, moved.width) else ends), theirs


def _stops_at_the_end(limit: Size, kernel: Kernel) -> bool:
    """Whether `limit` only says what the skeleton knows: where the rows or the columns end."""
    for group, end in ((kernel.rows, kernel.height), (kernel.cols, kernel.width)):
        for count in range(1, len(group) + 1):
            each = extent_of(group[count:])
            if isinstance(each, int) and limit == sizes.blocks(end, each) - 1 - position(
                group[:count]
            ):
                return True
    return False


def _joined(gemm: Kernel, row: Kernel) -> Kernel | None:
    stored = {
        access_of(edge).buffer: edge for edge in gemm.stores if edge.operands[0].op != "reduce"
    }
    loads, written = row.find("load"), buffers_of(gemm.stores)
    reads = [node for node in loads if access_of(node).buffer in written]
    if not reads or any(node.operands for node in loads):
        return None
    first = stored.get(access_of(reads[0]).buffer)
    renaming = first and _renaming(gemm, row, first, reads[0])
    if not renaming or not (shared := _on_shared_axes(gemm, renaming)):
        return None
    gemm, theirs = shared
    values = {
        (access.buffer, access.index): edge.operand
        for edge in gemm.stores
        for access in [access_of(edge)]
        if access.buffer in stored and len(edge.operands) == 1
    }

    def rule(node: Node) -> Node:
        if node.op == "reduce":
            return replace(node, op="block_reduce")
        if node.op == "load":
            return values.get((access_of(node).buffer, access_of(node).index), node)
        return node

    added = rebuild([renamed(store, theirs) for store in row.stores], rule)
    joined = replace(gemm, stores=rebuild([*gemm.stores, *added]))
    limits = {limit for edge in joined.edges for limit in access_of(edge).limits}
    folded = {axis for node in joined.find("block_reduce") for axis in node.attrs["over"]}
    unmatched = buffers_of(joined.find("load")) & buffers_of(reads)
    if unmatched or not folded <= {*joined.rows, *joined.cols}:
        return None
    return joined if all(_stops_at_the_end(limit, joined) for limit in limits) else None


def _with_single_values(gemm: Kernel, row: Kernel) -> Kernel | None:
    """A kernel that only passes on a value, such as a static scale, is not worth a launch."""
    given = all(not node.operands for node in row.find("load"))
    if row.find("reduce") or not given or buffers_of(row.edges) & buffers_of(gemm.stores):
        return None
    once = (replace(store, attrs={**store.attrs, "over": ()}) for store in row.stores)
    return replace(gemm, stores=rebuild([*gemm.stores, *once]))


class _Splicer:
    """Kernels keep their numbers, and one that has moved into a GEMM leaves a gap."""

    def __init__(self, program: Program, context: Context) -> None:
        self.declines, self.reasons = context.declines, dict(program.reasons)
        self.done: dict[int, Kernel] = {}
        self.last_write: dict[Buffer, int] = {}
        self.last_use: dict[Buffer, int] = {}
        self.readers = Counter(
            b for k in program.kernels for b in buffers_of(untyped(k).find("load"))
        )

    def place(self, number: int, kernel: Kernel) -> None:
        self.done[number] = kernel
        for table, edges in ((self.last_use, kernel.edges), (self.last_write, kernel.stores)):
            table.update({b: max(number, table.get(b, -1)) for b in buffers_of(edges)})

    def host(self, row: Kernel) -> int | None:
        """The GEMM that `row` could move up into without passing anything that it depends on."""
        needed = max((self.last_write.get(b, -1) for b in buffers_of(row.edges)), default=-1)
        used = max(self.last_use.get(buffer, -1) for buffer in buffers_of(row.stores))
        if not (row.rows or row.cols):
            later = itertools.takewhile(lambda number: number >= needed, reversed(self.done))
            needed = next((n for n in later if self.done[n].skeleton == "gemm"), -1)
        if needed <= used or self.done[needed].skeleton != "gemm":
            return None
        in_place = {b for b in buffers_of(self.done[needed].stores) if b.role == "argument"}
        return None if in_place & buffers_of(row.edges) else needed

    def absorbed(self, row: Kernel) -> bool:
        if row.skeleton != "row" or (number := self.host(row)) is None:
            return False
        gemm = self.done[number]
        joined = _joined(gemm, row) if row.rows or row.cols else _with_single_values(gemm, row)
        if joined is None:
            return False
        shared = buffers_of(row.find("load")) & buffers_of(gemm.stores)
        dead = {b for b in shared if b.role == "temporary" and self.readers[b] == 1}
        live = tuple(edge for edge in joined.stores if access_of(edge).buffer not in dead)
        if objection := self.declines(typed(joined := replace(joined, stores=live))):
            for name in (buffer.name for buffer in shared):
                self.reasons[name] = f"{self.reasons[name].partition(': ')[0]}: {objection}"
            return False
        self.readers.subtract(shared)
        self.place(number, joined)
        return True


def fuse_blocks(program: Program, context: Context) -> Program:
    splicer = _Splicer(program, context)
    for number, kernel in enumerate(map(untyped, program.kernels)):
        if not splicer.absorbed(kernel):
            splicer.place(number, kernel)
    return replace(
        program, kernels=tuple(map(typed, splicer.done.values())), reasons=splicer.reasons
    )
