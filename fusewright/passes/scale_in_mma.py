"""Give a matmul its operands' stored bytes, where an MMA decodes them and applies their scales.

The library spells decoding out over the primitives. This finds the arithmetic that the instruction
does, to the last constant, so whatever it leaves alone is still dequantised exactly.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from fusewright.ir import sizes
from fusewright.ir.dtypes import E2M1X2, E4M3, E8M0, F32, FP8, U8
from fusewright.ir.graph import SWIZZLED_LINES, Graph, Node
from fusewright.ir.target import Target
from fusewright.passes.context import Context

_ANY = "x"
"""In a pattern, stands for one node throughout. A tuple is an op, and a number a constant."""

_NIBBLE = ("shr", ("cast", ("reshape", _ANY)), ("cast", ("mul", ("iota",), 4)))
_E2M1_BITS = ("bitor", ("shl", ("bitand", _NIBBLE, 7), 22), ("shl", ("bitand", _NIBBLE, 8), 28))
_E2M1 = ("reshape", ("mul", ("bitcast", _E2M1_BITS), 2.0**126))

_BYTE = ("cast", _ANY)
_POWER = ("select", ("eq", _BYTE, 0), 2.0**-127, ("bitcast", ("shl", _BYTE, 23)))
_E8M0 = ("select", ("eq", _BYTE, 255), math.nan, _POWER)


@runtime_checkable
class ScalesInMma(Protocol):
    """A backend that has such an MMA."""

    def scales_in_mma(
        self, target: Target, elements: tuple[str, str], scale: str, block: int
    ) -> bool:
        """For those types of A and B, with a scale of that type for each `block` of the depth."""


def _match(pattern: Any, node: Node, found: set[Node]) -> bool:
    if pattern == _ANY:
        found.add(node)
        return len(found) == 1
    if not isinstance(pattern, tuple):
        value = node.attrs["value"] if node.op == "const" else None
        return str(value) == str(pattern)
    op, *parts = pattern
    if op == "mul" and parts[1] == 1:
        return _match(parts[0], node, found)
    same = node.op == op and len(node.operands) == len(parts)
    return same and all(_match(p, x, found) for p, x in zip(parts, node.operands, strict=True))


def _source(pattern: Any, node: Node) -> Node | None:
    found: set[Node] = set()
    return found.pop() if _match(pattern, node, found) else None


def _stored(node: Node) -> Node:
    """The same bytes under the type that they have in memory."""
    return node.operand if node.op == "bitcast" else node


def _is_swizzle(position: Node, shape: sizes.Shape) -> bool:
    across = sizes.blocks(shape[-1], 4)
    if not isinstance(across, int) or position.op != "min" or len(shape) != 2:
        return False
    row, col = ("reshape", ("iota",)), ("cast", ("iota",))
    tile = ("mul", ("mul", ("shr", row, 7), across), 512)
    within = ("mul", ("bitand", row, 31), 16), ("mul", ("bitand", ("shr", row, 5), 3), 4)
    along = ("cast", ("add", ("mul", ("shr", col, 2), 512), ("bitand", col, 3)))
    whole = ("add", ("add", ("add", tile, within[0]), within[1]), along)
    return _match(whole, position.operands[0], set())


def _coded(scaled: Node) -> Node | None:
    """A dequantised operand as stored elements and stored scales, with what their bytes mean."""
    (x, scales), (rows, block) = scaled.operands, scaled.attrs["block"]
    packed = _source(_E2M1, x)
    if packed and packed.dtype == U8 and x.shape == (*packed.shape[:-1], 2 * packed.shape[-1]):
        element, x, block = E2M1X2, packed, block // 2
    elif (element := x.dtype) not in FP8:
        return None
    if (byte := _source(_E8M0, scales)) and byte.dtype == U8:
        scale = E8M0
    elif (byte := _source(_BYTE, scales)) and byte.dtype == E4M3:
        scale = E4M3
    else:
        return None
    if rows != 1 or byte.shape != (*x.shape[:-1], sizes.blocks(x.shape[-1], block)):
        return None
    x, byte = _stored(x), _stored(byte)
    attrs: dict[str, Any] = {"block": (1, block), "codes": (element.name, scale.name)}
    if byte.op == "gather" and _is_swizzle(byte.operands[1], byte.shape):
        shape = sizes.blocks(byte.shape[0], SWIZZLED_LINES), sizes.blocks(byte.shape[1], 4) * 512
        byte = replace(byte, op="reshape", operands=byte.operands[:1], shape=shape)
        attrs |= {"block": (SWIZZLED_LINES, block), "swizzled": True}
    return Node("scaled", (x, byte), F32, x.shape, attrs, scaled.origin)


def _transposed(x: Node) -> Node:
    order = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
    shape = tuple(x.shape[axis] for axis in order)
    return Node("permute", (x,), x.dtype, shape, {"order": order}, x.origin)


def scale_in_mma(graph: Graph, context: Context) -> Graph:
    backend = context.backend

    def rule(node: Node) -> Node:
        if node.op != "matmul" or not isinstance(backend, ScalesInMma):
            return node
        left, right = node.operands[:2]
        if right.op != "permute" or right.attrs != _transposed(right.operand).attrs:
            return node
        a, b = (
            _coded(x) if x.op == "scaled" and x.dtype != F32 else None
            for x in (left, right.operand)
        )
        if a is None or b is None or left.attrs["block"] != right.operand.attrs["block"]:
            return node
        elements, scales = zip(a.attrs["codes"], b.attrs["codes"], strict=True)
        if scales[0] != scales[1] or not backend.scales_in_mma(
            context.target, elements, scales[0], left.attrs["block"][1]
        ):
            return node
        operands = tuple(map(_transposed, b.operands))
        attrs = {**b.attrs, "block": b.attrs["block"][::-1]}
        b = replace(b, operands=operands, shape=operands[0].shape, attrs=attrs)
        return replace(node, operands=(a, b, *node.operands[2:]))

    return graph.rewritten(rule)
