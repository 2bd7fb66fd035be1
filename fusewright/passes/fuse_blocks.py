"""Move row work on a GEMM's result into its epilogue, where each block lies in one tile.

Partitioning gives a quantisation or a norm of heads its own row kernel, and works out its blocks,
pairs and layouts there. Here that kernel's axes become the GEMM's, and its loads of the GEMM's
result become the value that was stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.graph import Node, rebuild
from fusewright.ir.program import Axes, Buffer, Kernel, Program, access_of, extent_of
from fusewright.ir.sizes import Size
from fusewright.passes.context import Context
from fusewright.passes.partition.pieces import renamed
from fusewright.passes.partition.ranges import Renaming, position, steps


def _buffers(edges: Iterable[Node]) -> set[Buffer]:
    return {access_of(edge).buffer for edge in edges}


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
    reads = [node for node in row.find("load") if access_of(node).buffer in _buffers(gemm.stores)]
    if not reads or any(node.operands for node in row.find("load")):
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
        if node.op == "unpair" and node.attrs["axis"].name in theirs:
            return replace(node, attrs={**node.attrs, "axis": theirs[node.attrs["axis"].name][0]})
        if node.op == "load":
            return values.get((access_of(node).buffer, access_of(node).index), node)
        return node

    added = rebuild([renamed(store, theirs) for store in row.stores], rule)
    joined = replace(gemm, stores=rebuild([*gemm.stores, *added]))
    limits = {limit for edge in joined.edges for limit in access_of(edge).limits}
    folded = {axis for node in joined.find("block_reduce") for axis in node.attrs["over"]}
    unmatched = _buffers(joined.find("load")) & _buffers(reads)
    if unmatched or not folded <= {*joined.rows, *joined.cols}:
        return None
    return joined if all(_stops_at_the_end(limit, joined) for limit in limits) else None


def _with_single_values(gemm: Kernel, row: Kernel) -> Kernel | None:
    """A kernel that only passes on a value, such as a static scale, is not worth a launch."""
    given = all(not node.operands for node in row.find("load"))
    if row.find("reduce") or not given or _buffers(row.edges) & _buffers(gemm.stores):
        return None
    once = (replace(store, attrs={**store.attrs, "over": ()}) for store in row.stores)
    return replace(gemm, stores=rebuild([*gemm.stores, *once]))


def _can_move_up(row: Kernel, gemm: Kernel, between: Sequence[Kernel]) -> bool:
    touched = _buffers(edge for kernel in (gemm, *between) for edge in kernel.edges)
    written = _buffers(edge for kernel in between for edge in kernel.stores)
    in_place = {buffer for buffer in _buffers(gemm.stores) if buffer.role == "argument"}
    return not (_buffers(row.stores) & touched or _buffers(row.edges) & (written | in_place))


def _without_dead_stores(kernel: Kernel, others: Sequence[Kernel]) -> Kernel:
    read = _buffers(node for other in others for node in other.find("load"))
    live = (
        edge
        for edge in kernel.stores
        if access_of(edge).buffer.role != "temporary" or access_of(edge).buffer in read
    )
    return replace(kernel, stores=tuple(live))


def fuse_blocks(program: Program, context: Context) -> Program:
    done: list[Kernel] = []
    reasons = dict(program.reasons)
    for number, row in enumerate(program.kernels):
        for at, gemm in reversed(list(enumerate(done))):
            if (gemm.skeleton, row.skeleton) != ("gemm", "row"):
                continue
            between = done[at + 1 :]
            join = _joined if row.rows or row.cols else _with_single_values
            if _can_move_up(row, gemm, between) and (joined := join(gemm, row)):
                joined = _without_dead_stores(joined, [*between, *program.kernels[number + 1 :]])
                if (objection := context.backend.declines(joined)) is None:
                    done[at] = joined
                    break
                for name in {b.name for b in _buffers(row.edges) & _buffers(gemm.stores)}:
                    reasons[name] = f"{reasons[name].partition(': ')[0]}: {objection}"
        else:
            done.append(row)
    return replace(program, kernels=tuple(done), reasons=reasons)
