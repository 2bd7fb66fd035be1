"""Which values the forward pass saves, and which the backward pass computes again.

Elementwise work and gathers are free beside memory: an epilogue rewrites an activation, and a
prologue decodes weights. Between the rest and what the gradients need, the values to save are a
minimum cut, weighed by the bytes that each moves.

A product is saved in 16 bits, as PyTorch's would be, and so is a shifted exponential. Nothing that
magnifies such a rounding is computed again: an index, a tie, or another shifted exponential.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, F16, F32, DType
from fusewright.ir.graph import Graph, Node, dependants, postorder, reachable
from fusewright.ir.ops import VIEWS
from fusewright.passes.min_cut import minimum_cut
from fusewright.passes.nodes import peel_views

_COMPARISONS = "eq", "ne", "lt", "le"
_STEPS = "floor", "ceil", "roundeven", "pack_e2m1", "bitcast"


def _compares_data(node: Node) -> bool:
    varying = (
        x.dtype == F32 and peel_views(x)[0].op not in ("const", "scalar") for x in node.operands
    )
    return node.op in _COMPARISONS and all(varying)


def _is_discrete(node: Node) -> bool:
    """Whether a small change of an operand can make it jump. A kink, as in a ReLU, is no jump."""
    quantises = node.op == "cast" and (node.dtype.kind == "int" or node.dtype.size == 1)
    return quantises or node.op in _STEPS or _compares_data(node)


class _Values:
    """The values that the gradients need, or that those follow from."""

    def __init__(self, forward: Graph, needed: Collection[Node]) -> None:
        self.nodes, self.results = reachable(needed), set(forward.results)
        self.written = forward.written
        reductions = [node for node in self.nodes if node.op == "reduce"]
        no_matmuls = [node for node in self.nodes if node.op != "matmul"]
        shifted = dependants((x for x in reductions if x.attrs["kind"] != "sum"), no_matmuls)
        self.fixed = {node for node in self.nodes if node.op in ("input", "scalar", "matmul")}
        """The values that are never computed again."""
        self.rounded: set[Node] = set()
        """The values that are saved in 16 bits, if at all."""
        self._fix_costly(forward, dependants(reductions, no_matmuls))
        self._fix_sensitive(shifted)

    def _fix_costly(self, forward: Graph, after_reduction: Collection[Node]) -> None:
        """Each of these would take a kernel of its own, such as a norm ahead of a GEMM."""
        for node in forward.nodes:
            if node.op in ("reduce", "scatter"):
                self.fixed.add(node)
            for base, _ in map(peel_views, node.operands if node.op == "matmul" else ()):
                if base.op == "cast" and base in after_reduction:
                    self.fixed.add(base)

    def _fix_sensitive(self, shifted: Collection[Node]) -> None:
        def is_shifted_exponential(node: Node) -> bool:
            return node.op in ("exp", "exp2") and node in shifted

        def magnifies(node: Node) -> bool:
            return _is_discrete(node) or is_shifted_exponential(node)

        before_matmul = postorder(
            filter(magnifies, self.nodes), lambda x: () if x.op == "matmul" else x.operands
        )
        delicate, inexact = set(before_matmul), set[Node]()
        for node in self.nodes:
            follows = not inexact.isdisjoint(node.operands)
            is_delicate_rounding = (
                node.op == "cast" and node.dtype in (F16, BF16) and node in delicate
            )
            if node.op == "matmul" or (follows and is_shifted_exponential(node)):
                self.fixed.add(node)
                if node.dtype == F32 and node not in self.results:
                    self.rounded.add(node)
                    inexact.add(node)
            elif follows and (magnifies(node) or node.op == "reduce" or is_delicate_rounding):
                self.fixed.add(node)
            elif follows:
                inexact.add(node)
                if node.op == "slice" and node.operand in self.rounded:
                    self.rounded.add(node)
            elif node.op == "eq" and _compares_data(node) and node in shifted:
                # Another kernel may contract a sum and a product differently, and find no maximum.
                self.fixed.add(node)

    def saved_type(self, node: Node) -> DType:
        """float16 only if PyTorch's product would have it. Scaled weights may exceed its range."""
        if node not in self.rounded:
            return node.dtype
        operands = peel_views(node)[0].operands[:2]
        plain = all(
            x.dtype == F16 and peel_views(x)[0].op not in ("scaled", "dequantize") for x in operands
        )
        return F16 if plain else BF16

    def price(self, node: Node) -> int | None:
        """What the forward pass has in memory anyway is only read. All else is written too."""
        if node.op in VIEWS and node.op != "slice":
            return None
        size = self.saved_type(node).size * sizes.estimate(sizes.product(node.shape))
        kept = (node.op == "input" and node not in self.written) or node in self.results
        return size if kept else 2 * size + 1

    def sources(self, node: Node) -> Sequence[Node]:
        return () if node in self.fixed else node.operands


def values_to_save(forward: Graph, needed: Collection[Node]) -> dict[Node, DType]:
    """The values from which the backward pass gets `needed`, each with the type to save it in."""
    values = _Values(forward, needed)
    cone = postorder(needed, values.sources)
    cut = minimum_cut(cone, needed, values.sources, values.price, values.fixed.__contains__)
    return {node: values.saved_type(node) for node in cut}
