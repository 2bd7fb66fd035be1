"""The ops that are defined over other ops, and inlined unless the hardware does them whole."""

from __future__ import annotations

from typing import Any

from fusewright.ir import decoding, sizes
from fusewright.ir.builder import Builder
from fusewright.ir.definitions.base import Composite, defines
from fusewright.ir.definitions.reductions import check_codes
from fusewright.ir.dtypes import BF16, BOOL, E2M1X2, F16
from fusewright.ir.graph import Node
from fusewright.ir.invalid import require
from fusewright.ir.sizes import Shape


def scale_shape(dequantize: Node) -> Shape:
    """The shape of the scales of a `dequantize`, one for each block."""
    return (*dequantize.shape[:-1], sizes.blocks(dequantize.shape[-1], dequantize.attrs["block"]))


def scales_by_row(dequantize: Node) -> Node:
    """The stored scales of a `dequantize`, in that shape whatever their layout."""
    scales = dequantize.operands[1]
    if not dequantize.attrs.get("swizzled"):
        return scales
    return decoding.unswizzle(Builder(dequantize.origin), scales, scale_shape(dequantize))


@defines("dequantize")
class Dequantize(Composite):
    """Each stored element times the scale of its `block` of the last axis, in a 16-bit type.

    Both operands are bytes that stand for the types in `codes`. FP4 has two elements in each byte.
    `swizzled` scales are a vector in that layout.
    """

    def check(
        self, node: Node, data: Node, scales: Node, *, block: Any, codes: Any, swizzled: Any = False
    ) -> None:
        check_codes(node, data, scales, codes)
        require(BOOL not in (data.dtype, scales.dtype), "takes bytes", node)
        require(node.dtype in (BF16, F16), "gives bf16 or f16", node)
        require(type(block) is int and block > 0, "`block` must be a positive integer", node)
        require(len(data.shape) >= 2, "takes matrices", node)
        per_byte = 2 if codes[0] == E2M1X2.name else 1
        shape = (*data.shape[:-1], per_byte * data.shape[-1])
        require(node.shape == shape, f"the shape must be {list(shape)}", node)
        needed = (decoding.swizzled_length(scale_shape(node)),) if swizzled else scale_shape(node)
        require(scales.shape == needed, f"needs scales of shape {list(needed)}", node)

    def inline(self, node: Node) -> Node:
        build, (element, scale) = Builder(node.origin), node.attrs["codes"]
        elements = decoding.decode_elements(build, node.operands[0], element)
        scales = decoding.decode_scales(build, scales_by_row(node), scale)
        block = (1, node.attrs["block"])
        return build.node("scaled", [elements, scales], node.dtype, node.shape, block=block)

    def first_version(self, node: Node) -> int:
        return 3
