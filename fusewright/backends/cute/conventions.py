"""What the emitters and the device code agree on: the names of axes that have a role."""

from fusewright.backends.hardware import VECTOR_BYTES

ALIGNMENT = VECTOR_BYTES

AT = "at"
"""The position of a gather or a scatter, or the block of scales along M or N."""
DEPTH_AT = "depth_at"
"""The block of scales along K."""
PAIR = "p"
"""Tells apart two neighbouring columns that a GEMM moves together."""
ROW_TILE, COL_TILE = "tm", "tn"
"""Number the partials of a reduction across a GEMM's tiles."""
