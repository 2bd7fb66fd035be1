"""Undo the padding of a matmul whose operands were aligned before it.

Inductor pads an odd count of tokens if cuBLAS was faster so in one measurement. Our kernels gain
nothing by that, and the copy would cut a region in two.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from fusewright.integrations.inductor.nodes import MATMULS, aten, value
from fusewright.ir.kernels import ALIGNMENT
from fusewright.runtime.custom_op import meta_example


class _Padded(NamedTuple):
    matrix: Node
    rows: int = 0
    columns: int = 0

    @classmethod
    def of(cls, node: Any) -> _Padded:
        if node.target is aten.constant_pad_nd.default and not any(node.args[2:]):
            match node.args[1]:
                case [0, int(columns), 0, int(rows)] if min(rows, columns) >= 0:
                    return cls(node.args[0], rows, columns)
        return cls(node)

    @property
    def is_aligned(self) -> bool:
        example = meta_example(value(self.matrix))
        return max(example.stride()) * example.itemsize % ALIGNMENT == 0


def _without_last_rows(product: Node, count: int) -> Node | None:
    """The slice that drops them, if nothing else uses the product."""
    match [*product.users]:
        case _ if not count:
            return product
        case [cut] if cut.target is aten.slice.Tensor and cut.args[1:] == (0, 0, -count):
            return cut
    return None


class DropIdlePadding(CustomGraphPass):
    """It runs before training's two passes are parted, or a padded copy would be saved."""

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

    def __call__(self, graph: Graph) -> None:
        for product in [node for node in graph.nodes if node.target in MATMULS]:
            *bias, left, right = product.args
            a, b = _Padded.of(left), _Padded.of(right)
            fits = (b.rows, b.columns) == (a.columns, 0) and all(value(x).ndim < 2 for x in bias)
            is_idle = (a.rows or a.columns) and fits and a.is_aligned and b.is_aligned
            if is_idle and (result := _without_last_rows(product, a.rows)):
                product.args, product.meta["val"] = (*bias, a.matrix, b.matrix), value(result)
                result.replace_all_uses_with(product)
        graph.eliminate_dead_code()
