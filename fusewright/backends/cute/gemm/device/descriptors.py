"""Matrix descriptors: how an MMA of either architecture finds an operand in shared memory."""

from __future__ import annotations

import math

from fusewright.backends.cute.device.control import Value
from fusewright.backends.cute.gemm.device.tma import SWIZZLE_LINES, WIDEST_SWIZZLE

STEP_BYTES = 32
"""The bytes of K in one MMA instruction."""

_SWIZZLES = {0: 0, 128: 1, 64: 2, 32: 3}


def operand_layout(major: str, size: int, held: int) -> tuple[tuple[int, int, int], int]:
    """The swizzle and the two offsets of a stage's descriptor, and the bytes from MMA to MMA."""
    if major == "k":
        return (WIDEST_SWIZZLE, 16, SWIZZLE_LINES * WIDEST_SWIZZLE), STEP_BYTES
    width = math.gcd(WIDEST_SWIZZLE, held * size)
    panel = WIDEST_SWIZZLE // size * width
    return (width, panel, SWIZZLE_LINES * width), STEP_BYTES // size * width


def descriptor(address: Value, swizzle: int, leading: int, stride: int) -> tuple[Value, int]:
    """A descriptor's two words, as signed numbers. All four arguments are in bytes."""
    low = (address & 0x3FFFF) >> 4 | leading >> 4 << 16
    high = stride >> 4 | _SWIZZLES[swizzle] << 30
    return low, high - (high >> 31 << 32)
