"""Sizes that all backends and the device code share. This module imports nothing."""

WARP = 32
VECTOR_BYTES = 16
"""The widest access of one thread, and the alignment that TMA needs."""
STAGE_K_BYTES = 128
"""Bytes of K in one pipeline stage, which is also the span of the widest swizzle."""
