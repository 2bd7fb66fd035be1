"""What the emitters and the device code agree on, such as the names of axes that have a role."""

from typing import NamedTuple

from fusewright.backends.hardware import VECTOR_BYTES
from fusewright.ir.dtypes import BF16, F16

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


class HalfFormat(NamedTuple):
    mantissa: int
    """The bits after the point."""
    bias: int


HALF_FORMATS = {BF16: HalfFormat(7, 127), F16: HalfFormat(10, 15)}
