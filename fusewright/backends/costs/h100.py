"""The limits of the H100, the one card on which the cost models' rates were measured."""

from __future__ import annotations

from fusewright.backends.costs.gemm import BYTE_MACS_PER_CYCLE
from fusewright.ir.target import TARGETS

CARD, TARGET = "H100", TARGETS["sm90"]
HERTZ = 1.755e9
COPY_BYTES_PER_SECOND = 2.99e12
"""The bytes that a large copy reads and writes."""
LAUNCH_SECONDS = 0.95e-6
"""What a kernel adds to a CUDA graph if it does nothing, as fitted for GEMMs."""


def floor(moved: int, flops: int = 0, operand_bytes: int = 1) -> float:
    """A launch, and the longer of the bytes at a copy's speed and the tensor cores' work."""
    multiplying = flops / 2 * operand_bytes / (BYTE_MACS_PER_CYCLE * TARGET.sm_count * HERTZ)
    return LAUNCH_SECONDS + max(moved / COPY_BYTES_PER_SECOND, multiplying)
