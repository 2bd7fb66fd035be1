"""How the reduced axis lies in the GEMM's result. An epilogue's blocks must run along N."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import view_of_broadcast
from fusewright.ir.graph import Node, elements_of
from fusewright.ir.ops import POINTWISE
from fusewright.passes.nodes import is_per_row, peel_views, without_views
from fusewright.passes.split_exponentials.blocks import block_length
from fusewright.passes.split_exponentials.rows import MOST_NODES, Dependencies, Row


def _source(row: Row, dependencies: Dependencies) -> tuple[Node, list[Node]]:
    """The matmul, concat or short reduction behind the logits, and the views taken of it."""
    node, gemm = row.logits, dependencies.gemm(row.logits)
    for _ in range(MOST_NODES):
        node = without_views(node)
        if node.op not in POINTWISE:
            break
        products = [x for x in node.operands if dependencies.gemm(x) == gemm]
        node = min(products, key=is_per_row)
    return peel_views(node)


def _transposed(matmul: Node) -> Node | None:
    """(b.T @ a.T).T, for plain operands."""
    a, b, *offsets = matmul.operands
    if offsets or any(elements_of(x) is not x for x in (a, b)):
        return None
    build = Builder(matmul.origin)
    operands = build.transpose(b), build.transpose(a)
    return build.transpose(replace(matmul, operands=operands, shape=build.transpose(matmul).shape))


def oriented(row: Row, dependencies: Dependencies) -> dict[Node, Node] | None:
    """The replacements, if any, that put the row along N. None if its blocks cannot be fused."""
    matmul, views = _source(row, dependencies)
    if matmul.op != "matmul":
        return {}

    def covers_row(axis: int) -> bool:
        """Whether the row runs along that axis alone, which then divides into blocks."""
        trailing = (1,) * (-1 - axis)
        index = row.build.reshape(
            row.build.iota(matmul.shape[axis]), (matmul.shape[axis], *trailing)
        )
        for view in views:
            index = view_of_broadcast(view, index)
        if is_per_row(index):
            return False
        # Only the end of N can be padded, and not the end of each of several heads.
        width, only_row = index.shape[-1], set(index.shape[:-1]) <= {1}
        return only_row or (isinstance(width, int) and width % block_length(width) == 0)

    along_m, along_n = covers_row(-2), covers_row(-1)
    if along_m == along_n:
        return None
    if along_n:
        return {}
    swapped = _transposed(matmul)
    return {matmul: swapped} if swapped else None
