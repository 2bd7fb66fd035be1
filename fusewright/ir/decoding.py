"""How stored FP4 elements, UE8M0 scales and the swizzled layout are decoded, over the primitives.

This is the only statement of that arithmetic. The frontend and the composite `dequantize` call it.
"""

from __future__ import annotations

import math

from fusewright.ir import sizes
from fusewright.ir.builder import Builder
from fusewright.ir.dtypes import DTYPES, E2M1X2, E8M0, F32, I32, I64, U8
from fusewright.ir.graph import Node
from fusewright.ir.sizes import Shape, Size

MANTISSA_BITS, EXPONENT_BIAS, NAN_EXPONENT = 23, 127, 255
"""Of fp32, whose exponent field is a UE8M0 scale."""

TILE_ROWS, TILE_COLS = 128, 4
"""The swizzled layout stores scales in tiles of this shape, one after another."""


def unpack_e2m1(build: Builder, packed: Node) -> Node:
    """Two fp32 values for each byte, the low nibble first.

    E2M1's magnitude bits are placed as fp32's two lowest exponent bits and its highest mantissa
    bit. A multiplication then corrects the exponent's bias, for subnormals too.
    """
    op = build.pointwise
    byte = build.cast(build.unsqueeze(build.bitcast(packed, U8)), I32)
    code = op("shr", byte, build.cast(op("mul", build.iota(2), 4), I32))
    magnitude = op("shl", op("bitand", code, 7), MANTISSA_BITS - 1)
    sign = op("shl", op("bitand", code, 8), 28)
    values = op("mul", build.bitcast(op("bitor", magnitude, sign), F32), 2.0 ** (EXPONENT_BIAS - 1))
    return build.reshape(values, (*packed.shape[:-1], 2 * packed.shape[-1]))


def power_of_two(build: Builder, exponent: Node) -> Node:
    """The fp32 value of a biased int32 exponent. The exponent 0 gives a subnormal, and 255 NaN."""
    op = build.pointwise
    normal = build.bitcast(op("shl", exponent, MANTISSA_BITS), F32)
    finite = op("select", op("eq", exponent, 0), 2.0**-EXPONENT_BIAS, normal)
    return op("select", op("eq", exponent, NAN_EXPONENT), math.nan, finite)


def decode_elements(build: Builder, stored: Node, code: str) -> Node:
    """Bytes as numbers of the type named `code`. FP4 has no type of its own, and gives fp32."""
    if code == E2M1X2.name:
        return unpack_e2m1(build, stored)
    return build.bitcast(stored, DTYPES[code])


def decode_scales(build: Builder, stored: Node, code: str) -> Node:
    """Bytes of the type named `code`, as fp32."""
    if code == E8M0.name:
        return power_of_two(build, build.cast(build.bitcast(stored, U8), I32))
    return build.cast(build.bitcast(stored, DTYPES[code]), F32)


def swizzled_length(shape: Shape) -> Size:
    """The length of the vector that holds scales of `shape`, whose leading axes count as rows."""
    tiles = sizes.blocks(sizes.product(shape[:-1]), TILE_ROWS) * sizes.blocks(shape[-1], TILE_COLS)
    return tiles * TILE_ROWS * TILE_COLS


def swizzled_position(build: Builder, row: Node, col: Node, cols: Size) -> Node:
    """Where the scale at int64 (row, col) lies. In a tile, rows 32 apart are neighbours."""
    op = build.pointwise
    across, col = build.size(sizes.blocks(cols, TILE_COLS)), build.cast(col, I32)
    tile = op("mul", op("mul", op("shr", row, 7), across), 512)
    line = op("mul", op("bitand", row, 31), 16)
    quarter = op("mul", op("bitand", op("shr", row, 5), 3), 4)
    along = op("add", op("mul", op("shr", col, 2), 512), op("bitand", col, 3))
    return op("add", op("add", op("add", tile, line), quarter), build.cast(along, I64))


def swizzled_positions(build: Builder, shape: Shape) -> Node:
    """Where each of the scales of `shape` lies."""
    rows = build.reshape(build.iota(sizes.product(shape[:-1])), (*shape[:-1], 1))
    return swizzled_position(build, rows, build.iota(shape[-1]), shape[-1])


def unswizzle(build: Builder, vector: Node, shape: Shape) -> Node:
    """The scales in a swizzled vector, as a tensor of `shape`."""
    last = build.size(swizzled_length(shape) - 1)
    positions = build.pointwise("min", swizzled_positions(build, shape), last)
    return build.node("gather", [vector, positions], vector.dtype, shape)
