"""What the emitters and the device code agree on: the names of axes that have a role."""

from fusewright.backends.hardware import VECTOR_BYTES

ALIGNMENT = VECTOR_BYTES

POSITION = "at"
"""The position of a gather or a scatter, or the block of scales along M or N."""
K_BLOCK = "k_block"
"""The block of scales along K."""
PAIR = "p"
"""The axis that tells apart two neighbouring columns that a GEMM moves together."""
M_TILE, N_TILE = "tm", "tn"
"""The axes that number the partials of a reduction across a GEMM's tiles."""

CTA = "cta"
"""The axis along which each CTA of a row kernel stores its partials of a column reduction."""
