"""Give a matmul its operands' stored bytes, where the MMA decodes them and applies their scales.

Any other `dequantize` is inlined before fusion, and a row kernel computes it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.decoding import TILE_COLS, TILE_ROWS
from fusewright.ir.definitions import folded
from fusewright.ir.definitions.composites import scale_shape, scales_by_row
from fusewright.ir.dtypes import E2M1X2, F32
from fusewright.ir.graph import Graph, Node
from fusewright.ir.target import Target
from fusewright.passes.context import Context


@runtime_checkable
class ScalesInMma(Protocol):
    """A backend that has such an MMA."""

    def scales_in_mma(
        self, target: Target, elements: tuple[str, str], scale: str, block: int
    ) -> bool:
        """For those types of A and B, with a scale of that type for each `block` of K."""


def _as_stored(node: Node) -> Node:
    """The same bytes under the type that they have in memory."""
    return node.operand if node.op == "bitcast" else node


def _mma_operand(dequantize: Node) -> Node:
    """The stored bytes as a `scaled` with `codes`. Its shape and its block count bytes."""
    build, codes = Builder(dequantize.origin), dequantize.attrs["codes"]
    data, block = _as_stored(dequantize.operands[0]), dequantize.attrs["block"]
    if codes[0] == E2M1X2.name:
        block //= 2
    *rows, count = scale_shape(dequantize)
    attrs: dict[str, Any] = {"block": (1, block), "codes": codes}
    if dequantize.attrs.get("swizzled") and len(rows) == 1 and isinstance(count, int):
        row_of_tiles = sizes.round_up(count, TILE_COLS) * TILE_ROWS
        shape = sizes.blocks(rows[0], TILE_ROWS), row_of_tiles
        scales = build.reshape(dequantize.operands[1], shape)
        attrs |= {"block": (TILE_ROWS, block), "swizzled": True}
    else:
        scales = _as_stored(scales_by_row(dequantize))
    return build.node("scaled", (data, scales), F32, data.shape, **attrs)


def _transposed(scaled: Node) -> Node:
    operands = tuple(map(Builder(scaled.origin).transpose, scaled.operands))
    attrs = {**scaled.attrs, "block": scaled.attrs["block"][::-1]}
    return replace(scaled, operands=operands, shape=operands[0].shape, attrs=attrs)


def _mma_takes(backend: ScalesInMma, target: Target, a: Node, b: Node) -> bool:
    if not a.op == b.op == "dequantize" or a.attrs["block"] != b.attrs["block"]:
        return False
    (a_element, a_scale), (b_element, b_scale) = a.attrs["codes"], b.attrs["codes"]
    elements = a_element, b_element
    return a_scale == b_scale and backend.scales_in_mma(target, elements, a_scale, a.attrs["block"])


def scale_in_mma(graph: Graph, context: Context) -> Graph:
    backend = context.backend
    if not isinstance(backend, ScalesInMma):
        return graph

    def rule(node: Node) -> Node:
        if node.op != "matmul":
            return node
        # Blocks run along the last axis of a `dequantize`, and along K of both operands.
        a, b, *offsets = node.operands
        b_by_rows = folded(Builder(b.origin).transpose(b))
        if not _mma_takes(backend, context.target, a, b_by_rows):
            return node
        operands = _mma_operand(a), _transposed(_mma_operand(b_by_rows)), *offsets
        return replace(node, operands=operands)

    return graph.rewritten(rule)
